"""Faults that users of other evaluation tools reported. Those about SB3's own objects are in policies/ and data/."""

import math

import numpy as np
import pytest
from gymnasium import spaces

import sb3_ope as ope
from sb3_ope import estimators
from tests.problems import BANDIT_TARGET, make_bandit_episodes

TARGET = ope.TabularPolicy(BANDIT_TARGET)


class Normal:
    def __init__(self, mean, std, **bounds):
        self.mean, self.std, self.bounds = mean, std, bounds

    def action_distribution(self, observations):
        return ope.Gaussian(np.full(len(observations), self.mean), self.std, **self.bounds)


def test_a_dataset_without_probabilities_is_usable():
    data = ope.from_episodes(make_bandit_episodes(probs=None))
    assert ope.evaluate(TARGET, data, "fqe").value == pytest.approx(0.8)
    assert ope.evaluate(TARGET, data).value == pytest.approx(0.8)
    with pytest.raises(ope.InputError, match=r"no behavior probabilities.*'fqe'.*behavior='fit'"):
        ope.evaluate(TARGET, data, "step_is")
    fitted = ope.evaluate(TARGET, ope.with_behavior(data, "fit"), "step_is")
    assert fitted.value == pytest.approx(0.8)
    assert fitted.evidence != "guaranteed"
    assert any("fitted" in warning and "no guarantee" in warning for warning in fitted.warnings)


@pytest.mark.parametrize(
    ("name", "expected"), [("trajectory_is", 1.75), ("step_is", 2.0), ("wis", 1.4), ("step_wis", 23 / 15)]
)
def test_uneven_episodes(name, expected):
    arrays = [1, 1, 1, 1], np.log([2, 0.5, 2, 0.5]), [1, 3]
    assert getattr(estimators, name)(*arrays).value == pytest.approx(expected)
    data = ope.from_episodes(
        [
            {"observations": [0, 0], "actions": [0], "rewards": [1], "probs": [0.25]},
            {"observations": [0, 0, 0, 0], "actions": [0, 1, 0], "rewards": [1, 1, 1], "probs": [1, 0.25, 1]},
        ]
    )
    assert ope.evaluate(ope.TabularPolicy([[0.5, 0.5]]), data, name).value == pytest.approx(expected)


def test_a_misspelt_probability_field_is_named():
    with pytest.raises(ope.InputError, match=r"'porbs'.*Did you mean 'probs'"):
        ope.from_episodes(make_bandit_episodes(probs=None, porbs=[0.5]))


@pytest.mark.parametrize("seed", range(5))
def test_weights_use_the_logged_action(seed):
    assert ope.evaluate(TARGET, ope.from_episodes(make_bandit_episodes()), "step_is", seed=seed).value == pytest.approx(
        0.8
    )


def test_log_probabilities_are_not_taken_for_probabilities():
    with pytest.raises(ope.InputError, match=r"-0\.69.*pass them as 'log_probs'"):
        ope.from_episodes(make_bandit_episodes(probs=[-0.69]))
    with pytest.raises(ope.InputError, match=r"log-probability \+0\.5.*pass probabilities as 'probs'"):
        ope.from_episodes(make_bandit_episodes(probs=None, log_probs=[0.5]))
    data = ope.from_episodes(make_bandit_episodes(probs=None, log_probs=[math.log(0.5)]))
    found = ope.evaluate(ope.TabularPolicy([[0.5, 0.5]]), data, "step_is").diagnostics
    assert (found["mean_weight"], found["effective_sample_size"]) == pytest.approx((1, 2))


def test_a_density_above_one_is_accepted():
    episode = {"observations": [0, 0], "actions": [[0.3]], "rewards": [1], "probs": [7.978846]}
    assert ope.evaluate(Normal(0.3, 0.05), ope.from_episodes([episode]), "step_is").value == pytest.approx(1)


def test_a_clipped_action_is_weighted_by_tail_masses():
    episode = {"observations": [0, 0], "actions": [[1.0]], "rewards": [1]}
    data = ope.from_episodes([episode], action_space=spaces.Box(-1, 1))
    data = ope.with_behavior(data, Normal(0, 1, low=-1, high=1))
    assert ope.evaluate(Normal(0.5, 1, low=-1, high=1), data, "step_is").value == pytest.approx(1.9447, abs=1e-4)


@pytest.mark.parametrize("name", ["auto", "step_is", "dr", "model"])
def test_a_result_says_what_it_measures(name):
    episode = {"observations": [0] * 4, "actions": [0] * 3, "rewards": [1] * 3, "probs": [1] * 3, "terminated": False}
    estimate = ope.evaluate(ope.TabularPolicy([[1.0]]), ope.from_episodes([episode]), name, gamma=0.9)
    assert (estimate.value, estimate.logged_value) == pytest.approx((2.71, 2.71))
    assert "gamma 0.9, horizon 3, deterministic actions. Logged episodes averaged 2.71." in str(estimate)


def test_fqe_says_whether_it_converged():
    episode = {"observations": [0] * 6, "actions": [0] * 5, "rewards": [1] * 5, "truncated": True}
    question = {"data": ope.from_episodes([episode] * 2), "estimator": "fqe", "gamma": 0.9, "horizon": math.inf}
    finished = ope.evaluate(ope.TabularPolicy([[1.0]]), **question)
    assert (finished.value, finished.diagnostics["converged"]) == (pytest.approx(10), True)
    with pytest.warns(ope.EvaluationWarning, match="not converged"):
        stopped = ope.evaluate(ope.TabularPolicy([[1.0]]), **question, max_backups=3)
    assert (stopped.value, stopped.diagnostics["converged"], stopped.high) == (pytest.approx(2.71), False, math.inf)


def test_one_call_gives_several_estimators():
    data = ope.from_episodes(make_bandit_episodes())
    ranking = ope.compare(TARGET, data, ["step_is", "wis", "fqe", "dr"])
    assert [estimate.value for estimate in ranking] == pytest.approx([0.8] * 4)
    assert ope.evaluate(TARGET, data, "dr", q_hat=np.zeros((1, 2))).value == ranking[0].value
