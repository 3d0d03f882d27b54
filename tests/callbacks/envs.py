"""Small envs that keep their own history of what happened, and small models for them."""

import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_ope import Categorical
from sb3_ope.callbacks import RecordCallback, RecordEpisodes, collect
from sb3_ope.common.segments import Ending, argsort_chronologically
from sb3_ope.data.pooling import read_dataset

DISCRETE = spaces.Discrete(3)
# In float32, low + (high - low) misses high in the second dimension.
BOX = spaces.Box(np.float32([0, -0.7]), np.float32([10, 0.1]))
LIMIT = 6
RECORDERS = ["callback", "wrapper", "collect"]
requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks, to start quickly")


class RandomWalkEnv(gym.Env):
    """Observes (100 + the step's number, noise). Ends at random, or at the time limit."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, action_space=DISCRETE, end_probability=0.15, noise=1.0):
        self.action_space, self.end_probability, self.noise = action_space, end_probability, noise
        self.spec = EnvSpec("Walk-v0", max_episode_steps=LIMIT)
        self.episodes = []

    def get_observation(self):
        return np.float32([100 + self.t * self.noise, self.noise * self.np_random.normal()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.episodes.append(
            {"observations": [self.get_observation()], "actions": [], "rewards": [], "ending": Ending.OPEN}
        )
        return self.episodes[-1]["observations"][0], {}

    def step(self, action):
        self.t += 1
        episode, terminated, truncated = (
            self.episodes[-1],
            self.np_random.random() < self.end_probability,
            self.t == LIMIT,
        )
        episode["observations"].append(self.get_observation())
        episode["actions"].append(np.copy(action))
        episode["rewards"].append(float(np.sum(action)) + self.t)
        episode["ending"] = Ending.TERMINATED if terminated else Ending.TRUNCATED if truncated else Ending.OPEN
        return episode["observations"][-1], episode["rewards"][-1], terminated, truncated, {}


class LivesWrapper(gym.Wrapper):
    """Ends an episode at every second step without resetting the inner env, as EpisodicLifeEnv does."""

    is_game_over = True

    def reset(self, **options):
        return self.env.reset(**options) if self.is_game_over else (self.observation, {})

    def step(self, action):
        self.observation, reward, terminated, truncated, info = self.env.step(action)
        self.is_game_over = terminated or truncated
        return self.observation, reward, self.is_game_over or self.unwrapped.t % 2 == 0, False, info


class UniformPolicy:
    def __init__(self, action_count=3):
        self.action_count = action_count

    def action_distribution(self, observations):
        return Categorical(np.full((len(observations), self.action_count), 1 / self.action_count))


def make_walk_envs(action_space=DISCRETE, n_envs=2, **options):
    return make_vec_env(lambda: RandomWalkEnv(action_space, **options), n_envs, seed=0)


def make_worker_envs(make_env, n_envs=2, **options):
    options |= {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # fork in a process with threads
        return make_vec_env(make_env, n_envs, seed=0, **options)


def make_small_model(algorithm, env, policy="MlpPolicy", **options):
    defaults = {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}
    if not issubclass(algorithm, OnPolicyAlgorithm):
        defaults |= {"learning_starts": 20, "buffer_size": 500, "batch_size": 8, "train_freq": 8}
    else:
        defaults |= {"n_steps": 16} | ({} if algorithm.__name__ == "A2C" else {"batch_size": 16})
        defaults |= {"n_epochs": 1} if "PPO" in algorithm.__name__ else {}
    return algorithm(policy, env, **defaults | options)


def make_stepping_model(env):
    """A model that takes uniform actions and never trains."""
    return make_small_model(DQN, env, learning_starts=10**9, train_freq=1)


def make_unsaturated_model(algorithm, space):
    """An untrained model whose distribution is not saturated by the observations' offset of 100."""
    model = make_small_model(algorithm, RandomWalkEnv(space))
    model.exploration_rate = 0.3 if algorithm is DQN else None
    for weight in model.policy.parameters():
        weight.data *= 0.2
    return model


def run_loop(env, choose_action, step_count):
    observation, _ = env.reset(seed=0)
    for _ in range(step_count):
        observation, _, terminated, truncated, _ = env.step(choose_action(observation))
        if terminated or truncated:
            observation, _ = env.reset()
    env.close()
    assert env.error is None


def record_with(recorder, env, episode_count, directory, **options):
    """Uniform discrete actions, recorded by one of RECORDERS. The callback takes LIMIT steps for each episode."""
    if recorder == "callback":
        return record_training(make_stepping_model(env), LIMIT * episode_count, directory, **options)
    if recorder == "collect":
        return collect(UniformPolicy(env.action_space.n), env, episode_count, seed=0, **options)
    env, rng = RecordEpisodes(env, directory, **options), np.random.default_rng(0)
    for index in range(episode_count):
        env.reset(seed=None if index else 0)
        while not any(env.step(rng.integers(env.action_space.n))[2:4]):
            pass
    env.close()
    assert env.error is None
    return read_dataset(directory)


def record_training(model, steps, directory, **options):
    callback = RecordCallback(directory, **options)
    model.learn(steps, callback=callback)
    assert callback.error is None
    return read_dataset(directory)


def split_episodes(data, env=0):
    return [
        data.take(np.array([index]))
        for index in argsort_chronologically(data.segments)
        if data.segments["env"][index] == env
    ]


def assert_is_episode(actual, expected):
    np.testing.assert_allclose(actual.observations, expected["observations"], rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(actual.actions, expected["actions"], atol=1e-6)
    np.testing.assert_allclose(actual.rewards, expected["rewards"], rtol=1e-6)
    assert (actual.segments["ending"][0], actual.segments["has_start"][0]) == (expected["ending"], True)


def assert_matches_env_history(data, histories):
    for env, history in enumerate(histories):
        for actual, expected in zip(
            split_episodes(data, env), [episode for episode in history if episode["rewards"]], strict=True
        ):
            assert_is_episode(actual, expected)


def assert_whole_episodes_are_real(data, history):
    by_start = {episode["observations"][0].tobytes(): episode for episode in history}
    whole = [episode for episode in split_episodes(data) if len(episode)]
    assert whole
    for episode in whole:
        assert_is_episode(episode, by_start[episode.observations[0].tobytes()])
