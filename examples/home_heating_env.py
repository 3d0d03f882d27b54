"""A day of home heating in 96 quarter-hour steps, with noisy sensors, exogenous prices and weather, and hidden state.

The action in [-1, 1] sets the heater to 0 to 4 kW. The reward is minus the electricity bill and a comfort penalty.
``info["cost"]`` is the distance from the comfort band in degrees. ``info["is_success"]``, on the last step, is true
if at most four steps were outside the band. Importing this module registers ``HomeHeating-v0``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

HORIZON = 96
COMFORT_BAND = (19.5, 23.5)
MAX_VIOLATION_STEPS = 4
OBSERVATION_NAMES = ("indoor_c", "outdoor_c", "price", "time_sin", "time_cos")
OBSERVATION_SPACE = spaces.Box(-np.inf, np.inf, (len(OBSERVATION_NAMES),), np.float32)
ACTION_SPACE = spaces.Box(-1.0, 1.0, (1,), np.float32)


class HomeBatch:
    """Independent homes that step together. The wall temperature and the day's weather and peak price are hidden."""

    def __init__(self, home_count: int, rng: np.random.Generator) -> None:
        self.rng, self.step_index = rng, 0
        self.indoor_c = rng.normal(20.5, 0.7, home_count)
        self.wall_c = self.indoor_c + rng.normal(-1.0, 1.0, home_count)
        self.daily_mean_c = rng.normal(4.0, 3.0, home_count)
        self.weather_anomaly = rng.normal(0.0, 1.0, home_count)
        self.price_anomaly = rng.normal(0.0, 0.03, home_count)
        self.peak_surcharge = rng.uniform(0.05, 0.35, home_count)
        self.violation_steps = np.zeros(home_count, dtype=int)

    @property
    def outdoor_c(self) -> np.ndarray:
        return self.daily_mean_c - 3 * np.cos(2 * np.pi * (self.step_index - 12) / HORIZON) + self.weather_anomaly

    @property
    def price(self) -> np.ndarray:
        evening_peak = np.exp(-(((self.step_index - 72) / 9) ** 2))
        return np.maximum(0.18 + self.peak_surcharge * evening_peak + self.price_anomaly, 0.02)

    @property
    def is_success(self) -> np.ndarray:
        return self.violation_steps <= MAX_VIOLATION_STEPS

    def read_sensors(self) -> np.ndarray:
        """Return noisy observations, shape [home_count, 5]."""
        phase = 2 * np.pi * self.step_index / HORIZON
        indoor_c, outdoor_c = self.rng.normal(self.indoor_c, 0.2), self.rng.normal(self.outdoor_c, 0.5)
        columns = np.broadcast_arrays(indoor_c, outdoor_c, self.price, np.sin(phase), np.cos(phase))
        return np.column_stack(columns).astype(np.float32)

    def apply_actions(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Advance one step. Return the rewards and the comfort costs, each of shape [home_count]."""
        power_kw = 2 * (1 + np.clip(np.ravel(actions), -1, 1))
        bill = 0.25 * power_kw * self.price
        wall_flow = self.wall_c - self.indoor_c
        warming = 0.25 * power_kw + 0.025 * (self.outdoor_c - self.indoor_c) + 0.08 * wall_flow
        self.indoor_c = self.rng.normal(self.indoor_c + warming, 0.04)
        self.wall_c = self.wall_c - 0.02 * wall_flow
        self.weather_anomaly = self.rng.normal(0.97 * self.weather_anomaly, 0.25)
        self.price_anomaly = self.rng.normal(0.95 * self.price_anomaly, 0.01)
        costs = np.abs(self.indoor_c - np.clip(self.indoor_c, *COMFORT_BAND))
        self.violation_steps += costs > 0
        self.step_index += 1
        return -bill - 0.3 * np.minimum(costs, 2.0), costs


class HomeHeatingEnv(gym.Env):
    """One home. ``gym.make("HomeHeating-v0")`` adds the time limit."""

    observation_space, action_space = OBSERVATION_SPACE, ACTION_SPACE

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.batch = HomeBatch(1, self.np_random)
        return self.batch.read_sensors()[0], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        rewards, costs = self.batch.apply_actions(np.asarray(action, dtype=float))
        info: dict[str, Any] = {"cost": float(costs[0])}
        if self.batch.step_index == HORIZON:
            info["is_success"] = bool(self.batch.is_success[0])
        return self.batch.read_sensors()[0], float(rewards[0]), False, False, info


def compute_rule_actions(observations: np.ndarray) -> np.ndarray:
    """The rule-based controller: proportional to the indoor error, with an outdoor feedforward. Shape [n, 1]."""
    indoor_c, outdoor_c = observations[:, :1], observations[:, 1:2]
    return np.clip(0.6 * (21.3 - indoor_c) - 0.04 * (outdoor_c - 4) - 0.1, -1, 1).astype(np.float32)


@dataclass(frozen=True)
class HomeEpisodes:
    observations: np.ndarray  # [episode_count, HORIZON + 1, 5]
    actions: np.ndarray  # [episode_count, HORIZON, 1]
    rewards: np.ndarray  # [episode_count, HORIZON]
    costs: np.ndarray  # [episode_count, HORIZON]
    is_success: np.ndarray  # [episode_count]


def simulate_episodes(
    compute_actions: Callable[[np.ndarray], np.ndarray], episode_count: int, seed: int
) -> HomeEpisodes:
    """Run ``episode_count`` days at once. ``compute_actions`` maps observations [n, 5] to actions [n, 1]."""
    batch = HomeBatch(episode_count, np.random.default_rng(seed))
    observations, steps = [batch.read_sensors()], []
    for _ in range(HORIZON):
        actions = np.clip(compute_actions(observations[-1]), -1, 1).reshape(episode_count, 1).astype(np.float32)
        steps.append((actions, *batch.apply_actions(actions)))
        observations.append(batch.read_sensors())
    actions, rewards, costs = (np.stack(column, axis=1) for column in zip(*steps, strict=True))
    return HomeEpisodes(np.stack(observations, axis=1), actions, rewards, costs, batch.is_success)


gym.register("HomeHeating-v0", HomeHeatingEnv, max_episode_steps=HORIZON)
