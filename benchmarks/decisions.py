"""Coverage of paired differences, of the selected policy's interval, of tail intervals and of clustered intervals.

    python -m benchmarks.decisions [TRIALS]

Every 50 trials draw a new tabular MDP. Values are exact, and tail statistics come from 200,000 simulated episodes.
"""

import sys
import warnings
from collections import defaultdict
from dataclasses import replace

import numpy as np

import sb3_ope as ope
from sb3_ope import theory

STATE_COUNT, ACTION_COUNT, HORIZON, EPISODE_COUNT, CLUSTER_COUNT = 4, 2, 5, 600, 30
TRIALS_PER_MDP, TAIL_LEVEL = 50, 0.1


def make_mdp(rng: np.random.Generator) -> theory.TabularMDP:
    transitions = rng.dirichlet(np.ones(STATE_COUNT), (STATE_COUNT, ACTION_COUNT))
    rewards = -rng.exponential(size=transitions.shape)
    return theory.TabularMDP(transitions, rewards, np.full(STATE_COUNT, 1 / STATE_COUNT), HORIZON)


def make_policy(rng: np.random.Generator) -> np.ndarray:
    return rng.dirichlet(np.full(ACTION_COUNT, 8.0), STATE_COUNT)


def compute_value(mdp: theory.TabularMDP, policy: np.ndarray) -> float:
    return float(mdp.start @ (policy * theory.q_values(mdp, policy)[0]).sum(axis=1))


def add_cluster_effects(data: ope.Dataset, rng: np.random.Generator) -> ope.Dataset:
    """Each cluster adds its own offset, of mean 0, to every reward."""
    segments = data.segments.copy()
    segments["cluster"] = rng.integers(CLUSTER_COUNT, size=len(segments))
    offsets = rng.normal(0, 0.5, CLUSTER_COUNT)[segments["cluster"]]
    return replace(data, segments=segments, rewards=data.rewards + np.repeat(offsets, data.lengths))


def main(trial_count: int = 1000) -> None:
    warnings.simplefilter("ignore", ope.EvaluationWarning)
    rng = np.random.default_rng(0)
    # For each row: whether the interval covers, whether it is bounded, and its width relative to a reference.
    results: dict[tuple[str, str], list[tuple[bool, bool, float]]] = defaultdict(list)

    def record(name: str, estimator: str, interval: ope.Difference, expected: float, reference: float) -> None:
        width = interval.high - interval.low
        results[name, estimator].append(
            (interval.low <= expected <= interval.high, np.isfinite(width), width / reference)
        )

    for trial in range(trial_count):
        if trial % TRIALS_PER_MDP == 0:
            mdp, behavior, baseline = make_mdp(rng), make_policy(rng), make_policy(rng)
            tables = {str(index): 0.7 * baseline + 0.3 * make_policy(rng) for index in range(3)}
            policies = {name: ope.TabularPolicy(table) for name, table in tables.items()}
            values = {name: compute_value(mdp, table) for name, table in tables.items()}
            lead = values["0"] - compute_value(mdp, baseline)
            returns = np.sort(theory.sample(mdp, tables["0"], 200_000, seed=10**6 + trial).returns())
            tail = returns[: int(TAIL_LEVEL * len(returns))]
        data = theory.sample(mdp, behavior, EPISODE_COUNT, seed=trial)
        clustered = add_cluster_effects(data, rng)
        for estimator in ("wis", "model"):
            ranking = ope.compare(policies, data, estimator, baseline=ope.TabularPolicy(baseline))
            first, best = ranking[0], ranking.best
            record("Paired difference", estimator, first.difference, lead, first.width + ranking.baseline.width)
            if best is not None:
                record("The selected policy", estimator, best, values[best.policy], ranking[int(best.policy)].width)
            if distribution := first.distribution:
                record("10% quantile", estimator, distribution.quantile(TAIL_LEVEL), tail[-1], returns.std())
                record("10% CVaR", estimator, distribution.cvar(TAIL_LEVEL), tail.mean(), returns.std())
                record(
                    "Probability below",
                    estimator,
                    distribution.probability_below(tail[-1]),
                    np.mean(returns < tail[-1]),
                    1,
                )
            record(
                "30 clusters", estimator, ope.evaluate(policies["0"], clustered, estimator), values["0"], first.width
            )

    print(
        "| Interval | Estimator | Trials | Bounded | Coverage of the bounded | Median relative width |\n"
        + "|---" * 6
        + "|"
    )
    for (name, estimator), rows in sorted(results.items()):
        covered, is_bounded, widths = np.array(rows).T
        shares = f"{is_bounded.mean():.1%} | {covered[is_bounded > 0].mean():.1%}"
        print(f"| {name} | `{estimator}` | {len(rows):,} | {shares} | {np.nanmedian(widths):.2f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
