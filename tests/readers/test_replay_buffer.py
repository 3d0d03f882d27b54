import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import SAC, TD3, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_ope as ope
from sb3_ope.common.segments import Ending
from tests.readers.buffer_envs import CounterEnv, GoalCounterEnv, fill_buffer, make_tiny_model

OPEN, TERMINATED, TRUNCATED, UNKNOWN = Ending


def summarize_segments(data):
    return data.segments[["length", "ending", "has_start"]].tolist()


@given(
    endings=st.lists(
        st.lists(st.sampled_from([OPEN, OPEN, TERMINATED]), min_size=20, max_size=20), min_size=1, max_size=3
    ),
    steps=st.integers(1, 20),
    capacity=st.integers(1, 24),
)
def test_the_circular_buffer_gives_the_last_steps_of_each_env(endings, steps, capacity):
    n_envs = len(endings)
    box = spaces.Box(0, 1000, (2,), np.float32)
    buffer = ReplayBuffer(capacity * n_envs, box, spaces.Discrete(20), "cpu", n_envs)
    for t in range(steps):
        done = np.array([row[t] != OPEN for row in endings])
        observation = np.array([[env, t] for env in range(n_envs)])
        next_observation = np.array([[env, t + 1 + 500 * done[env]] for env in range(n_envs)])
        buffer.add(observation, next_observation, np.full(n_envs, t), 100 * np.arange(n_envs) + t, done, [{}] * n_envs)

    expected, oldest = [], max(steps - capacity, 0)
    for env, row in enumerate(endings):
        first = oldest
        for t in range(oldest, steps):
            if row[t] != OPEN or t == steps - 1:
                observations = [[env, k] for k in range(first, t + 1)] + [[env, t + 1 + 500 * (row[t] != OPEN)]]
                has_start = first > oldest or steps < capacity
                expected.append((first - oldest, env, row[t], has_start, observations, list(range(first, t + 1))))
                first = t + 1
    expected.sort()

    data = ope.from_replay_buffer(buffer)
    assert data.segments[["clock", "env", "ending", "has_start"]].tolist() == [row[:4] for row in expected]
    assert data.observations.tolist() == [observation for row in expected for observation in row[4]]
    assert data.actions.tolist() == [t for row in expected for t in row[5]]
    assert data.rewards.tolist() == [100 * row[1] + t for row in expected for t in row[5]]


def test_endings_are_distinguished_and_both_flags_mean_terminated():
    data = ope.from_replay_buffer(fill_buffer(CounterEnv(lengths=(2, 9, 3)), 9).replay_buffer, horizon=3)
    assert summarize_segments(data) == [
        (2, TERMINATED, True),
        (3, TRUNCATED, True),
        (3, TERMINATED, True),
        (1, OPEN, True),
    ]
    assert data.returns().tolist() == [3, 6, 6]
    assert data.observations[:, 2].tolist() == [0, 1, 2, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    assert data.horizon == 3
    assert data.behavior is None
    assert data.segments["learning"].all()
    assert not data.segments["shared_coin"].any()


def test_returns_of_parallel_envs_equal_the_monitors():
    envs = [gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1")) for _ in range(3)]
    data = ope.from_replay_buffer(fill_buffer(envs, 150).replay_buffer)
    for index, env in enumerate(envs):
        assert data.returns()[data.segments["env"][data.is_whole] == index].tolist() == list(env.return_queue)
    assert data.segments["shared_coin"].all()
    assert data.horizon is None


def test_a_second_learn_interrupts_an_episode_unless_it_resumes():
    model = fill_buffer(CounterEnv(limit=4), 6)
    model.learn(5).learn(3, reset_num_timesteps=False)
    data = ope.from_replay_buffer(model.replay_buffer)
    assert summarize_segments(data) == [
        (4, TRUNCATED, True),
        (2, OPEN, True),
        (4, TRUNCATED, True),
        (4, TRUNCATED, True),
    ]
    assert (len(data), data.n_steps) == (3, 14)


class StationaryEnv(CounterEnv):
    def get_observation(self):
        return np.zeros(3, np.float32)


def test_a_discontinuity_in_one_env_splits_all_envs():
    model = fill_buffer([CounterEnv(limit=9), StationaryEnv(limit=9)], 2).learn(6)
    assert (
        summarize_segments(ope.from_replay_buffer(model.replay_buffer)) == [(2, OPEN, True)] * 2 + [(3, OPEN, True)] * 2
    )


def test_a_reset_without_discontinuity_is_found_from_the_late_timeout():
    model = fill_buffer(StationaryEnv(limit=4), 10).learn(4)
    assert [length for length, *_ in summarize_segments(ope.from_replay_buffer(model.replay_buffer))] == [4, 4, 2, 4]


def test_steps_that_resume_in_mid_episode_have_no_start(tmp_path):
    model = fill_buffer(CounterEnv(limit=4), 9)
    model.save_replay_buffer(tmp_path / "older")
    model.learn(5, reset_num_timesteps=False)
    model.load_replay_buffer(tmp_path / "older")
    data = ope.from_replay_buffer(model.learn(2, reset_num_timesteps=False).replay_buffer)
    assert summarize_segments(data)[2:] == [(1, OPEN, True), (2, TRUNCATED, False)]


def test_endings_are_unknown_without_timeout_handling():
    model = fill_buffer(CounterEnv(), 6, replay_buffer_kwargs={"handle_timeout_termination": False})
    data = ope.from_replay_buffer(model.replay_buffer)
    assert summarize_segments(data) == [(3, UNKNOWN, True)] * 2
    assert "handle_timeout_termination" in data.notes[0]


def test_a_memory_optimized_buffer_never_gives_the_reset_observation_as_a_next_observation():
    options = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    buffer = fill_buffer(CounterEnv(), 10, buffer_size=8, **options).replay_buffer
    assert buffer.observations[3, 0].tolist() == [0, 1, 0]  # the reset overwrote the final observation
    data = ope.from_replay_buffer(buffer)
    assert summarize_segments(data) == [(3, UNKNOWN, False), (3, UNKNOWN, True), (1, OPEN, True)]
    assert data.observations[data.rows, 1:].tolist() == [[episode, t] for episode in (1, 2, 3) for t in range(3)][:7]
    assert data.has_next.tolist() == [True, True, False] * 2 + [True]
    changes = data.observations[data.rows + 1] - data.observations[data.rows]
    assert changes[data.has_next].tolist() == [[0, 0, 1]] * 5


def test_actions_are_unscaled_to_those_that_the_env_received():
    env = CounterEnv(action_space=spaces.Box(0, 10, (1,), np.float32))
    buffer = fill_buffer(env, 9, SAC).replay_buffer
    buffer.actions[0] = 0.5
    data = ope.from_replay_buffer(buffer)
    assert data.actions[0] == 7.5
    np.testing.assert_array_equal(data.actions[1:], env.executed_actions[1:])


def test_clipped_actions_lie_exactly_on_their_bounds():
    space = spaces.Box(np.float32([-0.3, 0.1]), np.float32([0.9, 0.7]))
    noise = NormalActionNoise(np.array([-9.0, 9.0]), np.full(2, 0.1))
    data = ope.from_replay_buffer(fill_buffer(CounterEnv(action_space=space), 3, TD3, action_noise=noise).replay_buffer)
    np.testing.assert_array_equal(data.actions, [[space.low[0], space.high[1]]] * 3)


def test_observations_and_rewards_stay_raw_under_vecnormalize():
    model = make_tiny_model(SAC, VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))).learn(20)
    data = ope.from_replay_buffer(model.replay_buffer)
    cos, sin, speed = data.observations[:-1].T
    costs = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * data.actions[:, 0] ** 2
    np.testing.assert_allclose(data.rewards, -costs, rtol=1e-4)


def test_an_n_step_buffer_gives_one_step_rewards(tmp_path):
    fill_buffer(CounterEnv(), 6, n_steps=3).save_replay_buffer(tmp_path / "buffer")
    assert ope.load(tmp_path / "buffer").rewards.tolist() == [1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize("buffer_class", [None, HerReplayBuffer])
def test_dict_and_her_buffers_give_the_real_goals_and_rewards(buffer_class, tmp_path):
    model = fill_buffer(GoalCounterEnv(), 7, policy="MultiInputPolicy", replay_buffer_class=buffer_class, buffer_size=5)
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    for data in (ope.from_replay_buffer(model.replay_buffer), ope.load(tmp_path / "buffer.pkl")):
        assert summarize_segments(data) == [(1, TRUNCATED, False), (3, TRUNCATED, True), (1, OPEN, True)]
        assert data.observations["desired_goal"][:, 2].tolist() == [4, 5, 2, 3, 4, 5, 2, 3]
        assert data.rewards.tolist() == [3, 1, 2, 3, 1]
        assert data.observation_space == model.observation_space


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_an_episode_interrupted_by_loading_a_her_buffer_is_not_whole(tmp_path):
    model = fill_buffer(GoalCounterEnv(), 8, policy="MultiInputPolicy", replay_buffer_class=HerReplayBuffer)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.timeouts[7] == 1
    assert summarize_segments(ope.from_replay_buffer(model.replay_buffer))[-1] == (2, OPEN, True)


def test_the_dataset_is_a_copy():
    model = fill_buffer(CounterEnv(), 3, buffer_size=3)
    data = ope.from_replay_buffer(model.replay_buffer)
    model.learn(3)
    assert data.observations[:, 1].tolist() == [0] * 4


def test_a_buffer_with_its_own_add_is_noted():
    class DoublingBuffer(ReplayBuffer):
        def add(self, obs, next_obs, action, reward, done, infos):
            super().add(obs, next_obs, action, 2 * reward, done, infos)

    data = ope.from_replay_buffer(fill_buffer(CounterEnv(), 3, replay_buffer_class=DoublingBuffer).replay_buffer)
    assert "DoublingBuffer has its own add()" in data.notes[0]


def fill_manually(action_space, observations, action):
    buffer = ReplayBuffer(20, spaces.Box(0, 99, (1,)), action_space, "cpu")
    for value in observations:
        buffer.add(np.array([value]), np.array([value + 1]), np.array([action]), 0, False, [{}])
    return buffer


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (None, "NoneType is not a replay buffer"),
        (RolloutBuffer(2, spaces.Discrete(2), spaces.Discrete(2), "cpu"), "RecordCallback"),
        (fill_manually(spaces.Discrete(2), [], 0), "empty"),
        (fill_manually(spaces.Discrete(2), [5, 2, 9, 4, 7], 0), "holds no episodes"),
        (fill_manually(spaces.Box(0, 10, (1,)), [1, 2], 7.5), "scale_action"),
        (fill_manually(spaces.Box(0, 10, (1,), np.int64), [1, 2], 0), "float Box"),
    ],
)
def test_unusable_buffers_are_refused(buffer, message):
    with pytest.raises(ope.InputError, match=message):
        ope.from_replay_buffer(buffer)
