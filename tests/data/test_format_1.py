"""Files that the first release wrote must open in every later one. released/generate.py shows their content."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import sb3_ope as ope
from sb3_ope.common.segments import Ending, make_segments
from sb3_ope.common.spaces import to_batch
from sb3_ope.data.behavior import Behavior
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.pooling import concatenate, read_dataset
from sb3_ope.data.provenance import Provenance
from sb3_ope.storage.directory import add_shard
from tests.data.test_storage import TWO_ACTIONS, VECTOR

RELEASED = Path(__file__).parent / "released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


def test_all_released_shards_have_format_1():
    assert {pq.read_metadata(path).metadata[b"sb3_ope.format"] for path in RELEASED.rglob("*.parquet")} == {b"1"}


def test_a_recorded_training_run_opens():
    data = ope.load(RELEASED / "recorded")
    data = data.take(np.lexsort((data.segments["clock"], data.segments["env"])))
    actions, log_probs = np.ravel(EXPECTED["actions"], "F"), np.ravel(EXPECTED["log_probs"], "F")
    times = np.tile(np.arange(12) % 5, 2)
    assert data.lengths.tolist() == [5, 5, 2] * 2
    assert data.segments["ending"].tolist() == [Ending.TRUNCATED, Ending.TRUNCATED, Ending.OPEN] * 2
    assert data.segments["began_at"].tolist() == [0, 10, 20] * 2 and data.segments["learning"].all()
    assert set(data.segments[["reset_seed", "policy_fingerprint", "cluster"]].tolist()) == {(-1, 0, -1)}
    assert (data.actions.tolist(), data.rewards.tolist()) == (actions.tolist(), (10 * times + actions).tolist())
    np.testing.assert_array_equal(data.observations["time"][data.rows], times)
    np.testing.assert_array_equal(data.observations["vector"][data.rows + 1], np.c_[times + 1, -times - 1])
    np.testing.assert_array_equal(data.masks[data.rows], np.arange(3) != times[:, None] % 3)
    np.testing.assert_allclose(data.behavior.log_probs, log_probs, atol=1e-6)
    assert data.provenance == Provenance(path=RELEASED / "recorded", normalized=False)


def test_the_note_about_dropped_episodes_becomes_a_flag_only_in_format_1(tmp_path):
    data = ope.load(RELEASED / "nonfinite")
    assert data.returns().tolist() == [1] * 4 and data.provenance.dropped_nonfinite_episodes
    replace(data, provenance=Provenance()).save(tmp_path)
    assert ope.load(tmp_path).notes == data.notes and not ope.load(tmp_path).provenance.dropped_nonfinite_episodes


def test_format_2_shards_can_be_appended(tmp_path):
    shutil.copytree(RELEASED / "saved", tmp_path, dirs_exist_ok=True)
    old = ope.load(tmp_path)
    old.save(tmp_path)
    new = ope.from_episodes([{"observations": [0, 1, 2], "actions": [1, 1], "rewards": [4, 5], "probs": [1, 1]}])
    replace(new, signals={"cost": np.ones(2)}, segments=make_segments([2], Ending.TERMINATED, reset_seed=8)).save(
        tmp_path
    )
    data = ope.load(tmp_path)
    assert (data.returns().tolist(), data.horizon) == ([1, 2, 3, 9], 2)
    assert data.segments["reset_seed"].tolist() == [-1, -1, -1, 8]
    np.testing.assert_allclose(np.exp(data.behavior.log_probs), [0.5, 0.25] * 3 + [1, 1])
    with pytest.raises(ope.InputError, match="'cost' was recorded for only some"):
        data.returns(signal="cost")
    assert len(concatenate([old, ope.load(RELEASED / "saved")])) == 3


def test_a_tabular_improvement_opens():
    improvement = ope.Improvement.load(RELEASED / "tabular_improvement.npz")
    assert (improvement.improved, improvement.baseline_share, improvement.verdict.status) == (True, 0.5, "pass")
    assert improvement.verdict.lower_bound == EXPECTED["lower_bound"]
    # Half uniform, and half the action that moves right to the goal.
    np.testing.assert_allclose(improvement.action_distribution(np.array([0])).probs, [[0.125, 0.125, 0.625, 0.125]])


def test_an_sb3_improvement_opens():
    improvement = ope.Improvement.load(RELEASED / "sb3_improvement.npz")
    actions, _ = improvement.predict(np.float32(EXPECTED["observations"]))
    np.testing.assert_allclose(actions, EXPECTED["predictions"], rtol=1e-4)


def write_three_shards(directory):
    """The content of released/three_shards: one episode of five steps, flushed three times."""
    space = spaces.Dict({"image": spaces.Box(0, 255, (1, 2, 2), np.uint8), "vector": VECTOR})
    for index, (start, stop) in enumerate([(0, 2), (2, 3), (3, 5)]):
        rows, steps = np.arange(start, stop + 1), np.arange(start, stop)
        observations = {
            "image": np.broadcast_to(np.uint8(rows)[:, None, None, None], (len(rows), 1, 2, 2)),
            "vector": np.float32(np.c_[-rows, rows + 0.5]),
        }
        ending = Ending.TRUNCATED if stop == 5 else Ending.OPEN
        fields = {"run": 17, "env": 1, "clock": 10 + start, "began_at": 20, "learning": True, "shared_coin": True}
        probs = np.tile([0.25, 0.75], (len(steps), 1))
        data = Dataset(
            to_batch(observations),
            steps % 2,
            steps / 2,
            make_segments([len(steps)], ending, has_start=index == 0, **fields),
            observation_space=space,
            action_space=TWO_ACTIONS,
            behavior=Behavior(np.log(probs[0, steps % 2]), probs=probs),
            horizon=5,
            provenance=Provenance(normalized=False),
            notes=("A note.",),
        )
        add_shard(data.to_shard("sample", index, continues=np.array([index > 0])), directory)


def test_an_episode_in_three_shards_opens():
    data = read_dataset(RELEASED / "three_shards")
    assert data.segments.tolist() == [(5, Ending.TRUNCATED, True, True, 17, 1, 10, 20, True, True, -1, 0, -1)]
    assert data.observations["image"][:, 0, 1, 1].tolist() == [0, 1, 2, 3, 4, 5]
    assert data.observations["vector"][3].tolist() == [-3, 3.5]
    assert (data.actions.tolist(), data.returns().tolist()) == ([0, 1, 0, 1, 0], [5])
    np.testing.assert_allclose(np.exp(data.behavior.log_probs), [0.25, 0.75, 0.25, 0.75, 0.25])
    assert (data.behavior.source, data.behavior.probs[4].tolist()) == ("exact", [0.25, 0.75])
    assert (data.horizon, data.provenance.normalized, data.notes) == (5, False, ("A note.",))
    assert (data.observation_space["vector"], data.action_space) == (VECTOR, TWO_ACTIONS)


def test_an_episode_is_not_joined_across_a_missing_shard(tmp_path):
    write_three_shards(tmp_path)
    sorted(tmp_path.iterdir())[1].unlink()
    data = read_dataset(tmp_path)
    assert (len(data), data.lengths.tolist()) == (0, [2, 2])
