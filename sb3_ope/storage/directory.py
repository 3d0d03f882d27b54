"""A stored dataset: a directory of Parquet shards, each written once and atomically."""

import json
import secrets
import time
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.common.files import write_atomically
from sb3_ope.common.ragged import concatenate_ranges
from sb3_ope.storage import streamed_rows
from sb3_ope.storage.header_json import encode_space
from sb3_ope.storage.parquet import StoredShard, has_images, read_header, write_shard
from sb3_ope.storage.shard import ArrayShard, ShardHeader, check_same_env

SHARD_PATTERN = "[!.]*.ope.parquet"  # macOS puts a metadata file ._NAME beside each file that it copies or archives


def open_shards(path: Path) -> list[StoredShard]:
    """The shards flushed to the directory ``path`` so far, or the one shard that ``path`` names."""
    remedy = "Pass the directory that a recorder or Dataset.save wrote to."
    if not path.exists():
        raise InputError(f"{path} does not exist. {remedy}")
    shard_paths = sorted(path.glob(SHARD_PATTERN)) if path.is_dir() else [path]
    if not shard_paths:
        raise InputError(
            f"The dataset is empty: {path} holds no *.ope.parquet files. {remedy} "
            "A recorder writes its first shard a few seconds after it starts."
        )
    shards = [StoredShard(shard_path.absolute()) for shard_path in shard_paths]
    # A copy of a file under another name counts once.
    return list({(shard.header.writer, shard.header.sequence): shard for shard in shards}.values())


def stream_large_images(shards: list[StoredShard]) -> streamed_rows.StreamedRows | None:
    """The observations of all shards in order, read on demand. None unless they are images too large to load."""
    shards = [shard for shard in shards if len(shard.segments)]
    byte_count = sum(sum(shard.block_rows) * shard.header.row_types["observations"].itemsize for shard in shards)
    if byte_count <= streamed_rows.MAX_BYTES_IN_MEMORY or not all(has_images(shard.header) for shard in shards):
        return None
    readers = [partial(shard.read_images, block) for shard in shards for block in range(len(shard.block_rows))]
    row_counts = np.concatenate([shard.block_rows for shard in shards])
    blocks = np.repeat(np.arange(len(row_counts)), row_counts)
    locations = np.column_stack([blocks, concatenate_ranges(np.zeros_like(row_counts), row_counts)])
    return streamed_rows.StreamedRows(readers, locations, shards[0].header.row_types["observations"])


def create_writer_id() -> str:
    """An id that is unique across processes and sorts by time."""
    return f"{time.time_ns():020d}-{secrets.token_hex(4)}"


def check_directory(directory: Path, header: ShardHeader) -> None:
    """Raise if ``directory`` holds a dataset of another env than ``header`` describes."""
    if directory.is_file():
        raise InputError(f"{directory} is a file. A dataset is stored as a directory: pass one, new or existing.")
    paths_by_env = {path.name.rpartition("-")[2]: path for path in sorted(directory.glob(SHARD_PATTERN))}
    check_same_env({str(path): read_header(path) for path in paths_by_env.values()} | {"the new dataset": header})


def add_shard(shard: ArrayShard, directory: Path) -> None:
    """Write one shard atomically. The call is idempotent, so it can be retried after a failure."""
    header = shard.header
    if header.sequence == 0:
        check_directory(directory, header)
    directory.mkdir(parents=True, exist_ok=True)
    env = json.dumps([encode_space(header.observation_space), encode_space(header.action_space), header.horizon])
    path = directory / f"{header.writer}-{header.sequence:08d}-{zlib.crc32(env.encode()):08x}.ope.parquet"
    with write_atomically(path) as file:
        write_shard(shard, file)
    if header.sequence == 0:
        try:
            check_directory(directory, header)  # a writer of another env may have found the directory empty too
        except InputError:
            path.unlink()
            raise
