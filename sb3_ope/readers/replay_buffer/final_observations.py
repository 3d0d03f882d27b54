"""Which final observations of a replay buffer are the env's own.

SB3 stores ``info["terminal_observation"]``, which can be wrong in two ways. ``VecNormalize`` normalizes, clips and
unnormalizes it, in the observation's dtype. An env that reuses its observation array overwrites it in ``reset``.
The buffer records neither. Discarding a final observation loses one transition, so a suspicion is enough to do so;
all of a kind are discarded together, because selecting them by value would bias the transition model.
"""

import numpy as np
from gymnasium import spaces

from sb3_ope.common.ragged import compute_offsets
from sb3_ope.common.segments import Ending, compute_final_rows
from sb3_ope.common.spaces import get_subspaces, split_fields

# Normalizing to float32 and back changes a value by about one epsilon of its distance from the mean.
_ROUNDING_TOLERANCE = 4 * float(np.finfo(np.float32).eps)
# Heuristic: a false alarm costs one transition per episode.
_OUTLIER_P_VALUE = 0.01
_MAX_REFERENCE_VALUES = 2**22


def restore_final_observations(observations: np.ndarray, segments: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Undo rounding errors of the final observations in place, and return ``has_last`` for each segment."""
    has_ended = segments["ending"] != Ending.OPEN
    is_truncated = has_ended & (segments["ending"] != Ending.TERMINATED)
    final_rows = compute_final_rows(segments["length"])
    step_rows = np.delete(np.arange(len(observations)), final_rows)
    has_last = np.ones(len(segments), bool)
    for key, subspace in get_subspaces(space).items() if has_ended.any() else ():
        values = split_fields(observations)[key]
        sample_size = min(len(step_rows), max(_MAX_REFERENCE_VALUES // values[0].size, 2))
        reference_rows = np.random.default_rng(0).choice(step_rows, sample_size, replace=False)
        if _equals_next_start(values, segments) or _may_be_cast_to_integer(values[reference_rows], subspace):
            has_last &= ~has_ended
        elif values.dtype.kind == "f":
            is_inexact = _snap_to_repeated_values(values, final_rows[has_ended], reference_rows)
            reference_rows = reference_rows[~np.isin(reference_rows + 1, final_rows)]
            if is_inexact[is_truncated[has_ended]].any() or _has_outlying_changes(
                values, final_rows[is_truncated] - 1, reference_rows
            ):
                has_last &= ~is_truncated  # possibly clipped; no value depends on the state after a termination
    return has_last


def _equals_next_start(values: np.ndarray, segments: np.ndarray) -> bool:
    """Whether every final observation is the first one of the env's next episode, and the last step led to it."""
    order = np.lexsort((segments["clock"], segments["env"]))
    is_followed = (np.diff(segments["env"][order]) == 0) & (segments["ending"][order[:-1]] != Ending.OPEN)
    final_rows = compute_final_rows(segments["length"])[order[:-1][is_followed]]
    next_starts = values[compute_offsets(segments["length"] + 1)[order[1:][is_followed]]]
    if not len(final_rows) or np.array_equal(values[final_rows - 1], next_starts):
        return False
    is_equal = values[final_rows] == next_starts
    if values.dtype.kind == "f":
        is_equal = (
            np.abs(values[final_rows] - next_starts) <= _ROUNDING_TOLERANCE * np.abs(values[final_rows - 1]).max()
        )
    return bool(is_equal.reshape(len(final_rows), -1).all(axis=1).mean() > 0.5)  # a second learn() starts elsewhere


def _may_be_cast_to_integer(sample: np.ndarray, space: spaces.Space) -> bool:
    """Whether ``VecNormalize`` would have truncated the final observations. It gives images a float32 space."""
    if not isinstance(space, spaces.Box):
        return False
    if len(space.shape) == 3 and space.dtype == np.float32:
        return bool((space.low == -space.high).all() and (sample % 1 == 0).all() and sample.min() >= 0)
    is_image = (
        len(space.shape) == 3 and space.dtype == np.uint8 and (space.low == 0).all() and (space.high == 255).all()
    )
    return sample.dtype.kind != "f" and not is_image


def _snap_to_repeated_values(values: np.ndarray, final_rows: np.ndarray, reference_rows: np.ndarray) -> np.ndarray:
    """Replace each number that differs by a rounding error from one that recurs in its dimension.

    If any did, return which rows still have a new value in a dimension of mostly recurring values, as clipping leaves.
    """
    finals = values[final_rows].reshape(len(final_rows), -1)
    original, has_new_value = finals.copy(), np.zeros(len(finals), bool)
    for column, reference in zip(finals.T, values[reference_rows].reshape(len(reference_rows), -1).T, strict=True):
        levels, counts = np.unique(reference, return_counts=True)
        tolerance = _ROUNDING_TOLERANCE * (float(levels[-1]) - float(levels[0]))
        if len(levels := levels[counts > 1].astype(np.float64)):
            nearest = levels[np.searchsorted((levels[:-1] + levels[1:]) / 2, column)]
            column[:] = np.where(np.abs(column - nearest) <= tolerance, nearest, column)
            has_new_value |= (column != nearest) & (np.mean(counts > 1) > 0.5)
    values[final_rows] = finals.reshape(len(finals), *values.shape[1:])
    return has_new_value & (finals != original).any()


def _has_outlying_changes(values: np.ndarray, rows: np.ndarray, reference_rows: np.ndarray) -> bool:
    """Whether too many steps from ``rows`` change a dimension by more than every reference step does.

    Of n + 1 exchangeable changes, a given one is the largest or the smallest with probability 2 / (n + 1).
    """
    from scipy.special import bdtrc  # slow to import

    if not len(rows) or not len(reference_rows):
        return False
    changes, reference = (values[index + 1] - values[index] for index in (rows, reference_rows))
    margin = _ROUNDING_TOLERANCE * np.abs(values[rows]).max(axis=0)
    is_outlier = (changes < reference.min(axis=0) - margin) | (changes > reference.max(axis=0) + margin)
    outlier_count = is_outlier.sum(axis=0).max()
    return bool(bdtrc(outlier_count - 1, len(rows), 2 / (len(reference) + 1)) * values[0].size < _OUTLIER_P_VALUE)
