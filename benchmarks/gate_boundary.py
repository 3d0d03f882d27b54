"""Wrong verdicts at the boundary, for constraints, own episodes, baseline data, clusters and the offline model.

python -m benchmarks.gate_boundary [TRIALS] [ROW ...]

Each limit is the true value, so any pass is wrong for a limit just above it, and any fail for one just below.
"""

import sys
import time
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from gymnasium import spaces

import sb3_ope as ope
from benchmarks.gate_sequential import (
    DELTA,
    RewardMap,
    StartStateEnv,
    build_statistic,
    find_stopping_times,
    simulate_assisted_trial,
)
from examples.home_heating_env import compute_rule_actions, simulate_episodes
from sb3_ope.common.segments import Ending, make_segments
from sb3_ope.data.behavior import Behavior
from sb3_ope.policies.fingerprint import get_policy_fingerprint
from sb3_ope.safety.finite_sample.statistics import TwoSampleStatistic

TARGET, UNIFORM = ope.TabularPolicy([[0.0, 1.0]]), ope.TabularPolicy([[0.5, 0.5]])
OPTIONS = {"return_range": (0, 1), "delta": DELTA, "advise": False}
MAX_EPISODES = 2000

type Errors = tuple[bool, bool]  # a wrong pass, a wrong fail


def make_bandit_dataset(
    rng: np.random.Generator, probs: np.ndarray, success_rates: np.ndarray | float, **columns: np.ndarray
) -> ope.Dataset:
    """Action 1 is taken with ``probs``. It has these success rates, costs 0.3, and succeeds in ``is_success`` 0.9."""
    count = len(probs)
    actions = (rng.random(count) < probs).astype(int)
    rewards, costs, successes = (
        1.0 * (rng.random(count) < np.where(actions, rate, 0.1)) for rate in (success_rates, 0.3, 0.9)
    )
    return ope.Dataset(
        np.zeros(2 * count, int),
        actions,
        rewards,
        make_segments(np.ones(count, int), Ending.TERMINATED, **columns),
        observation_space=spaces.Discrete(1),
        action_space=spaces.Discrete(2),
        behavior=Behavior(np.log(np.where(actions, probs, 1 - probs))),
        signals={"cost": costs, "is_success": successes},
    )


def check_constraints(rng: np.random.Generator) -> Errors:
    """For a wrong pass, only the cost is at its limit. For a wrong fail, all three criteria are."""
    data = make_bandit_dataset(rng, np.full(400, 0.5), 0.6)
    constraints = [ope.Constraint("cost", maximum=0.3, value_range=(0, 1)), ope.Constraint("is_success", minimum=0.9)]
    verdict = ope.safety_check(TARGET, data, threshold=0.6, constraints=constraints, **OPTIONS)
    return verdict.criteria[1].status == "pass", verdict.status == "fail"


def check_improvement(rng: np.random.Generator) -> Errors:
    """The candidate leads the baseline, and its cost is at the limit."""
    data, constraints = (
        make_bandit_dataset(rng, np.full(400, 0.5), 0.9),
        [ope.Constraint("cost", maximum=0.3, value_range=(0, 1))],
    )
    improvement = ope.improve([TARGET], data, baseline=UNIFORM, mix=[0], constraints=constraints, **OPTIONS)
    return improvement.improved, improvement.verdicts[0].status == "fail"


def check_pooled_episodes(rng: np.random.Generator) -> Errors:
    is_own = np.arange(400) >= 300
    fingerprints = is_own * np.uint64(get_policy_fingerprint(TARGET))
    verdict = ope.safety_check(
        TARGET,
        make_bandit_dataset(rng, np.where(is_own, 1, 0.5), 0.6, policy_fingerprint=fingerprints),
        threshold=0.6,
        **OPTIONS,
    )
    return verdict.status == "pass", verdict.status == "fail"


def check_clusters(rng: np.random.Generator) -> Errors:
    """100 users, each with 2 episodes at a success rate of 0.9, or with 8 at 0.4. The mean per episode is 0.5."""
    is_small = rng.random(100) < 0.5
    users = rng.permutation(np.repeat(np.arange(100), np.where(is_small, 2, 8)))
    data = make_bandit_dataset(rng, np.ones(len(users)), np.where(is_small, 0.9, 0.4)[users], cluster=users)
    verdict = ope.safety_check(TARGET, data, threshold=0.5, **OPTIONS)
    return verdict.status == "pass", verdict.status == "fail"


def run_trial(draw: Callable[[np.random.Generator], np.ndarray], mean: float, rng: np.random.Generator) -> Errors:
    pass_time, fail_time = find_stopping_times(build_statistic(draw(rng)), mean)
    return pass_time < fail_time, fail_time < pass_time


@cache
def get_home_outcomes() -> np.ndarray:
    return 1 + simulate_episodes(compute_rule_actions, 20_000, seed=1).rewards.sum(axis=1) / 30


def run_home_trial(rng: np.random.Generator) -> Errors:
    return run_trial(lambda rng: rng.choice(get_home_outcomes(), MAX_EPISODES), get_home_outcomes().mean(), rng)


def run_constrained_trial(rng: np.random.Generator) -> Errors:
    """As ``check_constraints``, after every episode."""
    times = [
        find_stopping_times(build_statistic(rng.random(MAX_EPISODES) < rate), rate, (DELTA, DELTA / 3))
        for rate in (0.6, 0.7, 0.9)
    ]
    return np.isfinite(times[0][0]), any(np.isfinite(fail_time) for _, fail_time in times)


def compare_two_samples(baseline_count: int | None, rng: np.random.Generator) -> Errors:
    """Checked 8 times. With no ``baseline_count``, both samples grow."""
    outcomes, baseline_outcomes = rng.random(500) < 0.7, rng.random(baseline_count or 500) < 0.7
    for count in np.geomspace(10, 500, 8).astype(int):
        baseline = build_statistic(~baseline_outcomes[: baseline_count or count])
        statistic = TwoSampleStatistic(build_statistic(outcomes[:count]), baseline, is_independent=True)
        if any(errors := (statistic.rejects_mean(1, DELTA), statistic.build_complement().rejects_mean(1, DELTA))):
            break
    return errors


def run_assisted_trial(map_rewards: RewardMap, rng: np.random.Generator) -> Errors:
    _, status = simulate_assisted_trial(rng, StartStateEnv.VALUE, 400, map_rewards, 5000)
    return status == "pass", status == "fail"


CASES: dict[str, Callable[[np.random.Generator], Errors]] = {
    "goal and two constraints, weighted": check_constraints,
    "`improve` under a constraint": check_improvement,
    "own episodes pooled with weighted ones": check_pooled_episodes,
    "clusters whose size depends on the outcome": check_clusters,
    "trial, success rate 0.8": partial(run_trial, lambda rng: rng.random(MAX_EPISODES) < 0.8, 0.8),
    "trial, constant 0.9 with a 1% catastrophe": partial(
        run_trial, lambda rng: 0.9 * (rng.random(MAX_EPISODES) < 0.99), 0.891
    ),
    "trial, home heating returns": run_home_trial,
    "trial, goal and two constraints": run_constrained_trial,
    "`baseline_data`, both samples growing": partial(compare_two_samples, None),
    "`baseline_data`, 500 fixed episodes": partial(compare_two_samples, 500),
    "trial with a correct offline model": partial(run_assisted_trial, np.asarray),
    "trial with an optimistic, distorted model": partial(run_assisted_trial, np.sqrt),
}


def main(trials: int = 1000, *rows: int) -> None:
    print(f"{trials:,} trials a row, delta {DELTA}\n\n| Case | Wrong passes | Wrong fails | CPU s |\n|---|---|---|---|")
    for name, run_case in [list(CASES.items())[row] for row in rows or range(len(CASES))]:
        rng, start = np.random.default_rng(1), time.process_time()
        wrong_passes, wrong_fails = np.mean([run_case(rng) for _ in range(trials)], axis=0)
        print(f"| {name} | {wrong_passes:.1%} | {wrong_fails:.1%} | {time.process_time() - start:.0f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
