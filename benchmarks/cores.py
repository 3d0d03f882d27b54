"""The wall-clock speed-up from a second core, with the workers' start included.

python -m benchmarks.cores
"""

import time
import warnings
from collections.abc import Callable
from dataclasses import replace

from joblib.externals.loky import get_reusable_executor

import sb3_ope as ope
from benchmarks.runs import load_task
from sb3_ope import theory
from sb3_ope.sb3_files.run_directory import find_checkpoints


def print_row(name: str, job: Callable[[int], object]) -> None:
    seconds = []
    for n_jobs in (1, 2):
        start_time = time.perf_counter()
        job(n_jobs)
        seconds.append(time.perf_counter() - start_time)
    get_reusable_executor().shutdown()
    print(f"| {name} | {seconds[0]:.1f} | {seconds[1]:.1f} | {seconds[0] / seconds[1]:.1f} |", flush=True)


def main() -> None:
    warnings.simplefilter("ignore", ope.EvaluationWarning)
    directory, data = load_task("halfcheetah-sac", 300)
    for repeats in (1, 5):
        policies = {str(index): path for index, path in enumerate(find_checkpoints(directory) * repeats)}
        print_row(
            f"{len(policies)} policies", lambda n, policies=policies: ope.compare(policies, replace(data), n_jobs=n)
        )
    mdp = theory.TabularMDP.from_env("FrozenLake-v1", horizon=30)
    best = theory.optimal_policy(mdp)[0]
    behavior = theory.epsilon_greedy(best, 0.2)
    print_row("Monte Carlo", lambda n: theory.monte_carlo(mdp, behavior, best, q_hat=0, repetitions=4000, n_jobs=n))


if __name__ == "__main__":
    main()
