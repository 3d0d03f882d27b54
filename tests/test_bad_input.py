"""Each error names its cause, then its remedy."""

import numpy as np
import pytest
from gymnasium import spaces

import sb3_ope as ope
from tests.problems import BANDIT_TARGET, SteeringPolicy, make_bandit_episodes

TARGET = ope.TabularPolicy(BANDIT_TARGET)


def make_episode(length, **flags):
    return {"observations": [0] * (length + 1), "actions": [0] * length, "rewards": [1] * length} | flags


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "empty.*Record or collect"),
        ([make_episode(0)], "Episode 0 is empty.*Remove"),
        (
            [make_episode(2), make_episode(2, rewards=[1, np.nan])],
            "reward at episode 1, step 1 is NaN.*remove that episode",
        ),
        (make_bandit_episodes(rewards=[np.inf]), "reward.*infinite"),
        (make_bandit_episodes(rewards=["high"]), "Episode 0 is not made of arrays of numbers"),
        (make_bandit_episodes(probs=[0]), r"probability 0.*\(0, 1\].*policy that acted"),
        (make_bandit_episodes(probs=[1.2]), r"probability of 1\.2.*\(0, 1\]"),
        (make_bandit_episodes(probs=[np.nan]), r"probability at episode 0, step 0 is NaN.*\(0, 1\]"),
        (make_bandit_episodes(probs=[[0.5, 0.7]]), "sum of 1"),
        (make_bandit_episodes(log_probs=[-0.7]), "both 'probs' and 'log_probs'"),
        ([*make_bandit_episodes(), make_episode(1)], "Episode 2 has no probabilities.*all or for none"),
        ([make_episode(3, observations=[0, 0, 0])], "Episode 0 has 3 observations, 3 actions.*one more observation"),
        (make_bandit_episodes(observations=[[0.0], [np.nan]]), "observations contain NaN"),
        (make_bandit_episodes(actions=[-1]), "actions contain -1.*from 0"),
        ([make_episode(2, terminated=[True, False])], "split the episode"),
        ([make_episode(2, terminated="yes")], "Give True or False"),
        ([make_episode(1), make_episode(1, observations=[[0, 1], [0, 1]])], "episodes 0 and 1 differ in shape"),
    ],
)
def test_bad_episodes(episodes, message):
    with pytest.raises(ope.InputError, match=message):
        ope.from_episodes(episodes)


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        (
            [make_episode(3, truncated=True), make_episode(5, truncated=True)],
            "truncated after 3 steps, but another ran for 5",
        ),
        ([make_episode(3, truncated=True), make_episode(5)], "truncated after 3 steps"),
        ([make_episode(3, terminated=False, truncated=False)], "no episode ends"),
    ],
)
def test_an_unknown_horizon_is_asked_for(episodes, message):
    data, policy = ope.from_episodes(episodes), ope.TabularPolicy([[1.0]])
    with pytest.raises(ope.InputError, match=f"horizon is unknown.*{message}.*horizon="):
        ope.evaluate(policy, data)
    assert ope.evaluate(policy, data, "model", horizon=1).value == 1


def test_a_policy_that_never_ends_needs_a_horizon():
    data = ope.from_episodes([make_episode(n, actions=[0] * (n - 1) + [1]) for n in (1, 2, 3, 4)])
    assert ope.evaluate(ope.TabularPolicy([[0, 1]]), data).value == 1
    with pytest.raises(ope.InputError, match=r"horizon is unknown.*no timeouts.*horizon="):
        ope.evaluate(ope.TabularPolicy([[1, 0]]), data)


@pytest.mark.parametrize(
    ("policy", "log_spaces"),
    [
        (ope.TabularPolicy([[1.0]]), {}),
        (TARGET, {"observation_space": spaces.Discrete(1), "action_space": spaces.Discrete(3)}),
        (TARGET, {"observation_space": spaces.Box(0, 1)}),
        (SteeringPolicy(0.5), {"observation_space": spaces.Box(0, 1)}),
    ],
)
def test_mismatched_spaces(policy, log_spaces):
    with pytest.raises(ope.InputError, match=r"action space .*\. (Give|Use)"):
        ope.evaluate(policy, ope.from_episodes(make_bandit_episodes(), **log_spaces))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": "stepis"}, "Did you mean 'step_is'"),
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"gamma": 1.5}, "from 0 to 1"),
        ({"confidence": 95}, "such as 0.95"),
        ({"horizon": 0}, "whole number of steps"),
        ({"horizon": 10**9}, "1,000,000"),
        ({"interval": "exact"}, "t, normal, bootstrap"),
        ({"return_range": (0, 0.5)}, "Logged returns run from 0 to 1"),
        ({"estimator": "dr", "q_hat": np.zeros((1, 1))}, "every step, state and action"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ope.InputError, match=message):
        ope.evaluate(TARGET, ope.from_episodes(make_bandit_episodes()), **options)


def test_swapped_arguments():
    with pytest.raises(ope.InputError, match="TabularPolicy, not a Dataset"):
        ope.evaluate(ope.from_episodes(make_bandit_episodes()), TARGET)
