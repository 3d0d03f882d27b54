"""The role of each column of a table."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sb3_ope.common.errors import InputError
from sb3_ope.common.validation import check_name

Columns = Mapping[str, Any]
# By role, a list of column names; by key, for a Dict observation and for the signals.
ColumnRoles = dict[str, Any]

_DEFAULT_NAMES = {
    "episode": ("episode", "episode_id"),
    "step": ("step", "timestep"),
    "reward": ("reward", "rewards"),
    "prob": ("prob", "probs", "probability", "action_prob", "action_probability", "propensity"),
    "log_prob": ("log_prob", "log_probs", "logprob", "action_log_prob", "action_logp", "infos_action_log_probs"),
    "terminated": ("terminated", "terminations", "terminal", "terminals"),
    "truncated": ("truncated", "truncations", "timeout", "timeouts"),
    "done": ("done", "dones"),
    "reset_seed": ("reset_seed", "episode_seed"),
}
# The roles that can span several columns. The suffix distinguishes the columns.
_DEFAULT_PREFIXES = {
    "obs": r"obs(?!erver|erved_(?:at|on|by)$)(?:ervations?)?",
    "next_obs": r"next_?obs(?:ervations?)?",
    "mask": r"action_?masks?",
    "action": r"actions?(?!.*(?:pr[ob]{2}|porb|propens|logp|mask|dist))",
}
ROLES = (*_DEFAULT_NAMES, *_DEFAULT_PREFIXES, "time", "cluster", "context", "signals")
ENDING_ROLES = ("terminated", "truncated", "done")
# A column with one of these roles can have another role too, such as an observation that is also a signal.
_SHARED_ROLES = ("time", "cluster", "signals")
# Weaker evidence than `done`, so these apply only where the other flags leave an ending undetermined.
_DONE_SYNONYM = r"(is_|episode_)?(done|finished|ended|last|last_step)|(episode|game)_(end|over)|end_of_episode"
_METADATA_SUFFIXES = {
    "obs": r"id|at|ts|timestamp|date|datetime|source|name",
    "action": r"id|at|ts|timestamp|date|datetime|source|name|time|label|index|idx|values?|q|logits?|cost",
}
# An unrecognized column with one of these roles would change the result if it were ignored.
_ROLE_HINTS = {
    "prob": "prob|propens|logp",
    "log_prob": "prob|logp",
    "terminated": "termin|done",
    "truncated": "trunc|time_?(out|limit)",
}
_MIN_NAME_SIMILARITY = 0.72  # heuristic: "porb" matches "prob" (0.75), and "drop" does not (0.5)


def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def get_default_role(name: str) -> str | None:
    """The role that a column has by its name alone, with no suffix."""
    patterns = {role: "|".join(names) for role, names in _DEFAULT_NAMES.items()} | _DEFAULT_PREFIXES
    return next((role for role, pattern in patterns.items() if re.fullmatch(pattern, normalize_name(name))), None)


def list_columns(columns: Any) -> list[str]:
    """The column names in a list, or in nested dicts of lists."""
    return [name for part in columns.values() for name in list_columns(part)] if isinstance(columns, dict) else columns


def describe_mapping(role: str, name: str = "NAME") -> str:
    return f"columns={{'{role}': {name!r}}} (--column {role}={name})"


def assign_roles(names: Sequence[str], columns: Columns) -> tuple[ColumnRoles, list[str]]:
    """The columns of each role that the table has, and notes.

    :param columns: the user's mapping, which overrides the default names. None declares a role absent.
    """
    for role, spec in columns.items():
        check_name(role, ROLES, "column role")
        if isinstance(spec, Mapping) and role not in ("obs", "next_obs", "signals"):
            raise InputError(f"columns[{role!r}] is a dict, which only obs, next_obs and signals take. Pass a list.")
    keys = [normalize_name(name) for name in names]
    if duplicates := [key for key, count in Counter(keys).items() if count > 1]:
        name = names[keys.index(duplicates[0])]
        raise InputError(f"The table has the column {name!r} more than once. Rename or remove one.")
    roles = {role: resolve_columns(spec, names) for role, spec in columns.items() if spec is not None}
    roles = {role: role_names for role, role_names in roles.items() if role_names}
    mapped = set(list_columns({role: roles[role] for role in roles if role not in _SHARED_ROLES}))
    unmapped = {key: name for key, name in zip(keys, names, strict=True) if name not in mapped}
    roles |= _find_default_columns(unmapped, columns, roles)

    for role in roles.keys() & {*_DEFAULT_NAMES, "time"} - {"episode"}:
        if len(roles[role]) > 1:
            raise InputError(f"The columns {roles[role]} could each be the {role}. Pass {describe_mapping(role)}.")
    _check_required_roles(roles, columns, names)
    used = set(list_columns(roles))
    _check_unrecognized_columns([name for name in names if name not in used], {*roles, *columns})
    notes = []
    for role in ("obs", "action"):
        if role not in columns:
            roles[role] = _exclude_metadata(role, roles[role])
    for role in ("obs", "action", "mask"):
        if role in roles and (role not in columns or "*" in str(columns[role])):
            notes += _check_column_order(role, roles, names)
    if "next_obs" in roles:
        roles["next_obs"] = _align_next_observations(roles["obs"], roles["next_obs"])
    return roles, notes


def resolve_columns(spec: Any, names: Sequence[str]) -> Any:
    """The table's names for a name, a ``prefix*`` pattern, or a list or dict of those."""
    if isinstance(spec, Mapping):
        return {key: resolve_columns(part, names) for key, part in spec.items()}
    if isinstance(spec, Iterable) and not isinstance(spec, str):
        return [name for part in spec for name in resolve_columns(part, names)]
    if not (text := str(spec).strip()):
        return []
    pattern = re.escape(normalize_name(text)) + (".*" if text.endswith("*") else "")
    if not (matches := [name for name in names if re.fullmatch(pattern, normalize_name(name))]):
        raise InputError(f"The table has no column {text!r}. It has: {format_names(names)}.")
    return _sort_by_number(matches)


def format_names(names: Sequence[str]) -> str:
    return ", ".join(f"{name:.40}" for name in names[:20]) + ", ..." * (len(names) > 20)


def _find_default_columns(unmapped: dict[str, str], columns: Columns, mapped_roles: ColumnRoles) -> ColumnRoles:
    roles = {role: [name for key, name in unmapped.items() if key in keys] for role, keys in _DEFAULT_NAMES.items()}
    for role, prefix in _DEFAULT_PREFIXES.items():
        roles[role] = _sort_by_number([name for key, name in unmapped.items() if re.match(prefix, key)])
    roles = {role: names for role, names in roles.items() if names and role not in columns}
    synonyms = [name for key, name in unmapped.items() if re.fullmatch(_DONE_SYNONYM, key)]
    if synonyms and "done" not in {*roles, *columns} and not {"terminated", "truncated"} <= {*roles, *mapped_roles}:
        roles["done"] = synonyms
    return roles


def _is_numbered(names: list[str]) -> bool:
    return len({re.sub(r"\d+", "", normalize_name(name)) for name in names}) <= 1


def _sort_by_number(names: list[str]) -> list[str]:
    """obs_9 before obs_10, if the names differ only in their numbers. Other names keep the table's order."""
    return sorted(names, key=lambda name: list(map(int, re.findall(r"\d+", name)))) if _is_numbered(names) else names


def _get_suffix(role: str, name: str) -> str:
    return re.sub(f"^{_DEFAULT_PREFIXES[role]}", "", normalize_name(name)).strip("_")


def _exclude_metadata(role: str, names: list[str]) -> list[str]:
    """Among the columns with the role's prefix, ``action_value`` or ``obs_id`` may only describe the others."""
    suffixes = {name: _get_suffix(role, name) for name in names}
    numbered = [name for name in names if re.fullmatch(r"[\d_]*", suffixes[name])]
    if role == "action" and "" in suffixes.values():
        return numbered  # a column called `action` holds the whole action
    first_words = {re.sub(r"[\d_].*", "", normalize_name(name)) for name in names}
    has_mixed_prefixes = len(first_words) > 1 and any(not _get_suffix(role, word) for word in first_words)
    has_metadata = any(re.fullmatch(_METADATA_SUFFIXES[role], suffix) for suffix in suffixes.values())
    if len(names) > len(numbered) and len(names) > 1 and (numbered or has_mixed_prefixes or has_metadata):
        raise InputError(
            f"The columns {format_names(names)} all begin with {role!r}, but some may not belong to the {role} vector. "
            f"List its columns in the env's order: columns={{'{role}': [NAME, ...]}} (--column {role}=NAME,...)."
        )
    return names


def _check_column_order(role: str, roles: ColumnRoles, names: Sequence[str]) -> list[str]:
    """Named columns take the table's order, which carries no information once a tool has rearranged them."""
    groups = roles[role].values() if isinstance(roles[role], dict) else [roles[role]]
    if all(_is_numbered(group) for group in groups):
        return []
    listed = format_names(list_columns(roles[role]))
    remedy = f"list them in the env's order: columns={{'{role}': [NAME, ...]}} (--column {role}=NAME,...)."
    essential = set(list_columns({key: roles[key] for key in (role, "obs", "action", "reward")}))
    table_order = [name for name in names if name in essential]
    sorted_orders = sorted(table_order), sorted(table_order, key=str.lower)
    is_sorted = table_order in sorted_orders or table_order[::-1] in sorted_orders
    positions = [names.index(list_columns(roles[key])[0]) for key in ("reward", "action", "obs")]
    if is_sorted or positions == sorted(positions):
        raise InputError(
            f"The table's columns appear to be {'sorted by name' if is_sorted else 'reversed'}, so the order of "
            f"{listed} is ambiguous. To resolve it, {remedy}"
        )
    return [f"The {role} columns are read in the table's order: {listed}. To confirm or change it, {remedy}"]


def _check_required_roles(roles: ColumnRoles, columns: Columns, names: Sequence[str]) -> None:
    remedies = {
        "episode": " If there is none, pass None as the name (--column episode=): the table is then split at ending "
        "flags, by episode_length or episode_period, or into one decision per row.",
        "step": " If each episode's rows are in order, pass None as the name (--column step=).",
    }
    for role in ("episode", "step", "obs", "action", "reward"):
        is_optional = role in remedies and (role in columns or (role == "step" and "episode" not in roles))
        if role not in roles and not is_optional:
            raise InputError(
                f"The table has no {role} column. It has: {format_names(names)}. "
                f"Name it with {describe_mapping(role)}.{remedies.get(role, '')}"
            )


def _check_unrecognized_columns(unused: list[str], resolved_roles: set[str]) -> None:
    if resolved_roles & {"prob", "log_prob"}:
        resolved_roles |= {"prob", "log_prob"}
    for role in (role for role in _ROLE_HINTS if role not in resolved_roles):
        for name in unused:
            key = normalize_name(name)
            is_similar = difflib.get_close_matches(key, _DEFAULT_NAMES[role], cutoff=_MIN_NAME_SIMILARITY)
            if is_similar or re.search(_ROLE_HINTS[role], key):
                likely_role = "log_prob" if role == "prob" and "log" in key else role
                raise InputError(
                    f"The column {name!r} is not known. If it is the {likely_role}, pass "
                    f"{describe_mapping(likely_role, name)}. If there is none, pass None (--column {likely_role}=)."
                )


def _align_next_observations(columns: Any, next_columns: Any) -> Any:
    """The next observation's columns in the order of the observation's, if their suffixes match."""
    if isinstance(columns, dict) or isinstance(next_columns, dict):
        if not isinstance(columns, dict) or not isinstance(next_columns, dict) or columns.keys() != next_columns.keys():
            raise InputError("The obs and next_obs columns have different keys. Map both by the same keys.")
        return {key: _align_next_observations(columns[key], next_columns[key]) for key in columns}
    by_suffix = {_get_suffix("next_obs", name).removeprefix("next_"): name for name in next_columns}
    suffixes = [_get_suffix("obs", name) for name in columns]
    is_matched = len(set(suffixes)) == len(suffixes) and by_suffix.keys() >= set(suffixes)
    return [by_suffix[suffix] for suffix in suffixes] if is_matched else next_columns
