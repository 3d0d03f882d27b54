"""Timestamps, time zones and durations. Times are int64 microseconds since the Unix epoch."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from sb3_ope.common.errors import InputError
from sb3_ope.readers.table.rows import Table

_DATE_TEXT = re.compile(r"\s*(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|.*[A-Za-z]{3}.*\b\d{4}\b)")
_UTC_OFFSET = r"(:\d\d(?:\.\d+)?) ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$"
_MIN_UNIX_TIME = 10**9  # in seconds, September 2001


@dataclass(frozen=True)
class Timestamps:
    """
    :param instants: [N], on an axis without daylight saving: UTC, if the time zone is known.
    :param local_times: [N], the wall-clock times, which define calendar days.
    """

    instants: np.ndarray
    local_times: np.ndarray


def has_timestamps(cells: pd.Series) -> bool:
    """Judged by the first cell: a date, the text of one, or a Unix time."""
    first_cell = cells.iloc[int(cells.notna().argmax())]
    if isinstance(first_cell, str):
        return bool(_DATE_TEXT.match(first_cell))
    if isinstance(first_cell, int | float | np.number):
        return pd.api.types.is_numeric_dtype(cells) and bool(first_cell >= _MIN_UNIX_TIME)
    return isinstance(first_cell, date | timedelta)


def parse_duration(name: str, value: str | timedelta) -> int:
    """Microseconds."""
    has_unit = isinstance(value, timedelta | np.timedelta64) or bool(re.search("[A-Za-z:]", str(value)))
    try:
        microseconds = (
            pd.Timedelta(re.sub(r"^(?=[^\dP])", "1", value) if isinstance(value, str) else value).value // 1000
        )
    except ValueError:
        microseconds = 0
    if not has_unit or microseconds <= 0:
        raise InputError(f"{name} is {value!r}. Pass a positive duration with its unit: '30min', '8h', '1D' or '7D'.")
    return microseconds


def read_timestamps(table: Table, name: str, timezone: str | tzinfo | None, stream_ranks: np.ndarray) -> Timestamps:
    """:param stream_ranks: [N], equal for the rows of one episode or machine."""
    try:
        zone = ZoneInfo(timezone) if isinstance(timezone, str) else timezone
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(f"timezone is {timezone!r}. Pass an IANA name, such as 'Europe/Berlin' or 'UTC'.") from None
    times = parse_times(table, name)
    if times.tz is None and zone is not None:
        return Timestamps(_localize(table, name, times, zone, stream_ranks), times.asi8)
    if zone is None and times.tz is not None and isinstance(table.frame[name].iloc[0], str):
        # Text carries offsets but no zone, so the wall-clock time is the text before the offset.
        local_text = table.frame[name].astype(str).str.strip().str.replace(_UTC_OFFSET, r"\1", regex=True)
        return Timestamps(times.asi8, _parse_date_text(local_text).as_unit("us").asi8)
    return Timestamps(times.asi8, (times if zone is None else times.tz_convert(zone)).tz_localize(None).asi8)


def parse_times(table: Table, name: str) -> pd.DatetimeIndex:
    cells = table.frame[name]
    if cells.dtype.kind == "m":
        times = pd.DatetimeIndex(np.datetime64(0, "us") + cells.to_numpy("m8[us]"))
    elif cells.dtype.kind == "M":
        times = pd.DatetimeIndex(pa.array(cells).to_pandas(date_as_object=False))
    elif pd.api.types.is_numeric_dtype(cells):
        times = _parse_date_numbers(table.read_scalars(name))
    else:
        times = _parse_date_text(cells.astype(str).str.strip().where(cells.notna()))
    if times.hasnans:
        raise InputError(
            f"The {name!r} of {table.describe_row(times.isna())} is {str(cells[times.isna()].iloc[0])!r:.60}, which is "
            "not a timestamp like the others. Write all of them in ISO 8601 form, such as 2027-03-28 14:30:00+02:00."
        )
    return times.as_unit("us")


def _parse_date_numbers(values: np.ndarray) -> pd.DatetimeIndex:
    """Digits such as 202703281430, or else Unix time, whose magnitude identifies the unit: s, ms, us or ns."""
    digits = str(int(values[0]))
    if digits.startswith("20") and len(digits) in (10, 12, 14):
        with suppress(ValueError):
            return pd.to_datetime(values.astype(np.int64).astype(str), format="%Y%m%d%H%M%S"[: len(digits) - 2])
    unit_index = np.searchsorted([1e11, 1e14, 1e17], values.max())
    return pd.to_datetime(np.rint(values * 1e3 ** (2 - unit_index)).astype(np.int64), unit="us", utc=True)


def _parse_date_text(text: pd.Series) -> pd.DatetimeIndex:
    """NaT for the cells that lack the first cell's format."""
    first_text = text.dropna().iloc[0]
    has_offset = bool(re.search(_UTC_OFFSET, first_text))
    try:  # Arrow parses ISO 8601 with mixed offsets about 20 times as fast as pandas
        return pd.DatetimeIndex(pc.cast(pa.array(text), pa.timestamp("ns", "UTC" if has_offset else None)).to_pandas())
    except pa.ArrowInvalid:
        pass
    is_year_first = first_text[:4].isdigit()
    example = re.sub(r"\d+(:[\d:]+ ?)[AP]M", r"10\1AM", first_text)  # pandas cannot guess the format of "12:00 AM"
    with warnings.catch_warnings(action="ignore"):  # the guess warns when it overrides dayfirst
        formats = {guess_datetime_format(example, dayfirst=option) for option in (False, not is_year_first)}
    candidates = [
        pd.to_datetime(text, format=pattern or "ISO8601", errors="coerce", utc=has_offset) for pattern in formats
    ]
    candidates.sort(key=lambda times: times.isna().sum())
    if len(candidates) > 1 and not candidates[1].hasnans and not candidates[0].equals(candidates[1]):
        raise InputError(
            f"Row {text.index[0]} has {first_text!r} as its {text.name!r}, where day and month are ambiguous. Write "
            "dates in ISO 8601 form (2027-03-28), or parse them with pandas.to_datetime and load the DataFrame."
        )
    return pd.DatetimeIndex(candidates[0])


def _localize(table: Table, name: str, times: pd.DatetimeIndex, zone: tzinfo, stream_ranks: np.ndarray) -> np.ndarray:
    """UTC instants. In the hour that repeats when daylight saving ends, the row order identifies the second pass."""
    localized = times.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    instants, indices = localized.asi8.copy(), np.flatnonzero(localized.isna())
    if not len(indices):
        return instants
    first_pass, second_pass = (
        times[indices].tz_localize(zone, ambiguous=np.full(len(indices), is_dst), nonexistent="NaT")
        for is_dst in (True, False)
    )
    if first_pass.hasnans:
        raise InputError(
            f"The {name!r} of {table.select_rows(indices).describe_row(first_pass.isna())} is "
            f"{times[indices][first_pass.isna()][0]}, which daylight saving skips in {zone}. Pass the time zone in "
            "which the timestamps were written, such as timezone='UTC'."
        )
    keys = [stream_ranks[indices], times[indices].normalize()]
    pass_indices = (pd.Series(times.asi8[indices]).groupby(keys).diff() <= 0).groupby(keys).cumsum().to_numpy()
    instants[indices] = np.where(pass_indices > 0, second_pass.asi8, first_pass.asi8)
    is_unordered = (pd.Series(instants).groupby(stream_ranks).diff() < 0).to_numpy()
    is_unordered = is_unordered & np.isin(stream_ranks, stream_ranks[indices])
    is_unordered[indices] |= pass_indices > 1
    if is_unordered.any():
        raise InputError(
            f"The {name!r} {times[indices[0]]} occurs twice in {zone}, where daylight saving ends, and only "
            f"chronological rows can resolve it, but {table.describe_row(is_unordered)} is out of order. "
            "Export the timestamps in UTC or with their offsets, or keep the rows in the order of logging."
        )
    return instants
