"""A table's optional columns: signals, context, clusters, reset seeds and the time of logging."""

import re

import numpy as np
import pandas as pd

from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import Ending, encode_cluster_labels
from sb3_ope.readers.table.cells import InvalidCellError, factorize_identifiers, format_label, parse_numbers
from sb3_ope.readers.table.columns import list_columns, normalize_name
from sb3_ope.readers.table.episodes import EpisodeLayout
from sb3_ope.readers.table.timestamps import has_timestamps, parse_times

_DEFAULT_SIGNAL = r"(?:infos?_)?(?:(cost)s?|(is_success))"
_TIME_COLUMN = r"((event|log|start|wall)_)?(time|time_?stamp|date_?time|date|ts)(_utc)?|(observ|creat|logg|record)ed_at"
_MAX_CONTEXT_CATEGORIES = 100  # each is one input of the models


def find_time_column(frame: pd.DataFrame, candidates: list[str]) -> str | None:
    """The first candidate that has the name and the content of a logging time."""
    names = (name for name in candidates if re.fullmatch(_TIME_COLUMN, normalize_name(name)))
    return next((name for name in names if has_timestamps(frame[name])), None)


def order_by_time(layout: EpisodeLayout, name: str) -> None:
    """Order the segments by the timestamp in their first row. Ties keep their order."""
    times = parse_times(layout.table.select_rows(layout.first_rows), name)
    layout.set_chronological_order(np.lexsort((layout.segments["clock"], times.asi8)))


def read_signals(layout: EpisodeLayout, default_candidates: list[str]) -> dict[str, tuple[str, np.ndarray]]:
    """By signal name, its column and its [N] values. A candidate with a default name and invalid cells stays unused."""
    mapped = layout.table.roles.get("signals", [])
    if isinstance(mapped, dict):
        columns = {signal: names[0] for signal, names in mapped.items()}
    else:
        columns = {get_default_signal(name) or name.strip(): name for name in mapped}
    if "reward" in columns:
        raise InputError("The signal name 'reward' is reserved. Pass another: columns={'signals': {NAME: COLUMN}}.")
    signals = {signal: (name, _read_signal(layout, signal, name)) for signal, name in columns.items()}
    for name in default_candidates:
        if (signal := get_default_signal(name)) and signal not in signals:
            try:
                signals[signal] = name, _read_signal(layout, signal, name)
            except InputError as error:
                layout.notes.append(f"The column {name!r} is not read as a signal. {error}")
    return signals


def read_context(layout: EpisodeLayout) -> dict[str, np.ndarray]:
    """[N + M, ...] for each context column, aligned with the observations. A column of names is one-hot encoded."""
    table, context = layout.table, {}
    for name in list_columns(table.roles.get("context", [])):
        if name in table.categories:
            values = np.eye(len(table.categories[name]), dtype=np.float32)[table.read_scalars(name).astype(int)]
        elif _has_names(table.frame[name]):
            codes, labels = factorize_identifiers(table.frame[name])
            if len(labels) > _MAX_CONTEXT_CATEGORIES:
                raise InputError(
                    f"The context column {name!r} holds {len(labels):,} names, more than {_MAX_CONTEXT_CATEGORIES}. "
                    "Group them or encode them as numbers. A user or machine identifier belongs in 'cluster'."
                )
            values = np.eye(len(labels), dtype=np.float32)[codes]
        else:
            values = table.read_batch([name])
        final_values = values[layout.last_rows + layout.is_continued]
        context[name.strip()] = np.insert(values, layout.last_rows + 1, final_values, axis=0)
    return context


def read_clusters(layout: EpisodeLayout) -> np.ndarray:
    """[M], a hash of each segment's cluster name, so that one user in two tables is one cluster after pooling."""
    table, names = layout.table, layout.table.roles["cluster"]
    ranks = table.rank_groups(names)
    if (is_changed := ranks != np.repeat(ranks[layout.first_rows], layout.segments["length"])).any():
        raise InputError(
            f"The {names[0]!r} changes within {table.describe_row(is_changed)}, but an episode belongs to one cluster. "
            f"If clusters share episode names, pass columns={{'episode': {names + table.roles['episode']}}}."
        )
    cells = table.frame[names].iloc[np.unique(ranks, return_index=True)[1]]
    labels = ["/".join(map(format_label, row)) for row in zip(*(cells[name].tolist() for name in names), strict=True)]
    return encode_cluster_labels(labels)[ranks[layout.first_rows]]


def read_reset_seeds(layout: EpisodeLayout) -> np.ndarray:
    """[M], the seed in each episode's first row, or -1 if that is blank."""
    first_rows, (name,) = layout.table.select_rows(layout.first_rows), layout.table.roles["reset_seed"]
    is_known = ~np.isnan(first_rows.read_scalars(name, is_optional=True)) & layout.segments["has_start"]
    seeds = np.full(len(first_rows), -1, np.int64)
    if is_known.any():
        values = first_rows.select_rows(np.flatnonzero(is_known)).read_scalars(name)
        seeds[is_known] = np.where(values < 0, -1, values.astype(np.int64) & np.iinfo(np.int64).max)
    return seeds


def get_default_signal(name: str) -> str | None:
    match = re.fullmatch(_DEFAULT_SIGNAL, normalize_name(name))
    return match and (match[1] or match[2])


def _read_signal(layout: EpisodeLayout, signal: str, name: str) -> np.ndarray:
    if signal != "is_success":
        return layout.table.read_scalars(name).astype(np.float64)
    # As in SB3, only the value at an episode's end counts, so the sum over an episode is 0 or 1.
    is_final = layout.is_last_row & np.repeat(layout.segments["ending"] != Ending.OPEN, layout.segments["length"])
    return np.where(is_final, layout.table.read_scalars(name, is_optional=~is_final), 0.0)


def _has_names(cells: pd.Series) -> bool:
    """Whether the first cell is text that is not a number."""
    try:
        return bool(np.isnan(parse_numbers(cells.iloc[:1])).all()) and isinstance(cells.iloc[0], str)
    except InvalidCellError:
        return True
