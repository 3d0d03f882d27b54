import errno
import json
import os
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import Ending, make_segments
from sb3_ope.common.spaces import to_batch
from sb3_ope.data.behavior import Behavior
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.pooling import concatenate, read_dataset
from sb3_ope.data.provenance import Provenance
from sb3_ope.storage import directory, shard

VECTOR = spaces.Box(np.float32([-np.inf, 0.1]), np.float32([0.3, np.inf]))
IMAGE = spaces.Box(0, 255, (2, 3, 4), np.uint8)
PLAIN_SPACES = [
    VECTOR,
    IMAGE,
    spaces.Box(-1, 1, (), np.float64),
    spaces.Box(-1, 1, (2, 2), np.float16),
    spaces.Box(-5, 2**40, (1,), np.int64),
    spaces.Box(0, 1, (3,), np.bool_),
    spaces.Discrete(3),
    spaces.MultiDiscrete([[2, 3], [4, 5]]),
    spaces.MultiBinary(3),
    spaces.MultiBinary([2, 2]),
]
DICT = spaces.Dict({"z.é/": VECTOR, "image": IMAGE, "segment": spaces.Discrete(4)})
TWO_ACTIONS = spaces.Discrete(2)


def make_random_dataset(
    lengths=(2, 3), observation_space=VECTOR, action_space=TWO_ACTIONS, seed=0, columns=(), **options
):
    rng, step_count = np.random.default_rng(seed), sum(lengths)
    observation_space.seed(seed), action_space.seed(seed)
    segments = options.pop("segments", make_segments(lengths, Ending.TERMINATED))
    arrays = {
        name: np.where(rng.random((step_count, 2)) < 0.2, np.nan, rng.random((step_count, 2))) for name in columns
    }
    source = options.pop("source", "exact")
    return Dataset(
        to_batch([observation_space.sample() for _ in range(step_count + len(lengths))]),
        to_batch([action_space.sample() for _ in range(step_count)]),
        rng.normal(size=step_count),
        segments,
        observation_space=observation_space,
        action_space=action_space,
        behavior=Behavior(-rng.random(step_count), source, **arrays) if source else None,
        **options,
    )


def assert_datasets_equal(actual, expected):
    for name in ("observation_space", "action_space", "horizon", "spaces_inferred", "notes"):
        assert getattr(actual, name) == getattr(expected, name), name
    assert replace(actual.provenance, path=None) == replace(expected.provenance, path=None)
    for name in ("signals", "context"):
        np.testing.assert_equal(dict(getattr(actual, name)), dict(getattr(expected, name)))
    for name in ("observations", "actions", "rewards", "segments"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)
    assert (actual.behavior is None) == (expected.behavior is None)
    if expected.behavior:
        assert actual.behavior.source == expected.behavior.source
        np.testing.assert_equal(actual.behavior.get_columns(), expected.behavior.get_columns())


@st.composite
def generate_datasets(draw):
    lengths = draw(st.lists(st.integers(1, 6), min_size=1, max_size=5))

    def draw_column(values):
        return draw(st.lists(values, min_size=len(lengths), max_size=len(lengths)))

    flags = {name: draw_column(st.booleans()) for name in ("has_start", "learning", "shared_coin")}
    numbers = {name: draw_column(st.integers(0, 3)) for name in ("env", "clock", "began_at", "reset_seed", "cluster")}
    numbers["policy_fingerprint"] = np.array(draw_column(st.integers(0, 2**64 - 1)), np.uint64)
    names = st.sets(st.sampled_from(["cost", "is_success", "a.b/é", "a", "segment"]))
    row_indices = np.arange(sum(lengths) + len(lengths))
    runs = draw_column(st.sampled_from([0, 1_700_000_000_123_456_789]))
    return make_random_dataset(
        lengths,
        draw(st.sampled_from([*PLAIN_SPACES, DICT])),
        draw(st.sampled_from(PLAIN_SPACES)),
        seed=draw(st.integers(0, 99)),
        columns=draw(st.sets(st.sampled_from(["probs", "mean", "std", "latents"]))),
        segments=make_segments(lengths, draw_column(st.sampled_from(Ending)), run=runs, **flags, **numbers),
        source=draw(st.sampled_from([None, "exact", "declared", "fitted"])),
        horizon=draw(st.none() | st.integers(1, 1000)),
        spaces_inferred=draw(st.booleans()),
        provenance=Provenance.from_flags(
            draw(
                st.sets(
                    st.sampled_from(
                        ["dropped_nonfinite_episodes", "assumed_terminations", "continuous_stream", "declared_policy"]
                    )
                )
            ),
            normalized=draw(st.none() | st.booleans()),
        ),
        signals={name: np.arange(sum(lengths)) / len(name) for name in draw(names)},
        context={name: np.outer(row_indices, np.ones(len(name), np.int16)).squeeze() for name in draw(names)},
        notes=tuple(draw(st.lists(st.text(), max_size=2, unique=True))),
    )


@given(generate_datasets(), st.sampled_from([1, 3, 1000]))
def test_everything_round_trips(tmp_path_factory, data, batch_rows):
    dataset_directory = tmp_path_factory.mktemp("dataset")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard, "_BATCH_ROWS", batch_rows)
        data.save(dataset_directory)
    assert_datasets_equal(read_dataset(dataset_directory), data)


def test_appending_keeps_existing_episodes_and_shifts_the_clocks(tmp_path):
    first, second = make_random_dataset(horizon=9, notes=("a",)), make_random_dataset((4,), seed=1, notes=("a", "b"))
    first.save(tmp_path), second.save(tmp_path)
    data = read_dataset(tmp_path)
    np.testing.assert_array_equal(data.observations, np.concatenate([first.observations, second.observations]))
    assert data.segments["clock"].tolist() == [0, 2, 5]
    assert (data.horizon, data.notes) == (9, ("a", "b"))
    assert_datasets_equal(concatenate([first, second]), data)


def test_pooling_keeps_the_least_reliable_probability_source():
    with_probabilities, without_probabilities = (
        make_random_dataset(columns=["mean", "std", "latents"]),
        make_random_dataset(source=None),
    )
    behavior = concatenate([with_probabilities, without_probabilities, make_random_dataset(source="fitted")]).behavior
    assert behavior.source == "fitted"
    assert np.isnan(behavior.log_probs).tolist() == [False] * 5 + [True] * 5 + [False] * 5
    assert behavior.get_columns().keys() == {"log_probs", "latents"}


def test_a_recorded_episode_saved_twice_counts_once(tmp_path):
    recorded = make_random_dataset((2, 3, 4), segments=make_segments((2, 3, 4), Ending.TERMINATED, run=7))
    recorded.take(np.array([0, 1])).save(tmp_path), recorded.take(np.array([1, 2])).save(tmp_path)
    data = read_dataset(tmp_path)
    assert "more than once" in data.notes[0]
    assert_datasets_equal(replace(data, notes=()), recorded)


@pytest.mark.parametrize(
    "other", [{"observation_space": IMAGE}, {"action_space": spaces.Discrete(3)}, {"horizon": 8}], ids=str
)
def test_a_dataset_of_another_env_is_refused(tmp_path, other):
    make_random_dataset(horizon=9).save(tmp_path), make_random_dataset().save(tmp_path)
    with pytest.raises(InputError, match=next(iter(other)).replace("_", " ")):
        make_random_dataset(**other).save(tmp_path)
    with pytest.raises(InputError, match="dataset 1"):
        concatenate([make_random_dataset(horizon=9), make_random_dataset(**other)])
    assert len(read_dataset(tmp_path)) == 4


def test_a_concurrent_writer_of_another_env_removes_its_shard(tmp_path, monkeypatch):
    def save_other_env_first(_):
        monkeypatch.undo()
        make_random_dataset().save(tmp_path)

    monkeypatch.setattr(os, "fsync", save_other_env_first)
    with pytest.raises(InputError, match="observation space"):
        make_random_dataset(observation_space=IMAGE).save(tmp_path)
    assert_datasets_equal(read_dataset(tmp_path), make_random_dataset())


def test_two_writers_and_a_reader_share_a_directory(tmp_path):
    data = make_random_dataset()
    data.save(tmp_path)
    with ThreadPoolExecutor(2) as executor:
        writes = [executor.submit(make_random_dataset().save, tmp_path) for _ in range(20)]
        while not all(write.done() for write in writes):
            loaded = read_dataset(tmp_path)
            np.testing.assert_array_equal(loaded.rewards, np.tile(data.rewards, len(loaded) // 2))
    assert len(read_dataset(tmp_path)) == 42


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_an_interrupted_write_leaves_no_file(tmp_path, monkeypatch, error):
    def write_half(_, file):
        file.write(b"PAR1")
        assert len(read_dataset(tmp_path)) == 2
        raise error

    make_random_dataset().save(tmp_path)
    monkeypatch.setattr(directory, "write_shard", write_half)
    with pytest.raises(type(error)):
        make_random_dataset(seed=1).save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_write_that_the_system_refuses_raises_its_own_error(tmp_path):
    resource = pytest.importorskip("resource")
    data, limits = make_random_dataset((2000,)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            data.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(tmp_path.iterdir())


def test_a_flipped_bit_raises_or_changes_nothing(tmp_path):
    data = make_random_dataset(horizon=500, columns=["probs"])
    data.save(tmp_path)
    (shard_path,) = tmp_path.iterdir()
    content, error_count = shard_path.read_bytes(), 0
    positions = range(0, len(content), 11)
    for position in positions:
        shard_path.write_bytes(content[:position] + bytes([content[position] ^ 0x01]) + content[position + 1 :])
        try:
            assert_datasets_equal(read_dataset(tmp_path), data)
        except InputError as error:
            assert shard_path.name in str(error)
            error_count += 1
    assert error_count > len(positions) / 2
    shard_path.write_bytes(content[:-20])
    with pytest.raises(InputError, match=f"{shard_path.name} is damaged"):
        read_dataset(tmp_path)


def rewrite_shard(dataset_directory, *, version=2, edit_header=lambda header: None, edit_table=lambda table: table):
    (shard_path,) = dataset_directory.iterdir()
    header = json.loads(pq.read_metadata(shard_path).metadata[b"sb3_ope.header"])
    edit_header(header)
    text = json.dumps(header).encode()
    metadata = {"sb3_ope.format": str(version), "sb3_ope.header": text, "sb3_ope.crc32": str(zlib.crc32(text))}
    pq.write_table(edit_table(pq.read_table(shard_path)).replace_schema_metadata(metadata), shard_path)


def test_a_newer_format_raises(tmp_path):
    make_random_dataset().save(tmp_path)
    rewrite_shard(tmp_path, version=3)
    with pytest.raises(InputError, match=r"format version 3.*Upgrade"):
        read_dataset(tmp_path)


def set_huge_length(table):
    segments = [row and row | {"length": 10**15} for row in table["segment"].to_pylist()]
    return table.drop_columns("segment").append_column("segment", pa.array(segments))


@pytest.mark.parametrize(
    "edit",
    [
        {"edit_header": lambda header: header["observation_space"].update(shape=[10**6, 10**6], low=[0], high=[1])},
        {"edit_header": lambda header: header["arrays"]["actions"].update(shape=[10**12])},
        {"edit_header": lambda header: header["arrays"]["actions"].update(dtype="object")},
        {"edit_table": set_huge_length},
        {
            "edit_header": lambda header: header["arrays"]["actions"].update(shape=[2**25]),
            "edit_table": lambda table: table.take(np.zeros(10**5, int)),
        },
    ],
)
def test_oversized_shapes_are_refused_quickly(tmp_path, edit):
    make_random_dataset().save(tmp_path)
    rewrite_shard(tmp_path, **edit)
    start = time.process_time()
    with pytest.raises(InputError, match=r"ope\.parquet (is damaged|claims)"):
        read_dataset(tmp_path)
    assert time.process_time() - start < 1


def test_a_path_without_a_dataset_raises(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_dataset(tmp_path / "missing")
    with pytest.raises(InputError, match="empty"):
        read_dataset(tmp_path)
    pq.write_table(pa.table({"x": [1]}), tmp_path / "table.parquet")
    with pytest.raises(InputError, match="not written by sb3-ope"):
        read_dataset(tmp_path / "table.parquet")
    with pytest.raises(InputError, match="is a file"):
        make_random_dataset().save(tmp_path / "table.parquet")


def test_a_copy_of_a_shard_file_counts_once(tmp_path):
    make_random_dataset().save(tmp_path)
    (path,) = tmp_path.iterdir()
    (tmp_path / f"Copy of {path.name}").write_bytes(path.read_bytes())
    assert_datasets_equal(read_dataset(tmp_path), make_random_dataset())


def test_macos_metadata_files_are_ignored(tmp_path):
    make_random_dataset().save(tmp_path)
    (path,) = tmp_path.iterdir()
    path.with_name(f"._{path.name}").write_bytes(b"\x00\x05\x16\x07")
    make_random_dataset().save(tmp_path)
    assert len(read_dataset(tmp_path)) == 4
