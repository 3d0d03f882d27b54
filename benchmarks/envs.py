"""Small environments for the situations that Gymnasium's own do not cover."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Pricing(gym.Env):
    """Sell a stock over 20 days at one of five prices; demand is Poisson, and discounts spoil later demand.

    The observation is (share of the stock left, the customers' reference price, the market's mood).
    """

    observation_space = spaces.Box(-5.0, 5.0, (3,))
    action_space = spaces.Discrete(5)
    PRICES = (0.4, 0.7, 1.0, 1.3, 1.6)
    STOCK = 80

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.stock, self.reference, self.mood = self.STOCK, 1.0, self.np_random.normal(0, 0.3)
        return self._observe(), {}

    def step(self, action: int) -> Step:
        price = self.PRICES[int(action)]
        demand = self.np_random.poisson(4 * np.exp(self.mood + 1.5 * (self.reference - price) - (price - 1)))
        sold = min(demand, self.stock)
        self.stock -= sold
        self.reference += 0.2 * (price - self.reference)
        self.mood = 0.8 * self.mood + self.np_random.normal(0, 0.18)
        return self._observe(), 0.1 * price * sold, self.stock == 0, False, {}

    def _observe(self) -> np.ndarray:
        return np.array([self.stock / self.STOCK, self.reference, self.mood], dtype=np.float32)


class HiddenTrust(gym.Env):
    """Four turns with a customer. Pushing pays at once and lowers a trust that is never shown; trust pays at the end.

    The observation is (turn, a visible appetite), so any Markov model credits the final reward to nothing.
    """

    observation_space = spaces.Box(-5.0, 5.0, (2,))
    action_space = spaces.Discrete(2)
    TURNS = 4

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.turn, self.trust = 0, 0.0
        return self._observe(), {}

    def step(self, action: int) -> Step:
        reward = 0.3 * self.appetite * action + self.np_random.normal(0, 0.1)
        self.trust += 0.5 - action
        self.turn += 1
        over = self.turn == self.TURNS
        return self._observe(), float(reward + over * self.trust), over, False, {}

    def _observe(self) -> np.ndarray:
        self.appetite = self.np_random.uniform(0, 2)
        return np.array([self.turn / self.TURNS, self.appetite], dtype=np.float32)


class Jackpot(gym.Env):
    """Walk along a line for 15 steps. Rewards are faint noise, but on the right one step in 200 pays 100."""

    observation_space = spaces.Box(-1.0, 1.0, (1,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-0.6, 0.6)
        return np.array([self.position], dtype=np.float32), {}

    def step(self, action: int) -> Step:
        self.position = np.clip(self.position + 0.2 * (action - 1) + self.np_random.normal(0, 0.03), -1, 1)
        probability = 0.005 * (self.position > 0.3)
        reward = 100.0 * (self.np_random.random() < probability) + self.np_random.normal(0, 0.1)
        # The truth is averaged from the mean reward; real draws would need millions of episodes for the same error.
        info = {"mean_reward": 100.0 * probability}
        return np.array([self.position], dtype=np.float32), float(reward), False, False, info


gym.register("Pricing-v0", Pricing, max_episode_steps=20)
gym.register("HiddenTrust-v0", HiddenTrust)
gym.register("Jackpot-v0", Jackpot, max_episode_steps=15)
