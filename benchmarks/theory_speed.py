"""What DR's decomposition and the three bounds cost, counted in plain policy evaluations.

Run: python -m benchmarks.theory_speed {icu,sparse} [--horizon H]
"""

import argparse
import resource
import time
from collections.abc import Callable

import numpy as np
from scipy import sparse

from examples.icu_sepsis import load_dynamics
from sb3_ope import theory

REPEAT_COUNT = 3
TERMINAL_STATES = [713, 714, 715]


def load_icu_sepsis() -> tuple[sparse.csr_array, np.ndarray, np.ndarray, dict]:
    arrays = load_dynamics()
    transition = arrays["tx_mat"]
    mean_reward = np.einsum("sax,sax->sa", transition, arrays["r_mat"])
    mean_reward[TERMINAL_STATES] = 0
    options = {"reward": arrays["r_mat"], "start": arrays["d_0"], "terminal": TERMINAL_STATES}
    return sparse.csr_array(transition.reshape(-1, len(transition))), mean_reward, arrays["expert_policy"], options


def create_random_mdp(n_states: int = 100_000, n_actions: int = 4, successor_count: int = 5) -> tuple:
    """Successors are scattered over all states, and every transition has its own mean reward."""
    rng = np.random.default_rng(0)
    n_pairs = n_states * n_actions
    indices = (np.arange(n_pairs).repeat(successor_count), rng.integers(n_states, size=n_pairs * successor_count))
    indices = (indices[0].astype(np.int32), indices[1].astype(np.int32))
    transition = sparse.csr_array(
        (rng.dirichlet(np.ones(successor_count), n_pairs).ravel(), indices), (n_pairs, n_states)
    )
    reward = transition.copy()
    reward.data = rng.random(reward.nnz)
    options = {"reward": reward, "start": np.full(n_states, 1 / n_states), "reward_var": 0.1}
    mean_reward = (transition * reward).sum(axis=1).reshape(n_states, n_actions)
    return transition, mean_reward, rng.dirichlet(np.full(n_actions, 5.0), n_states), options


def evaluate_with_scipy(
    transition: sparse.csr_array, reward: np.ndarray, policy: np.ndarray, horizon: int
) -> np.ndarray:
    """The textbook backward induction, in SciPy."""
    values = np.zeros(len(reward))
    for _ in range(horizon):
        values = np.einsum("sa,sa->s", policy, reward + (transition @ values).reshape(reward.shape))
    return values


def measure_cpu_seconds(job: Callable[[], object]) -> float:
    start_time = time.process_time()
    job()
    return time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["icu", "sparse"])
    parser.add_argument("--horizon", type=int, default=500)
    arguments = parser.parse_args()
    transition, mean_reward, behavior, options = (
        load_icu_sepsis() if arguments.problem == "icu" else create_random_mdp()
    )
    mdp = theory.TabularMDP(transition, horizon=arguments.horizon, **options)
    # A stochastic target that favors the behavior policy's likeliest actions, so that no transition can be skipped.
    target = behavior**1.5 / np.maximum((behavior**1.5).sum(axis=1, keepdims=True), np.finfo(float).tiny)
    jobs = {
        "SciPy evaluation": lambda: evaluate_with_scipy(transition, mean_reward, target, mdp.horizon),
        "theory.value": lambda: theory.value(mdp, target),
        "theory.analyze": lambda: theory.analyze(mdp, behavior, target, mean_reward),
    }
    seconds = np.min([[measure_cpu_seconds(job) for job in jobs.values()] for _ in range(REPEAT_COUNT)], axis=0)
    print(f"{mdp}, {transition.nnz:,} transitions; least CPU time of {REPEAT_COUNT} runs")
    for name, duration in zip(jobs, seconds, strict=True):
        print(f"  {name:18}{duration:7.2f} s")
    print(f"  analyze costs {seconds[2] / seconds[:2].min():.1f} of the faster evaluation")
    print(f"  peak memory of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
