"""Set-ups in which SB3 stores something else than the env produced."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_ope as ope
from sb3_ope.sb3_files.model_zip import SavedAttributes
from sb3_ope.sb3_files.monitor import MonitorHistory, check_monitor_returns
from tests.readers.buffer_envs import make_tiny_model


class CorridorEnv(gym.Env):
    """Moves ``step_size`` left or right within [0, 5] for six steps. The reward is the new position."""

    action_space = spaces.Discrete(2)

    def __init__(self, dtype=np.float32, step_size=1, reuse_array=False, goal=None):
        self.observation_space = spaces.Box(0, 5, (1,), dtype)
        self.position, self.step_size, self.reuse_array, self.goal = np.zeros(1, dtype), step_size, reuse_array, goal

    def get_observation(self):
        return self.position if self.reuse_array else self.position.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position[:], self.time = 0 if self.step_size else self.np_random.uniform(0, 5), 0
        return self.get_observation(), {}

    def step(self, action):
        distance = self.step_size or self.np_random.uniform(0, 0.1)
        self.position[:] = np.clip(float(self.position[0]) + distance * (2 * int(action) - 1), 0, 5)
        self.time += 1
        return self.get_observation(), float(self.position[0]), self.position[0] == self.goal, self.time == 6, {}


def make_vec_corridor(wrap=lambda env: env, n_envs=1, **options):
    return DummyVecEnv([lambda: wrap(Monitor(CorridorEnv(**options)))] * n_envs)


def read_buffer(env, policy="MlpPolicy", callback=None, **options):
    return ope.from_replay_buffer(make_tiny_model(DQN, env, policy).learn(300, callback).replay_buffer, **options)


def assert_known_transitions_are_real(data):
    positions = (data.observations["position"] if data.observations.dtype.names else data.observations)[:, 0]
    np.testing.assert_array_equal(positions[data.rows + 1][data.has_next], data.rewards[data.has_next])
    assert data.has_next[data.times < 3].mean() > 0.9


def wrap_in_dict(env):
    space = spaces.Dict({"position": env.observation_space, "constant": spaces.Discrete(2)})
    return gym.wrappers.TransformObservation(env, lambda position: {"position": position, "constant": 1}, space)


@pytest.mark.parametrize("step_size", [1, 0.3, None])
def test_the_final_observations_of_a_plain_buffer_are_kept(step_size):
    data = read_buffer(make_vec_corridor(wrap_in_dict, step_size=step_size), "MultiInputPolicy")
    assert data.has_next.all()
    assert_known_transitions_are_real(data)


def test_rounding_by_vecnormalize_is_undone():
    model = make_tiny_model(DQN, VecNormalize(make_vec_corridor())).learn(300)
    assert (model.replay_buffer.next_observations % 1).any()
    data = ope.from_replay_buffer(model.replay_buffer)
    assert data.has_next.all()
    assert_known_transitions_are_real(data)


@pytest.mark.parametrize(
    ("options", "clip_obs"),
    [({"dtype": np.int64}, 10), ({"dtype": np.uint8}, 10), ({}, 2), ({"step_size": None}, 1)],
    ids=str,
)
def test_final_observations_that_vecnormalize_cast_or_clipped_are_not_used(options, clip_obs):
    assert_known_transitions_are_real(read_buffer(VecNormalize(make_vec_corridor(**options), clip_obs=clip_obs)))


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("options", [{}, {"step_size": None}, {"goal": 2}], ids=str)
def test_final_observations_that_reset_overwrote_are_not_used(options, normalize):
    env = make_vec_corridor(wrap_in_dict, reuse_array=True, **options)
    data = read_buffer(VecNormalize(env, norm_obs_keys=["position"]) if normalize else env, "MultiInputPolicy")
    assert not data.segments["has_last"][data.is_whole].any()
    positions = data.observations["position"][data.rows + 1, 0]
    np.testing.assert_array_equal(positions[data.has_next], data.rewards[data.has_next])


@pytest.mark.parametrize("normalize", [False, True])
def test_episodes_that_an_eval_callback_spliced_are_split(normalize):
    env = make_vec_corridor(n_envs=2, step_size=None)
    env = VecNormalize(env) if normalize else env
    data = read_buffer(env, callback=EvalCallback(env, eval_freq=33, n_eval_episodes=2, verbose=0))
    assert set(data.lengths[data.is_whole]) == {6} and data.n_steps == 300 - 4 * 2 * 2
    assert np.abs(data.observations[data.rows + 1] - data.observations[data.rows]).max() <= 0.1


def test_spliced_episodes_that_may_have_terminated_are_refused():
    env = make_vec_corridor(goal=4)
    with pytest.raises(ope.InputError, match="EvalCallback on the training env"):
        read_buffer(env, callback=EvalCallback(env, eval_freq=33, n_eval_episodes=1, verbose=0))


def check_against_model(data, model):
    check_monitor_returns(data, MonitorHistory.from_attributes(lambda name: getattr(model, name, None)))


def check_against_checkpoint(data, path):
    check_monitor_returns(data, MonitorHistory.from_attributes(SavedAttributes(path).get), path)


@pytest.mark.parametrize("transform", [np.sign, lambda reward: reward / 10, lambda reward: 3 * reward - 1])
@pytest.mark.parametrize(("n_envs", "buffer_size"), [(1, 1000), (2, 200)])
def test_a_reward_wrapper_outside_monitor_is_refused(transform, n_envs, buffer_size, tmp_path):
    env = make_vec_corridor(lambda env: gym.wrappers.TransformReward(env, transform), n_envs)
    model = make_tiny_model(DQN, env, buffer_size=buffer_size)
    model.learn(304, CheckpointCallback(304 // n_envs, tmp_path, save_replay_buffer=True))
    with pytest.raises(ope.InputError, match="wrapper outside Monitor"):
        check_against_model(ope.from_replay_buffer(model.replay_buffer), model)
    with pytest.raises(ope.InputError, match="wrapper outside Monitor"):
        ope.load(tmp_path)
    check_against_model(ope.from_replay_buffer(model.replay_buffer, check_monitor=False), model)


@pytest.mark.parametrize("step_size", [1, None])
def test_own_and_other_runs_buffers_pass_the_monitor_check(step_size, tmp_path):
    """All runs save to one directory. Two share a seed and their warm-up, and one resumes training."""
    models = []
    for seed, learning_starts in [(0, 1000), (0, 100), (1, 1000)]:
        env = VecNormalize(make_vec_corridor(step_size=step_size))
        model = make_tiny_model(DQN, env, seed=seed, learning_starts=learning_starts, gradient_steps=0, buffer_size=250)
        models.append(model.learn(100).learn(200, reset_num_timesteps=False) if seed else model.learn(300))
        model.save(tmp_path / f"model_{len(models)}")
        model.save_replay_buffer(tmp_path / f"buffer_{len(models)}")
    for buffer_path in tmp_path.glob("*.pkl"):
        data = ope.load(buffer_path)
        for index, model in enumerate(models, 1):
            check_against_model(data, model)
            check_against_model(data.take(np.arange(len(data.segments)), max_length=5), model)
            check_against_checkpoint(data, tmp_path / f"model_{index}.zip")
