"""One Dataset from several datasets, or from the shards of recordings."""

import os
from collections.abc import Iterable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.common.ragged import compute_offsets, concatenate_ranges
from sb3_ope.common.segments import Ending
from sb3_ope.common.validation import check_fits_in_memory
from sb3_ope.data.behavior import Behavior
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.provenance import Provenance
from sb3_ope.data.read_only import mark_read_only
from sb3_ope.data.validation import EMPTY_DATASET_MESSAGE
from sb3_ope.storage.shard import (
    BEHAVIOR_ARRAYS,
    CONTEXT_PREFIX,
    PROBABILITY_SOURCES,
    SIGNAL_PREFIX,
    Shard,
    ShardHeader,
    check_same_env,
    has_final_rows,
)
from sb3_ope.storage.streamed_rows import StreamedRows

_DUPLICATES_NOTE = "Some episodes were in the pooled datasets more than once. Each is counted once."


def concatenate(datasets: Iterable[Dataset]) -> Dataset:
    """Pool datasets of the same env. An episode that several of them took from one source is counted once.

    Recorded runs keep their clocks. Every other dataset is shifted in time to begin where the previous one ends.
    """
    shards = []
    for index, data in enumerate(datasets):
        if not isinstance(data, Dataset):
            raise InputError(f"datasets[{index}] is a {type(data).__name__}. Pass a list of Datasets, as load returns.")
        shards.append(data.to_shard(str(index), name=f"dataset {index}"))
    return merge_shards(shards)


def read_dataset(path: str | os.PathLike[str]) -> Dataset:
    """All shards flushed to the directory ``path`` so far, or the one shard that ``path`` names."""
    import pyarrow as pa  # slow to import

    from sb3_ope.storage.directory import open_shards, stream_large_images

    path = Path(path).expanduser().absolute()
    shards = open_shards(path)
    data = merge_shards(shards, stream_large_images(shards), path)
    pa.default_memory_pool().release_unused()
    return data


def merge_shards(shards: Sequence[Shard], images: StreamedRows | None = None, path: Path | None = None) -> Dataset:
    """Merge shards, copying each row once.

    :param images: the observations of all shards in order, if they stay on disk.
    """
    check_same_env({shard.name: shard.header for shard in shards})
    all_headers = [shard.header for shard in shards]
    final_headers = {header.writer: header for header in sorted(all_headers, key=lambda header: header.sequence)}
    shards = [shard for shard in shards if len(shard.segments)]
    if not shards:
        raise InputError(EMPTY_DATASET_MESSAGE)
    headers = [shard.header for shard in shards]

    # A fragment is a segment as one shard holds it. A flush splits an episode into two fragments.
    fragment_counts = [len(shard.segments) for shard in shards]
    writers = np.repeat(np.unique([header.writer for header in headers], return_inverse=True)[1], fragment_counts)
    fragments = _concatenate_segments(shards)
    withheld = [final_headers[header.writer].withheld for header in headers]
    fragments["policy_fingerprint"][
        np.repeat(["policy_fingerprint" in names for names in withheld], fragment_counts)
    ] = 0
    continues = np.concatenate([shard.continues for shard in shards])
    segments, segment_indices, offsets = _join_fragments(fragments, continues, writers)
    segment_ids = np.concatenate([shard.segment_ids for shard in shards])[offsets == 0]
    is_kept = ~_find_duplicates(segments, segment_ids, writers[offsets == 0])
    segments, segment_indices = segments[is_kept], np.where(is_kept, is_kept.cumsum() - 1, -1)[segment_indices]
    first_steps = compute_offsets(segments["length"])[segment_indices] + offsets

    valid_types = list(map(_get_valid_row_types, headers, withheld))
    row_types = _merge_row_types(valid_types, [header.writer for header in headers])
    arrays = _allocate_arrays({k: v for k, v in row_types.items() if images is None or k != "observations"}, segments)
    shard_fragments = np.split(np.arange(len(fragments)), np.cumsum(fragment_counts)[:-1])
    for shard, types, indices in zip(shards, valid_types, shard_fragments, strict=True):
        targets = {name: arrays[name] for name in arrays.keys() & types.keys()}
        _copy_rows(shard, targets, segment_indices[indices], first_steps[indices])
    columns: dict[str, Any] = {name: mark_read_only(array) for name, array in arrays.items()}
    if images is not None:
        rows = _compute_source_rows(fragments["length"] + 1, segment_indices, first_steps + segment_indices)
        columns["observations"] = images.select_rows(rows)

    dropped = sorted({name for header in headers for name in header.row_types} - row_types.keys())
    notes = [note for header in final_headers.values() for note in header.notes]
    notes += [_DUPLICATES_NOTE] * (not is_kept.all())
    if dropped_context := _strip_prefix(dropped, CONTEXT_PREFIX):
        notes.append(f"The context {dropped_context} was dropped, because only some of the pooled datasets have it.")
    sources = [header.source for header, types in zip(headers, valid_types, strict=True) if "log_probs" in types]
    source: Any = max(sources, key=PROBABILITY_SOURCES.index, default=None)
    horizons = [header.horizon for header, names in zip(headers, withheld, strict=True) if "horizon" not in names]
    incomplete_signals = {name for header in all_headers for name in header.incomplete_signals}
    return Dataset(
        columns["observations"],
        columns["actions"],
        columns["rewards"],
        mark_read_only(segments),
        observation_space=headers[0].observation_space,
        action_space=headers[0].action_space,
        behavior=source and Behavior(source=source, **{name: columns.get(name) for name in BEHAVIOR_ARRAYS}),
        masks=columns.get("masks"),
        horizon=next(filter(None, horizons), None),
        spaces_inferred=all(header.spaces_inferred for header in headers),
        signals={name: columns[SIGNAL_PREFIX + name] for name in _strip_prefix(columns, SIGNAL_PREFIX)},
        context={name: columns[CONTEXT_PREFIX + name] for name in _strip_prefix(columns, CONTEXT_PREFIX)},
        notes=tuple(dict.fromkeys(notes)),
        provenance=Provenance.from_flags(
            {flag for header in all_headers for flag in header.flags},
            path=path,
            normalized=max((header.normalized for header in headers), key=[False, None, True].index),
            incomplete_signals=tuple(sorted(incomplete_signals.union(_strip_prefix(dropped, SIGNAL_PREFIX)))),
        ),
        segment_ids=segment_ids[is_kept],
    )


def _strip_prefix(names: Iterable[str], prefix: str) -> list[str]:
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _concatenate_segments(shards: Sequence[Shard]) -> np.ndarray:
    """Unrecorded datasets (run 0) all start at clock 0. Shift them, so that they do not appear to be concurrent."""
    tables, end_clock = [shard.segments.copy() for shard in shards], 0
    for segments in tables:
        is_unrecorded = segments["run"] == 0
        segments["clock"][is_unrecorded] += end_clock
        end_clock = (segments["clock"] + segments["length"])[is_unrecorded].max(initial=end_clock)
    return np.concatenate(tables)


def _join_fragments(
    fragments: np.ndarray, continues: np.ndarray, writers: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The joined segments, each fragment's segment index, and each fragment's step offset within that segment."""
    order = np.lexsort((fragments["clock"], fragments["env"], fragments["run"], writers))
    previous, current = fragments[order[:-1]], fragments[order[1:]]
    is_joined = (
        continues[order[1:]]
        & (writers[order[:-1]] == writers[order[1:]])
        & (previous[["run", "env"]] == current[["run", "env"]])
        & (previous["ending"] == Ending.OPEN)
        & (previous["clock"] + previous["length"] == current["clock"])
    )
    is_head = np.r_[True, ~is_joined]
    heads, tails = order[is_head], order[np.r_[~is_joined, True]]
    head_indices = np.empty_like(order)
    head_indices[order] = heads[is_head.cumsum() - 1]
    offsets = fragments["clock"] - fragments["clock"][head_indices]

    segments = fragments.copy()
    segments["length"][heads] = offsets[tails] + fragments["length"][tails]
    for name in ("ending", "has_last"):
        segments[name][heads] = fragments[name][tails]
    fingerprints = fragments["policy_fingerprint"]
    segments["policy_fingerprint"][head_indices[fingerprints != fingerprints[head_indices]]] = 0
    heads = np.sort(heads)
    return segments[heads], np.searchsorted(heads, head_indices), offsets


def _find_duplicates(segments: np.ndarray, segment_ids: np.ndarray, writers: np.ndarray) -> np.ndarray:
    """[M], which segments another writer also holds. The longest copy, or else the first, is not a duplicate.

    A recorded segment is identified by its run, env and clock, which also match between two recorders of one run.
    """
    keys = np.stack([np.where(segments["run"] == 0, segment_ids, segments["clock"]), segments["env"], segments["run"]])
    order = np.lexsort((-segments["length"], *keys))
    is_first = np.r_[True, (keys[:, order[1:]] != keys[:, order[:-1]]).any(axis=0)]
    is_duplicate = np.empty(len(order), bool)
    is_duplicate[order] = writers[order] != writers[order[is_first]][is_first.cumsum() - 1]
    return is_duplicate


def _get_valid_row_types(header: ShardHeader, withheld: tuple[str, ...]) -> dict[str, np.dtype]:
    invalid = {*withheld, *(BEHAVIOR_ARRAYS if "probabilities" in withheld or not header.source else ())}
    return {name: row_type for name, row_type in header.row_types.items() if name not in invalid}


def _merge_row_types(shard_types: list[dict[str, np.dtype]], writers: list[str]) -> dict[str, np.dtype]:
    """The arrays of the merged dataset: those whose missing rows, if there are any, have a correct fill value."""
    row_types = {}
    for name in dict.fromkeys(name for types in shard_types for name in types):
        found = [types[name] for types in shard_types if name in types]
        if name.startswith(SIGNAL_PREFIX):  # 0 until a recording first sees it; unknown in one that never does
            is_complete = set(writers) == {w for w, types in zip(writers, shard_types, strict=True) if name in types}
        elif name in BEHAVIOR_ARRAYS:  # NaN cannot mark a missing mean, because there it marks a uniform draw
            is_complete = name == "latents" or len(found) == sum("log_probs" in types for types in shard_types)
        else:
            is_complete = len(found) == len(shard_types)
        if not is_complete:
            continue
        if len(shapes := {row_type.shape for row_type in found}) > 1:
            raise InputError(f"The datasets' {name} have the row shapes {shapes}. Pool only datasets of the same env.")
        base_types = {row_type.base for row_type in found} | (
            {np.dtype(np.float16)} if name in BEHAVIOR_ARRAYS else set()
        )
        row_types[name] = np.dtype((reduce(np.promote_types, base_types), found[0].shape))
    return row_types


def _allocate_arrays(row_types: dict[str, np.dtype], segments: np.ndarray) -> dict[str, np.ndarray]:
    row_counts = {name: int(segments["length"].sum()) + len(segments) * has_final_rows(name) for name in row_types}
    check_fits_in_memory(sum(row_counts[name] * row_types[name].itemsize for name in row_types), "The dataset")
    arrays = {name: np.zeros(row_counts[name], row_type) for name, row_type in row_types.items()}
    for name in arrays.keys() & BEHAVIOR_ARRAYS:
        arrays[name].fill(np.nan)
    return arrays


def _compute_source_rows(row_counts: np.ndarray, segment_indices: np.ndarray, first_rows: np.ndarray) -> np.ndarray:
    """For each merged observation, its row in the concatenated fragments. ``first_rows`` are their destinations."""
    is_kept = segment_indices >= 0
    sources = np.empty((first_rows + row_counts)[is_kept].max(), np.int64)
    sources[concatenate_ranges(first_rows[is_kept], row_counts[is_kept])] = concatenate_ranges(
        compute_offsets(row_counts)[is_kept], row_counts[is_kept]
    )
    return sources


def _copy_rows(
    shard: Shard, arrays: dict[str, np.ndarray], segment_indices: np.ndarray, first_steps: np.ndarray
) -> None:
    """Copy each fragment of the shard to its first step in ``arrays``, unless its segment index is -1."""
    lengths = shard.segments["length"]
    step_starts = compute_offsets(lengths), first_steps
    observation_starts = compute_offsets(lengths + 1), first_steps + segment_indices
    copied_counts = dict.fromkeys(arrays, 0)
    for batch in shard.iterate_batches(arrays):
        for name in arrays.keys() & batch.keys():
            source_starts, target_starts = observation_starts if has_final_rows(name) else step_starts
            rows = copied_counts[name] + np.arange(len(batch[name]))
            fragments = np.searchsorted(source_starts, rows, side="right") - 1
            kept = slice(None) if segment_indices.min() >= 0 else segment_indices[fragments] >= 0
            arrays[name][(rows - source_starts[fragments] + target_starts[fragments])[kept]] = batch[name][kept]
            copied_counts[name] += len(rows)
