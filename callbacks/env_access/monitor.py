"""Rewards and episodes as ``Monitor`` counts them. ``evaluate_policy`` reports those, whatever wraps Monitor."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_ope.callbacks.env_access.masks import FinalMask
from sb3_ope.callbacks.env_access.wrapper_chain import list_gym_wrappers, list_local_envs
from sb3_ope.callbacks.recording.episode_checks import parse_episode_statistics

CHANGED_REWARDS_NOTE = (
    "The agent's rewards are not Monitor's: a wrapper outside Monitor changes them. The dataset has Monitor's rewards, "
    "which evaluate_policy reports. To estimate the changed rewards, put Monitor outside that wrapper."
)
SPLIT_EPISODES_NOTE = (
    "The agent's episodes are not Monitor's: a wrapper outside Monitor, such as EpisodicLifeEnv, splits them. "
    "The dataset has Monitor's whole episodes, which evaluate_policy reports."
)
_DECIMALS = 6  # Monitor rounds an episode's return to these
_TOLERANCE = 10.0**-_DECIMALS  # also exceeds the relative error of a VecEnv's float32 rewards, 6e-8
# Heuristic: each query of a worker is a round trip. Most reward wrappers change a reward within this many steps.
_MAX_AGREEING_QUERIES = 2048


class MonitorTracker:
    """Follows one ``Monitor`` that has wrappers outside it, through its list of the current episode's rewards."""

    def __init__(self, monitor: Monitor, add_note: Callable[[str], None]) -> None:
        self._monitor, self._add_note = monitor, add_note
        self._rewards, self._counted_length = monitor.rewards, 0

    def start_segment(self, has_start: bool) -> None:
        """Rewards that a wrapper collected during ``reset`` count toward an episode's first step."""
        if self._rewards is not self._monitor.rewards:  # Monitor.reset replaces the list, so ours outlives the episode
            self._rewards, self._counted_length = self._monitor.rewards, 0
        if not has_start:
            self._counted_length = len(self._rewards)

    def is_episode_continuing(self, info: Mapping[str, Any]) -> bool:
        """After a ``done`` and the following reset: whether that reset did not reach Monitor."""
        return self._monitor.rewards is self._rewards and not info.get("TimeLimit.truncated")

    def read_reward(self, agent_reward: float, final_info: Mapping[str, Any] | None = None) -> float:
        """Monitor's reward for the latest step. Pass ``final_info`` if the episode ended, then ``start_segment``."""
        reward = sum(self._rewards[self._counted_length :])
        self._counted_length = len(self._rewards)
        if not abs(reward - agent_reward) > _TOLERANCE * abs(reward):
            return agent_reward
        self._add_note(CHANGED_REWARDS_NOTE)
        return reward


class WorkerMonitorTracker:
    """The same for a ``Monitor`` in a ``SubprocVecEnv`` worker. The last step's reward comes from ``info["episode"]``.

    Queries stop if the rewards agree for ``_MAX_AGREEING_QUERIES`` steps. A later difference is then found in the
    episode's return and assigned to its last step, and the queries resume.
    """

    def __init__(self, base: VecEnv, env_index: int, add_note: Callable[[str], None]) -> None:
        self._base, self._env_index, self._add_note = base, env_index, add_note
        self._remaining_queries: float = _MAX_AGREEING_QUERIES
        self._may_be_running = False  # an outer wrapper ended the last episode, so Monitor may not have been reset
        self.start_segment(has_start=False)

    def start_segment(self, has_start: bool) -> None:
        self._counted_return = 0.0 if has_start and not self._may_be_running else sum(self._query_rewards())
        self._magnitude, self._step_count = abs(self._counted_return), 0

    def is_episode_continuing(self, info: Mapping[str, Any]) -> bool:
        if parse_episode_statistics(info.get("episode")) or info.get("TimeLimit.truncated"):
            return False
        return len(self._query_rewards()) > self._step_count

    def read_reward(self, agent_reward: float, final_info: Mapping[str, Any] | None = None) -> float:
        reward, statistics = agent_reward, parse_episode_statistics((final_info or {}).get("episode"))
        self._may_be_running = statistics is None
        if final_info is None and self._remaining_queries > 0:
            self._remaining_queries -= 1
            reward = sum(self._query_rewards()) - self._counted_return
        elif statistics:
            reward = round(statistics[0] - self._counted_return, _DECIMALS)
        self._counted_return += reward
        self._magnitude += abs(reward)
        self._step_count += 1
        rounding_error = 0.0 if final_info is None else _TOLERANCE
        if not abs(reward - agent_reward) > _TOLERANCE * self._magnitude + rounding_error:
            return agent_reward
        self._remaining_queries = math.inf
        self._add_note(CHANGED_REWARDS_NOTE)
        return reward

    def _query_rewards(self) -> list[float]:
        return self._base.get_attr("rewards", self._env_index)[0]


def find_monitor(env: gym.Env) -> Monitor | None:
    """The outermost Monitor, whose ``info["episode"]`` replaces that of any inner one."""
    return next((layer for layer in list_gym_wrappers(env) if isinstance(layer, Monitor)), None)


def create_monitor_trackers(
    base: VecEnv, has_custom_vec_wrappers: bool, add_note: Callable[[str], None]
) -> list[MonitorTracker | WorkerMonitorTracker]:
    """One for each env if a wrapper outside Monitor can change rewards or episodes; otherwise none."""
    if local_envs := list_local_envs(base):
        monitors = [monitor for env in local_envs if (monitor := find_monitor(env))]
        is_outermost = all(list_gym_wrappers(env)[isinstance(env, FinalMask)] in monitors for env in local_envs)
        if len(monitors) == len(local_envs) and (has_custom_vec_wrappers or not is_outermost):
            return [MonitorTracker(monitor, add_note) for monitor in monitors]
    elif (
        isinstance(base, SubprocVecEnv)
        and all(base.env_is_wrapped(Monitor))
        and (has_custom_vec_wrappers or set(base.env_method("class_name")) != {Monitor.class_name()})
        and all(isinstance(rewards, list) for rewards in base.get_attr("rewards"))
    ):
        return [WorkerMonitorTracker(base, index, add_note) for index in range(base.num_envs)]
    return []
