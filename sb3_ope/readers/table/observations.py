"""A table's observations, with each segment's final one, and the spaces of its values."""

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import flatten_batch, split_fields, to_batch
from sb3_ope.readers.table.autoreset import has_same_step_resets
from sb3_ope.readers.table.episodes import EpisodeLayout
from sb3_ope.readers.table.options import AutoresetMode
from sb3_ope.readers.table.rows import Table

# float32 holds about seven digits, and one column may have passed through it where the other did not.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-5, 1e-6
_SAME_STEP_NOTE = (
    "The next_obs of most episodes' last step is another episode's start, as a VecEnv returns it, and is unused."
)


def read_observations(layout: EpisodeLayout, autoreset: AutoresetMode | None) -> np.ndarray:
    """[N + M, ...]. Sets the segments' ``has_last``; a missing final observation repeats the preceding one."""
    table, last_rows = layout.table, layout.last_rows
    observations = table.read_batch(table.roles["obs"])
    finals, has_last = observations[last_rows + layout.is_continued], layout.is_continued
    if "next_obs" in table.roles:
        next_observations = table.read_batch(table.roles["next_obs"], is_optional=layout.is_last_row)
        flat, next_flat = flatten_batch(observations), flatten_batch(next_observations)
        is_chained = _check_continuity(layout, flat, next_flat)
        is_logged = np.isfinite(next_flat[last_rows]).all(axis=1)
        is_mode_unknown = autoreset is None and not layout.continuous_stream
        if layout.is_one_decision_per_row and is_chained and (flat != flat[0]).any():
            layout.continuous_stream = True  # each decision starts where the previous one led
        elif autoreset == "same_step":
            is_logged[:] = False
        elif is_mode_unknown and has_same_step_resets(layout, flat, next_flat):
            is_logged[:] = False
            layout.notes.append(_SAME_STEP_NOTE)
        dtype = np.promote_types(observations.dtype, next_observations.dtype)
        observations, finals = observations.astype(dtype, copy=False), finals.astype(dtype, copy=False)
        finals[is_logged] = next_observations[last_rows[is_logged]].reshape(-1, *observations.shape[1:])
        has_last = has_last | is_logged
    layout.segments["has_last"] = has_last
    return convert_dtype(np.insert(observations, last_rows + 1, finals, axis=0))


def convert_dtype(batch: np.ndarray) -> np.ndarray:
    """Non-negative integers are discrete. The values decide, not the dtype, since a spreadsheet writes 1.0 as 1."""
    if batch.dtype.names:
        return to_batch({key: convert_dtype(part) for key, part in split_fields(batch).items()})
    if batch.ndim > 2:
        return batch
    is_discrete = batch.min() >= 0 and batch.max() < 2**53 and (batch == np.rint(batch)).all()
    return batch.astype(np.int64 if is_discrete else np.promote_types(batch.dtype, np.float32), copy=False)


def include_categories(space: spaces.Space, table: Table, columns: list[str] | dict[str, list[str]]) -> spaces.Space:
    """An inferred space, enlarged to the categories that are named but do not occur."""
    if isinstance(columns, dict):
        assert isinstance(space, spaces.Dict)
        return spaces.Dict({key: include_categories(space[key], table, columns[key]) for key in space})
    counts = [len(table.categories.get(name, ())) for name in columns]
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(max(int(space.n), *counts))
    if isinstance(space, spaces.MultiDiscrete) and len(space.nvec) == len(counts):
        return spaces.MultiDiscrete(np.maximum(space.nvec, counts))
    return space


def _check_continuity(layout: EpisodeLayout, observations: np.ndarray, next_observations: np.ndarray) -> bool:
    """Within a segment, next_obs must be the following row's obs. Returns whether that holds between segments too."""
    if observations.shape != next_observations.shape:
        raise InputError(
            f"The table has {observations.shape[1]} obs values per row, but {next_observations.shape[1]} next_obs. "
            "Map the same quantities for both, or pass columns={'next_obs': None}."
        )
    is_equal = np.isclose(next_observations[:-1], observations[1:], _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE).all(
        axis=1
    )
    if (is_jump := ~is_equal & ~layout.is_last_row[:-1]).any():
        raise InputError(
            f"The next_obs of {layout.table.describe_row(is_jump)} is not the obs of the following step. Rows are "
            "missing or out of order there, an episode ends without a flag, or the two columns differ in units. "
            "Repair them, or pass columns={'next_obs': None}."
        )
    return bool(is_equal.all())
