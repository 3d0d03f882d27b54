"""Each file format gives the dataset of the clean table."""

import os

import h5py
import numpy as np
import pandas as pd
import pytest

import sb3_ope as ope
from tests.readers.test_table import CLEAN_CSV, assert_is_clean, read_frame


def get_d4rl_arrays():
    table = read_frame()
    return {
        "observations": table[["obs_2", "obs_10"]].to_numpy(),
        "next_observations": table[["next_obs_2", "next_obs_10"]].to_numpy(),
        "actions": table["action"].to_numpy(),
        "rewards": table[["reward"]].to_numpy(),
        "terminals": table["terminated"].to_numpy(bool),
        "timeouts": table["truncated"].to_numpy(bool),
        "infos/action_log_probs": np.log(table["prob"].to_numpy()),
        "metadata/weights": np.zeros((3, 3)),
        "metadata/iteration": np.array(7),
    }


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.update(get_d4rl_arrays())


WRITERS = {
    **{
        f"log.{suffix}": lambda path: read_frame().to_csv(path, sep=";", decimal=",")
        for suffix in ("csv.gz", "CSV.bz2", "csv.xz", "csv.zip", "v1.5.tsv")
    },
    "log.xlsx": lambda path: read_frame().to_excel(path, startrow=2, startcol=1, index=False),
    "log.jsonl": lambda path: read_frame().to_json(path, orient="records", lines=True),
    "log.jsonl.gz": lambda path: read_frame().to_json(path, orient="records", lines=True),
    "log.json": lambda path: read_frame().to_json(path, orient="records"),
    "log.feather": lambda path: read_frame().to_feather(path),
    "log.npz": lambda path: np.savez(path, **get_d4rl_arrays()),
    "log.hdf5": write_hdf5,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_clean_result_and_reports_damage(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    data = ope.load(path)
    assert_is_clean(data)
    assert (data.notes, data.path) == ((), path)
    path.write_bytes(path.read_bytes()[:40] + b"\xff" * 9)
    with pytest.raises(ope.InputError, match=f"{name} cannot be read as a"):
        ope.load(path)


def test_the_sheet_with_the_table_is_read(tmp_path):
    with pd.ExcelWriter(tmp_path / "log.xlsx") as writer:
        pd.DataFrame({"Exported on Monday": []}).to_excel(writer, sheet_name="cover")
        read_frame().to_excel(writer, sheet_name="steps")
    assert_is_clean(data := ope.load(tmp_path / "log.xlsx"))
    assert "Only the sheet 'steps' is read, not ['cover']" in data.notes[0]


def test_each_way_to_name_a_path(tmp_path, monkeypatch):
    (path := tmp_path / "día 1.csv").write_text(CLEAN_CSV)
    (tmp_path / "link.csv").symlink_to(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    entry = next(os.scandir())
    for source in (str(path), os.fsencode(path), path.name, f"~/{path.name}", "link.csv", entry):
        assert_is_clean(ope.load(source))
    (tmp_path / "log.xls").write_bytes(b"\xd0\xcf")
    with pytest.raises(ope.InputError, match=r"log\.xls is not a dataset.*xlsx"):
        ope.load("log.xls")


def test_images_keep_their_shape_and_pickled_arrays_are_refused(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(5, 4, 4, 3), dtype=np.uint8)
    arrays = {"obs": images, "actions": np.zeros(5), "rewards": np.ones(5), "dones": np.arange(5) == 4}
    np.savez(tmp_path / "log.npz", **arrays)
    data = ope.load(tmp_path / "log.npz")
    np.testing.assert_array_equal(data.observations[:5], images, strict=True)
    for replacement, message in ((np.array([{}] * 5), "allow_pickle"), (np.zeros(6), "'obs': 6")):
        np.savez(tmp_path / "log.npz", **arrays | {"obs": replacement})
        with pytest.raises(ope.InputError, match=message):
            ope.load(tmp_path / "log.npz")


def test_a_directory_of_daily_files(tmp_path):
    table = read_frame()
    table[:3].to_csv(tmp_path / "day9.csv", index=False)
    table[3:].sort_index(axis=1).rename(columns=str.upper).to_parquet(tmp_path / "day10.parquet")
    for name in ("._day9.csv", "._day10.parquet", "~$day9.xlsx", "README.txt", "0.monitor.csv"):
        (tmp_path / name).write_bytes(b"\x00\x05\x16\x07")
    (tmp_path / "day11.csv").touch()
    assert_is_clean(data := ope.load(tmp_path, columns={"step": "step"}))
    assert data.notes == ()

    table[3:].assign(reward=[1, None]).to_parquet(tmp_path / "day10.parquet")
    with pytest.raises(ope.InputError, match=r"'reward' of episode 10 \(row 2 of day10.parquet\)"):
        ope.load(tmp_path)
    table[3:].drop(columns="prob").to_parquet(tmp_path / "day10.parquet")
    with pytest.raises(ope.InputError, match=r"day10.parquet and day9.csv.*\['prob'\]"):
        ope.load(tmp_path)


@pytest.mark.parametrize("columns", [{}, {"step": None}])
def test_files_that_each_number_their_episodes_are_not_merged(columns, tmp_path):
    for name in ("monday.csv", "tuesday.csv"):
        (tmp_path / name).write_text(CLEAN_CSV)
    with pytest.raises(ope.InputError, match=r"\['source_file', 'episode'\]"):
        ope.load(tmp_path, columns=columns)
    assert ope.load(tmp_path, columns=columns | {"episode": ["source_file", "episode"]}).lengths.tolist() == [
        2,
        3,
        2,
        3,
    ]


@pytest.mark.parametrize("names", [["1.1", "1.10", "1.2"], [2**63, 2**63 + 1, 3], [10**30, 10**30 + 1, 10**30 + 2]])
def test_episode_names_that_are_equal_as_floats_stay_distinct(names, tmp_path):
    (tmp_path / "log.csv").write_text("episode,obs,action,reward\n" + "".join(f"{name},0,0,1\n\n" for name in names))
    assert len(ope.load(tmp_path / "log.csv", columns={"step": None})) == 3
    for name, message in (("1.23457E+18", "may have merged"), ("NA", "Row 2 has no 'episode'")):
        (tmp_path / "log.csv").write_text(f"episode,obs,action,reward\n{name},0,0,1\n")
        with pytest.raises(ope.InputError, match=message):
            ope.load(tmp_path / "log.csv", columns={"step": None})


def test_a_column_has_one_type_across_the_parser_chunks(tmp_path):
    padding = ";0" * 200  # pandas parses a wide file in chunks of a few thousand rows
    header = "obs;action;reward" + "".join(f";x{index}" for index in range(200))
    (tmp_path / "log.csv").write_text("\n".join([header, *[f"0;0;0,5{padding}"] * 5000, f"0;0;high{padding}"]))
    with pytest.raises(ope.InputError, match="Row 5002 has 'high'"):
        ope.load(tmp_path / "log.csv", columns={"episode": None})


def test_dict_cells_are_dict_observations(tmp_path):
    observations = [{"goal": [1.5, 2.0], "door": index} for index in range(3)]
    table = pd.DataFrame({"episode": 0, "step": [0, 1], "obs": observations[:2], "next_obs": observations[1:]})
    table = table.assign(action=0, reward=1)
    table.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    table.to_parquet(tmp_path / "log.parquet")
    for source in (table, tmp_path / "log.jsonl", tmp_path / "log.parquet"):
        data = ope.load(source)
        assert (data.observations["door"].tolist(), data.observations["goal"][2].tolist()) == ([0, 1, 2], [1.5, 2])


@pytest.mark.parametrize("blank", ["\n", ",,,\n"])
def test_large_episode_ids_stay_distinct(blank, tmp_path):
    rows = [f"{1234567890123456000 + index // 2},0,0,1\n" for index in range(8)]
    (tmp_path / "log.csv").write_text("".join(["episode,obs,action,reward\n", *rows[:4], blank, *rows[4:], blank]))
    assert ope.load(tmp_path / "log.csv", columns={"step": None}).lengths.tolist() == [2] * 4
    with pytest.raises(ope.InputError, match="identifiers may have merged"):
        ope.load(pd.read_csv(tmp_path / "log.csv", skip_blank_lines=False), columns={"step": None})
