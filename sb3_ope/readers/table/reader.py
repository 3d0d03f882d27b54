"""A Dataset from a table with one row per step."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import conform_to_space, infer_space
from sb3_ope.data.behavior import Behavior
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.provenance import Provenance
from sb3_ope.data.read_only import mark_read_only
from sb3_ope.data.validation import EMPTY_DATASET_MESSAGE
from sb3_ope.policies.adapt import adapt_policy
from sb3_ope.policies.compatibility import check_policy
from sb3_ope.policies.fingerprint import find_own_episodes, get_policy_fingerprint
from sb3_ope.readers.episodes import build_behavior, infer_action_space
from sb3_ope.readers.table import extras
from sb3_ope.readers.table.autoreset import find_reset_rows
from sb3_ope.readers.table.columns import (
    ColumnRoles,
    Columns,
    assign_roles,
    describe_mapping,
    get_default_role,
    list_columns,
    normalize_name,
    resolve_columns,
)
from sb3_ope.readers.table.episodes import EpisodeLayout, split_episodes
from sb3_ope.readers.table.formats import FILE_COLUMN
from sb3_ope.readers.table.observations import convert_dtype, include_categories, read_observations
from sb3_ope.readers.table.options import TableOptions
from sb3_ope.readers.table.rows import Table

_PROBABILITY_TOLERANCE = 1e-3  # heuristic: exports round to three or more digits
_MAX_LOG_PROB = 1e-6  # a float32 softmax can round a probability of 1 up by about this much
_MIN_LONGEST_EPISODES = 3  # heuristic: a success flag is rarely set in that many of the longest episodes by chance


@dataclass(frozen=True, kw_only=True)
class TableProvenance(Provenance):
    """:param column_roles: the columns that were read for each role. They are not stored with the dataset."""

    column_roles: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


def read_table(frame: pd.DataFrame, columns: Columns, horizon: int | None, options: TableOptions) -> Dataset:
    frame = _expand_dict_observations(_drop_blanks(frame))
    columns = {**_get_implied_columns(frame, columns, options), **columns}
    roles, notes = assign_roles(list(frame.columns), columns)
    table = Table(frame, roles, _resolve_categories(frame, roles, options))
    layout = _split_without_reset_rows(table, horizon, options)
    signals = _read_optional_columns(layout, columns)
    if layout.assumed_terminations and not {"terminated", "done"} & columns.keys():
        _check_no_unmapped_ending(layout)
    table, segments = layout.table, layout.segments

    observations = read_observations(layout, options.autoreset)
    actions, log_probs = convert_dtype(table.read_batch(roles["action"])), _read_log_probs(table)
    masks = np.insert(table.read_flags(roles["mask"]), layout.last_rows + 1, False, axis=0) if "mask" in roles else None
    observation_space, action_space = options.observation_space, options.action_space
    if observation_space is None:
        observation_space = include_categories(infer_space(observations), table, roles["obs"])
    if action_space is None:
        action_space = include_categories(infer_action_space(actions, log_probs), table, roles["action"])
        if masks is not None and isinstance(action_space, spaces.Discrete):  # they include actions never taken
            action_space = spaces.Discrete(max(int(action_space.n), masks.shape[1]))
    actions = conform_to_space(actions, action_space, "actions")
    if unused := _list_unused_columns(table):
        notes.insert(0, f"These columns of the table are not used: {', '.join(unused)!s:.200}.")
    data = Dataset(
        mark_read_only(observations),
        actions,
        table.read_scalars(roles["reward"][0]),
        segments,
        observation_space=observation_space,
        action_space=action_space,
        behavior=None if log_probs is None else _build_behavior(layout, log_probs, actions, action_space),
        masks=masks,
        horizon=layout.horizon,
        spaces_inferred=options.observation_space is None or options.action_space is None,
        signals=signals,
        context=extras.read_context(layout),
        notes=(*frame.attrs.get("notes", ()), *notes, *layout.notes),
        provenance=TableProvenance(
            assumed_terminations=layout.assumed_terminations,
            continuous_stream=layout.continuous_stream and not options.real_resets,
            column_roles={role: tuple(list_columns(names)) for role, names in roles.items() if names},
        ),
    )
    return data if options.acting_policy is None else _declare_acting_policy(data, options.acting_policy)


def _drop_blanks(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with text names, its named index levels as columns, and no blank rows or unnamed columns."""
    if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None:
        frame = frame.rename_axis("time")
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    frame = frame.set_axis([str(name) for name in frame.columns], axis=1)
    frame = frame.loc[:, [bool(name.strip()) for name in frame.columns]]
    if not frame.empty and frame.iloc[:, 0].hasnans:
        frame = frame[frame.drop(columns=FILE_COLUMN, errors="ignore").notna().any(axis=1).to_numpy()]
    if frame.empty:
        raise InputError(EMPTY_DATASET_MESSAGE)
    return frame


def _expand_dict_observations(frame: pd.DataFrame) -> pd.DataFrame:
    """Replace a column of dicts with one column per key, such as ``obs.goal``."""
    for name in frame.columns.drop_duplicates(keep=False):
        if get_default_role(name) in ("obs", "next_obs") and isinstance(frame[name].iloc[0], Mapping):
            parts = pd.DataFrame([cell if isinstance(cell, Mapping) else {} for cell in frame[name].tolist()])
            frame = frame.drop(columns=name).assign(**{f"{name}.{key}": parts[key].to_numpy() for key in parts})
            frame.attrs["has_nested_keys"] = True
    return frame


def _get_implied_columns(frame: pd.DataFrame, columns: Columns, options: TableOptions) -> dict[str, Any]:
    """The mappings that follow from the format and the options."""
    default_roles = {get_default_role(name) for name in frame.columns}
    implied: dict[str, Any] = {}
    for name in frame.columns if frame.attrs.get("has_nested_keys") else ():
        parent, _, key = name.partition(".")
        if key and (role := get_default_role(parent)) in ("obs", "next_obs"):
            implied.setdefault(role, {})[key] = name
    if "obs" in columns:
        implied.clear()
    has_flagged_sequence = frame.attrs.get("is_sequential") and default_roles & {"terminated", "truncated", "done"}
    if "episode" not in default_roles and (options.is_windowed or has_flagged_sequence):
        implied["episode"] = None
    lacks_step = "step" not in {*default_roles, *columns} and frame.columns.is_unique
    if lacks_step and (time_column := extras.find_time_column(frame, list(frame.columns))):
        implied["step"] = time_column
    return implied


def _resolve_categories(frame: pd.DataFrame, roles: ColumnRoles, options: TableOptions) -> dict[str, Sequence[Any]]:
    action_names = options.action_names
    if action_names is not None and not isinstance(action_names, Mapping):
        action_names = dict.fromkeys(roles["action"], action_names)
    categories: dict[str, Sequence[Any]] = {}
    for option, mapping in (("observation_categories", options.observation_categories), ("action_names", action_names)):
        for pattern, names in (mapping or {}).items():
            if isinstance(names, str | set | Mapping) or len({str(name).strip() for name in names}) < max(
                len(names), 1
            ):
                raise InputError(
                    f"{option} has {names!r:.80}. Pass a list of distinct names, in the order of 0, 1, ..."
                )
            categories |= dict.fromkeys(resolve_columns(pattern, list(frame.columns)), tuple(names))
    for name, next_name in zip(list_columns(roles["obs"]), list_columns(roles.get("next_obs", [])), strict=False):
        if name in categories:
            categories.setdefault(next_name, categories[name])
    return categories


def _split_without_reset_rows(table: Table, horizon: int | None, options: TableOptions) -> EpisodeLayout:
    layout = split_episodes(table, options, horizon)
    if options.autoreset not in (None, "next_step") or layout.continuous_stream:
        return layout
    if not len(reset_rows := find_reset_rows(layout, is_declared=options.autoreset is not None)):
        return layout
    layout = split_episodes(table.select_rows(np.sort(np.delete(layout.order, reset_rows))), options, horizon, False)
    if options.autoreset is None:
        layout.notes.append(
            f"{len(reset_rows):,} rows only record a vector env's next-step autoreset, and are removed. "
            "If they are real steps, pass autoreset='disabled'."
        )
    return layout


def _list_unused_columns(table: Table) -> list[str]:
    used = {*list_columns(table.roles), FILE_COLUMN}
    return [name for name in table.frame if name not in used and not re.match("unnamed|$", normalize_name(name))]


def _check_no_unmapped_ending(layout: EpisodeLayout) -> None:
    """A flag that is set only in last rows, and in those of all the longest episodes, is probably the ending."""
    table, lengths = layout.table, layout.segments["length"]
    is_longest = lengths == lengths.max()
    for name in _list_unused_columns(table) if is_longest.sum() >= _MIN_LONGEST_EPISODES else ():
        try:
            flags = table.read_flags([name])[:, 0]
        except InputError:
            continue
        final_flags = flags[layout.last_rows]
        if flags.sum() == final_flags.sum() < len(lengths) and final_flags[is_longest].all():
            raise InputError(
                f"The table has no known ending column, but {name!r} looks like one, and it is not set in the last "
                f"step of {table.select_rows(layout.last_rows).describe_row(~final_flags)}. If it marks the end of "
                f"an episode, pass {describe_mapping('done', name)}. If every episode ended, pass ending='terminated'."
            )


def _read_optional_columns(layout: EpisodeLayout, columns: Columns) -> dict[str, np.ndarray]:
    """Complete the segments and the roles from the optional columns, and return the signals."""
    table, roles = layout.table, layout.table.roles
    unused = _list_unused_columns(table)
    if "time" in roles:
        extras.order_by_time(layout, roles["time"][0])
    elif "time" not in columns and not layout.has_timestamps and (name := extras.find_time_column(table.frame, unused)):
        with suppress(InputError):  # the user did not map it, so an invalid column stays unused
            extras.order_by_time(layout, name)
            roles["time"] = [name]
    if "cluster" in roles:
        layout.segments["cluster"] = extras.read_clusters(layout)
    if "reset_seed" in roles:
        layout.segments["reset_seed"] = extras.read_reset_seeds(layout)
    signals = extras.read_signals(layout, [] if "signals" in columns and "signals" not in roles else unused)
    roles["signals"] = {signal: [name] for signal, (name, _) in signals.items()}
    return {signal: values for signal, (_, values) in signals.items()}


def _read_log_probs(table: Table) -> np.ndarray | None:
    """[N], or [N, A] if each cell lists those of all actions."""
    roles = table.roles
    log_probs = table.read_batch(roles["log_prob"]).astype(np.float64) if "log_prob" in roles else None
    if "prob" in roles:
        probs = table.read_batch(roles["prob"]).astype(np.float64)
        if (is_invalid := (probs < 0).any(axis=1) | ~probs.any(axis=1)).any():
            raise InputError(
                f"The {roles['prob'][0]!r} of {table.describe_row(is_invalid)} is {probs[is_invalid][0].min():.3g}. A "
                f"probability lies in (0, 1]. If these are logarithms, pass "
                f"{describe_mapping('log_prob', roles['prob'][0])}."
            )
        if log_probs is None:
            with np.errstate(divide="ignore"):
                log_probs = np.log(probs)
        else:
            is_equal = np.isclose(np.exp(log_probs), probs, _PROBABILITY_TOLERANCE, _PROBABILITY_TOLERANCE).all(axis=1)
            if not is_equal.all():
                raise InputError(
                    f"The prob and log_prob of {table.describe_row(~is_equal)} disagree. Remove the wrong column."
                )
    return log_probs[:, 0] if log_probs is not None and log_probs.shape[1] == 1 else log_probs


def _build_behavior(layout: EpisodeLayout, log_probs: np.ndarray, actions: np.ndarray, space: spaces.Space) -> Behavior:
    behavior = build_behavior(log_probs, actions, space, layout.segments["length"])
    if not isinstance(space, spaces.Box) and (is_invalid := behavior.log_probs > _MAX_LOG_PROB).any():
        raise InputError(
            f"The action of {layout.table.describe_row(is_invalid)} has probability "
            f"{np.exp(behavior.log_probs[is_invalid][0]):.3g}. That of a discrete action lies in (0, 1]: "
            "put probabilities in 'prob', and their logarithms in 'log_prob'."
        )
    return behavior


def _declare_acting_policy(data: Dataset, acting_policy: Any) -> Dataset:
    policy = check_policy(adapt_policy(acting_policy, action_space=data.action_space), data)
    segments = data.segments.copy()
    segments["policy_fingerprint"] = get_policy_fingerprint(policy)
    data = replace(data, segments=segments, provenance=replace(data.provenance, declared_policy=True))
    if not find_own_episodes(policy, data).any():
        raise InputError(
            "acting_policy does not reproduce the table's actions from its observations. Pass the policy that really "
            "acted, with its VecNormalize statistics. If it sampled its actions, pass "
            "load_policy(checkpoint, deterministic=False) (--acting-stochastic)."
        )
    return data
