"""The weighted estimators beside SCOPE-RL's, the gate's bound beside the bootstrap, and the start-up times.

Run it in the peers' environment:

    python -m benchmarks.speed [EPISODES...]

Both libraries check their inputs. Each time is the best of several, interleaved, in CPU seconds.
"""

import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np
from gymnasium.spaces import Discrete
from scope_rl.ope.discrete import DoublyRobust, PerDecisionImportanceSampling, SelfNormalizedDR

from sb3_ope import Dataset, estimators
from sb3_ope.common.ragged import shift_by_episode
from sb3_ope.common.segments import Ending, make_segments
from sb3_ope.data.behavior import Behavior
from sb3_ope.safety.finite_sample.sample import EpisodeSample
from sb3_ope.safety.finite_sample.weighted_statistic import ControlVariate, WeightedReturns, WeightedStatistic

STEPS, ACTIONS, GAMMA = 100, 4, 0.99
HIGHEST_RETURN = 2 * (1 - GAMMA**STEPS) / (1 - GAMMA)  # twice the mean, and nine standard deviations above it
PAIRS = {
    "DR": (estimators.dr, DoublyRobust()),
    "WDR": (estimators.wdr, SelfNormalizedDR()),
    "step IS": (estimators.step_is, PerDecisionImportanceSampling()),
}

Job = Callable[[], object]


def make_inputs(episodes: int) -> tuple[tuple[np.ndarray, ...], dict]:
    """The same dataset as each library's own arrays."""
    rng, n = np.random.default_rng(episodes), episodes * STEPS
    target, q = rng.dirichlet(np.full(ACTIONS, 200.0), n), rng.normal(size=(n, ACTIONS))
    action, reward, propensities = rng.integers(ACTIONS, size=n), rng.normal(1, 1, n), np.full(n, 1 / ACTIONS)
    logged_actions = np.arange(n), action
    ours = (
        reward,
        np.log(target[logged_actions] / propensities),
        np.full(episodes, STEPS),
        q[logged_actions],
        (q * target).sum(axis=1),
    )
    theirs = {"step_per_trajectory": STEPS, "action": action, "reward": reward, "pscore": propensities, "gamma": GAMMA}
    return ours, theirs | {"evaluation_policy_action_dist": target, "state_action_value_prediction": q}


def measure_seconds(*jobs: Job, repeats: int, clock: Callable[[], float] = time.process_time) -> np.ndarray:
    times = np.empty((repeats, len(jobs)))
    for repeat, job in np.ndindex(times.shape):
        start_time = clock()
        jobs[job]()
        times[repeat, job] = clock() - start_time
    return times.min(axis=0)


def measure_extra_megabytes(job: Job) -> float:
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def run_bootstrap(arrays: tuple[np.ndarray, ...]) -> None:
    estimators.confidence_interval(estimators.dr(*arrays, gamma=GAMMA).episodes, method="bootstrap")


def make_gate_bound(arrays: tuple[np.ndarray, ...], peer_inputs: dict) -> Job:
    """The gate's default bound, with its weights and its control variate. Like DR, it is given its Q-hat."""
    rewards, log_ratios, lengths = arrays[:3]
    n, probs = len(lengths), np.full((len(rewards), ACTIONS), 1 / ACTIONS)
    data = Dataset(
        np.zeros(len(rewards) + n, int),
        peer_inputs["action"],
        rewards,
        make_segments(lengths, Ending.TRUNCATED),
        observation_space=Discrete(1),
        action_space=Discrete(ACTIONS),
        behavior=Behavior(np.log(peer_inputs["pscore"]), probs=probs),
    )
    sample = EpisodeSample(data, np.arange(n), np.ones(n, bool), np.ones(n), "")
    ratios = peer_inputs["evaluation_policy_action_dist"] / probs
    predicted_returns = 0.5 + peer_inputs["state_action_value_prediction"] / HIGHEST_RETURN

    def compute_bound() -> float:
        weights = np.exp(estimators.log_weights(log_ratios, lengths))
        control = ControlVariate(shift_by_episode(weights, lengths, 1), ratios, predicted_returns)
        scaled_returns = rewards.reshape(n, STEPS) @ GAMMA ** np.arange(STEPS) / HIGHEST_RETURN
        return WeightedStatistic(
            sample, (WeightedReturns(weights[STEPS - 1 :: STEPS], scaled_returns, control),)
        ).martingale.compute_lower_bound(0.05)

    return compute_bound


def print_row(episodes: int, name: str, ours: float, theirs: float, extra_cells: str = "| |") -> None:
    print(f"| {episodes:,} | {name} | {ours * 1e3:,.1f} | {theirs * 1e3:,.1f} | {theirs / ours:.1f} | {extra_cells} |")


def main(*sizes: str) -> None:
    print("| Episodes | Job | Ours, ms | Other, ms | Times as fast | Our extra MB | Other's | Difference |")
    print("|---" * 8 + "|")
    for episodes in map(int, sizes or (1000, 10_000, 100_000)):
        (arrays, peer_inputs), repeats = make_inputs(episodes), max(3, 50_000 // episodes)
        for name, (function, peer) in PAIRS.items():
            ours = partial(function, *arrays[: 3 if name == "step IS" else 5], gamma=GAMMA)
            theirs = partial(peer.estimate_policy_value, **peer_inputs)
            megabytes = " | ".join(f"{measure_extra_megabytes(job):.1f}" for job in (ours, theirs))
            extra_cells = f"{megabytes} | {ours().value - theirs():.0e}"
            print_row(
                episodes, f"{name}, beside SCOPE-RL", *measure_seconds(ours, theirs, repeats=repeats), extra_cells
            )
        peer_interval = partial(
            DoublyRobust().estimate_interval, **peer_inputs, n_bootstrap_samples=10_000, random_state=0
        )
        resampled, peers, gate = measure_seconds(
            partial(run_bootstrap, arrays), peer_interval, make_gate_bound(arrays, peer_inputs), repeats=2
        )
        print_row(episodes, "DR's bootstrap, beside SCOPE-RL", resampled, peers)
        print_row(episodes, "The gate's bound, beside our bootstrap", gate, resampled)
    print()
    for command in (["-c", "import stable_baselines3"], ["-c", "import sb3_ope"], ["-m", "sb3_ope", "--help"]):
        run = partial(subprocess.run, [sys.executable, *command], check=True, capture_output=True)
        (seconds,) = measure_seconds(run, repeats=3, clock=time.perf_counter)
        print(f"python {' '.join(command)}: {seconds:.2f} s of wall-clock time")


if __name__ == "__main__":
    main(*sys.argv[1:])
