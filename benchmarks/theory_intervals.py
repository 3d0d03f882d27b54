"""How often the 95% intervals of plug-in bounds cover the exact bounds.

Run: python -m benchmarks.theory_intervals
"""

import warnings
from collections.abc import Iterator

import numpy as np

from benchmarks.theory_bounds import create_drifting_chain
from sb3_ope import EvaluationWarning, theory

TRIAL_COUNT = 50
STRUCTURES = ("tree", "dag", "stationary")


def iterate_tasks() -> Iterator[tuple[str, theory.TabularMDP, np.ndarray, np.ndarray, int]]:
    """The name, the MDP, the behavior policy, the target and the number of episodes."""
    for episode_count in (30, 300):
        yield "Two states", *create_drifting_chain(), episode_count
    rng = np.random.default_rng(0)
    transition, reward = rng.dirichlet(np.full(10, 0.3), (10, 3)), rng.exponential(size=(10, 3, 10))
    mdp = theory.TabularMDP(transition, reward, np.full(10, 0.1), horizon=6)
    for episode_count in (50, 500):
        yield "Random, 10 states", mdp, np.full((10, 3), 1 / 3), rng.dirichlet(np.ones(3), 10), episode_count
    transition, reward = rng.dirichlet(np.ones(4), (4, 2)), rng.lognormal(sigma=1.5, size=(4, 2, 4))
    mdp = theory.TabularMDP(transition, reward, np.eye(4)[0], horizon=4, gamma=0.9)
    yield "Random, log-normal rewards", mdp, np.tile([0.8, 0.2], (4, 1)), np.tile([0.3, 0.7], (4, 1)), 40
    mdp = theory.TabularMDP.from_env("FrozenLake-v1", horizon=20)
    target = theory.optimal_policy(mdp)[0]
    for episode_count in (100, 1000):
        yield "FrozenLake", mdp, theory.epsilon_greedy(target, 0.2), target, episode_count


def main() -> None:
    warnings.simplefilter("ignore", EvaluationWarning)
    print(
        "| Task | Episodes | Coverage: tree, dag, stationary | Bounded | Median high / low | Median plug-in / exact |"
    )
    for name, mdp, behavior, target, episode_count in iterate_tasks():
        exact = np.array([theory.cramer_rao_bound(mdp, behavior, target, structure) for structure in STRUCTURES])
        datasets = (theory.sample(mdp, behavior, episode_count, seed=seed) for seed in range(TRIAL_COUNT))
        views = [theory.efficiency(data, None, target) for data in datasets]
        rows = [[(view[structure], *view.intervals[structure]) for structure in STRUCTURES] for view in views]
        estimates, low, high = np.transpose(rows, (2, 0, 1))
        coverage = ", ".join(f"{share:.0%}" for share in ((low <= exact) & (exact <= high)).mean(axis=0))
        is_bounded = np.isfinite(high)
        print(
            f"| {name} | {episode_count:,} | {coverage} | {is_bounded.mean():.0%} "
            f"| {np.median(high[is_bounded] / low[is_bounded]):.2f} | {np.median(estimates / exact):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
