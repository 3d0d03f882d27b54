"""Recognize the episodes of one dataset in another, without storing them."""

import numpy as np

from sb3_ope.common.segments import Ending
from sb3_ope.common.spaces import compute_row_keys
from sb3_ope.data.dataset import Dataset

_POSITION_COLUMNS = ("run", "env", "clock")


def get_episode_keys(data: Dataset) -> np.ndarray:
    """[n, 5] integers for the finished segments: run, env, clock, length and the bits of the return."""
    return _compute_keys(data)[data.segments["ending"] != Ending.OPEN]


def find_shared_episodes(keys: np.ndarray, data: Dataset) -> np.ndarray:
    """[M], the segments of ``data`` that have one of ``keys``.

    Two tables have the same positions, and some short episodes are equal by chance. So one mismatch at a shared
    position rejects all matches: keeping the others would select episodes by their outcome.
    """
    own_keys, width = _compute_keys(data), len(_POSITION_COLUMNS)
    if len(keys):
        keys = keys[np.isin(compute_row_keys(keys[:, :width]), compute_row_keys(own_keys[:, :width]))]
    if not len(keys) or not np.isin(compute_row_keys(keys), compute_row_keys(own_keys)).all():
        return np.zeros(len(own_keys), bool)
    return np.isin(compute_row_keys(own_keys), compute_row_keys(keys))


def _compute_keys(data: Dataset) -> np.ndarray:
    return_bits = np.add.reduceat(data.rewards, data.first_steps).astype(np.float32).view(np.int32)
    return np.column_stack([*(data.segments[column] for column in _POSITION_COLUMNS), data.lengths, return_bits])
