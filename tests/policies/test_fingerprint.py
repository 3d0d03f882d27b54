"""Different policies never share a fingerprint, and a match on object identity is confirmed by replay."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_ope as ope
from sb3_ope.data.provenance import Provenance
from sb3_ope.policies.adapt import adapt_policy
from sb3_ope.policies.fingerprint import find_own_episodes, get_policy_fingerprint
from tests.policies.test_sb3 import BOX, VECTOR, make_untrained_model
from tests.policies.test_sb3_files import NegatingExtractor
from tests.readers.buffer_envs import WanderingEnv

UNIT_BOX = spaces.Box(-1, 1, (1,))
POSITIONS = np.linspace(-1, 1, 20)


class ThresholdController:
    def __init__(self, threshold):
        self.threshold = threshold

    def compute_actions(self, observations):
        return np.where(observations[:, 0] > self.threshold, 0.7, -0.3)


class BernoulliPolicy:
    probability = 0.25

    def action_distribution(self, observations):
        return ope.Categorical(np.tile([1 - self.probability, self.probability], (len(observations), 1)))


def make_dataset(policy, actions, action_space, probs=None):
    """One-step episodes, of which all but the first carry the policy's fingerprint."""
    episodes = [
        {"observations": [[position], [0]], "actions": [action], "rewards": [0]} | ({"probs": [probs]} if probs else {})
        for position, action in zip(POSITIONS, actions, strict=True)
    ]
    data = ope.from_episodes(episodes, observation_space=UNIT_BOX, action_space=action_space)
    segments = data.segments.copy()
    segments["policy_fingerprint"][1:] = get_policy_fingerprint(policy)
    return replace(data, segments=segments)


def test_everything_that_determines_the_actions_changes_the_fingerprint():
    def load(algorithm=A2C, action_space=BOX, options=None, **settings):
        return ope.load_policy(make_untrained_model(algorithm, VECTOR, action_space, **settings), **options or {})

    def load_normalized(mean=0.0, **options):
        env = VecNormalize(DummyVecEnv([lambda: WanderingEnv(VECTOR, BOX)]), **options)
        env.obs_rms.mean += mean
        return load(options={"vec_normalize": env})

    dqn = make_untrained_model(DQN)
    policies = [
        load(),
        load(seed=1),
        load(options={"deterministic": False}),
        load(action_space=spaces.Box(np.float32([0, -1]), np.float32([10, 0.6]))),
        load(policy_kwargs={"net_arch": [8], "activation_fn": torch.nn.ReLU}),
        load(policy_kwargs={"net_arch": [8], "features_extractor_class": NegatingExtractor}),
        load_normalized(),
        load_normalized(mean=1e-9),
        load_normalized(clip_obs=5),
        ope.load_policy(dqn),
    ]
    for dqn.exploration_rate in (0.05, 0.1):
        policies.append(ope.load_policy(dqn, deterministic=False))
    first, second = policies[:2]
    policies += [
        ope.MixturePolicy(*pair, weight) for pair in ((first, second), (second, first)) for weight in (0.1, 0.2)
    ]
    assert len({0, *map(get_policy_fingerprint, policies)}) == len(policies) + 1
    assert get_policy_fingerprint(load()) == get_policy_fingerprint(first)
    assert [policy.compute_fingerprint().requires_replay for policy in policies[4:6]] == [False, True]


def test_a_hook_or_a_replaced_method_changes_the_fingerprint():
    original, hooked, patched = (make_untrained_model(A2C) for _ in range(3))
    hooked.policy.action_net.register_forward_hook(lambda module, inputs, output: -output)
    patched.policy._predict = lambda observations, deterministic: torch.zeros(len(observations), dtype=torch.long)
    for model in (hooked, patched):
        fingerprint = ope.load_policy(model).compute_fingerprint()
        assert fingerprint.requires_replay and fingerprint.value != get_policy_fingerprint(ope.load_policy(original))


def test_the_critic_does_not_change_the_fingerprint():
    model = make_untrained_model(A2C)
    expected = get_policy_fingerprint(ope.load_policy(model))
    model.policy.value_net.bias.data += 1
    assert get_policy_fingerprint(ope.load_policy(model)) == expected


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 2**32), st.integers(0, 3))
def test_a_table_is_identified_by_its_probabilities(seed, state):
    table = np.random.default_rng(seed).dirichlet([1, 1, 1], size=4)
    policy = ope.TabularPolicy(table)
    assert get_policy_fingerprint(ope.TabularPolicy(policy.probs.tolist())) == get_policy_fingerprint(policy)
    table[state] = np.roll(table[state], 1)
    assert get_policy_fingerprint(ope.TabularPolicy(table)) != get_policy_fingerprint(policy)


def test_a_custom_policy_is_identified_as_an_object():
    policy = BernoulliPolicy()
    adapted = adapt_policy(policy)
    assert get_policy_fingerprint(policy) == get_policy_fingerprint(pickle.loads(pickle.dumps(adapted)))
    # Each temporary object is freed at once, so its id() is reused.
    assert len({get_policy_fingerprint(BernoulliPolicy()) for _ in range(20)}) == 20


def test_a_modified_controller_loses_all_of_its_episodes():
    controller = ThresholdController(0.0)
    actions = controller.compute_actions(POSITIONS[:, None]).astype(np.float32)
    data = make_dataset(adapt_policy(controller.compute_actions, action_space=UNIT_BOX), actions, UNIT_BOX)

    def count_own_episodes(owner):
        return find_own_episodes(adapt_policy(owner.compute_actions, action_space=UNIT_BOX), data).sum()

    assert (count_own_episodes(controller), count_own_episodes(ThresholdController(0.0))) == (19, 0)
    controller.threshold = 0.1  # changes the action of one episode
    assert count_own_episodes(controller) == 0


def test_a_stochastic_policy_is_confirmed_by_the_logged_probabilities():
    policy = BernoulliPolicy()
    data = make_dataset(policy, [1] * 20, spaces.Discrete(2), probs=0.25)
    assert find_own_episodes(policy, data).tolist() == [False] + [True] * 19
    assert not find_own_episodes(policy, replace(data, behavior=None)).any()
    policy.probability = 0.26
    assert not find_own_episodes(policy, data).any()


@pytest.mark.parametrize(("offset", "expected"), [(0.002, 19), (0.1, 0)])
def test_a_declared_policy_must_reproduce_the_actions_up_to_rounding(offset, expected):
    policy = adapt_policy(lambda observations: observations[:, 0] / 2, action_space=UNIT_BOX)
    data = replace(make_dataset(policy, POSITIONS / 2 + offset, UNIT_BOX), provenance=Provenance(declared_policy=True))
    assert find_own_episodes(policy, data).sum() == expected
