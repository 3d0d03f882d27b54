"""One shard as a Parquet file. docs/methods/storage-format.md specifies the format.

A segment of T steps is T + 1 rows. Each row has an observation. The first T also have a step's action, reward, signals
and probabilities; the final row has the segment's metadata instead.
"""

import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import Ending, compute_final_rows, create_segment_ids, make_segments
from sb3_ope.common.validation import check_fits_in_memory
from sb3_ope.storage.header_json import decode_header, encode_header
from sb3_ope.storage.shard import ArrayShard, ShardHeader, has_final_rows

FORMAT_VERSION = 2
# Listed here so that a change to SEGMENT cannot change the format by accident.
_FORMAT_1_FIELDS = ("length", "ending", "has_start", "run", "env", "clock", "began_at", "learning", "shared_coin")
_SEGMENT_FIELDS = {1: _FORMAT_1_FIELDS, 2: (*_FORMAT_1_FIELDS, "reset_seed", "policy_fingerprint", "cluster")}
# Arrow's default allocator maps new memory for each thread, which dominates the time of a small flush.
_POOL = pa.system_memory_pool()


def write_shard(shard: ArrayShard, file: BinaryIO) -> None:
    header = encode_header(shard.header).encode()
    segments = _encode_segments(shard)
    tables = _encode_tables(shard, segments)
    first_table = next(tables, None)
    schema = pa.schema({"segment": segments.type}) if first_table is None else first_table.schema
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False, "store_schema": False}
    with pq.ParquetWriter(file, schema, write_page_checksum=True, memory_pool=_POOL, **options) as writer:
        if first_table is not None:
            writer.write_table(first_table)
        for table in tables:
            writer.write_table(table)
        writer.add_key_value_metadata(
            {"sb3_ope.format": str(FORMAT_VERSION), "sb3_ope.header": header, "sb3_ope.crc32": str(zlib.crc32(header))}
        )


def read_header(path: Path) -> ShardHeader:
    with _open_parquet(path) as file:
        return _read_metadata(file, path)[1]


def has_images(header: ShardHeader) -> bool:
    row_type = header.row_types.get("observations")
    return row_type is not None and row_type.base == np.uint8 and len(row_type.shape) == 3


class StoredShard:
    """A shard in a file. The constructor reads only the header and the segments."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        with _open_parquet(path) as file:
            version, self.header = _read_metadata(file, path)
            row_count = file.metadata.num_rows
            self.block_rows = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            row_bytes = {name: row_type.itemsize for name, row_type in self.header.row_types.items()}
            image_bytes = row_bytes.pop("observations") if has_images(self.header) else 0  # images can stay on disk
            block_bytes = max(self.block_rows, default=0) * image_bytes
            check_fits_in_memory(row_count * sum(row_bytes.values()) + block_bytes, self.name)
            if bool(row_count) != bool(self.header.row_types):
                raise ValueError(f"its header does not match its {row_count:,} rows")
            self._read_segments(file, version)
            lengths = self.segments["length"]
            if ((lengths < 1) | (lengths > row_count)).any() or (lengths + 1).sum() != row_count:
                raise ValueError(f"its segment lengths do not sum to its {row_count:,} rows")
            if not np.isin(self.segments["ending"], list(Ending)).all():
                raise ValueError("a segment has an unknown ending")

    def _read_segments(self, file: pq.ParquetFile, version: int) -> None:
        batches = file.iter_batches(columns=["segment"], use_threads=False)
        column = pa.chunked_array(
            [batch["segment"].drop_null() for batch in batches], file.schema_arrow.field("segment").type
        )
        stored = column.combine_chunks()
        fields = {field.name: stored.field(field.name) for field in stored.type}
        self.segments = make_segments(**{name: _to_numpy(fields[name]) for name in _SEGMENT_FIELDS[version]})
        if "lacks_last" in fields:
            self.segments["has_last"] = ~_to_numpy(fields["lacks_last"])
        self.continues = _to_numpy(fields["continues"]).astype(bool)
        if version == 1:
            self.segment_ids = create_segment_ids(len(stored), f"{self.header.writer}-{self.header.sequence}".encode())
        else:
            self.segment_ids = _to_numpy(fields["id"]).astype(np.int64)

    def read_images(self, block: int) -> np.ndarray:
        """The observations of one row group."""
        with _open_parquet(self.path) as file:
            column = file.read_row_group(block, ["observations"], use_threads=False)["observations"]
            return _decode_column(column).reshape(len(column), *self.header.row_types["observations"].shape)

    def iterate_batches(self, names: Collection[str]) -> Iterator[dict[str, np.ndarray]]:
        final_rows = compute_final_rows(self.segments["length"])
        row_types = {name: row_type for name, row_type in self.header.row_types.items() if name in names}
        columns = [
            column for name, row_type in row_types.items() for column, _ in _split_columns(name, np.empty(0, row_type))
        ]
        with _open_parquet(self.path) as file:
            start = 0
            for group in range(file.num_row_groups):
                table = file.read_row_group(group, columns, use_threads=False)
                step_count = len(table) - np.diff(np.searchsorted(final_rows, [start, start + len(table)]))[0]
                batch = {}
                for name, row_type in row_types.items():
                    batch[name] = np.empty(len(table) if has_final_rows(name) else step_count, row_type)
                    for column, values in _split_columns(name, batch[name]):
                        values[...] = _decode_column(table[column]).reshape(values.shape)
                yield batch
                start += len(table)
            if start != final_rows[-1] + 1:
                raise ValueError("some of its rows are missing")


@contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except (InputError, PermissionError):
        raise
    except Exception as error:  # Arrow, JSON, NumPy and Gymnasium raise no common type for a damaged file
        raise InputError(
            f"The shard {path} is damaged: {str(error).strip():.200}. Restore it, or move it out of the directory: "
            "the other shards open without it."
        ) from error


def _read_metadata(file: pq.ParquetFile, path: Path) -> tuple[int, ShardHeader]:
    """The format version and the header."""
    metadata = file.metadata.metadata or {}
    if b"sb3_ope.format" not in metadata:
        raise InputError(f"{path} was not written by sb3-ope, or is damaged. Move it out of the dataset's directory.")
    version = int(metadata[b"sb3_ope.format"])
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this sb3-ope reads up to {FORMAT_VERSION}. Upgrade sb3-ope."
        )
    if zlib.crc32(metadata[b"sb3_ope.header"]) != int(metadata[b"sb3_ope.crc32"]):
        raise ValueError("its header fails its checksum")
    return version, decode_header(metadata[b"sb3_ope.header"], version)


def _encode_segments(shard: ArrayShard) -> pa.StructArray:
    fields = {name: shard.segments[name] for name in _SEGMENT_FIELDS[FORMAT_VERSION]}
    fields |= {"id": shard.segment_ids, "continues": shard.continues, "lacks_last": ~shard.segments["has_last"]}
    return pa.StructArray.from_arrays(list(map(_to_arrow, fields.values())), list(fields))


def _encode_tables(shard: ArrayShard, segments: pa.StructArray) -> Iterator[pa.Table]:
    final_rows, start = compute_final_rows(shard.segments["length"]), 0
    for batch in shard.iterate_batches():
        is_final = np.zeros(len(batch["observations"]), bool)
        first_segment, stop_segment = np.searchsorted(final_rows, [start, start + len(is_final)])
        is_final[final_rows[first_segment:stop_segment] - start] = True
        step_indices = _to_arrow(np.cumsum(~is_final) - 1, is_valid=~is_final)
        segment_indices = _to_arrow(first_segment + is_final.cumsum() - 1, is_valid=is_final)
        columns = {
            column: _encode_column(values)
            if has_final_rows(name)
            else pc.take(_encode_column(values), step_indices, memory_pool=_POOL)
            for name, array in batch.items()
            for column, values in _split_columns(name, array)
        }
        columns["segment"] = pc.take(segments, segment_indices, memory_pool=_POOL)
        yield pa.Table.from_arrays(list(columns.values()), list(columns))
        start += len(is_final)


def _split_columns(name: str, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each column's name with a view of its values. A structured array has a column for each field."""
    if array.dtype.names is None:
        yield name, array
    for key in array.dtype.names or ():
        yield from _split_columns(f"{name}/{quote(key, safe='')}", array[key])


def _encode_column(values: np.ndarray) -> pa.Array:
    flat = _to_arrow(values)
    if values.ndim == 1:
        return flat
    width = int(np.prod(values.shape[1:]))
    if values.dtype == np.uint8:  # Parquet would widen every pixel of a list to 32 bits
        return pa.Array.from_buffers(pa.binary(width), len(values), flat.buffers())
    return pa.ListArray.from_arrays(_to_arrow(np.arange(len(values) + 1, dtype=np.int32) * width), flat)


def _to_arrow(values: np.ndarray, is_valid: np.ndarray | None = None) -> pa.Array:
    """The flattened values. ``pa.array`` would import pandas, which takes longer than recording a short run."""
    flat = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).ravel()
    data = np.packbits(flat, bitorder="little") if flat.dtype == bool else flat
    validity = None if is_valid is None else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    return pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [validity, pa.py_buffer(data)])


def _decode_column(chunks: pa.ChunkedArray) -> np.ndarray:
    """The flattened non-null values."""
    column = chunks.combine_chunks()
    if pa.types.is_list(column.type):
        return _to_numpy(column.flatten())
    column = column.drop_null()
    if pa.types.is_fixed_size_binary(column.type):
        width = column.type.byte_width
        return np.frombuffer(column.buffers()[1] or b"", np.uint8, len(column) * width, column.offset * width)
    return _to_numpy(column)


def _to_numpy(values: pa.Array) -> np.ndarray:
    if values.null_count:
        raise ValueError("some of its values are missing")
    return values.to_numpy(zero_copy_only=False)
