"""Short envs whose values are known in closed form."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import sb3_ope as ope


class DosingEnv(gym.Env):
    """Two steps with a continuous action in [0, 1]. A constant action a succeeds with probability a, and costs a / 2.

    The last step pays 1 for a success. Each step's cost is uniform on [0, a / 2].
    """

    observation_space, action_space = spaces.Box(0, 1, (1,), np.float32), spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, error=None, error_step=None):
        self.error, self.error_step, self.total_steps = error, error_step, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_index = 0
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self.step_index, self.total_steps = self.step_index + 1, self.total_steps + 1
        if self.total_steps == self.error_step:
            raise self.error
        is_last = self.step_index == 2
        is_success = is_last and self.np_random.random() < action[0]
        info = {"cost": self.np_random.uniform(0, action[0] / 2), "is_success": is_success}
        return self.np_random.random(1, np.float32), float(is_success), is_last, False, info


class ConstantPolicy:
    def __init__(self, action):
        self.action = action

    def action_distribution(self, observations):
        return ope.Deterministic(np.full((len(observations), 1), self.action, np.float32))


def make_bandit_episodes(rng, count, success_rates=(0.2, 0.8), cost_rates=(0.1, 0.5)):
    """One uniformly random action each. The reward and the cost are 0 or 1."""
    actions = rng.integers(2, size=count)
    rewards, costs = (1.0 * (rng.random(count) < np.take(rates, actions)) for rates in (success_rates, cost_rates))
    return [
        {
            "observations": [0, 0],
            "actions": [action],
            "rewards": [reward],
            "probs": [[0.5, 0.5]],
            "signals": {"cost": [cost], "is_success": [reward]},
        }
        for action, reward, cost in zip(actions, rewards, costs, strict=True)
    ]
