"""``sb3-ope inspect``, and the command-line forms of the table options."""

import json

import numpy as np
import pandas as pd
import pytest
import typer
from gymnasium import spaces
from stable_baselines3 import PPO
from typer.testing import CliRunner

from sb3_ope.cli.inspect import inspect_dataset
from tests.readers.buffer_envs import WanderingEnv, make_tiny_model

app = typer.Typer()
app.command()(inspect_dataset)


def run_inspect(path, options=""):
    return CliRunner().invoke(app, [str(path), *options.split()], catch_exceptions=False, env={"COLUMNS": "200"}).stdout


def get_answerable_questions(summary):
    return [name for name, answer in summary["questions"].items() if answer["answerable"]]


def test_a_stream_is_summarized(tmp_path):
    rng, times = np.random.default_rng(0), pd.date_range("2027-01-01 23:00", periods=48, freq="1h", tz="UTC")
    columns = {"when": times, "[b]temp": rng.normal(size=48), "mode": "eco", "action": "on", "reward": 2, "cost": 0.5}
    pd.DataFrame(columns).assign(prob=1.0, home="a").drop(index=30).to_csv(path := tmp_path / "log.csv", index=False)
    options = "--column step=when --column obs.t=[b]temp --column obs.m=mode --column cluster=home --episode-period 1D"
    options += " --timezone Europe/Berlin --action-names off,on --observation-categories mode=eco,comfort"

    summary = json.loads(run_inspect(path, f"{options} --json"))
    assert [summary[key] for key in ("episodes", "partial_episodes", "steps", "horizon", "clusters")] == [
        1,
        2,
        47,
        24,
        1,
    ]
    assert summary["signal_means"] == {"reward": 48, "cost": 12}
    assert (summary["endings"], summary["action_space"]) == ({"truncated": 2, "unfinished": 1}, "Discrete(2)")
    assert get_answerable_questions(summary) == ["model_estimate", "weighted_estimate", "constraints"]
    summary = json.loads(run_inspect(path, f"{options} --max-gap 2h --real-resets --json"))
    assert summary["episodes"] == 2

    text = run_inspect(path, options)
    assert "[b]temp, mode" in text and "--real-resets" in text and "Note: 1 gap(s)" in text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--horizon 2", ["model_estimate", "weighted_estimate"]),
        (
            "--horizon 2 --ending terminated --autoreset disabled",
            ["model_estimate", "weighted_estimate", "guaranteed_verdict"],
        ),
        ("--column prob= --acting-policy {} --acting-stochastic", ["model_estimate", "acting_policy_estimate"]),
    ],
)
def test_the_answerable_questions_follow_the_options(options, expected, tmp_path):
    make_tiny_model(PPO, WanderingEnv(spaces.Discrete(1), spaces.Discrete(2))).save(tmp_path / "model")
    rows = "episode,step,obs,action,reward,prob\n0,0,0,0,1,0.5\n0,1,0,1,1,0.5\n1,0,0,1,0,0.5\n"
    (tmp_path / "log.csv").write_text(rows)
    summary = json.loads(run_inspect(tmp_path / "log.csv", f"{options.format(tmp_path / 'model')} --json"))
    assert get_answerable_questions(summary) == expected
