"""The observations that a policy would receive if its VecEnv had no ``VecNormalize``."""

from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_ope.callbacks.env_access.frame_stack import RawFrameStack, stacks_on_last_axis
from sb3_ope.callbacks.env_access.wrapper_chain import StepObserver
from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import get_subspaces, split_fields, to_batch

# Heuristic: a wrapper that changes observations does so at almost every step, and one check costs about 3 steps.
_CHECK_INTERVAL_STEPS = 512
_WRAPPER_ORDER_REMEDY = "Make VecNormalize the outermost wrapper, as in VecNormalize(VecFrameStack(env, n_stack))."


class RawObservations:
    """Takes the input of ``normalizer``, and applies the frame stack and transposition that are outside it."""

    def __init__(self, chain: list[VecEnv], normalizer: VecNormalize) -> None:
        self._normalizer = normalizer
        self._transposers: list[VecTransposeImage] = []
        self._frame_stack: RawFrameStack | None = None
        self._step_count = 0
        for wrapper, inner in pairwise(chain[: chain.index(normalizer) + 1]):
            if isinstance(wrapper, VecTransposeImage):
                self._transposers.append(wrapper)
            elif isinstance(wrapper, VecFrameStack) and self._can_stack_raw_frames(wrapper):
                self._frame_stack = RawFrameStack(wrapper)
            elif _get_shapes(wrapper.observation_space) != _get_shapes(inner.observation_space):
                raise InputError(
                    f"{type(wrapper).__name__} reshapes observations after VecNormalize, so the policy's input has no "
                    f"raw form to record. {_WRAPPER_ORDER_REMEDY}"
                )
        self.space = chain[0].observation_space
        if isinstance(self.space, spaces.Box) and not self._frame_stack:  # VecNormalize declares images as floats
            self.space = normalizer.venv.observation_space
        self._observer = StepObserver.attach_to(normalizer.venv)

    def _can_stack_raw_frames(self, wrapper: VecFrameStack) -> bool:
        has_raw_space = wrapper.venv.observation_space == self._normalizer.venv.observation_space
        return has_raw_space and stacks_on_last_axis(wrapper) and not self._frame_stack and not self._transposers

    @property
    def has_all_frames(self) -> bool:
        """False while the frame stack lacks frames from before the recording, or before ``invalidate_frames``."""
        return not (self._frame_stack and self._frame_stack.missing_frame_count)

    def invalidate_frames(self) -> None:
        if self._frame_stack:
            self._frame_stack.missing_frame_count = self._frame_stack.depth

    def read_reset(self) -> Any:
        frames = self._normalizer.old_obs
        return self._frame_stack.reset_stacks(frames) if self._frame_stack else self._transpose_images(frames)

    def read_step(self, policy_input: Any, dones: np.ndarray) -> tuple[Any, dict[int, Any]]:
        """The raw form of the step's observations, and its raw final observations by env index."""
        if self._step_count % _CHECK_INTERVAL_STEPS == 0:
            self._check_policy_input(policy_input)
        self._step_count += 1
        frames, final_frames = self._normalizer.old_obs, self._observer.final_observations
        if self._frame_stack:
            return self._frame_stack.push_frames(frames, dones, final_frames)
        if self._transposers:
            final_frames = {index: self._transpose_images(frame) for index, frame in final_frames.items()}
            return self._transpose_images(frames), final_frames
        return frames, final_frames

    def _check_policy_input(self, policy_input: Any) -> None:
        normalized = self._transpose_images(self._normalizer.normalize_obs(self._normalizer.old_obs))
        expected = split_fields(to_batch(normalized))
        actual = self._frame_stack.get_newest_frames(policy_input) if self._frame_stack else policy_input
        for key, field in split_fields(to_batch(actual)).items():
            if not np.allclose(field, expected[key], equal_nan=True):
                raise InputError(f"A wrapper changes observations after VecNormalize. {_WRAPPER_ORDER_REMEDY}")

    def _transpose_images(self, observations: Any) -> Any:
        for transposer in self._transposers:
            observations = transposer.transpose_observations(observations)
        return observations


def _get_shapes(space: spaces.Space) -> dict[str, Any]:
    return {key: subspace.shape for key, subspace in get_subspaces(space).items()}
