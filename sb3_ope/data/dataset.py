"""The dataset that every estimator reads."""

import copy
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.common.ragged import compute_offsets, concatenate_ranges
from sb3_ope.common.segments import Ending, create_segment_ids
from sb3_ope.common.spaces import conform_to_space
from sb3_ope.common.validation import check_name
from sb3_ope.data import validation
from sb3_ope.data.behavior import Behavior
from sb3_ope.data.provenance import Provenance
from sb3_ope.data.read_only import copy_if_writeable, mark_read_only
from sb3_ope.storage.shard import CONTEXT_PREFIX, SIGNAL_PREFIX, ArrayShard, ShardHeader
from sb3_ope.storage.streamed_rows import StreamedRows

_MAX_UNCHUNKED_STEPS = 2**19
_CHUNK_ROWS = 2**15
_CHUNK_BYTES = 2**26


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """N logged steps in M segments, in flat, validated, read-only arrays. Writeable arguments are copied.

    A segment that has both its start and its ending is a whole episode; ``len`` and ``returns`` count only those.
    The models are also fitted to the other segments.

    :param observations: [N + M, ...], unnormalized. Each segment has one more observation than actions. The images
        of a large stored dataset stay on disk, as :class:`~sb3_ope.storage.streamed_rows.StreamedRows`.
    :param actions: [N, ...], as the env received them, in its units.
    :param rewards: [N], unnormalized.
    :param segments: [M], from :func:`~sb3_ope.common.segments.make_segments`.
    :param behavior: the behavior policy's probabilities, if there are any.
    :param masks: [N + M, K], the discrete choices that the env allowed at each observation, in MaskablePPO's layout.
        A final observation whose mask is unknown allows none.
    :param horizon: the time limit, if the env's spec or the user gave one.
    :param spaces_inferred: the spaces were inferred from the values, so the env's own may be larger.
    :param signals: [N] each, further quantities that are summed over an episode like the reward, such as ``cost``.
    :param context: [N + M, ...] each, inputs of the models that the policy does not observe.
    :param notes: warnings that every result from this dataset repeats.
    :param segment_ids: [M], kept by ``take`` and ``save`` so that pooling recognizes copies. By default they are new.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    segments: np.ndarray
    _: KW_ONLY
    observation_space: spaces.Space
    action_space: spaces.Space
    behavior: Behavior | None = None
    masks: np.ndarray | None = None
    horizon: int | None = None
    spaces_inferred: bool = False
    signals: Mapping[str, np.ndarray] = field(default_factory=dict)
    context: Mapping[str, np.ndarray] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    provenance: Provenance = field(default_factory=Provenance)
    segment_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    def __post_init__(self) -> None:
        validation.check_layout(self.observations, self.actions, self.rewards, self.segments)
        lengths, row_count = self.lengths, len(self.observations)
        has_ids = len(self.segment_ids) == len(self.segments)
        arrays = {
            "segments": self.segments,
            "segment_ids": self.segment_ids if has_ids else create_segment_ids(len(self.segments)),
            "actions": conform_to_space(self.actions, self.action_space, "actions"),
            "rewards": validation.check_signal("reward", self.rewards, lengths),
        }
        if not self.is_streamed:
            arrays["observations"] = conform_to_space(self.observations, self.observation_space, "observations")
        if self.masks is not None:
            arrays["masks"] = validation.check_masks(self.masks, self.action_space, row_count)
        if self.behavior is not None:
            validation.check_behavior(self.behavior, self.action_space, lengths)
        validation.check_column_names(self.signals, self.context)
        signals = {k: copy_if_writeable(validation.check_signal(k, v, lengths), v) for k, v in self.signals.items()}
        context = {k: copy_if_writeable(validation.check_context(k, v, lengths), v) for k, v in self.context.items()}
        vars(self).update(
            {name: copy_if_writeable(array, getattr(self, name)) for name, array in arrays.items()},
            signals=MappingProxyType(signals),
            context=MappingProxyType(context),
            behavior=self.behavior and self.behavior.map_columns(lambda column: copy_if_writeable(column, column)),
            horizon=validation.check_horizon(self.horizon),
        )

    def __getstate__(self) -> dict[str, Any]:
        state = {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}
        return state | {
            "signals": dict(self.signals),
            "context": dict(self.context),
            "_cache": vars(self).get("_cache", {}),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickle and deepcopy return writeable arrays."""
        vars(self).update({k: mark_read_only(v) if isinstance(v, np.ndarray) else v for k, v in state.items()})
        for name in ("signals", "context"):
            vars(self)[name] = MappingProxyType({key: mark_read_only(array) for key, array in state[name].items()})
        vars(self)["behavior"] = self.behavior and self.behavior.map_columns(mark_read_only)

    def __len__(self) -> int:
        return int(self.is_whole.sum())

    def __repr__(self) -> str:
        probabilities = self.behavior.source if self.behavior else "no"
        signals = f", signals: {', '.join(self.signals)}" if self.signals else ""
        return (
            f"Dataset({len(self):,} episodes, {len(self.segments) - len(self):,} partial, "
            f"{self.n_steps:,} steps, {probabilities} probabilities{signals})"
        )

    @property
    def path(self) -> Path | None:
        """The file or directory that ``load`` read."""
        return self.provenance.path

    def attach_source(self, path: Path | None) -> Self:
        """This dataset as read from ``path``, with ``segment_ids`` that are equal each time the same source is read."""
        if self.path is not None:  # a stored dataset has its ids
            return self
        content = [str(path and path.resolve()).encode(), self.lengths, self.rewards, self.actions]
        content.append(self.observations[:: max(self.n_steps // 1000, 1)])  # hashing all images would be slow
        data = copy.copy(self)  # `replace` would validate all rows again
        vars(data).update(
            provenance=replace(self.provenance, path=path and path.absolute()),
            segment_ids=mark_read_only(create_segment_ids(len(self.segments), *content)),
            _cache={},
        )
        return data

    @property
    def cluster_ids(self) -> np.ndarray | None:
        """[M], equal for the dependent episodes of one user or machine. None if there are no clusters."""
        clusters = self.segments["cluster"]
        return np.where(clusters < 0, -1 - np.arange(len(clusters)), clusters) if (clusters >= 0).any() else None

    def memoize[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """The result of ``compute``, cached for the lifetime of this dataset, whose arrays never change."""
        cache = vars(self).setdefault("_cache", {})
        if key not in cache:
            cache[key] = compute()
        return cache[key]

    def get_signal(self, name: str) -> np.ndarray:
        """[N], the rewards or one of ``signals``."""
        names = ["reward", *self.signals]
        if name not in names and name in self.provenance.incomplete_signals:
            raise InputError(
                f"The signal {name!r} was recorded for only some of the pooled episodes. Evaluate it on the datasets "
                f"that have it, or choose from: {', '.join(names)}."
            )
        check_name(name, names, "signal")
        return self.rewards if name == "reward" else self.signals[name]

    def select_signal(self, name: str) -> Self:
        """This dataset with the named signal as its rewards."""
        if name == "reward":
            return self
        return self.memoize(("signal", name), lambda: replace(self, rewards=self.get_signal(name)))

    @property
    def n_steps(self) -> int:
        return len(self.rewards)

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.observations, StreamedRows)

    @property
    def chunk_rows(self) -> int:
        """How many observations to process at a time, so that a large dataset is never copied whole."""
        row_bytes = self.observations.dtype.itemsize * int(np.prod(self.observations.shape[1:]))
        max_rows = _CHUNK_ROWS if self.n_steps > _MAX_UNCHUNKED_STEPS else 2 * _MAX_UNCHUNKED_STEPS
        return int(np.clip(_CHUNK_BYTES // row_bytes, 1, max_rows))

    @cached_property
    def lengths(self) -> np.ndarray:
        """[M], the number of steps in each segment."""
        return mark_read_only(self.segments["length"].copy())

    @cached_property
    def first_steps(self) -> np.ndarray:
        """[M], each segment's first index in ``actions`` and ``rewards``."""
        return mark_read_only(compute_offsets(self.lengths))

    @property
    def is_whole(self) -> np.ndarray:
        """[M], which segments are whole episodes."""
        return self.segments["has_start"] & (self.segments["ending"] != Ending.OPEN)

    @cached_property
    def rows(self) -> np.ndarray:
        """[N]: step i is the transition from ``observations[rows[i]]`` to ``observations[rows[i] + 1]``."""
        return mark_read_only(concatenate_ranges(compute_offsets(self.lengths + 1), self.lengths))

    @cached_property
    def times(self) -> np.ndarray:
        """[N], each step's index within its segment."""
        return mark_read_only(concatenate_ranges(np.zeros_like(self.lengths), self.lengths))

    @property
    def has_next(self) -> np.ndarray:
        """[N], which steps' next observation is known. That of the others is a placeholder: do not fit to it."""
        flags = np.ones(self.n_steps, dtype=bool)
        flags[self.first_steps + self.lengths - 1] = self.segments["has_last"]
        return flags

    @property
    def start_observations(self) -> np.ndarray:
        """The first observation of every episode whose start was logged, finished or not."""
        return self.observations[compute_offsets(self.lengths + 1)[self.segments["has_start"]]]

    def returns(self, gamma: float = 1.0, horizon: int | None = None, signal: str = "reward") -> np.ndarray:
        """The return of each whole episode, up to the horizon if one is given."""
        all_times = np.arange(self.lengths.max())
        discounts = float(gamma) ** all_times * (all_times < (horizon or np.inf))
        totals, values = [], self.get_signal(signal)
        for segments, steps in self._iterate_chunk_slices():
            lengths = self.lengths[segments]
            times = concatenate_ranges(np.zeros_like(lengths), lengths)
            totals.append(np.add.reduceat(values[steps] * discounts[times], compute_offsets(lengths)))
        return np.concatenate(totals)[self.is_whole]

    def iterate_chunks(self) -> Iterator[tuple[slice, Self]]:
        """Consecutive groups of segments, as datasets that share this one's memory, each with its step slice."""
        for segments, steps in self._iterate_chunk_slices():
            yield steps, self.take(np.arange(segments.start, segments.stop))

    def _iterate_chunk_slices(self) -> Iterator[tuple[slice, slice]]:
        first_segments = np.flatnonzero(np.diff(self.first_steps // self.chunk_rows, prepend=-1))
        step_bounds = np.append(self.first_steps, self.n_steps)
        for start, stop in pairwise([*first_segments, len(self.segments)]):
            yield slice(start, stop), slice(step_bounds[start], step_bounds[stop])

    def take(self, indices: np.ndarray, max_length: int | None = None) -> Self:
        """A dataset of the indexed segments, in that order. A segment longer than ``max_length`` is truncated there."""
        segments, provenance = self.segments[indices].copy(), self.provenance
        if max_length is not None:
            is_truncated = segments["length"] + (segments["ending"] == Ending.OPEN) > max_length
            segments["ending"][is_truncated] = Ending.TRUNCATED
            if is_truncated.any():  # these returns can no longer be compared with Monitor's
                provenance = replace(provenance, unverified_rewards=False)
            segments["has_last"] |= segments["length"] > max_length
            segments["length"] = np.minimum(segments["length"], max_length)
        select_steps = _create_selector(self.first_steps[indices], segments["length"])
        select_rows = _create_selector(compute_offsets(self.lengths + 1)[indices], segments["length"] + 1)
        return replace(
            self,
            observations=select_rows(self.observations),
            actions=select_steps(self.actions),
            rewards=select_steps(self.rewards),
            signals={name: select_steps(values) for name, values in self.signals.items()},
            context={name: select_rows(values) for name, values in self.context.items()},
            segments=mark_read_only(segments),
            segment_ids=self.segment_ids[indices],
            provenance=provenance,
            behavior=self.behavior and self.behavior.map_columns(select_steps),
            masks=None if self.masks is None else select_rows(self.masks),
        )

    def to_shard(
        self,
        writer: str,
        sequence: int = 0,
        *,
        continues: np.ndarray | None = None,
        withheld: tuple[str, ...] = (),
        name: str = "this dataset",
    ) -> ArrayShard:
        """This dataset's arrays and metadata, for writing or pooling. See ``ShardHeader`` and ``Shard``."""
        arrays = {"observations": self.observations, "actions": self.actions, "rewards": self.rewards}
        arrays |= self.behavior.get_columns() if self.behavior else {}
        arrays |= {} if self.masks is None else {"masks": self.masks}
        arrays |= {SIGNAL_PREFIX + key: values for key, values in self.signals.items()}
        arrays |= {CONTEXT_PREFIX + key: values for key, values in self.context.items()}
        header = ShardHeader(
            self.observation_space,
            self.action_space,
            self.horizon,
            spaces_inferred=bool(self.spaces_inferred),
            normalized=None if self.provenance.normalized is None else bool(self.provenance.normalized),
            notes=tuple(self.notes),
            source=self.behavior.source if self.behavior else None,
            row_types={key: np.dtype((array.dtype, array.shape[1:])) for key, array in arrays.items()},
            writer=writer,
            sequence=sequence,
            withheld=withheld,
            flags=self.provenance.get_flags(),
            incomplete_signals=self.provenance.incomplete_signals,
        )
        continues = np.zeros(len(self.segments), bool) if continues is None else continues
        return ArrayShard(header, arrays, self.segments, self.segment_ids, continues, name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Append this dataset to the directory ``path``, as Parquet. A directory of another env is refused."""
        from sb3_ope.storage.directory import add_shard, create_writer_id  # pyarrow is slow to import

        add_shard(self.to_shard(create_writer_id()), Path(path).expanduser())


def _create_selector(starts: np.ndarray, lengths: np.ndarray) -> Callable[[Any], Any]:
    """A function that selects these ranges of rows from a Dataset's array. Adjacent ranges are not copied."""
    are_adjacent = len(starts) and (starts[1:] == (starts + lengths)[:-1]).all()
    index = slice(starts[0], starts[-1] + lengths[-1]) if are_adjacent else concatenate_ranges(starts, lengths)
    return lambda array: array.select_rows(index) if isinstance(array, StreamedRows) else mark_read_only(array[index])
