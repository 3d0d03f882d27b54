"""A shard: the segments that a recorder flushes at once, that one Parquet file holds, and that pooling merges."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import SEGMENT, compute_final_rows
from sb3_ope.common.spaces import are_spaces_equivalent

SIGNAL_PREFIX, CONTEXT_PREFIX = "signals/", "context/"
REQUIRED_ARRAYS = ("observations", "actions", "rewards")
BEHAVIOR_ARRAYS = ("log_probs", "probs", "mean", "std", "latents")
PROBABILITY_SOURCES = ("exact", "declared", "fitted")  # from the most reliable to the least
_BATCH_BYTES = 16 * 2**20
_BATCH_ROWS = 2**17


def has_final_rows(array_name: str) -> bool:
    """Whether the array has a row for each observation, [N + M, ...], and not for each step, [N, ...]."""
    return array_name in ("observations", "masks") or array_name.startswith(CONTEXT_PREFIX)


@dataclass(frozen=True)
class ShardHeader:
    """A shard's metadata. Fields without a description are those of ``Dataset`` and ``Provenance``.

    :param source: one of ``PROBABILITY_SOURCES``, or None if there are no behavior probabilities.
    :param row_types: for each array that is present, the dtype of one row, including its shape.
    :param writer: an id that all shards of one recording share.
    :param sequence: the shard's index in the recording. The last shard's ``notes`` and ``withheld`` apply to all.
    :param withheld: data that the recording wrote but readers must discard: ``"probabilities"``, ``"horizon"``,
        ``"policy_fingerprint"`` or ``"signals/NAME"``.
    :param flags: the names of the boolean ``Provenance`` fields that are true.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    horizon: int | None
    spaces_inferred: bool = False
    normalized: bool | None = None
    notes: tuple[str, ...] = ()
    source: str | None = None
    row_types: Mapping[str, np.dtype] = field(default_factory=dict)
    writer: str = ""
    sequence: int = 0
    withheld: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    incomplete_signals: tuple[str, ...] = ()


def check_same_env(headers: Mapping[str, ShardHeader]) -> None:
    """Raise unless all datasets, keyed by their name in messages, have equal spaces and equal or unknown horizons."""
    for key in ("observation_space", "action_space", "horizon"):
        known = [(name, value) for name, header in headers.items() if (value := getattr(header, key)) is not None]
        for name, value in known[1:]:
            if not (value == known[0][1] if key == "horizon" else are_spaces_equivalent(value, known[0][1])):
                raise InputError(
                    f"The {key.replace('_', ' ')} of {name} is {value}, but that of {known[0][0]} is {known[0][1]}. "
                    "Keep datasets of different envs in separate directories. If the env is the same, "
                    f"build both datasets with the same {key}=."
                )


class Shard(Protocol):
    @property
    def name(self) -> str:
        """How error messages refer to the shard."""

    @property
    def header(self) -> ShardHeader: ...

    @property
    def segments(self) -> np.ndarray: ...

    @property
    def segment_ids(self) -> np.ndarray: ...

    @property
    def continues(self) -> np.ndarray:
        """[M], which segments continue an open segment of the writer's previous shard."""

    def iterate_batches(self, names: Collection[str]) -> Iterator[dict[str, np.ndarray]]:
        """Consecutive slices of the arrays, by name. Arrays that are not in ``names`` may be omitted."""


@dataclass(frozen=True, eq=False)
class ArrayShard:
    """A shard in memory, from ``Dataset.to_shard``.

    ``ArrayShard(header)`` has no segments, and only updates its recording's ``flags``, ``notes`` and ``withheld``.
    """

    header: ShardHeader
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    segments: np.ndarray = field(default_factory=lambda: np.empty(0, SEGMENT))
    segment_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    continues: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    name: str = "this dataset"

    def iterate_batches(self, names: Collection[str] = ()) -> Iterator[dict[str, np.ndarray]]:
        """Each batch has a bounded number of observations and their steps, so a large shard is never copied whole."""
        if not self.arrays:
            return
        row_bytes = sum(row_type.itemsize for row_type in self.header.row_types.values())
        batch_rows = int(np.clip(_BATCH_BYTES // row_bytes, 1, _BATCH_ROWS))
        final_rows = compute_final_rows(self.segments["length"])
        for start in range(0, len(self.arrays["observations"]), batch_rows):
            rows = np.array([start, start + batch_rows])
            steps = rows - np.searchsorted(final_rows, rows)
            yield {
                name: array[slice(*(rows if has_final_rows(name) else steps))] for name, array in self.arrays.items()
            }
