"""How many of a policy's own episodes a verdict needs.

python -m benchmarks.gate_sequential [TRIALS] [limit | home | comparison | offline]

The trials draw returns directly, and evaluate the product's martingales after every episode at once. A test checks
that this gives the stopping time of ``collect_until_verdict``.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy.stats import binom

import sb3_ope as ope
from examples.home_heating_env import compute_rule_actions, simulate_episodes
from sb3_ope.common.segments import Ending, make_segments
from sb3_ope.estimators.bounds.betting import BettingMartingale
from sb3_ope.estimators.bounds.fixed_sample import compute_bernstein_penalty, compute_hoeffding_penalty
from sb3_ope.evaluation.evaluator import Evaluator
from sb3_ope.safety.config import parse_options
from sb3_ope.safety.criteria import build_criteria
from sb3_ope.safety.finite_sample.statistics import BoundStatistic, OnPolicyStatistic, TwoSampleStatistic
from sb3_ope.safety.sequential.monitor import TrialMonitor
from sb3_ope.safety.sequential.offline_model import predict_offline

DELTA, POWER = 0.05, 0.8

type RewardMap = Callable[[np.ndarray], np.ndarray]


class StartStateEnv(gym.Env):
    """One step. The start state explains 94% of the variance of the reward, and action 1 adds 0.1."""

    STATE_COUNT = 10
    POLICY = ope.TabularPolicy(np.tile([0.0, 1.0], (STATE_COUNT, 1)))
    VALUE = 0.55
    observation_space, action_space = spaces.Discrete(STATE_COUNT), spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(self.STATE_COUNT))
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        return self.state, float(self.draw_rewards(self.np_random, self.state, action)), True, False, {}

    @classmethod
    def draw_rewards(cls, rng: np.random.Generator, states: Any, actions: Any) -> np.ndarray:
        return 0.7 * states / (cls.STATE_COUNT - 1) + 0.1 * actions + rng.uniform(0, 0.2, np.shape(states))


def compute_log_wealth_path(martingale: BettingMartingale, mean: float) -> np.ndarray:
    """[n], after each episode. A fraction depends only on earlier episodes, so a prefix has the same factors."""
    return martingale.mix_components(np.cumsum(martingale.compute_log_factors(mean), axis=1))


def find_stopping_times(
    statistic: OnPolicyStatistic, mean: float, deltas: tuple[float, float] = (DELTA, DELTA)
) -> tuple[float, ...]:
    """The first episode at which the lower bound is above ``mean``, and likewise the upper bound below it."""
    sides = zip((statistic, statistic.build_complement()), (mean, 1 - mean), deltas, strict=True)
    crossings = [compute_log_wealth_path(side.build_betting_martingale(), m) > -np.log(d) for side, m, d in sides]
    return tuple(crossed.argmax() + 1 if crossed.any() else np.inf for crossed in crossings)


def build_statistic(outcomes: np.ndarray) -> OnPolicyStatistic:
    return OnPolicyStatistic(outcomes.astype(float), np.zeros(len(outcomes), int))


def run_until_verdict(draw: Callable[[int], np.ndarray], mean: float, count: int) -> tuple[float, bool]:
    """The episodes until the first verdict, however many, and whether it is a pass."""
    outcomes = draw(count)
    while np.isinf(min(times := find_stopping_times(build_statistic(outcomes), mean))):
        outcomes = np.r_[outcomes, draw(len(outcomes))]
    return min(times), times[0] < times[1]


def format_mean(values: Any) -> str:
    return f"{np.mean(values):,.0f} ± {np.std(values) / np.sqrt(len(values)):.0f}"


def compare_with_limit(trials: int, rng: np.random.Generator) -> None:
    print("| Success rate | Threshold | Mean episodes | ln(1/delta) / KL | Ratio | Passes |\n" + "|---" * 6 + "|")
    for rate, threshold in ((0.8, 0.7), (0.95, 0.9), (0.9, 0.5), (0.55, 0.5)):
        limit = -np.log(DELTA) / (rate * np.log(rate / threshold) + (1 - rate) * np.log((1 - rate) / (1 - threshold)))
        results = [
            run_until_verdict(lambda n, p=rate: rng.random(n) < p, threshold, int(2 * limit)) for _ in range(trials)
        ]
        counts, passes = np.transpose(results)
        cells = f"{format_mean(counts)} | {limit:.0f} | {counts.mean() / limit:.2f} | {passes.mean():.1%}"
        print(f"| {rate} | {threshold} | {cells} |")


def find_fixed_sample_size(outcomes: np.ndarray, mean: float, penalty: Any, rng: np.random.Generator) -> int:
    """The smallest n at which the fixed-size test passes in 80% of 1,000 resamples."""
    low, high = 2, 4

    def has_power(n: int) -> bool:
        # Above 2,000 episodes the mean is normal, and the sample variance is within a few percent of the variance.
        if n > 2000:
            means, variances = (
                rng.normal(outcomes.mean(), outcomes.std() / np.sqrt(n), 1000),
                np.full(1000, outcomes.var()),
            )
        else:
            samples = rng.choice(outcomes, (1000, n))
            means, variances = samples.mean(axis=1), samples.var(axis=1, ddof=1)
        return np.mean(means - [penalty(n, variance, 1, DELTA) for variance in variances] > mean) >= POWER

    while not has_power(high):
        low, high = high, 2 * high
    while high - low > max(low // 100, 1):
        middle = (low + high) // 2
        low, high = (low, middle) if has_power(middle) else (middle, high)
    return high


def compare_on_home(trials: int, rng: np.random.Generator) -> None:
    returns = simulate_episodes(compute_rule_actions, 20_000, seed=1).rewards.sum(axis=1)
    print(f"Returns: mean {returns.mean():.2f}, standard deviation {returns.std():.2f}, lowest {returns.min():.1f}\n")
    print("| Range | Gap | Mean episodes | Hoeffding | Bernstein | Ratio to the better |\n" + "|---" * 6 + "|")
    for width in (30, 100):
        outcomes = 1 + returns / width
        for gap in (0.25, 0.5, 1, 2):
            mean = outcomes.mean() - gap / width
            sizes = [
                find_fixed_sample_size(outcomes, mean, x, rng)
                for x in (compute_hoeffding_penalty, compute_bernstein_penalty)
            ]
            counts = [
                run_until_verdict(lambda n, x=outcomes: rng.choice(x, n), mean, min(sizes) // 3)[0]
                for _ in range(trials)
            ]
            cells = f"{format_mean(counts)} | {sizes[0]:,} | {sizes[1]:,} | {np.mean(counts) / min(sizes):.2f}"
            print(f"| -{width} to 0 | {gap} | {cells} |")


def find_first_rejection(build: Callable[[int], BoundStatistic], mean: float, counts: Any) -> float:
    return next((count for count in counts if build(count).rejects_mean(mean, DELTA)), np.inf)


def compute_batch_power(n: int, rate: float, baseline_rate: float) -> float:
    """The exact power of the one-sided pooled z-test with n episodes of each policy."""
    first, second = np.meshgrid(np.arange(n + 1), np.arange(n + 1), indexing="ij")
    pooled = (first + second) / (2 * n)
    is_rejected = first - second > 1.645 * np.sqrt(2 * n * pooled * (1 - pooled))
    return float(binom.pmf(np.arange(n + 1), n, rate) @ is_rejected @ binom.pmf(np.arange(n + 1), n, baseline_rate))


def compare_two_policies(trials: int, rng: np.random.Generator) -> None:
    """Both policies run equally often. A batch test must be sized beforehand, for the smallest lead that matters."""
    budget = next(n for n in range(10, 1000, 10) if compute_batch_power(n, 0.7, 0.6) >= POWER)
    print(f"A batch test needs {budget} episodes of each policy for 80% power on 0.7 against 0.6.\n")
    print(
        "| Success rates | Mean episodes of each | Saved | Passes | Batch test's | Batch size at our power |\n"
        + "|---" * 6
        + "|"
    )
    for rate in (0.7, 0.8, 0.9):
        counts = []
        for outcomes in rng.random((trials // 5, 2, budget)) < [[rate], [0.6]]:

            def build(n: int, outcomes: np.ndarray = outcomes) -> BoundStatistic:
                return TwoSampleStatistic(build_statistic(outcomes[0, :n]), build_statistic(~outcomes[1, :n]), True)

            counts.append(find_first_rejection(build, 1, range(5, budget + 1, 5)))
        power, used = np.isfinite(counts).mean(), np.minimum(counts, budget)
        equal_power = next(n for n in range(5, 2000) if compute_batch_power(n, rate, 0.6) >= min(power, 0.995))
        cells = f"{1 - used.mean() / budget:.0%} | {power:.0%} | {compute_batch_power(budget, rate, 0.6):.0%}"
        print(f"| {rate} against 0.6 | {format_mean(used)} | {cells} | {equal_power} |")


def simulate_assisted_trial(
    rng: np.random.Generator, threshold: float, max_episodes: int, map_rewards: RewardMap | None, start_count: int
) -> tuple[int, str]:
    """A trial on StartStateEnv that is checked each time it grows by 20%.

    With ``map_rewards``, its model is fitted to 500 new offline episodes whose rewards went through that function.
    """
    config, evaluation_config = parse_options({"threshold": threshold, "return_range": (0, 1)})
    monitor = TrialMonitor(config, criteria := build_criteria(config, evaluation_config))
    if map_rewards is not None:
        states, actions = rng.integers(StartStateEnv.STATE_COUNT, size=500), rng.integers(2, size=500)
        rewards = StartStateEnv.draw_rewards(rng, states, actions)
        data = ope.Dataset(
            np.repeat(states, 2),
            actions,
            map_rewards(rewards),
            make_segments(np.ones(500, int), Ending.TERMINATED),
            observation_space=StartStateEnv.observation_space,
            action_space=StartStateEnv.action_space,
        )
        starts = rng.integers(StartStateEnv.STATE_COUNT, size=start_count) if start_count else None
        monitor.predictions = predict_offline(
            Evaluator(data, evaluation_config).prepare_policy(StartStateEnv.POLICY), criteria, starts
        )
    while monitor.episode_count < max_episodes:
        states = rng.integers(StartStateEnv.STATE_COUNT, size=max(monitor.episode_count // 5, 20))
        monitor.add_episodes([StartStateEnv.draw_rewards(rng, states, 1)], np.zeros(len(states), int), states)
        if (status := monitor.decide_status()) != "inconclusive":
            break
    return monitor.episode_count, status


def measure_offline_help(trials: int, rng: np.random.Generator) -> None:
    print("| Gap | Offline model | Start states | Mean episodes | Ratio to none |\n" + "|---" * 5 + "|")
    models: dict[str, RewardMap | None] = {"none": None, "correct": np.asarray, "reversed": lambda rewards: 1 - rewards}
    rows = {  # the variance is 0.0533, so variance / (4 * mean) is 0.024
        0.024: [("none", 0), ("correct", 0), ("correct", 5000), ("reversed", 5000)],
        0.012: [("none", 0), ("correct", 5000), ("correct", 20_000)],
    }
    for gap, variants in rows.items():
        means = []
        for name, start_count in variants:
            arguments = rng, StartStateEnv.VALUE - gap, 10**6, models[name], start_count
            counts = [simulate_assisted_trial(*arguments)[0] for _ in range(trials // 10)]
            means.append(np.mean(counts))
            print(
                f"| {gap} | {name} | {start_count:,} | {format_mean(counts)} | {means[-1] / means[0]:.2f} |", flush=True
            )


SECTIONS = {
    "limit": compare_with_limit,
    "home": compare_on_home,
    "comparison": compare_two_policies,
    "offline": measure_offline_help,
}


def main(trials: str = "1000", *sections: str) -> None:
    for name in sections or SECTIONS:
        start = time.process_time()
        SECTIONS[name](int(trials), np.random.default_rng(1))
        print(f"\n{time.process_time() - start:.0f} s of CPU\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
