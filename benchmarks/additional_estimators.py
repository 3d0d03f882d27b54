"""Error, coverage and time of mrdr, kernel_dr and dice. The results are in docs/methods/additional-estimators.md.

python -m benchmarks.additional_estimators [--trials 30] [--neural-trials 3] [--task SUBSTRING]
"""

import time
import warnings

import numpy as np
import typer
from gymnasium import spaces

import sb3_ope as ope
from tests.evaluation.linear_tasks import TASKS

SEED = 2000  # the tests use seeds from 0


def run_benchmark(trials: int = 30, neural_trials: int = 3, task: str = "") -> None:
    """``auto`` fits neural networks to continuous observations, so there it runs only ``neural_trials`` times."""
    warnings.simplefilter("ignore", ope.EvaluationWarning)
    print(
        "| Task | Estimator | RMSE | Bounded | Covered or unbounded | Median width | CPU seconds |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for name, problem in TASKS.items():
        if task not in name:
            continue
        datasets = [problem.sample(np.random.default_rng([SEED, trial])) for trial in range(trials)]
        is_tabular = isinstance(datasets[0].observation_space, spaces.Discrete)
        estimators = ["kernel_dr"] if isinstance(problem.action_space, spaces.Box) else ["step_wis", "mrdr"]
        for estimator in [*estimators, *["dr"] * is_tabular, "dice", "auto"]:
            start, count = time.process_time(), neural_trials if estimator == "auto" and not is_tabular else trials
            if not (estimates := [ope.evaluate(problem.target, data, estimator) for data in datasets[:count]]):
                continue
            errors = np.array([estimate.value for estimate in estimates]) - problem.true_value
            widths = np.array([estimate.width for estimate in estimates])
            covered_count = sum(estimate.low <= problem.true_value <= estimate.high for estimate in estimates)
            print(
                f"| {name} | `{estimator}` | {np.sqrt(np.mean(errors**2)):.3f} | {np.isfinite(widths).sum()}/{count} | "
                f"{covered_count}/{count} | {np.median(widths):.3f} | {(time.process_time() - start) / count:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(run_benchmark)
