"""Raw observations, rewards and endings from the steps of a VecEnv, whatever wraps it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from sb3_ope.callbacks.env_access.masks import FINAL_MASK_KEY
from sb3_ope.callbacks.env_access.monitor import (
    CHANGED_REWARDS_NOTE,
    SPLIT_EPISODES_NOTE,
    MonitorTracker,
    WorkerMonitorTracker,
    create_monitor_trackers,
)
from sb3_ope.callbacks.env_access.raw_observations import RawObservations
from sb3_ope.callbacks.env_access.resets import create_seed_trackers
from sb3_ope.callbacks.env_access.wrapper_chain import (
    StepObserver,
    get_vec_time_limit,
    is_wrapped,
    list_vec_wrappers,
    select_env,
)
from sb3_ope.callbacks.recording.segment_index import SegmentEnd
from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import Ending

_NO_KEYS: frozenset[str] = frozenset()


class VecEnvReader:
    """Call ``read_step`` after each step if ``has_per_step_work`` or some env is done; otherwise the step is raw.

    :param add_note: receives warnings about the env's wrappers.
    """

    def __init__(self, env: VecEnv, add_note: Callable[[str], None]) -> None:
        chain = list_vec_wrappers(env)
        self.env, self.base, self._add_note = env, chain[-1], add_note
        normalizers = [wrapper for wrapper in chain if isinstance(wrapper, VecNormalize)]
        if len(normalizers) > 1:
            raise InputError("The env has two VecNormalize wrappers, and only one can be undone. Use one.")
        self.normalizer = normalizer = normalizers[0] if normalizers else None
        self.raw_observations = RawObservations(chain, normalizer) if normalizer and normalizer.norm_obs else None
        self.observation_space = self.raw_observations.space if self.raw_observations else env.observation_space
        self.horizon = get_vec_time_limit(self.base)
        self.seed_trackers = create_seed_trackers(self.base)
        self._base_observer = StepObserver.attach_to(self.base) if len(chain) > 1 else None
        self._uses_next_step_reset = _uses_next_step_reset(self.base)
        self._may_reuse_arrays = True  # until a final observation differs from the next start
        self._resetting_envs: list[int] = []
        self._configure_rewards(chain)
        self.has_per_step_work = bool(
            normalizer or self._reward_observer or self._monitor_trackers or self._uses_next_step_reset
        )

    def _configure_rewards(self, chain: list[VecEnv]) -> None:
        """Rewards are read at the outermost VecMonitor or else Monitor, but always before normalization."""
        monitor_index = next((index for index, layer in enumerate(chain) if isinstance(layer, VecMonitor)), None)
        has_custom_wrappers = any(
            not type(layer).__module__.startswith("stable_baselines3.") for layer in chain[: monitor_index or -1]
        )
        self._reward_observer: StepObserver | None = None
        self._monitor_trackers: list[MonitorTracker | WorkerMonitorTracker] = []
        if monitor_index is None:
            self._monitor_trackers = create_monitor_trackers(self.base, has_custom_wrappers, self._add_note)
        elif monitor_index and has_custom_wrappers and self.normalizer not in chain[monitor_index:]:
            self._reward_observer = StepObserver.attach_to(chain[monitor_index])

    def describe_inner_normalization(self) -> list[str]:
        return [
            f"Gymnasium's {wrapper_class.__name__} is inside the env, so the recorded values have changing units and "
            "estimates from them are unreliable. Use SB3's VecNormalize, which the recorder undoes."
            for wrapper_class in (NormalizeObservation, NormalizeReward)
            if is_wrapped(self.env, wrapper_class) and not (wrapper_class is NormalizeReward and self._monitor_trackers)
        ]

    def read_reset(self, observations: Any) -> Any:
        """The raw form of the observations that ``env.reset`` has just returned."""
        self._restart_monitors(np.ones(self.env.num_envs, bool))
        return self.raw_observations.read_reset() if self.raw_observations else observations

    def skip_step(
        self, observations: Any, dones: np.ndarray, infos: Sequence[dict[str, Any]]
    ) -> tuple[Any, np.ndarray, list[int]]:
        """For a step whose previous observations are unknown: the arguments of ``StepBuffer.start_segments``."""
        if self.raw_observations:
            observations, _ = self.raw_observations.read_step(observations, dones)
        has_start = dones & np.array([not self._monitor_trackers or "episode" in info for info in infos])
        self._restart_monitors(has_start)
        seeds = [tracker.read_seed() for tracker in self.seed_trackers] or -1
        return observations, has_start, np.where(has_start, seeds, -1).tolist()

    def _restart_monitors(self, has_start: np.ndarray) -> None:
        for tracker, flag in zip(self._monitor_trackers, has_start.tolist(), strict=False):
            tracker.start_segment(flag)

    def read_step(
        self, observations: Any, rewards: np.ndarray, dones: np.ndarray, infos: Sequence[dict[str, Any]]
    ) -> tuple[Any, np.ndarray, list[SegmentEnd]]:
        """The raw observations and rewards of the step that ``env.step`` has just returned, and the episodes' ends."""
        returned_observations, final_observations = observations, None
        if self.normalizer is not None:
            rewards = self.normalizer.old_reward
            if self.raw_observations:
                observations, final_observations = self.raw_observations.read_step(observations, dones)
        done_indices = dones.nonzero()[0].tolist()
        if self._monitor_trackers:
            rewards, done_indices = self._read_monitors(rewards, done_indices, infos)
        elif self._reward_observer:
            if not np.array_equal(rewards, self._reward_observer.rewards, equal_nan=True):
                self._add_note(CHANGED_REWARDS_NOTE)
            rewards = self._reward_observer.rewards
        # Under next-step autoreset, the step after an episode's end is a reset. It forms a discarded segment.
        ends = (
            [SegmentEnd(index, Ending.OPEN, None) for index in self._resetting_envs if index not in done_indices]
            if self._resetting_envs
            else []
        )
        for index in done_indices:
            ends.append(self._read_end(index, infos[index], returned_observations, final_observations))
        if self._uses_next_step_reset:
            self._resetting_envs = [end.env_index for end in ends if end.discard_next]
        return observations, rewards, ends

    def _read_monitors(
        self, rewards: np.ndarray, done_indices: list[int], infos: Sequence[dict[str, Any]]
    ) -> tuple[np.ndarray, list[int]]:
        """Monitor's rewards, and the envs whose episode has ended for Monitor too."""
        monitor_rewards, ended_indices = rewards.tolist(), []
        for index, tracker in enumerate(self._monitor_trackers):
            is_ended = index in done_indices
            if is_ended and tracker.is_episode_continuing(infos[index]):
                self._add_note(SPLIT_EPISODES_NOTE)
                is_ended = False
            monitor_rewards[index] = tracker.read_reward(monitor_rewards[index], infos[index] if is_ended else None)
            if is_ended:
                tracker.start_segment(has_start=True)
                ended_indices.append(index)
        return np.array(monitor_rewards), ended_indices

    def _read_end(
        self, index: int, info: dict[str, Any], observations: Any, raw_final_observations: dict[int, Any] | None
    ) -> SegmentEnd:
        is_truncated = info.get("TimeLimit.truncated")
        ending = Ending.UNKNOWN if is_truncated is None else Ending.TRUNCATED if is_truncated else Ending.TERMINATED
        final_observation = info.get("terminal_observation")
        equal_keys, is_reset_pending = _NO_KEYS, False
        if self._may_reuse_arrays or self._uses_next_step_reset:
            equal_keys, is_reset_pending = self._compare_with_next_start(index, info, observations)
        return SegmentEnd(
            index,
            ending,
            final_observation if raw_final_observations is None else raw_final_observations.get(index),
            None if self._monitor_trackers else info.get("episode"),
            info.get(FINAL_MASK_KEY),
            equal_keys,
            self.seed_trackers[index].read_seed() if self.seed_trackers else -1,
            is_reset_pending,
        )

    def _compare_with_next_start(
        self, index: int, info: dict[str, Any], observations: Any
    ) -> tuple[frozenset[str], bool]:
        """The fields of the final observation that a reset may have overwritten, and whether the reset is pending."""
        final_observation, next_start = info.get("terminal_observation"), select_env(observations, index)
        if observer := self._base_observer:
            final_observation, next_start = observer.final_observations.get(index), observer.next_starts.get(index)
        if final_observation is None:
            return _NO_KEYS, self._uses_next_step_reset
        equal_keys = _find_equal_keys(final_observation, next_start)
        if self._uses_next_step_reset and len(equal_keys) == len(_as_dict(final_observation)):
            return _NO_KEYS, True
        if FINAL_MASK_KEY in info or not isinstance(final_observation, np.ndarray | list | dict):
            equal_keys = _NO_KEYS
        self._may_reuse_arrays = bool(equal_keys)
        return equal_keys, False


def _uses_next_step_reset(base: VecEnv) -> bool:
    """Whether ``base`` adapts a Gymnasium vector env that resets an env in the step after its episode's end."""
    return any(
        isinstance(value, VectorEnv) and value.metadata.get("autoreset_mode") == AutoresetMode.NEXT_STEP
        for value in vars(base).values()
    )


def _find_equal_keys(first: Any, second: Any) -> frozenset[str]:
    """The keys at which two observations are equal in float32. An observation that is no dict has the key ``""``."""
    second_fields = _as_dict(second)
    return frozenset(
        key
        for key, field in _as_dict(first).items()
        if key in second_fields
        and np.array_equal(np.ravel(field).astype(np.float32), np.ravel(second_fields[key]).astype(np.float32))
    )


def _as_dict(observation: Any) -> dict[str, Any]:
    return observation if isinstance(observation, dict) else {"": observation}
