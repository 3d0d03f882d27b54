import json
from dataclasses import replace

import numpy as np
import pytest
import typer
from matplotlib.figure import Figure
from typer.testing import CliRunner

import sb3_ope as ope
from benchmarks.theory_bounds import create_drifting_chain
from sb3_ope import theory
from sb3_ope.cli.bound import bound
from tests.theory.cases import compute_bounds, create_bandit


def get_variances(view):
    return {row.name: row.variance for row in view.rows}


def test_episodes_needed_by_hand():
    assert theory.episodes_needed(0.25, 0.03) == 1068  # the textbook poll
    assert theory.episodes_needed(0, 0.03) == 1
    assert theory.episodes_needed(1e308, 1e-9) == theory.episodes_needed(np.inf, 1) == np.inf
    with pytest.raises(ope.InputError, match="half_width"):
        theory.episodes_needed(1, 0)


@pytest.mark.parametrize("has_all_probabilities", [True, False])
def test_a_large_log_gives_nearly_the_exact_view_and_says_that_it_is_an_estimate(has_all_probabilities):
    mdp, behavior, target = create_drifting_chain()
    data = theory.sample(mdp, behavior, 30_000)
    data = data if has_all_probabilities else replace(data, behavior=replace(data.behavior, probs=None))
    exact, plug_in = (
        theory.efficiency(mdp, behavior, target, q_hat=1),
        theory.efficiency(data, None, target, q_hat=1, n_resamples=0),
    )
    assert get_variances(plug_in) == pytest.approx(get_variances(exact), rel=0.05)
    assert "Plug-in" in str(plug_in) and "Plug-in" not in str(exact)


@pytest.mark.parametrize("columns", [{}, {"probs": None}, None])
def test_a_changing_or_unknown_behavior_is_not_averaged_into_one_policy(columns):
    mdp, behavior, target = create_drifting_chain()
    changing = theory.ChangingBehavior([[[0.1, 0.9], [0.1, 0.9]], behavior, target])
    data = theory.sample(mdp, changing, 30_000)
    data = replace(data, behavior=None if columns is None else replace(data.behavior, **columns))
    stationary, dag, _ = compute_bounds(mdp, changing, target)
    view = theory.efficiency(data, None, target, n_resamples=0)
    assert get_variances(view) == pytest.approx({"dag": dag, "stationary": stationary}, rel=0.05)


def test_a_logs_notes_stay_text():
    data = replace(theory.sample(create_bandit(2), [[0.5, 0.5]], 50), notes=("[/bold] [red]x",))
    assert "[/bold] [red]x" in str(theory.efficiency(data, None, [[1, 0]]))


def test_the_plot_stacks_to_the_variance():
    """Step t adds 2^(t + 1) of reward noise, and 2^t from a Q-hat that is off by 1."""
    mdp = create_bandit(3, reward=(0, 0), reward_var=1)
    view = theory.efficiency(mdp, [[0.5, 0.5]], [[1, 0]], q_hat=1, half_width=1)
    ax = Figure().subplots()
    assert view.plot(ax) is ax
    layers = {patch.get_label(): patch.get_data().values.tolist() for patch in ax.patches}
    assert layers == {"reward: 14": [2, 4, 8], "Q-hat error: 7": [3, 6, 12]}
    assert view.to_frame().loc["dr", "episodes"] == np.ceil(1.959964**2 * 21)
    with pytest.raises(ope.InputError, match="action 0 in state 0"):
        theory.efficiency(mdp, [[0, 1]], [[1, 0]]).plot(ax)


def run_command(*arguments):
    app = typer.Typer()
    app.command()(bound)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_command_on_policy_gives_a_bernoulli_variance(tmp_path):
    arguments = ["FrozenLake-v1", "--behavior", "optimal", "--target", "optimal", "--half-width", 0.05]
    document = json.loads(run_command(*arguments, "--json", "--plot", tmp_path / "terms.png"))
    value, rows = document["value"], {row["name"]: row for row in document["results"]}
    assert value == pytest.approx(0.74, abs=0.005)
    assert rows["step_is"]["variance"] == pytest.approx(value * (1 - value))
    assert sum(document["terms"]["transition"]) == pytest.approx(value * (1 - value))
    assert (tmp_path / "terms.png").read_bytes().startswith(b"\x89PNG")
    assert "Stationary bound" in run_command(*arguments)


def test_the_command_prints_infinity_as_null():
    document = json.loads(run_command("FrozenLake-v1", "--behavior", "optimal", "--target", "uniform", "--json"))
    assert {row["variance"] for row in document["results"]} == {None}
    assert "in state 0" in document["warnings"][0]


def test_the_command_reads_a_log_and_tables(tmp_path):
    mdp, behavior, target = create_drifting_chain()
    theory.sample(mdp, behavior, 5000).save(tmp_path / "log")
    np.save(tmp_path / "target.npy", target)
    np.save(tmp_path / "q.npy", theory.q_values(mdp, target))
    files = ["--data", tmp_path / "log", "--target", tmp_path / "target.npy", "--q-hat", tmp_path / "q.npy"]
    document = json.loads(run_command(*files, "--json"))
    dr = next(row["variance"] for row in document["results"] if row["name"] == "dr")
    assert document["plug_in"] and dr == pytest.approx(theory.cramer_rao_bound(mdp, behavior, target), rel=0.1)


def test_the_command_optimizes_and_its_output_serves_as_a_behavior_policy(tmp_path):
    arguments, path = ["FrozenLake-v1", "--horizon", 50, "--target", "optimal"], tmp_path / "design.npy"
    document = json.loads(run_command(*arguments, "--optimize", "--behavior", "optimal", "--output", path, "--json"))
    assert [row["variances"][0] for row in document["results"]] == pytest.approx([0.198894, 0.227281], rel=1e-3)
    stationary = json.loads(run_command(*arguments, "--behavior", path, "--json"))["results"][-1]
    assert stationary["variance"] == pytest.approx(document["variance"])
    with pytest.raises(ope.InputError, match="exists"):
        run_command(*arguments, "--optimize", "--output", path)
    assert "0.5 " in run_command(*arguments, "--target", "uniform", "--optimize", "--min-value", 0.5)


def test_plug_in_intervals_cover_the_exact_variances():
    mdp, behavior, target = create_drifting_chain()
    exact = get_variances(theory.efficiency(mdp, behavior, target))
    views = [
        theory.efficiency(theory.sample(mdp, behavior, 200, seed=i), None, target, n_resamples=10) for i in range(20)
    ]
    low, high = np.array([[view.intervals[name] for name in exact] for view in views]).transpose(2, 0, 1)
    assert np.mean((low <= list(exact.values())) & (list(exact.values()) <= high)) >= 0.9
    assert (high < 3 * low)[:, -3:].all() and "95%" in str(views[0])


def test_a_plug_in_interval_is_open_where_the_dataset_lacks_an_action_or_any_variation():
    for reward_var, behavior in [(1, [[1 - 1e-9, 1e-9]]), (0, [[0.5, 0.5]])]:
        data = theory.sample(create_bandit(1, reward_var=reward_var), behavior, 100)
        assert theory.efficiency(data, None, [[0.5, 0.5]], n_resamples=5).intervals["tree"][1] == np.inf


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["FrozenLake-v1", "--target", "uniform", "--min-value", 0], "need --optimize"),
        (["FrozenLake-v1", "--target", "uniform", "--signal", "cost"], "needs --data"),
        (["--target", "uniform"], "ENV_ID or --data"),
        (["FrozenLake-v1", "--target", "uniform"], "--behavior"),
        (["FrozenLake-v1", "--behavior", "unifrom", "--target", "uniform"], "no policy or file"),
        (["FrozenLake-v1", "--behavior", "missing.npy", "--target", "uniform"], "Cannot read"),
        (["FrozenLake-v1", "--behavior", "uniform", "--target", "uniform", "--target-epsilon", 2], "epsilon"),
    ],
)
def test_the_command_refuses_bad_input(arguments, message):
    with pytest.raises(ope.InputError, match=message):
        run_command(*arguments)
