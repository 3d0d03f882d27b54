"""Record any loop over a Gymnasium env."""

import copy
import os
from collections.abc import Iterable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv

from sb3_ope.callbacks.action_capture.base import ActionCapture, StepwiseCapture
from sb3_ope.callbacks.action_capture.declared_policy import DeclarationVerifier, ParameterSnapshot
from sb3_ope.callbacks.action_capture.frozen_policy import FrozenPolicy
from sb3_ope.callbacks.env_access.masks import has_masks, read_mask
from sb3_ope.callbacks.env_access.monitor import SPLIT_EPISODES_NOTE, MonitorTracker, find_monitor
from sb3_ope.callbacks.env_access.resets import AutoresetDetector, SeedTracker
from sb3_ope.callbacks.env_access.wrapper_chain import get_time_limit, list_gym_wrappers
from sb3_ope.callbacks.recording.recorder import FLUSH_SECONDS, Recorder
from sb3_ope.callbacks.recording.segment_index import SegmentEnd
from sb3_ope.callbacks.recording.signals import DEFAULT_INFO_KEYWORDS, check_info_keywords
from sb3_ope.callbacks.recording.step_buffer import RecordingConfig, StepBuffer
from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import Ending
from sb3_ope.policies.adapt import adapt_policy
from sb3_ope.policies.sb3.policy import SB3Policy


class RecordEpisodes(gym.Wrapper):
    """Records the episodes that run through this wrapper. Make it the outermost one, and ``close`` it at the end.

    The actions are tested against the declared policy. If they contradict it, the recording's probabilities and policy
    fingerprint are retracted, including those already on disk, and recording continues without them.

    :param policy: what chooses the actions, as it is now: anything that ``evaluate`` takes. None logs no probabilities.
    :param deterministic: what the loop passes to an SB3 model's ``predict``.
    :param epsilon: the probability that the loop takes a uniformly random action instead of the policy's.
    :param vec_normalize: the statistics that the loop applies to observations, as for ``evaluate``.
    :param info_keywords: the keys of ``info`` to store as ``Dataset.signals``.
    :param flush_seconds: the longest delay before a step is written, and so the most that SIGKILL can lose.
    """

    def __init__(
        self,
        env: gym.Env,
        path: str | os.PathLike[str],
        policy: Any = None,
        *,
        deterministic: bool | None = None,
        epsilon: float = 0.0,
        vec_normalize: Any = None,
        info_keywords: Iterable[str] = DEFAULT_INFO_KEYWORDS,
        flush_seconds: float = FLUSH_SECONDS,
    ) -> None:
        if not isinstance(env, gym.Env):
            raise InputError(f"A {type(env).__name__} is not a Gymnasium env. Wrap each single env, or use collect.")
        super().__init__(env)
        frozen_policy, is_mode_declared = None, True
        if policy is not None:
            adapted = adapt_policy(
                policy, deterministic=bool(deterministic), vec_normalize=vec_normalize, action_space=env.action_space
            )
            has_sb3_policy = any(isinstance(part, SB3Policy) for part in adapted.list_components())
            is_mode_declared = deterministic is not None or adapted is policy or not has_sb3_policy
            if epsilon and not is_mode_declared:
                raise InputError(f"epsilon is {epsilon}, so also pass deterministic=True or False, as for predict().")
            frozen_policy = FrozenPolicy(adapted, epsilon, env.action_space, env_count=1)
            frozen_policy.check_inputs(env.observation_space, has_masks(env))
        config = RecordingConfig(
            observation_space=env.observation_space,
            action_space=env.action_space,
            env_count=1,
            horizon=get_time_limit(env),
            normalized=frozen_policy.metadata.normalized if frozen_policy else None,
            info_keywords=check_info_keywords(info_keywords),
            policy_fingerprint=frozen_policy.fingerprint if frozen_policy else 0,
        )
        self._buffer = buffer = StepBuffer(config, StepwiseCapture() if frozen_policy else ActionCapture())
        self._recorder = Recorder(buffer, os.fspath(path), flush_seconds)
        self._verifier: DeclarationVerifier | None = None
        if frozen_policy:
            snapshot = ParameterSnapshot(policy, vec_normalize)
            self._verifier = DeclarationVerifier(frozen_policy, snapshot, buffer, is_mode_declared)
        monitor = find_monitor(env)
        self._monitor_tracker = MonitorTracker(monitor, buffer.add_note) if monitor and monitor is not env else None
        has_lives = any(isinstance(layer, EpisodicLifeEnv) for layer in list_gym_wrappers(env))
        self._life_monitor = monitor if has_lives else None  # its episodes span several lives
        self._seed_tracker, self._autoreset_detector = SeedTracker(env), AutoresetDetector(env)
        self._observation: Any = None  # the one that the next action responds to; None while it is unknown
        self._mask: np.ndarray | None = None
        self._is_start = self._is_done = self._has_lost_life = False

    @property
    def error(self) -> Exception | None:
        """The exception that interrupted the recording, if any."""
        return self._recorder.error

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._observation = None
        observation, info = self.env.reset(seed=seed, options=options)
        self._recorder.update_buffer(self._record_reset, observation, seed)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, self._observation = self._observation, None
        chosen_action = copy.deepcopy(action)  # the env may modify it
        result = self.env.step(action)
        if observation is None:
            self._recorder.update_buffer(self._skip_step, result[0], result[2] or result[3])
        else:
            self._recorder.update_buffer(self._add_step, observation, chosen_action, *result)
        return result

    def flush(self) -> None:
        """Write all steps so far. ``close`` does this, and so do Python's exit and SIGTERM."""
        self._recorder.flush()

    def close(self) -> None:
        self._recorder.finish_recording()
        super().close()

    def _record_reset(self, observation: Any, seed: int | None) -> None:
        has_lost_life, self._has_lost_life = self._has_lost_life, False
        if has_lost_life and self._monitor_tracker and self._monitor_tracker.is_episode_continuing({}):
            self._observation, self._mask = copy.deepcopy(observation), read_mask(self.env)
            self._buffer.set_observations(observation)
        else:
            self._start_segment(observation, True, seed)

    def _start_segment(self, observation: Any, has_start: bool, requested_seed: int | None = None) -> None:
        reset_seed = self._seed_tracker.read_seed(requested_seed)
        self._buffer.start_segments(observation, has_start, reset_seed if has_start else -1)
        self._mask, self._is_start, self._is_done = read_mask(self.env), has_start, False
        if self._monitor_tracker:
            self._monitor_tracker.start_segment(has_start)
        if self._verifier and not has_start:
            self._verifier.reject_if_stateful()
        self._observation = copy.deepcopy(observation)

    def _skip_step(self, observation: Any, is_done: bool) -> None:
        """No reset came first, the previous step raised, or the episode had ended."""
        if self._is_done and not is_done and self._autoreset_detector.has_just_reset():
            self._start_segment(observation, True)
            return
        if self._is_done:
            self._buffer.add_note(
                "step() was called after an episode's end with no reset(), so the following steps are stored as "
                "partial episodes. Call reset(), or put RecordEpisodes inside the wrapper that resets the env."
            )
        self._buffer.skip_step()
        if not is_done:
            self._start_segment(observation, False)

    def _add_step(
        self,
        observation: Any,
        action: Any,
        next_observation: Any,
        reward: Any,
        terminated: bool,
        truncated: bool,
        info: dict[str, Any],
    ) -> None:
        self._has_lost_life = bool(terminated and self._life_monitor and not self._life_monitor.needs_reset)
        if self._has_lost_life:
            self._buffer.add_note(SPLIT_EPISODES_NOTE)
        self._is_done = is_done = bool(terminated or truncated) and not self._has_lost_life
        next_mask = None if self._mask is None else read_mask(self.env)
        ends, has_next_started = [], False
        if is_done:
            end = SegmentEnd(0, Ending.TERMINATED if terminated else Ending.TRUNCATED, next_observation, mask=next_mask)
            if has_next_started := self._autoreset_detector.has_reset_in_same_step(info):
                end = end._replace(observation=self._autoreset_detector.get_final_observation(info), mask=None)
                info = info.get("final_info") or info
            ends.append(end._replace(statistics=info.get("episode")))
        if self._monitor_tracker:
            reward = self._monitor_tracker.read_reward(float(reward))
        action = np.reshape(action, (1, *(self.action_space.shape or ())))
        behavior = self._verifier and self._verifier.verify_step(observation, action, self._mask, self._is_start)
        self._buffer.set_masks(self._mask)
        self._buffer.add_step(action, reward, next_observation, [info], behavior, ends)
        self._mask, self._is_start = next_mask, False
        if has_next_started:
            self._start_segment(next_observation, True)
        elif not is_done:
            self._observation = copy.deepcopy(next_observation)
