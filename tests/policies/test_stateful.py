"""State, masks and metadata through StatefulPolicy, and the validation of custom policies and functions."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN

import sb3_ope as ope
from sb3_ope.policies.adapt import adapt_policy
from sb3_ope.policies.compatibility import check_policy
from tests.policies.test_sb3 import BOX, DISCRETE, OBSERVATIONS, VECTOR, make_untrained_model
from tests.policies.test_sb3_context import LSTM_SETTINGS, randomize_weights
from tests.readers.buffer_envs import CounterEnv, fill_buffer

RNG = np.random.default_rng(0)


def make_bandit_dataset():
    """Action 1 pays 1 in state 1, and action 0 pays 1 in state 0."""
    episodes = [
        {"observations": [state, 0], "actions": [action], "rewards": [float(state == action)], "probs": [0.5]}
        for state in (0, 1)
        for action in (0, 1)
    ]
    return ope.from_episodes(episodes * 25)


def test_a_recurrent_state_can_be_indexed_by_row():
    model = randomize_weights(make_untrained_model(RecurrentPPO, action_space=BOX, **LSTM_SETTINGS))
    policy = ope.load_policy(model)
    mixture = ope.MixturePolicy(ope.load_policy(randomize_weights(model, seed=1)), policy, 1.0)
    randomize_weights(model)
    for candidate in (policy, mixture):
        state, expected_state = candidate.create_state(5), None
        for observations, kept_rows in zip(OBSERVATIONS.reshape(10, 5, 3), ([4, 0, 2], [2, 1], [0]), strict=False):
            observations, previous_state = observations[: len(state)], state.copy()
            expected, expected_state = model.predict(observations, expected_state, deterministic=True)
            distribution, next_state = candidate.compute_distribution(observations, state)
            np.testing.assert_allclose(distribution.actions, expected, atol=1e-6)
            np.testing.assert_array_equal(state, previous_state)
            state, expected_state = next_state[kept_rows], tuple(array[:, kept_rows] for array in expected_state)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=7), min_size=1, max_size=5))
def test_a_time_dependent_table_uses_the_table_of_each_step(state_sequences):
    table = np.random.default_rng(0).dirichlet([1, 1], size=(4, 3))
    episodes = [
        {"observations": states, "actions": [0] * (len(states) - 1), "rewards": [0] * (len(states) - 1)}
        for states in state_sequences
    ]
    data = ope.from_episodes(episodes, observation_space=spaces.Discrete(3), action_space=spaces.Discrete(2))
    expected = [table[min(step, 3), state] for states in state_sequences for step, state in enumerate(states[:-1])]
    policy = check_policy(ope.TabularPolicy(table), data)
    np.testing.assert_allclose(policy.compute_logged_distribution(data, data.rows).probs, expected)


@pytest.mark.parametrize("row_count", [1, 2, 7])
def test_a_custom_policy_with_the_wrong_row_count_is_rejected(row_count):
    class FixedRowsPolicy:
        def action_distribution(self, observations):
            return ope.Categorical(np.tile([0.9, 0.1], (row_count, 1)))

    for policy in (FixedRowsPolicy(), ope.MixturePolicy(ope.TabularPolicy(np.eye(2)), FixedRowsPolicy())):
        with pytest.raises(ope.InputError, match=rf"FixedRowsPolicy.action_distribution returned {row_count} row"):
            ope.evaluate(policy, make_bandit_dataset(), "trajectory_is")


def test_a_gaussian_takes_one_std_for_each_row_and_rejects_invalid_parameters():
    np.testing.assert_array_equal(ope.Gaussian([0, 0, 0], [1, 2, 3]).std, [[1], [2], [3]])
    with pytest.raises(ope.InputError, match=r"std has shape \(2, 1\)"):
        ope.Gaussian(np.zeros((3, 1)), np.ones((2, 1)))
    for build in (lambda: ope.Gaussian([np.nan], 1), lambda: ope.Deterministic([np.nan])):
        with pytest.raises(ope.InputError, match="NaN"):
            build()


def test_notes_stay_with_their_policy_and_dataset():
    model = fill_buffer(CounterEnv(), 30)
    data = ope.from_replay_buffer(model.replay_buffer)
    other = ope.load_policy(make_untrained_model(DQN, action_space=spaces.Discrete(2)))
    checked = check_policy(ope.MixturePolicy(ope.load_policy(model), other), data)
    (note,) = checked.metadata.notes
    assert note.startswith("The mixture's second policy (DQN): The policy's observation space has other bounds")
    assert other.notes == ()
    matching_data = ope.from_replay_buffer(make_untrained_model(DQN, VECTOR, spaces.Discrete(2)).learn(9).replay_buffer)
    assert check_policy(checked.second, matching_data).notes == ()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda batch: batch[:, 0] - batch[:, 1], OBSERVATIONS[:, 0] - OBSERVATIONS[:, 1]),
        (lambda observation: observation[0], OBSERVATIONS[:, 0]),
        (lambda observation: 1.0 if observation[2] > 0 else -9.0, np.where(OBSERVATIONS[:, 2] > 0, 1, -4)),
        (lambda observation: observation.max(), OBSERVATIONS.max(axis=1)),
        (lambda x: x[..., :1] / np.linalg.norm(x), OBSERVATIONS[:, 0] / np.linalg.norm(OBSERVATIONS, axis=1)),
        (lambda x: x[..., 0] / np.abs(x).max(), OBSERVATIONS[:, 0] / np.abs(OBSERVATIONS).max(axis=1)),
        (lambda _: 0.5, np.full(50, 0.5)),
    ],
)
@pytest.mark.parametrize("first_batch_size", [1, 3, 50])
def test_a_function_may_take_a_batch_or_one_observation(function, expected, first_batch_size):
    policy = adapt_policy(function, action_space=spaces.Box(-4, 4, (1,)))
    for size in (first_batch_size, 50):
        actions = policy.action_distribution(OBSERVATIONS[:size]).actions
        np.testing.assert_allclose(actions[:, 0], expected[:size], rtol=1e-6)


def test_a_function_is_a_target_for_discrete_and_joint_actions():
    assert ope.evaluate(lambda state: state, make_bandit_dataset(), "trajectory_is").value == pytest.approx(1)
    assert ope.evaluate(
        lambda state: 1 if state == 0 else 0, make_bandit_dataset(), "trajectory_is"
    ).value == pytest.approx(0)
    policy = adapt_policy(lambda batch: batch > 0, action_space=spaces.MultiBinary(3))
    np.testing.assert_array_equal(policy.action_distribution(OBSERVATIONS).sample(RNG), OBSERVATIONS > 0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: RNG.integers(3, size=len(batch)), "the same observation gave different actions"),
        (lambda batch: batch[:, :2], r"shape \(257, 2\), not \(257, 1\)"),
        (lambda batch: batch["speed"], "IndexError"),
        (lambda _: 3, r"action 3, which is not in Discrete\(3\)"),
        (lambda _: 0.5, "action 0.5"),
        (lambda _: None, "action nan"),
    ],
)
def test_an_invalid_function_is_rejected(function, message):
    with pytest.raises(ope.InputError, match=message):
        adapt_policy(function, action_space=DISCRETE).action_distribution(OBSERVATIONS)
