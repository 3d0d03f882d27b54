"""Envs and wrappers that hide or change rewards, episodes or final observations."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformObservation, TransformReward
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecCheckNan,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

import sb3_ope as ope
from sb3_ope.callbacks import FinalMask, RecordEpisodes, collect
from sb3_ope.callbacks.env_access import monitor
from sb3_ope.callbacks.recording import step_buffer
from tests.callbacks.envs import (
    BOX,
    DISCRETE,
    RECORDERS,
    LivesWrapper,
    RandomWalkEnv,
    assert_matches_env_history,
    make_small_model,
    make_stepping_model,
    make_walk_envs,
    make_worker_envs,
    record_training,
    record_with,
    requires_fork,
    run_loop,
)

VEC_ENV_FACTORIES = [make_vec_env, pytest.param(make_worker_envs, marks=requires_fork)]


def clip_rewards(env):
    return TransformReward(env, lambda reward: min(reward, 2))


class FrameSkip(gym.Wrapper):
    """Two steps for each action, and the sign of their reward."""

    def step(self, action):
        self.env.step(action)
        observation, reward, *flags_and_info = self.env.step(action)
        return observation, np.sign(reward), *flags_and_info


class ScaledVecRewards(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        result = self.venv.step_wait()
        result[1][:] /= 10
        return result


@pytest.mark.parametrize("recorder", RECORDERS)
def test_rewards_are_monitors_under_a_reward_wrapper(tmp_path, recorder):
    env = clip_rewards(Monitor(RandomWalkEnv()))
    data = record_with(recorder, DummyVecEnv([lambda: env]) if recorder == "callback" else env, 5, tmp_path)
    assert_matches_env_history(data, [env.unwrapped.episodes])
    assert len(data.notes) == 1 and "has Monitor's rewards" in data.notes[0]


@pytest.mark.parametrize("make_envs", VEC_ENV_FACTORIES)
@pytest.mark.parametrize("wrapper", [clip_rewards, FrameSkip, LivesWrapper, gym.Wrapper])
def test_returns_are_those_that_evaluate_policy_reports(tmp_path, make_envs, wrapper):
    envs = make_envs(lambda: RandomWalkEnv(end_probability=0), 2, wrapper_class=wrapper)
    data = record_training(make_stepping_model(VecNormalize(envs)), 50, tmp_path)
    for index, expected in enumerate(envs.env_method("get_episode_rewards")):
        assert data.returns()[data.segments["env"][data.is_whole] == index].tolist() == expected
    if wrapper is not FrameSkip:
        np.testing.assert_array_equal(data.rewards, data.actions + data.times + 1)
    assert bool(data.notes) == (wrapper is not gym.Wrapper)
    envs.close()


@requires_fork
def test_a_reward_that_first_changes_after_the_queries_stopped_keeps_the_return(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "_MAX_AGREEING_QUERIES", 0)
    envs = make_worker_envs(lambda: RandomWalkEnv(end_probability=0), 1, wrapper_class=clip_rewards)
    data = record_training(make_stepping_model(envs), 18, tmp_path)
    assert data.returns().tolist() == envs.env_method("get_episode_rewards")[0]
    np.testing.assert_array_equal(data.rewards[6:], (data.actions + data.times + 1)[6:])
    envs.close()


@pytest.mark.parametrize("recorder", RECORDERS)
def test_the_lives_of_an_atari_game_form_one_episode(tmp_path, recorder):
    game = RandomWalkEnv(end_probability=0)
    game.ale = SimpleNamespace(lives=lambda: 2 if game.t < 3 else 1)
    monitored = Monitor(game)
    env = EpisodicLifeEnv(monitored)  # its reset after the lost life hides a step
    data = record_with(recorder, DummyVecEnv([lambda: env]) if recorder == "callback" else env, 4, tmp_path)
    assert data.returns().tolist() == monitored.get_episode_rewards() and set(data.lengths[data.is_whole]) == {5}


def test_action_repeat_in_a_vec_env_wrapper_is_no_reset(tmp_path):
    class RepeatedVecSteps(ScaledVecRewards):
        def step_wait(self):
            self.venv.step_wait()
            return self.venv.step_wait()

    envs = RepeatedVecSteps(make_vec_env(lambda: TimeLimit(RandomWalkEnv(end_probability=0), 6)))
    data = record_training(make_stepping_model(envs), 9, tmp_path)
    assert data.returns().tolist() == envs.env_method("get_episode_rewards")[0] and data.n_steps == 9


def test_a_time_limit_outside_monitor_ends_episodes(tmp_path):
    envs = make_vec_env(lambda: RandomWalkEnv(end_probability=0), wrapper_class=lambda env: TimeLimit(env, 4))
    data = record_training(make_stepping_model(envs), 12, tmp_path)
    assert (data.lengths.tolist(), data.horizon, data.notes) == ([4] * 3, 4, ())


@pytest.mark.parametrize("make_inner", [make_walk_envs, lambda: VecMonitor(DummyVecEnv([RandomWalkEnv]))])
def test_rewards_are_monitors_under_a_vec_env_wrapper(tmp_path, make_inner):
    envs = VecNormalize(ScaledVecRewards(make_inner()))
    data = record_training(make_stepping_model(envs), 30, tmp_path)
    assert_matches_env_history(data, envs.get_attr("episodes"))


@pytest.mark.parametrize("recorder", ["wrapper", "collect"])
@pytest.mark.parametrize("value", [7, "first", {"r": "x", "l": None}, np.arange(3)], ids=str)
def test_info_episode_can_hold_anything(tmp_path, recorder, value):
    class EpisodeLabel(gym.Wrapper):
        def step(self, action):
            *result, info = self.env.step(action)
            return *result, info | {"episode": value}

    env = EpisodeLabel(Monitor(RandomWalkEnv()))
    data = record_with(recorder, env, 3, tmp_path)
    assert_matches_env_history(data, [env.unwrapped.episodes])
    assert data.notes == ()


class CorridorEnv(gym.Env):
    """Returns one array from every call. The reward is the new position, so always moving right returns 65."""

    observation_space, action_space = spaces.Box(0, 5, (1,)), spaces.Discrete(2)

    def __init__(self, is_reused=True):
        self.position, self.is_reused = np.zeros(1, np.float32), is_reused

    def reset(self, *, seed=None, options=None):
        self.position[:] = 0
        return self.position if self.is_reused else self.position.copy(), {}

    def step(self, action):
        self.position[:] = np.clip(self.position + 2 * action - 1, 0, 5)
        return self.position if self.is_reused else self.position.copy(), float(self.position[0]), False, False, {}


def make_corridor(is_dict=False, is_reused=True):
    env = TimeLimit(CorridorEnv(is_reused), 15)
    space = spaces.Dict(position=env.observation_space, noise=spaces.Box(0, 1))
    return (
        TransformObservation(env, lambda x: {"position": x, "noise": space["noise"].sample()}, space)
        if is_dict
        else env
    )


def assert_no_wrong_next_position(data):
    positions = data.observations["position"] if data.observations.dtype.names else data.observations
    np.testing.assert_array_equal(positions[data.rows + 1, -1][data.has_next], data.rewards[data.has_next])


@pytest.mark.parametrize("make_envs", VEC_ENV_FACTORIES)
@pytest.mark.parametrize("wrap", [lambda envs: envs, VecNormalize, lambda envs: VecFrameStack(VecNormalize(envs), 2)])
@pytest.mark.parametrize("is_dict", [False, True])
def test_final_observations_that_reset_overwrote_are_stored_as_missing(tmp_path, make_envs, wrap, is_dict):
    envs = wrap(make_envs(lambda: make_corridor(is_dict), 1))
    model = make_small_model(PPO, envs, "MultiInputPolicy" if is_dict else "MlpPolicy", n_steps=160, batch_size=160)
    data = record_training(model, 160, tmp_path)
    assert_no_wrong_next_position(data)
    assert data.n_steps == 160 and "reuses one observation array" in data.notes[0]
    envs.close()


def test_the_estimate_from_an_env_that_reuses_its_array(tmp_path):
    data = record_training(make_stepping_model(make_corridor()), 1500, tmp_path)
    estimate = ope.evaluate(lambda observations: np.ones(len(observations), int), data, estimator="model")
    assert estimate.value == pytest.approx(65, abs=0.01)


@pytest.mark.parametrize(
    ("recorder", "make_env"),
    [
        ("wrapper", make_corridor),
        ("collect", make_corridor),
        ("callback", lambda: FinalMask(make_corridor())),
        ("callback", lambda: make_corridor(is_reused=False)),
    ],
)
def test_real_final_observations_are_kept_even_in_the_start_state(tmp_path, recorder, make_env):
    data = record_with(recorder, make_env(), 60, tmp_path)
    assert_no_wrong_next_position(data)
    assert data.has_next.all() and data.notes == () and (data.rewards[data.times == 14] == 0).any()


def test_final_observations_are_exact_beneath_other_wrappers_and_clipping(tmp_path):
    envs = VecNormalize(VecCheckNan(make_walk_envs()), clip_obs=0.1)
    data = record_training(make_stepping_model(envs), 40, tmp_path / "episodes")
    expected = {row.tobytes() for env in envs.get_attr("episodes") for item in env for row in item["observations"]}
    assert {row.tobytes() for row in data.observations} <= expected and data.notes == ()
    envs.save(tmp_path / "statistics.pkl")


def test_nonfinite_episodes_set_the_flag_even_if_no_later_step_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(step_buffer, "_MAX_STEPS", 6)
    env = RandomWalkEnv(end_probability=0)
    data = record_with("wrapper", TransformReward(env, lambda r: np.nan if len(env.episodes) == 2 else r), 2, tmp_path)
    assert len(data) == 1 and data.provenance.dropped_nonfinite_episodes


@pytest.mark.parametrize(("algorithm", "space"), [(PPO, DISCRETE), (DQN, DISCRETE), (SAC, BOX)], ids=str)
def test_a_compiled_policy_has_the_same_probabilities(tmp_path, algorithm, space):
    expected = record_training(make_small_model(algorithm, make_walk_envs(space)), 32, tmp_path / "plain")
    model = make_small_model(algorithm, make_walk_envs(space))
    model.policy = torch.compile(model.policy, backend="eager")
    data = record_training(model, 32, tmp_path / "compiled")
    np.testing.assert_allclose(data.behavior.log_probs, expected.behavior.log_probs, rtol=1e-5)


class SpacesEnv(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space, self.actions = observation_space, action_space, []
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        self.actions.append(np.copy(action))
        return self.observation_space.sample(), 0.0, len(self.actions) % 4 == 0, False, {}


MATRIX = spaces.Box(-1, 2, (2, 3))
NOISE = {"action_noise": NormalActionNoise(np.zeros((2, 3)), np.ones((2, 3))), "learning_starts": 8}


@pytest.mark.parametrize(
    ("algorithm", "observation_space", "action_space", "options"),
    [
        (A2C, spaces.Discrete(4, dtype=np.int32), spaces.Discrete(2, dtype=np.int32), {}),
        (DQN, spaces.MultiDiscrete([2, 3]), spaces.Discrete(3, dtype=np.uint8), {"learning_starts": 8}),
        (A2C, spaces.MultiBinary([2, 2]), spaces.MultiDiscrete([2], dtype=np.int32), {}),
        (A2C, spaces.Box(0, 1, (3,), bool), spaces.MultiBinary(2), {}),
        (A2C, spaces.Box(-1, 1, (2, 2), np.float64), MATRIX, {}),
        (A2C, spaces.Box(0, 255, (36, 37, 3), np.uint8), spaces.Box(-1, 1, (1,), np.float64), {}),
        (A2C, spaces.Dict(b=spaces.Discrete(3), a=spaces.MultiBinary(2)), spaces.Discrete(1), {}),
        (SAC, spaces.Box(-3, 3, (1,), np.int16), MATRIX, {"learning_starts": 8}),
        (TD3, spaces.Box(-1, 1, (2,), np.float16), MATRIX, NOISE),
    ],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_each_recorder_takes_the_spaces_that_sb3_takes(tmp_path, algorithm, observation_space, action_space, options):
    env = SpacesEnv(observation_space, action_space)
    policy_name = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
    model = make_small_model(algorithm, env, policy_name, **options)
    datasets = [record_training(model, 16, tmp_path / "training")]
    model.save(tmp_path / "model.zip")
    is_deterministic = algorithm is TD3
    datasets.append(collect(tmp_path / "model.zip", env, 2, deterministic=is_deterministic))
    recorded_env = RecordEpisodes(env, tmp_path / "loop", model, deterministic=is_deterministic)
    run_loop(recorded_env, lambda observation: model.predict(observation, deterministic=is_deterministic)[0], 8)
    datasets.append(ope.load(tmp_path / "loop"))
    np.testing.assert_allclose(np.concatenate([data.actions for data in datasets]), env.actions, atol=1e-6)
    assert all(data.behavior is not None or data.segments["policy_fingerprint"].all() for data in datasets)
