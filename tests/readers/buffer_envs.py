"""Small envs with predictable transitions, and functions that fill a replay buffer from them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv


class CounterEnv(gym.Env):
    """Observes (name, episode index, step index); the reward is the step index. Times out at ``limit``."""

    def __init__(self, name=0, limit=3, lengths=(), action_space=None):
        self.observation_space = spaces.Box(0, 1000, (3,), np.float32)
        self.action_space = action_space or spaces.Discrete(2)
        self.name, self.limit, self.lengths = name, limit, lengths
        self.episode, self.executed_actions = -1, []

    def get_observation(self):
        return np.array([self.name, self.episode, self.time], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return self.get_observation(), {}

    def step(self, action):
        self.time += 1
        self.executed_actions.append(np.copy(action))
        terminated = bool(self.lengths) and self.time == self.lengths[self.episode % len(self.lengths)]
        return self.get_observation(), float(self.time), terminated, self.time == self.limit, {}


class GoalCounterEnv(CounterEnv):
    def __init__(self, **options):
        super().__init__(**options)
        box = self.observation_space
        self.observation_space = spaces.Dict({"observation": box, "achieved_goal": box, "desired_goal": box})

    def get_observation(self):
        observation = super().get_observation()
        return {"observation": observation, "achieved_goal": observation + 1, "desired_goal": observation + 2}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.full(len(achieved_goal), -99.0)


class WanderingEnv(gym.Env):
    """Random observations from any space, and episodes of five steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        return self.observation_space.sample(), 1.0, False, self.time == 5, {}


def make_tiny_model(algorithm, env, policy="MlpPolicy", **options):
    """A small model. By default, an off-policy one never leaves its uniform warm-up."""
    defaults = {"policy_kwargs": {"net_arch": [8]}, "device": "cpu", "seed": 0}
    if issubclass(algorithm, OffPolicyAlgorithm):
        defaults |= {"learning_starts": 10**6, "train_freq": 1, "buffer_size": 1000}
    elif algorithm is PPO:
        defaults |= {"n_steps": 40, "batch_size": 40, "n_epochs": 1}
    return algorithm(policy, env, **(defaults | options))


def fill_buffer(envs, steps, algorithm=DQN, **options):
    """A model that took ``steps`` uniform actions in each env."""
    envs = envs if isinstance(envs, list) else [envs]
    model = make_tiny_model(algorithm, DummyVecEnv([lambda env=env: env for env in envs]), **options)
    return model.learn(steps * len(envs))
