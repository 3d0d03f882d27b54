"""A replay buffer's arrays, validated and in chronological order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import get_subspaces, join_fields

_VALUES_PER_CHUNK = 2**24


@dataclass(frozen=True, eq=False)
class ReplayBufferView:
    """T vector steps of E envs. Observations stay in the buffer's own arrays, which can be very large.

    :param buffer_rows: [T], each step's row in the buffer, oldest first.
    :param actions: [T, E, D], as stored: those of a Box are scaled to [-1, 1].
    :param timeouts: [T, E], like ``rewards`` and ``dones``; None if the buffer did not record them.
    :param is_memory_optimized: one array holds observations and next observations, so resets overwrote the final ones.
    """

    buffer_rows: np.ndarray
    observations: dict[str, np.ndarray]
    next_observations: dict[str, np.ndarray]
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray | None
    is_full: bool
    is_memory_optimized: bool
    is_her: bool
    observation_space: spaces.Space
    action_space: spaces.Space

    @classmethod
    def from_attributes(cls, buffer: Mapping[str, Any]) -> Self:
        """From the ``__dict__`` of a live or a saved buffer."""
        is_optimized = bool(buffer.get("optimize_memory_usage"))
        observations = _to_dict(buffer.get("observations"))
        next_observations = observations if is_optimized else _to_dict(buffer.get("next_observations"))
        names = ["actions", "rewards", "dones", *["timeouts"] * bool(buffer.get("handle_timeout_termination"))]
        _check_attributes(buffer, [*observations.values(), *next_observations.values(), *map(buffer.get, names)])
        if {k: v.shape for k, v in observations.items()} != {k: v.shape for k, v in next_observations.items()}:
            raise _create_layout_error("its observations and next observations differ in shape")
        size, position, is_full = buffer["buffer_size"], buffer["pos"], bool(buffer.get("full"))
        rows = np.roll(np.arange(size), -position) if is_full else np.arange(position)
        if is_optimized and is_full:
            rows = rows[1:]  # the newest next observation has overwritten the oldest observation
        if not len(rows):
            raise InputError("The replay buffer is empty. Use it after model.learn(), or load the saved one.")
        return cls(
            rows,
            observations,
            next_observations,
            buffer["actions"][rows],
            buffer["rewards"][rows],
            buffer["dones"][rows] != 0,
            buffer["timeouts"][rows] != 0 if "timeouts" in names else None,
            is_full,
            is_optimized,
            "ep_start" in buffer,
            buffer["observation_space"],
            buffer["action_space"],
        )

    def get_observations(self, steps: np.ndarray, envs: np.ndarray, *, after_step: bool = False) -> np.ndarray:
        """A batch of the observations before these steps, or after them. An overwritten one repeats the previous."""
        arrays = self.next_observations if after_step else self.observations
        rows = self.buffer_rows[steps] + (after_step and self.is_memory_optimized) * ~self.dones[steps, envs]
        return join_fields({key: array[rows % len(array), envs] for key, array in arrays.items()})

    def find_discontinuities(self) -> np.ndarray:
        """[T, E], the steps that end no episode, yet whose next observation is not the next step's observation."""
        flags = np.zeros_like(self.dones)
        for key, observations in () if self.is_memory_optimized else self.observations.items():
            chunk_size = max(_VALUES_PER_CHUNK // observations[0].size, 1)
            for start in range(0, len(self.buffer_rows) - 1, chunk_size):
                rows = self.buffer_rows[start : start + chunk_size + 1]
                differs = self.next_observations[key][rows[:-1]] != observations[rows[1:]]
                flags[start : start + len(differs)] |= differs.reshape(*differs.shape[:2], -1).any(axis=2)
        return flags & ~self.dones


def _to_dict(observations: Any) -> dict[str, Any]:
    return observations if isinstance(observations, dict) and observations else {"": observations}


def _check_attributes(buffer: Mapping[str, Any], arrays: list[Any]) -> None:
    for name in ("observation_space", "action_space"):
        if not isinstance(buffer.get(name), spaces.Space):
            raise _create_layout_error(f"its {name} is not one of Gymnasium's Box, Dict or discrete spaces")
    size, n_envs, position = counts = [buffer.get(name, -1) for name in ("buffer_size", "n_envs", "pos")]
    if not all(isinstance(count, int | np.integer) for count in counts) or not 0 <= position < size:
        raise _create_layout_error(f"its position is {position} of {size}")
    if not all(isinstance(array, np.ndarray) and array.size and array.shape[:2] == (size, n_envs) for array in arrays):
        raise _create_layout_error(f"it claims {size} rows of {n_envs} envs, which its arrays do not hold")
    keys = get_subspaces(buffer["observation_space"]).keys()
    if buffer["dones"].ndim != 2 or _to_dict(buffer["observations"]).keys() != keys:
        raise _create_layout_error("its arrays do not fit its spaces")


def _create_layout_error(cause: str) -> InputError:
    return InputError(
        f"The replay buffer is not laid out as SB3's are: {cause}. "
        "Save it again, or build the dataset with from_episodes."
    )
