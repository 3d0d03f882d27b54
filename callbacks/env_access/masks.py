"""Action masks, as sb3-contrib's MaskablePPO requests them from an env."""

import copy
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

MASK_METHOD = "action_masks"
FINAL_MASK_KEY = "final_action_mask"


class FinalMask(gym.Wrapper):
    """Preserves each episode's final observation and its action mask. A VecEnv resets before a recorder reads them."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation, info = copy.deepcopy(observation), info | {FINAL_MASK_KEY: read_mask(self.env)}
        return observation, reward, terminated, truncated, info


def has_masks(env: gym.Env) -> bool:
    return env.has_wrapper_attr(MASK_METHOD) and not isinstance(env.action_space, gym.spaces.Box)


def read_mask(env: gym.Env) -> np.ndarray | None:
    """[1, K], or None if the env has no masks."""
    if not has_masks(env):
        return None
    return np.array(env.get_wrapper_attr(MASK_METHOD)(), dtype=bool).reshape(1, -1)
