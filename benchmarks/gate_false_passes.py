"""How often the gate is wrong about a policy that is just below, or just above, the threshold.

python -m benchmarks.gate_false_passes [TRIALS]
"""

import sys
from itertools import islice

import numpy as np
from scipy.special import ndtri

import sb3_ope as ope
from benchmarks.gate_tasks import SCENARIOS, Trial
from sb3_ope.estimators.bounds.fixed_sample import compute_normal_lower_bound
from sb3_ope.evaluation.config import EvaluationConfig
from sb3_ope.evaluation.evaluator import Evaluator
from sb3_ope.evaluation.weighted_estimates import compute_weighted_scores

DELTA = 0.05
OFFSET = 1e-6


def find_gate_errors(trial: Trial) -> tuple[bool, bool]:
    """Whether some look passed a threshold just above the truth; whether one would fail a threshold just below."""
    options = {"threshold": trial.value + OFFSET, "return_range": (0, 1), "delta": DELTA, "advise": False}
    verdicts = [ope.safety_check(trial.policy, data, **options, **trial.options) for data in trial.datasets]
    assert all(verdict.evidence == "guaranteed" for verdict in verdicts)
    return any(verdicts), any(verdict.upper_bound < trial.value - OFFSET for verdict in verdicts)


def run_normal_test(trial: Trial) -> bool:
    """Whether Jiang and Li's bound passes: DR's mean - 1.645 standard errors on all episodes, with no checks."""
    options = {"use_training_episodes": True, "q_hat": trial.options.get("q_hat")}
    scores = (
        compute_weighted_scores(
            "dr", Evaluator(data, EvaluationConfig(**options)).prepare_policy(trial.policy)
        ).episodes
        for data in trial.datasets
    )
    return any(compute_normal_lower_bound(each, -ndtri(DELTA)) > trial.value + OFFSET for each in scores)


def main(trials: int = 2000) -> None:
    print(
        f"{trials:,} trials a row, delta {DELTA}\n\n| Case | False passes | False fails | Normal bound's false passes |"
    )
    print("|---|---|---|---|")
    for name, scenario in SCENARIOS.items():
        sampled_trials = islice(scenario(np.random.default_rng(0)), trials)
        rates = np.mean([(*find_gate_errors(trial), run_normal_test(trial)) for trial in sampled_trials], axis=0)
        print(f"| {name} | {' | '.join(f'{rate:.2%}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
