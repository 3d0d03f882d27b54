"""How the values of a Gymnasium space are held in arrays.

A batch of values is always one array with a leading axis. A Dict space becomes a structured array with one field for
each key, so it is indexed and concatenated like any other.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from sb3_ope.common.errors import InputError

_FLATTEN_REMEDY = "Flatten it to a Box or a Dict of one level, as gymnasium.wrappers.FlattenObservation does."


def to_batch(values: Any) -> np.ndarray:
    """One array from an array, a list of values, a dict of arrays or a list of dicts. It may share their memory."""
    if isinstance(values, list | tuple) and values and isinstance(values[0], Mapping):
        values = {key: [row[key] for row in values] for key in values[0]}
    if not isinstance(values, Mapping):
        return np.asarray(values)
    for key, column in values.items():
        if isinstance(column[0] if isinstance(column, list | tuple) and column else column, Mapping):
            raise InputError(f"The key {key!r} holds a nested Dict, which SB3 does not support. {_FLATTEN_REMEDY}")
    columns = {key: np.asarray(values[key]) for key in sorted(values)}
    if len(row_counts := {len(column) for column in columns.values()}) != 1:
        raise InputError(f"The keys {list(columns)} have {sorted(row_counts)} rows. Give each key one row per value.")
    dtype = [(key, column.dtype, column.shape[1:]) for key, column in columns.items()]
    batch = np.empty(row_counts.pop(), dtype)
    for key, column in columns.items():
        batch[key] = column
    return batch


def split_fields(batch: np.ndarray) -> dict[str, np.ndarray]:
    """The plain arrays inside a batch, by key. A batch that is not from a Dict space has the one key ``""``."""
    return {key: batch[key] for key in batch.dtype.names} if batch.dtype.names else {"": batch}


def join_fields(fields: dict[str, np.ndarray]) -> np.ndarray:
    """The inverse of :func:`split_fields`."""
    return fields[""] if fields.keys() == {""} else to_batch(fields)


def flatten_batch(batch: np.ndarray, dtype: DTypeLike = np.float32) -> np.ndarray:
    """[n, D]: all fields of the batch, flattened and concatenated."""
    return np.concatenate([x.reshape(len(batch), -1) for x in split_fields(batch).values()], axis=1, dtype=dtype)


def get_subspaces(space: spaces.Space) -> dict[str, spaces.Space]:
    """The spaces of :func:`split_fields`, under the same keys."""
    return dict(sorted(space.spaces.items())) if isinstance(space, spaces.Dict) else {"": space}


def infer_space(batch: np.ndarray) -> spaces.Space:
    """The smallest discrete space that holds integers, or an unbounded Box for anything else."""
    if batch.dtype.names:
        return spaces.Dict({key: infer_space(column) for key, column in split_fields(batch).items()})
    if batch.dtype.kind in "iub" and batch[0].size == 1:
        return spaces.Discrete(max(int(batch.max()), 0) + 1)
    if batch.dtype == np.uint8 and batch.ndim == 4:
        return spaces.Box(0, 255, batch.shape[1:], np.uint8)
    if batch.dtype.kind in "iub" and batch.ndim == 2 and batch.min() >= 0:
        return spaces.MultiDiscrete(batch.max(axis=0).astype(np.int64) + 1)
    return spaces.Box(-np.inf, np.inf, batch.shape[1:] or (1,), np.float64)


def check_space_supported(space: spaces.Space, label: str) -> None:
    """Raise unless SB3 supports the type of the space. ``label`` names the values in the message."""
    for key, subspace in get_subspaces(space).items():
        if not isinstance(subspace, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise InputError(
                f"The space of the {label}{f'[{key!r}]' * bool(key)} is a {'nested ' * bool(key)}"
                f"{type(subspace).__name__}, which is not supported: {subspace!s:.200}. {_FLATTEN_REMEDY}"
            )


def are_spaces_equivalent(first: spaces.Space, second: spaces.Space) -> bool:
    """Whether a Dataset stores the values of both in the same way. The dtype of a discrete space does not matter."""
    if isinstance(first, spaces.Dict) and isinstance(second, spaces.Dict):
        return first.keys() == second.keys() and all(are_spaces_equivalent(first[key], second[key]) for key in first)
    if isinstance(first, spaces.Discrete | spaces.MultiDiscrete) and isinstance(second, type(first)):
        has_equal_counts = np.array_equal(get_category_counts(first), get_category_counts(second))
        return has_equal_counts and np.array_equal(first.start, second.start)
    return first is second or first == second


def conform_to_space(batch: np.ndarray, space: spaces.Space, label: str) -> np.ndarray:
    """Check a batch against its space, and give it the space's shape. Discrete values become int64."""
    check_space_supported(space, label)
    if isinstance(space, spaces.Dict):
        columns = split_fields(batch)
        if columns.keys() != space.spaces.keys():
            raise InputError(
                f"The {label} have the keys {list(columns)}, unlike {space}. Pass the dataset's own space."
            )
        columns = {key: conform_to_space(columns[key], space[key], f"{label}[{key!r}]") for key in sorted(space)}
        is_unchanged = batch.dtype == [(key, column.dtype, column.shape[1:]) for key, column in columns.items()]
        return batch if is_unchanged else to_batch(columns)
    if batch.dtype.kind not in "iubf":
        raise InputError(f"The {label} must be numbers, not {batch.dtype}. Encode them as the policy observes them.")
    shape = space.shape or ()
    if squeeze_shape(batch.shape[1:]) != squeeze_shape(shape):
        raise InputError(f"The {label} have shape {batch.shape[1:]}, unlike {space}. Pass the dataset's own space.")
    if batch.dtype.kind == "f" and not np.isfinite(batch).all():
        raise InputError(f"The {label} contain NaN or infinity. Repair or remove those episodes.")
    batch = batch.reshape(len(batch), *shape)
    return batch if isinstance(space, spaces.Box) else _convert_to_indices(batch, space, label)


def squeeze_shape(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def check_starts_at_zero(space: spaces.Space, label: str) -> None:
    if np.any(getattr(space, "start", 0)):
        raise InputError(
            f"The space of the {label}, {space}, does not start at 0, and SB3's networks ignore `start`. "
            "Shift it to 0 with gymnasium.wrappers.TransformAction or TransformObservation."
        )


def _convert_to_indices(batch: np.ndarray, space: spaces.Space, label: str) -> np.ndarray:
    check_starts_at_zero(space, label)
    indices = batch.astype(np.int64, copy=False)
    is_invalid = (indices != batch) | (indices < 0) | (indices >= get_category_counts(space).reshape(batch.shape[1:]))
    if is_invalid.any():
        raise InputError(
            f"The {label} contain {batch[is_invalid][0]}, which is not in {space}. "
            "Number discrete values from 0, or pass a Box as their space."
        )
    return indices


def find_levels(actions: np.ndarray) -> list[np.ndarray]:
    """The distinct values of each dimension of discrete actions."""
    return [np.unique(column) for column in actions.reshape(len(actions), -1).T]


def encode_one_hot(actions: np.ndarray, levels: list[np.ndarray]) -> np.ndarray:
    """[n, K] flags, one for each level of each dimension."""
    columns = actions.reshape(len(actions), len(levels)).T
    return np.hstack([column[:, None] == values for column, values in zip(columns, levels, strict=True)])


def get_category_counts(space: spaces.Space) -> np.ndarray:
    """How many values each dimension of a discrete space takes, flattened."""
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel()
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2).ravel()
    assert isinstance(space, spaces.Discrete)
    return np.array([space.n])


def compute_row_keys(observations: np.ndarray) -> np.ndarray:
    """One sortable value for each observation, equal only for equal observations."""
    if observations.ndim == 1 and not observations.dtype.names:
        return observations
    rows = np.ascontiguousarray(observations).reshape(len(observations), -1)
    return rows.view(np.dtype((np.void, rows[0].nbytes))).ravel()
