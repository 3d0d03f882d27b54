"""The observations that a ``VecFrameStack`` outside ``VecNormalize`` would return if its frames were raw."""

import copy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import StackedObservations, VecFrameStack


class RawFrameStack:
    """``missing_frame_count`` is the number of steps until the stacks hold only frames that were pushed here."""

    def __init__(self, wrapper: VecFrameStack) -> None:
        self.depth = self.missing_frame_count = wrapper.stacked_obs.n_stack
        frame_space: Any = wrapper.venv.observation_space
        self._stacks: Any = StackedObservations(wrapper.num_envs, self.depth, frame_space, "last")

    def reset_stacks(self, frames: Any) -> Any:
        self.missing_frame_count = 0
        return self._stacks.reset(frames)

    def push_frames(self, frames: Any, dones: np.ndarray, final_frames: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
        """The stacked observations, and the stacked final observations by env index."""
        self.missing_frame_count = max(self.missing_frame_count - 1, 0)
        # StackedObservations.update modifies a Dict observation in place.
        infos = [
            {"terminal_observation": copy.copy(final_frames[index])} if index in final_frames else {}
            for index in range(len(dones))
        ]
        observations, infos = self._stacks.update(frames, dones, infos)
        return observations, {index: infos[index]["terminal_observation"] for index in final_frames}

    def get_newest_frames(self, stacks: Any) -> Any:
        if isinstance(stacks, dict):
            return {key: self.get_newest_frames(field) for key, field in stacks.items()}
        return stacks[..., -(stacks.shape[-1] // self.depth) :]


def stacks_on_last_axis(wrapper: VecFrameStack) -> bool:
    stacks: Any = wrapper.stacked_obs
    fields = getattr(stacks, "sub_stacked_observations", {"": stacks}).values()
    return all(not field.channels_first or len(field.stacked_shape) == 1 for field in fields)
