"""Datasets on which a narrow interval would be wrong."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

import sb3_ope as ope
from sb3_ope.callbacks import collect
from sb3_ope.common.segments import Ending
from sb3_ope.evaluation.config import EvaluationConfig, EvaluationOptions
from sb3_ope.evaluation.weighted_estimates import WEIGHTED_ESTIMATORS
from tests.problems import make_costly_bandit_dataset

UNIFORM = ope.TabularPolicy([[0.5, 0.5]])


def make_bandit_dataset(actions, rewards, **options):
    steps = zip(actions, rewards, strict=True)
    episodes = ({"observations": [0, 0], "actions": [a], "rewards": [r], "probs": [0.5]} for a, r in steps)
    return ope.from_episodes(episodes, **options)


def make_interrupted_dataset(step_limit, episode_count=1000):
    """Each step costs 1 and terminates with probability 0.1, so the value is -10. The loop resets at step_limit."""
    rng = np.random.default_rng(0)
    lengths = rng.geometric(0.1, episode_count)
    episodes = [
        {"observations": [0] * (n + 1), "actions": rng.integers(2, size=n), "rewards": [-1] * n, "probs": [0.5] * n}
        | {"terminated": length <= step_limit, "truncated": False}
        for length, n in zip(lengths, np.minimum(lengths, step_limit), strict=True)
    ]
    return ope.from_episodes(episodes, horizon=100)


@pytest.mark.parametrize("step_limit", [15, 35])
def test_episodes_that_a_reset_interrupts_are_not_dropped(step_limit):
    data = make_interrupted_dataset(step_limit)
    estimate = ope.evaluate(UNIFORM, data)
    assert estimate.low < -10 < estimate.high < estimate.low + 3
    with pytest.raises(ope.InputError, match=f"interrupted.*horizon={step_limit}"):
        ope.evaluate(UNIFORM, data, "wis")
    truncated = ope.evaluate(UNIFORM, data, "wis", horizon=step_limit)
    assert truncated.low < -10 * (1 - 0.9**step_limit) < truncated.high


def test_a_step_limit_with_one_recording_for_each_episode_is_refused_too():
    data = make_interrupted_dataset(15, 200)
    segments = data.segments.copy()
    segments["run"] = np.arange(200) + 1
    assert (segments["ending"] == Ending.OPEN).mean() > 0.1
    with pytest.raises(ope.InputError, match="interrupted"):
        ope.evaluate(UNIFORM, replace(data, segments=segments), "wis")


@pytest.mark.parametrize("estimator", WEIGHTED_ESTIMATORS)
@pytest.mark.parametrize("offset", [-100, 100])
def test_the_interval_allows_for_mass_on_an_action_that_was_never_logged(estimator, offset):
    rng = np.random.default_rng(0)
    data = make_bandit_dataset(
        rng.integers(2, size=2000), offset + rng.random(2000), action_space=gym.spaces.Discrete(3)
    )
    estimate = ope.evaluate(ope.TabularPolicy([[0.28, 0.68, 0.04]]), data, estimator)
    assert estimate.low < offset + 0.5 < estimate.high


def test_an_unreliable_value_is_kept_but_never_displayed():
    ranking = ope.compare(
        {"a": ope.TabularPolicy([[1, 0]])}, make_bandit_dataset([0, 1], [210, 0]), "step_is", gamma=0.5
    )
    ranking = ope.Ranking([replace(ranking[0], value=4321.0)])
    assert ranking[0].to_dict()["value"] == 4321
    for text in (repr(ranking), repr(ranking[0]), ranking._repr_html_(), ranking[0]._repr_html_()):
        assert "4,321" not in text
    assert all(4321 not in line.get_ydata() for line in ranking.plot().lines)


def test_a_dataset_cannot_change_after_a_fit():
    data = make_costly_bandit_dataset(50)
    first = ope.evaluate(UNIFORM, data, "model").value
    with pytest.raises(ValueError, match="read-only"):
        data.rewards[:] *= 10
    assert ope.evaluate(UNIFORM, replace(data, rewards=10 * data.rewards), "model").value == pytest.approx(10 * first)


@pytest.mark.parametrize("estimator", ["auto", "model", "wis"])
def test_copies_do_not_narrow_the_interval(estimator):
    rng = np.random.default_rng(0)
    actions, rewards = rng.integers(2, size=200), rng.normal(size=200)
    single, copied = (make_bandit_dataset(np.tile(actions, n), np.tile(rewards, n)) for n in (1, 5))
    expected, actual = (ope.evaluate(UNIFORM, data, estimator) for data in (single, copied))
    assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high))


def test_drift_gives_no_interval_and_reports_the_recent_part():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=4000)
    data = make_bandit_dataset(
        actions, rng.random(4000) < np.where(actions, np.repeat([0.95, 0.45], [2400, 1600]), 0.6)
    )
    estimate = ope.evaluate(ope.TabularPolicy([[0, 1]]), data)
    assert not estimate.reliable
    assert float(estimate.trust.split("recent part alone gives ")[1].split()[0]) == pytest.approx(0.45, abs=0.06)


def test_a_confounded_model_is_not_used():
    rng, episodes = np.random.default_rng(0), []
    for _ in range(1500):  # the reward is 1 if the action equals a hidden coin, which the behavior policy sees
        coins = rng.random(2) < 0.5
        actions = rng.random(2) < (probabilities := 0.2 + 0.6 * coins)
        probs = np.where(actions, probabilities, 1 - probabilities)
        episodes.append(
            {"observations": [0, 1, 2], "actions": 1 * actions, "rewards": actions == coins, "probs": probs}
        )
    default, model = ope.compare(ope.TabularPolicy([[0, 1]] * 3), ope.from_episodes(episodes), ["auto", "model"])
    assert default.low < 1 < default.high < 1.2
    assert not model.reliable


def test_a_cluster_is_the_unit_of_the_interval():
    rng, covered = np.random.default_rng(0), []
    data = make_bandit_dataset(rng.integers(2, size=600), np.zeros(600))
    segments = data.segments.copy()
    segments["cluster"] = np.arange(600) % 30
    for _ in range(100):
        rewards = rng.normal(size=30)[segments["cluster"]] + 0.3 * rng.normal(size=600)
        estimate = ope.evaluate(
            ope.TabularPolicy([[0.3, 0.7]]), replace(data, segments=segments, rewards=rewards), "wis"
        )
        covered.append(estimate.reliable and estimate.low < 0 < estimate.high)
    assert np.mean(covered) >= 0.9


def test_a_deterministic_policy_is_estimated_from_its_own_episodes():
    def make_controller(gain):
        return lambda observations: np.clip(-gain * observations[:, 2:], -2, 2)

    controller = make_controller(0.5)
    data = collect(controller, gym.make("Pendulum-v1", max_episode_steps=3), 100, seed=0)
    estimate = ope.evaluate(controller, data, "wis")
    assert estimate.value == pytest.approx(data.returns().mean())
    assert estimate.width < 1.1 * 2 * 1.98 * data.returns().std(ddof=1) / 10
    with pytest.raises(ope.InputError, match="no behavior probabilities"):
        ope.evaluate(make_controller(0.6), data, "wis")


def test_the_typed_options_are_those_of_the_config():
    assert EvaluationOptions.__annotations__.keys() == vars(EvaluationConfig()).keys()


def test_a_cost_that_never_occurred_is_not_known_to_be_zero():
    data = make_costly_bandit_dataset(80)
    data = replace(data, signals={"cost": np.zeros(80)})
    constraints = [ope.Constraint("cost", maximum=0.001), ope.Constraint("cost", maximum=0.001, value_range=(0, 1))]
    unbounded, bounded = ope.compare(UNIFORM, data, constraints=constraints)[0].constraints
    assert (unbounded.status, bounded.status) == ("unknown", "likely satisfied")
    assert bounded.estimate.high == pytest.approx(3 / 80, rel=0.05)


def test_a_kind_of_cluster_that_the_dataset_lacks_is_allowed_for():
    rng = np.random.default_rng(0)
    data = make_bandit_dataset(rng.integers(2, size=480), rng.random(480) < 0.9)
    segments = data.segments.copy()
    segments["cluster"] = np.arange(480) % 8  # if 15% of clusters always fail, 8 show none with probability 0.27
    assert ope.evaluate(UNIFORM, replace(data, segments=segments), return_range=(0, 1)).low < 0.85 * 0.9
