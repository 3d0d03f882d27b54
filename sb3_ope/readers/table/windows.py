"""Gaps in a stream of rows, and its division into windows of fixed length or calendar period."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import pandas as pd

from sb3_ope.common.errors import InputError
from sb3_ope.readers.table.options import TableOptions
from sb3_ope.readers.table.sorting import SortedRows
from sb3_ope.readers.table.timestamps import parse_duration

# Sampling is regular if most intervals are this close to their median. Heuristic: it admits the jitter of a control
# loop, and the 23 and 25 hours between daily samples at a change of daylight saving.
_INTERVAL_TOLERANCE = 0.1
_GAP_FACTOR = 1.5  # midway between one sampling interval and one missing sample
_FIRST_MONDAY = 4 * 86_400 * 10**6  # 1970-01-05 in microseconds, so that weekly periods begin on Monday


@dataclass(frozen=True)
class Windows:
    """Fixed windows of a stream: each row's window, and whether the row is at the window's start or end."""

    indices: np.ndarray
    is_start: np.ndarray
    is_end: np.ndarray
    length: int | None


def find_gaps(rows: SortedRows, is_reset: np.ndarray, options: TableOptions) -> tuple[np.ndarray, float | None, str]:
    """[N] whether rows are missing before each row; the sampling interval if it is regular; and the rule as text."""
    increments = np.diff(rows.steps, prepend=rows.steps[0])
    if (is_duplicate := (increments == 0) & ~is_reset).any():
        name = rows.table.roles["step"][0]
        raise InputError(
            f"The {name!r} of {rows.table.describe_row(is_duplicate)}, {rows.table.frame[name][is_duplicate].iloc[0]}, "
            "occurs twice. If the rows are of several machines or users, pass columns={'cluster': NAME}. "
            "If the hour repeats where daylight saving ends, pass timezone=. If the timestamps are too coarse "
            "but the rows are in order, pass columns={'step': None}. Otherwise remove the duplicate."
        )
    inner_increments = increments[~is_reset]
    interval = float(np.quantile(inner_increments, 0.5, method="lower")) if len(inner_increments) else None
    if interval is not None and (np.abs(inner_increments / interval - 1) <= _INTERVAL_TOLERANCE).mean() < 0.5:
        interval = None
    max_gap = np.inf if interval is None else _GAP_FACTOR * interval
    if options.max_gap is not None:
        max_gap = parse_duration("max_gap", options.max_gap)
    description = "in the step column"
    if rows.local_times is not None and np.isfinite(max_gap):
        description = f"longer than max_gap={timedelta(microseconds=max_gap)}"
    return (increments > max_gap) & ~is_reset, interval, description


def find_length_windows(
    rows: SortedRows, is_reset: np.ndarray, is_gap: np.ndarray, length: int, interval: float | None
) -> Windows:
    """Windows of ``length`` rows from each reset. The rows that a gap omits count too, which preserves the phase."""
    advances = np.ones(len(is_gap), np.int64)
    if interval is not None:
        gap_rows = np.flatnonzero(is_gap)
        advances[gap_rows] = np.maximum(np.rint((rows.steps[gap_rows] - rows.steps[gap_rows - 1]) / interval), 1)
    positions = np.cumsum(advances)
    positions -= np.maximum.accumulate(np.where(is_reset, positions, 0))
    indices, offsets = np.divmod(positions, length)
    return Windows(indices, offsets == 0, offsets == length - 1, length)


def find_period_windows(rows: SortedRows, period: int, interval: float | None) -> Windows:
    """Calendar windows. A complete one spans the times of day that most do, which need not be the whole period."""
    assert rows.local_times is not None
    indices, offsets = np.divmod(rows.local_times - _FIRST_MONDAY, period)
    is_first = (np.diff(indices, prepend=0) != 0) | rows.is_stream_start
    is_last = np.roll(is_first, -1)
    if interval is None:
        return Windows(indices, is_first, is_last, None)
    # Rounding down keeps the slots when daylight saving shifts the samples by a fraction of the interval.
    slots = ((offsets - offsets.min()) / interval + _INTERVAL_TOLERANCE).astype(np.int64)
    first_slot, last_slot = pd.Series(slots[is_first]).mode().min(), pd.Series(slots[is_last]).mode().max()
    length = max(int(last_slot - first_slot) + 1, 1)
    return Windows(indices, is_first & (slots <= first_slot), is_last & (slots >= last_slot), length)
