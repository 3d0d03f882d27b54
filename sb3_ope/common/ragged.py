"""Flat arrays of variable-length episodes, processed as rectangular blocks without padding."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sb3_ope.common.errors import InputError

# Small enough that a block's temporaries stay in the CPU's cache.
_BLOCK_STEPS = 65_536
# From this many episodes on, one vector addition per step is faster than NumPy's sequential cumsum.
_MIN_VECTORIZED_EPISODES = 200


class Block(NamedTuple):
    """Episodes of equal length. Calling it on a flat array gives their values, [episodes, length]."""

    episodes: np.ndarray
    steps: np.ndarray | slice
    length: int

    def __call__(self, flat: np.ndarray) -> np.ndarray:
        return flat[self.steps].reshape(-1, self.length)

    def cumsum(self, flat: np.ndarray) -> np.ndarray:
        """A new array of each episode's running sums, [episodes, length]."""
        if len(self.episodes) < _MIN_VECTORIZED_EPISODES:
            return self(flat).cumsum(axis=1)
        by_step = self(flat).T.copy()
        for previous, current in pairwise(by_step):
            current += previous
        return by_step.T


def iterate_blocks(lengths: np.ndarray) -> Iterator[Block]:
    offsets = compute_offsets(lengths)
    order = np.argsort(lengths, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        length = int(lengths[group[0]])
        size = max(_BLOCK_STEPS // length, 1)
        for start in range(0, len(group), size):
            episodes = group[start : start + size]
            if episodes[-1] - episodes[0] == len(episodes) - 1:
                yield Block(episodes, slice(offsets[episodes[0]], offsets[episodes[-1]] + length), length)
            else:
                yield Block(episodes, (offsets[episodes, None] + np.arange(length)).ravel(), length)


def cumsum_by_episode(flat: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The cumulative sum within each episode; flat, like ``flat``."""
    sums = np.empty_like(flat)
    for block in iterate_blocks(lengths):
        sums[block.steps] = block.cumsum(flat).ravel()
    return sums


def shift_by_episode(flat: np.ndarray, lengths: np.ndarray, at_start: float) -> np.ndarray:
    """At each step, the value of the step before it in the same episode."""
    shifted = np.roll(flat, 1)
    shifted[compute_offsets(lengths)] = at_start
    return shifted


def check_flat_arrays(lengths: ArrayLike, **flat: ArrayLike) -> tuple[np.ndarray, ...]:
    """``lengths`` and each flat array, validated to hold one finite number per step. A ``log_*`` array may be -inf."""
    lengths = np.asarray(lengths)
    if lengths.ndim != 1 or lengths.size == 0 or lengths.dtype.kind not in "iu" or lengths.min() < 1:
        raise InputError("`lengths` must hold each episode's number of steps: one or more whole numbers, all above 0.")
    arrays = {name: np.asarray(values, dtype=np.float64) for name, values in flat.items()}
    for name, values in arrays.items():
        if values.shape != (lengths.sum(),):
            raise InputError(
                f"`{name}` has shape {values.shape}, but `lengths` sums to {lengths.sum()}. "
                "Concatenate the episodes, one number per step, without padding."
            )
        if not (values.max() < np.inf if name.startswith("log_") else _are_all_finite(values)):
            raise InputError(f"`{name}` contains NaN or infinity. Repair or remove those episodes.")
    return lengths.astype(np.int64, copy=False), *arrays.values()


def _are_all_finite(values: np.ndarray) -> bool:
    # The sum needs one pass and no memory. It is finite only if every value is, but it may overflow.
    return bool(np.isfinite(np.einsum("i->", values)) or np.isfinite(values).all())


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """The start index of each range, when ranges of these lengths are concatenated."""
    return np.cumsum(lengths) - lengths


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """``arange(start, start + length)`` for each pair, concatenated."""
    return np.repeat(starts - compute_offsets(lengths), lengths) + np.arange(lengths.sum())
