"""Reset seeds, autoreset, and resets that interrupt an episode."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import Autoreset, TimeLimit
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

import sb3_ope as ope
from sb3_ope.callbacks import RecordCallback, RecordEpisodes, collect
from sb3_ope.common.errors import EvaluationWarning
from sb3_ope.common.segments import Ending
from tests.callbacks.envs import (
    RECORDERS,
    RandomWalkEnv,
    UniformPolicy,
    assert_matches_env_history,
    assert_whole_episodes_are_real,
    make_small_model,
    make_stepping_model,
    make_walk_envs,
    make_worker_envs,
    record_training,
    record_with,
    requires_fork,
)


class FixedSeed(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=42)


def test_the_wrapper_stores_each_reset_seed_and_leaves_interrupted_episodes_open(tmp_path):
    env = RecordEpisodes(RandomWalkEnv(end_probability=0), tmp_path)
    for seed in (None, 7, None, 7, 0, 2**63 + 5):
        env.reset(seed=seed), env.step(0), env.step(0)
    env.close()
    segments = ope.load(tmp_path).segments
    assert segments["reset_seed"].tolist() == [-1, 7, -1, 7, 0, 5]
    assert segments[["length", "ending", "has_start"]].tolist() == [(2, Ending.OPEN, True)] * 6


@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_seed_that_an_inner_wrapper_passes_is_stored(tmp_path, recorder):
    data = record_with(recorder, FixedSeed(RandomWalkEnv(end_probability=0)), 3, tmp_path)
    assert data.segments["reset_seed"].tolist() == [42] * 3


@pytest.mark.parametrize("make_envs", [make_vec_env, pytest.param(make_worker_envs, marks=requires_fork)])
@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_vec_envs_seed_applies_to_the_first_episodes_only(tmp_path, make_envs, is_fixed):
    envs = make_envs(lambda: (FixedSeed if is_fixed else gym.Wrapper)(RandomWalkEnv(end_probability=0)), 2)
    model = make_small_model(DQN, envs, learning_starts=10**9, train_freq=1, seed=5)
    seeds = record_training(model, 72, tmp_path).segments["reset_seed"].tolist()
    assert seeds == ([42] * 12 if is_fixed else [5, 6] + [-1] * 10)
    envs.seed(20)
    seeds = collect(UniformPolicy(), envs, 4).segments["reset_seed"].tolist()
    assert seeds == ([42] * 4 if is_fixed else [20, 21, -1, -1])
    envs.close()


@requires_fork
def test_episodes_without_random_draws_are_not_taken_for_a_repeated_seed(tmp_path):
    class RareDrawEnv(RandomWalkEnv):
        def reset(self, *, seed=None, options=None):
            gym.Env.reset(self, seed=seed)
            return np.zeros(2, np.float32), {}

        def step(self, action):
            self.episodes.append(self.np_random.random() if not self.episodes else 0)
            return np.ones(2, np.float32), 0.0, True, False, {}

    envs = make_worker_envs(RareDrawEnv, 1)
    assert record_training(make_stepping_model(envs), 6, tmp_path).segments["reset_seed"].tolist() == [0] + [-1] * 5
    envs.close()


def test_a_further_learn_call_has_a_seed_only_if_the_env_was_seeded_again(tmp_path):
    model, callback = make_stepping_model(RandomWalkEnv(end_probability=0)), RecordCallback(tmp_path)
    model.learn(6, callback).learn(6, callback).set_random_seed(3)
    model.learn(6, callback).learn(6, RecordCallback(tmp_path))
    assert ope.load(tmp_path).segments["reset_seed"].tolist() == [0, -1, 3, -1]


class NextStepReset(gym.Wrapper):
    is_done = False

    def step(self, action):
        result = (self.env.reset()[0], 0.0, False, False, {}) if self.is_done else self.env.step(action)
        self.is_done = result[2] or result[3]
        return result


class SameStepReset(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info, observation = {"final_obs": observation}, self.env.reset()[0]
        return observation, reward, terminated, truncated, info


@pytest.mark.parametrize("wrap", [Autoreset, SameStepReset, lambda env: NextStepReset(TimeLimit(env, 6))])
def test_resets_inside_step_start_new_episodes(tmp_path, wrap):
    env = RecordEpisodes(wrap(RandomWalkEnv()), tmp_path)
    env.reset(seed=0)
    for _ in range(60):
        env.step(1)
    env.close()
    data = ope.load(tmp_path)
    assert_matches_env_history(data, [env.unwrapped.episodes])
    assert len(data) > 8 and data.notes == ()


def test_steps_after_an_end_with_no_visible_reset_are_reported(tmp_path):
    env = RecordEpisodes(NextStepReset(RandomWalkEnv(end_probability=0)), tmp_path)
    env.reset(seed=0)
    with pytest.warns(EvaluationWarning, match="no reset"):
        for _ in range(13):
            env.step(1)
    env.close()
    assert ope.load(tmp_path).segments[["length", "has_start"]].tolist() == [(6, True), (6, False)]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_wrapper_inside_a_gymnasium_vector_env(tmp_path, mode):
    envs = gym.vector.SyncVectorEnv([lambda: RecordEpisodes(RandomWalkEnv(), tmp_path)], autoreset_mode=mode)
    envs.reset(seed=0)
    for _ in range(40):
        envs.step([2])
    envs.close()
    assert_matches_env_history(ope.load(tmp_path), [envs.envs[0].unwrapped.episodes])


class VectorEnvAdapter(VecEnvWrapper):
    """As in the EnvPool and SuperSuit adapters, ``venv`` is not a VecEnv, and ``VecEnv.__init__`` never runs."""

    def __init__(self, venv):
        self.venv, self.num_envs, self.render_mode, self.class_attributes = venv, venv.num_envs, None, {}
        self.observation_space, self.action_space = venv.single_observation_space, venv.single_action_space

    def seed(self, seed=None):
        self.venv.reset(seed=seed)

    def reset(self):
        return self.venv.reset()[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, info = self.venv.step(self.actions)
        dones = terminated | truncated
        infos = [{"TimeLimit.truncated": flag} for flag in truncated & ~terminated]
        for index in np.flatnonzero(dones):
            infos[index]["terminal_observation"] = info.get("final_obs", observations)[index]
        return observations, rewards, dones, infos


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("recorder", ["callback", "collect"])
def test_adapters_around_gymnasium_vector_envs(tmp_path, mode, recorder):
    envs = gym.vector.SyncVectorEnv([RandomWalkEnv] * 2, autoreset_mode=mode)
    data = record_with(recorder, VectorEnvAdapter(envs), 10, tmp_path)
    histories = [[episode for episode in env.episodes if episode["rewards"]] for env in envs.envs]
    assert_matches_env_history(data, [history[:5] for history in histories] if recorder == "collect" else histories)
    assert data.notes == ()


@pytest.mark.parametrize("evaluator", ["EvalCallback", "evaluate_policy"])
@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
def test_evaluating_on_the_same_gymnasium_env_is_detected(tmp_path, evaluator):
    def evaluate(*_):
        if model.num_timesteps % 15 == 0:
            evaluate_policy(model, env, 1)
        return True

    env = RandomWalkEnv(end_probability=0)
    env = env if evaluator == "EvalCallback" else TimeLimit(env, 6)
    model = make_stepping_model(env)
    # eval_freq=12 resets the env between two episodes, where no step counter shows it.
    callback = EvalCallback(env, n_eval_episodes=1, eval_freq=12) if evaluator == "EvalCallback" else None
    with pytest.warns(EvaluationWarning, match="reset the training env"):
        model.learn(70, [callback or ConvertCallback(evaluate), RecordCallback(tmp_path)])
    data = ope.load(tmp_path)
    assert_whole_episodes_are_real(data, env.unwrapped.episodes)
    assert (data.observations[data.rows + 1, 0] - data.observations[data.rows, 0] == 1).all()
    assert data.n_steps == 70 - (5 if callback else 4)


def test_evaluating_on_another_env_is_no_reset(tmp_path):
    model = make_stepping_model(VecNormalize(make_vec_env(lambda: TimeLimit(RandomWalkEnv(), 6))))
    evaluation = EvalCallback(VecNormalize(make_walk_envs(n_envs=1)), n_eval_episodes=1, eval_freq=7)
    model.learn(40, [evaluation, RecordCallback(tmp_path)])
    assert (ope.load(tmp_path).n_steps, ope.load(tmp_path).notes) == (40, ())
