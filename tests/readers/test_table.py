"""Column roles and cell values of tables."""

import io
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import PPO
from typer.testing import CliRunner

import sb3_ope as ope
from sb3_ope.cli import app
from sb3_ope.common.segments import Ending
from sb3_ope.policies.fingerprint import find_own_episodes
from tests.problems import BANDIT_TARGET
from tests.readers.buffer_envs import WanderingEnv, make_tiny_model

OPEN, TERMINATED, TRUNCATED, UNKNOWN = Ending
BANDIT_CSV = "episode,step,obs,action,reward,prob\n0,0,0,0,1,0.5\n1,0,0,1,0,0.5\n"
CLEAN_CSV = """episode,step,obs_2,obs_10,action,reward,prob,terminated,truncated,next_obs_2,next_obs_10
9,0,0.5,-1.25,1,1.5,0.25,0,0,0.75,2
9,1,0.75,2,0,-2,0.75,1,0,0.1,3
10,0,0.25,4,1,0.125,0.5,0,0,1.5,5
10,1,1.5,5,1,1000,1,0,0,2.5,6
10,2,2.5,6,0,0,0.5,0,1,3.5,7
"""


def read_frame(text=CLEAN_CSV):
    return pd.read_csv(io.StringIO(text))


def assert_is_clean(data):
    assert data.observations.T.tolist() == [[0.5, 0.75, 0.1, 0.25, 1.5, 2.5, 3.5], [-1.25, 2, 3, 4, 5, 6, 7]]
    assert (data.actions.tolist(), data.action_space) == ([1, 0, 1, 1, 0], spaces.Discrete(2))
    assert data.rewards.tolist() == [1.5, -2, 0.125, 1000, 0]
    np.testing.assert_allclose(np.exp(data.behavior.log_probs), [0.25, 0.75, 0.5, 1, 0.5])
    assert data.segments[["length", "ending", "has_last"]].tolist() == [(2, TERMINATED, True), (3, TRUNCATED, True)]


@settings(max_examples=40)
@given(
    rows=st.permutations(range(5)),
    order=st.permutations(range(11)),
    sep=st.sampled_from(",;\t"),
    rename=st.sampled_from([str, str.upper, lambda name: f" {name.title().replace('_', ' ')}"]),
    words=st.sampled_from([(0, 1), ("FALSE", "TRUE"), (" false", "True ")]),
    switches=st.tuples(*[st.booleans()] * 7),
)
def test_csv_dialects_give_the_clean_result(tmp_path_factory, rows, order, sep, rename, words, switches):
    has_names, first_step, has_blanks, has_bom, has_title, has_decimal_comma, has_index = switches
    table = read_frame()
    table["episode"] = table["episode"].map("run é {}".format) if has_names else table["episode"]
    table["step"] += first_step
    table[["terminated", "truncated"]] = table[["terminated", "truncated"]].map(words.__getitem__)
    table = table.iloc[rows, order].rename(columns=rename)
    lines = table.to_csv(
        sep=sep, index=has_index, decimal="," if has_decimal_comma and sep != "," else "."
    ).splitlines()
    lines = ["Robot trials", ""] * has_title + lines[:3] + ["", sep * 10] * has_blanks + lines[3:]
    path = tmp_path_factory.getbasetemp() / "log.CSV"
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig" if has_bom else "utf-8"))
    assert_is_clean(ope.load(path))


def test_vectors_in_one_cell_and_named_indices(tmp_path):
    table = read_frame()
    for name in ("obs", "next_obs"):
        table[name] = list(np.column_stack([table.pop(f"{name}_2"), table.pop(f"{name}_10")]))
    table = table.set_index(["episode", "step"])
    table.to_parquet(tmp_path / "log.parquet")
    table.to_csv(tmp_path / "log.csv")
    for source in (table, tmp_path / "log.parquet", tmp_path / "log.csv", read_frame().convert_dtypes()):
        assert_is_clean(ope.load(source))


def test_other_names_are_mapped():
    names = {"obs_2": "x", "obs_10": "v", "reward": "Gain", "episode": "trial", "prob": "p"}
    table = read_frame().rename(columns=names).assign(run="a", comment="fine").drop(columns="step")
    columns = {"obs": ["x", "v"], "reward": "gain", "episode": ["run", "trial"], "prob": "p", "step": None}
    data = ope.load(table, columns=columns | {"next_obs": "next*"})
    assert_is_clean(data)
    assert data.notes == ("These columns of the table are not used: comment.",)
    keyed = {"obs": {"x": "x", "v": "v"}, "next_obs": {"x": "next_obs_2", "v": "next_obs_10"}}
    assert ope.load(table, columns=columns | keyed).observations["x"].ravel().tolist()[:3] == [0.5, 0.75, 0.1]


@pytest.mark.parametrize("name", ["porb", "probabilty", "behavior_propensity", "action_prbo"])
def test_a_misspelled_probability_column_is_reported(name):
    table = read_frame(BANDIT_CSV.replace("prob", name))
    with pytest.raises(ope.InputError, match=f"'{name}' is not known"):
        ope.load(table)
    target = ope.TabularPolicy(BANDIT_TARGET)
    assert ope.evaluate(target, ope.load(table, columns={"prob": name}), "step_is").value == pytest.approx(0.8)


def test_behavior_can_be_declared_or_fitted():
    table, target = read_frame(BANDIT_CSV).drop(columns="prob"), ope.TabularPolicy(BANDIT_TARGET)
    assert ope.evaluate(target, ope.load(table), "fqe").value == pytest.approx(0.8)
    assert ope.evaluate(target, ope.load(table, behavior="fit"), "step_is").value == pytest.approx(0.8)
    declared = ope.load(table, behavior=ope.TabularPolicy([[0.25, 0.75]]))
    assert ope.evaluate(target, declared, "step_is").value == pytest.approx(0.8 / 0.25 / 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("10,2,", "10,1,", r"episode 10 \(row 6\) has step 1 twice"),
        ("10,1,", "10,3,", r"episode 10 \(row 6\) has step 2 where 1 is expected"),
        ("9,0,", "9,2,", r"episode 9 \(row 3\) has step 1 where 0 is expected"),
        ("10,2,", ",2,", "Row 6 has no 'episode'"),
        ("1000", "", r"'reward' of episode 10 \(row 5\) is blank"),
        ("1000", '"1,000"', "Row 5 has '1,000' as its 'reward'"),
        ("1000", "1,000", "more cells|Expected"),
        ("1000,1,", "1000,-0.69,", "-0.69.*log_prob"),
        ("1000,1,", "1000,50,", r"episode 10 \(row 5\) has probability 50"),
        ("1000,1,0", "1000,1,1", r"'terminated' of episode 10 \(row 5\) is true, yet"),
        ("1000,1,0", "1000,1,2", "not a flag"),
        ("0,0,2.5,6", "0,0,2.5,8", r"next_obs of episode 10 \(row 5\) is not the obs"),
        ("reward", "gain", "no reward column.*--column reward=NAME"),
        ("truncated", "reward", "'reward' more than once"),
        ("terminated", "is_terminal", "'is_terminal' is not known"),
        (CLEAN_CSV, "", "cannot be read|empty"),
    ],
)
def test_invalid_cells_are_reported(old, new, message, tmp_path):
    (tmp_path / "log.csv").write_text(CLEAN_CSV.replace(old, new, 1))
    with pytest.raises(ope.InputError, match=message):
        ope.load(tmp_path / "log.csv")


def test_ambiguous_numbers_and_oversized_files_are_rejected(tmp_path, monkeypatch):
    (tmp_path / "log.csv").write_text(CLEAN_CSV.replace(",", ";").replace(".", ",").replace("1000", "1.000"))
    with pytest.raises(ope.InputError, match=r"'1\.000'.*ambiguous"):
        ope.load(tmp_path / "log.csv")
    read_frame().to_parquet(tmp_path / "log.parquet")
    monkeypatch.setattr(os, "sysconf", lambda _: 10)
    for name in ("log.csv", "log.parquet"):
        with pytest.raises(ope.InputError, match="more than this machine's memory"):
            ope.load(tmp_path / name)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, [TERMINATED, UNKNOWN]),
        ({"terminated": [0, 1, 0, 0, 0]}, [TERMINATED, TRUNCATED]),
        ({"truncated": [0, 0, 0, 0, 1]}, [TERMINATED, TRUNCATED]),
        ({"done": [0, 1, 0, 0, 0]}, [UNKNOWN, OPEN]),
        ({"done": [0, 1, 0, 0, 1], "timeout": [0, 0, 0, 0, 1]}, [TERMINATED, TRUNCATED]),
        ({"terminated": [0, 0, 0, 0, 1], "truncated": [0, 0, 0, 0, 1]}, [OPEN, TERMINATED]),
    ],
)
def test_endings(flags, expected):
    table = read_frame().drop(columns=["terminated", "truncated"]).assign(**flags)
    assert ope.load(table, horizon=3).segments["ending"].tolist() == expected


def test_final_observations_that_are_missing_stay_marked(tmp_path):
    table = read_frame()
    table.loc[4, "next_obs_2"] = np.nan
    ope.load(table).save(tmp_path)
    ope.load(table, columns={"next_obs": None}).save(tmp_path)
    data = ope.load(tmp_path)
    assert data.segments["has_last"].tolist() == [True, False, False, False]
    assert data.take(np.array([2, 3]), 2).has_next.tolist() == [True, False, True, True]


def test_a_next_observation_from_after_the_reset_is_not_used():
    observations = np.random.default_rng(0).random(13)
    steps = {
        "episode": np.arange(12) // 2,
        "step": np.arange(12) % 2,
        "obs": observations[:-1],
        "next_obs": observations[1:],
    }
    data = ope.load(pd.DataFrame(steps).assign(action=0, reward=1))
    assert not data.segments["has_last"].any()
    assert "another episode's start" in data.notes[0]


def test_masks_and_probabilities_are_not_read_as_actions():
    table = read_frame(BANDIT_CSV.replace("prob", "action_prob")).assign(
        action_mask_0=1, action_mask_1=1, action_mask_2=[0, 1]
    )
    data = ope.load(table)
    assert (data.actions.tolist(), data.action_space) == ([0, 1], spaces.Discrete(3))
    assert data.masks[data.rows].tolist() == [[True, True, False], [True, True, True]]
    with pytest.raises(ope.InputError, match="masks have shape"):  # a space that was given is not widened to fit
        ope.load(table, action_space=spaces.Discrete(2))


@pytest.mark.parametrize(
    "format_vector",
    [
        lambda values: str(list(np.float64(values))),
        lambda values: repr(tuple(np.float64(values))),
        lambda values: repr(np.array(values)).replace(")", ", dtype=float64)"),
        lambda values: f"tensor({values}, device='cuda:0')",
        lambda values: str(np.array(values)),
    ],
)
def test_reprs_in_cells_are_numbers(format_vector):
    table = read_frame()
    for name in ("obs", "next_obs"):
        table[name] = [
            format_vector(list(row)) for row in zip(table.pop(f"{name}_2"), table.pop(f"{name}_10"), strict=True)
        ]
    table["reward"] = [repr(value) for value in table["reward"].to_numpy()]
    table["terminated"] = [repr(value) for value in table["terminated"].to_numpy(bool)]
    assert_is_clean(ope.load(table))
    for cell in ("[0.5 ... 2]", "[0.5]", "0.5"):
        with pytest.raises(ope.InputError, match=r"Row 2 has .* as its 'obs'"):
            ope.load(table.assign(obs=table["obs"].where(table.index != 2, cell)))


@pytest.mark.parametrize("name", ["observed_at", "Observer", "action_value", "action_name", "actionTime"])
def test_metadata_with_a_role_prefix_is_not_read(name):
    data = ope.load(read_frame().assign(**{name: 0.5}))
    assert_is_clean(data)
    assert data.notes == (f"These columns of the table are not used: {name}.",)


@pytest.mark.parametrize("name", ["obstacle", "obs_id", "observation_time", "observed_reward", "action_value"])
def test_ambiguous_prefixes_are_reported(name):
    table = pd.DataFrame(
        {"episode": [0], "step": 0, "obs_x": 0.5, "obs_v": 1.5, "action_0": 0.5, "action_1": 2.5, "reward": 1}
    )
    with pytest.raises(ope.InputError, match=f"{name}.* all begin with"):
        ope.load(table.assign(**{name: 0.5}))
    data = ope.load(
        table.assign(**{name: 0.5}), columns={"obs": ["obs_x", "obs_v"], "action": ["action_0", "action_1"]}
    )
    assert (data.observations[0].tolist(), data.actions[0].tolist()) == ([0.5, 1.5], [0.5, 2.5])


def test_named_columns_keep_the_table_order_unless_it_was_sorted():
    table = read_frame().rename(columns=lambda name: name.replace("_2", "_x").replace("_10", "_v"))
    assert_is_clean(data := ope.load(table))
    assert "table's order: obs_x, obs_v" in data.notes[0]
    with pytest.raises(ope.InputError, match="reversed"):
        ope.load(table.iloc[:, ::-1])
    indexed = table.set_index(["episode", "step"])
    for sorted_table in (
        table.sort_index(axis=1),
        table.sort_index(axis=1, ascending=False),
        indexed.sort_index(axis=1),
    ):
        for columns in ({}, {"obs": "obs*"}):
            with pytest.raises(ope.InputError, match=r"sorted by name.*--column obs="):
                ope.load(sorted_table, columns=columns)
        assert_is_clean(data := ope.load(sorted_table, columns={"obs": ["obs_x", "obs_v"]}))
        assert data.notes == ()


def test_actions_and_categories_as_names(tmp_path):
    steps = {"episode": 0, "step": [0, 1], "obs": ["eco", " Comfort"], "next_obs": ["comfort", None]}
    pd.DataFrame(steps).assign(action=["None", "heat"], reward=1).to_csv(path := tmp_path / "log.csv")
    categories = {"obs": ["comfort", "eco", "away"]}
    with pytest.raises(ope.InputError, match=r"\['Comfort', 'eco'\].*observation_categories=\{'obs'"):
        ope.load(path)
    with pytest.raises(ope.InputError, match=r"\['None', 'heat'\].*action_names="):
        ope.load(path, observation_categories=categories)
    with pytest.raises(ope.InputError, match=r"Row 3 has 'heat'.*not among"):
        ope.load(path, observation_categories=categories, action_names=["None", "cool"])
    data = ope.load(path, observation_categories=categories, action_names=["heat", "None", "cool"])
    assert (data.observations[:2].tolist(), data.actions.tolist()) == ([1, 0], [1, 0])
    assert data.observation_space == data.action_space == spaces.Discrete(3)


def test_signals_context_clusters_and_seeds():
    table = read_frame().assign(
        cost=[1, 0, 2, 0, 0.5],
        is_success=[1, 1, None, 1, 0],
        energy=2,
        tariff=["low", "high", "low", "low", "high"],
        price=[1, 2, 3, 4, 5],
        user=["b", "b", "a", "a", "a"],
        reset_seed=[7, None, None, None, None],
    )
    columns = {"cluster": "user", "context": ["tariff", "price"], "signals": ["energy"]}
    assert_is_clean(data := ope.load(table, columns=columns))
    totals = {name: data.returns(signal=name).tolist() for name in data.signals}
    assert totals == {"energy": [4, 6], "cost": [1, 2.5], "is_success": [1, 0]}
    assert data.context["price"].ravel().tolist() == [1, 2, 2, 3, 4, 5, 5]
    assert data.context["tariff"][data.rows].tolist() == [[0, 1], [1, 0], [0, 1], [0, 1], [1, 0]]
    assert (data.segments["reset_seed"].tolist(), data.notes) == ([7, -1], ())
    assert ope.load(table[2:], columns=columns).cluster_ids[0] == data.cluster_ids[1] != data.cluster_ids[0]

    assert not ope.load(table, columns={"signals": None}).signals
    assert "cost" in ope.load(table.assign(cost="high")).notes[0]
    with pytest.raises(ope.InputError, match="Row 0 has 'high' as its 'cost'"):
        ope.load(table.assign(cost="high"), columns={"signals": ["cost"]})
    with pytest.raises(ope.InputError, match=r"'tariff' changes within episode 9 \(row 1\)"):
        ope.load(table, columns={"cluster": "tariff"})


def test_a_declared_acting_policy_must_reproduce_the_actions():
    table = pd.DataFrame({"episode": [0, 1], "step": 0, "obs": [0, 1], "action": [1, 0], "reward": 1.0})
    acting, other = ope.TabularPolicy([[0, 1], [1, 0]]), ope.TabularPolicy([[0.5, 0.5], [1, 0]])
    data = ope.load(table, acting_policy=acting)
    assert data.provenance.declared_policy
    assert find_own_episodes(acting, data).all() and not find_own_episodes(other, data).any()
    with pytest.raises(ope.InputError, match="acting_policy does not reproduce"):
        ope.load(table, acting_policy=ope.TabularPolicy([[1, 0], [1, 0]]))


def test_the_command_line_maps_columns(tmp_path):
    model = make_tiny_model(PPO, WanderingEnv(spaces.Discrete(1), spaces.Discrete(2)))
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data[0] = np.log(4)
    model.save(tmp_path / "model")
    (tmp_path / "log.csv").write_text(BANDIT_CSV.replace("obs", "State").replace("reward", "gain"))
    options = ["--column", "obs=state", "--column", "reward=gain", "--estimator", "step_is", "--stochastic", "--json"]
    result = CliRunner().invoke(app, ["evaluate", str(tmp_path), "--data", str(tmp_path / "log.csv"), *options])
    assert json.loads(result.stdout)["results"][0]["value"] == pytest.approx(0.8)


def test_a_table_is_read_and_evaluated_without_torch(tmp_path):
    (tmp_path / "log.csv").write_text(BANDIT_CSV)
    code = "import sys, sb3_ope as o; value = o.evaluate(o.TabularPolicy([[1, 0]]), 'log.csv').value"
    code += "; print(value, 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], cwd=tmp_path, text=True)
    assert output.split() == ["1.0", "False"]
