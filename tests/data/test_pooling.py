from dataclasses import replace

import numpy as np
import pytest

import sb3_ope as ope
from sb3_ope.common.segments import Ending, encode_cluster_labels, make_segments
from sb3_ope.data.pooling import concatenate, read_dataset
from sb3_ope.data.provenance import Provenance
from sb3_ope.storage.directory import add_shard
from sb3_ope.storage.shard import ArrayShard
from tests.data.test_storage import assert_datasets_equal, make_random_dataset


def test_a_signal_that_one_dataset_lacks_is_an_error_and_not_zero(tmp_path):
    first = make_random_dataset(signals={"cost": np.ones(5), "heat": np.arange(5)})
    concatenate([first, make_random_dataset(signals={"heat": np.ones(5)})]).save(tmp_path)
    data = read_dataset(tmp_path)
    assert data.returns(signal="heat").tolist() == [1, 9, 2, 3] and data.notes == ()
    with pytest.raises(ope.InputError, match=r"'cost' was recorded for only some.*reward, heat"):
        data.returns(signal="cost")


def test_context_that_one_dataset_lacks_is_dropped_with_a_note():
    data = concatenate([make_random_dataset(context={"tariff": np.ones(7)}), make_random_dataset()])
    assert not data.context and "['tariff'] was dropped" in data.notes[0]


def test_a_label_is_one_cluster_across_datasets():
    labels = (["a", 7, None], ["b", "7", "a"], [7.0, np.nan, "b"])
    segments = [make_segments([1] * 3, Ending.TERMINATED, cluster=encode_cluster_labels(row)) for row in labels]
    ids = concatenate([make_random_dataset([1] * 3, segments=table) for table in segments]).cluster_ids.tolist()
    assert [ids.index(value) for value in ids] == [0, 1, 2, 3, 1, 0, 1, 7, 3]


def test_the_flags_of_any_dataset_apply_to_all():
    provenances = (Provenance(continuous_stream=True), Provenance(declared_policy=True, normalized=False), Provenance())
    data = concatenate([make_random_dataset(provenance=provenance) for provenance in provenances])
    assert data.provenance == Provenance(continuous_stream=True, declared_policy=True)


def write_recording(directory, fingerprints):
    """One episode in two shards. Only the second has the signal."""
    for index, (ending, signals) in enumerate([(Ending.OPEN, {}), (Ending.TERMINATED, {"cost": np.array([3, 4])})]):
        fields = {"run": 5, "clock": 2 * index, "reset_seed": [9, -1][index], "policy_fingerprint": fingerprints[index]}
        data = make_random_dataset([2], segments=make_segments([2], ending, **fields), signals=signals)
        shard = data.to_shard("writer", index, continues=np.array([index > 0]))
        add_shard(shard, directory)
    return shard.header


@pytest.mark.parametrize(("fingerprints", "expected"), [((6, 6), 6), ((6, 7), 0), ((0, 7), 0)])
def test_the_fragments_of_an_episode_are_joined(tmp_path, fingerprints, expected):
    write_recording(tmp_path, fingerprints)
    data = read_dataset(tmp_path)
    assert data.signals["cost"].tolist() == [0, 0, 3, 4]
    assert data.segments[["length", "reset_seed", "policy_fingerprint"]].tolist() == [(4, 9, expected)]


def test_a_final_shard_without_rows_updates_the_whole_recording(tmp_path):
    header = write_recording(tmp_path, (6, 6))
    withheld = ("signals/cost", "policy_fingerprint", "probabilities")
    add_shard(
        ArrayShard(replace(header, sequence=2, row_types={}, withheld=withheld, flags=("dropped_nonfinite_episodes",))),
        tmp_path,
    )
    data = read_dataset(tmp_path)
    assert (data.n_steps, data.behavior, dict(data.signals)) == (4, None, {})
    assert data.provenance.dropped_nonfinite_episodes and data.segments["policy_fingerprint"].tolist() == [0]


def test_copies_of_one_dataset_count_once(tmp_path):
    data = make_random_dataset((2, 3, 4), signals={"cost": np.arange(9)})
    data.save(tmp_path), data.save(tmp_path)
    overlapping = [data.take(np.array([0, 1])), data.take(np.array([2]), 1), data.take(np.array([1, 2]))]
    for copies in ([data] * 5, overlapping, [ope.load(tmp_path)], [data, ope.load(tmp_path), ope.load(tmp_path)]):
        pooled = concatenate(copies)
        assert len(pooled.notes) == 1 and "more than once" in pooled.notes[0]
        segments = pooled.segments.copy()
        segments["clock"] = data.segments["clock"]
        assert_datasets_equal(replace(pooled, notes=(), segments=segments), data)


def test_equal_episodes_from_different_sources_all_count():
    episode = {"observations": [0, 1], "actions": [1], "rewards": [1.0]}
    data = concatenate([ope.from_episodes([episode] * 2) for _ in range(3)])
    assert (len(data), data.notes) == (6, ())
