"""Every snippet and example runs."""

import re
import runpy
import sys
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN

import sb3_ope as ope
from sb3_ope.callbacks import collect

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def read_snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def create_example_inputs():
    """The files and names that the snippets on loading and on safety assume."""
    model = DQN("MlpPolicy", "FrozenLake-v1", buffer_size=1000, learning_starts=1000, seed=0).learn(1000)
    model.save("run/rl_model_50000_steps.zip")
    model.save("candidate.zip")
    model.save_replay_buffer("run/replay_buffer.pkl")
    deployed = ope.TabularPolicy(np.full((16, 4), 0.25))
    collect(deployed, gym.make("FrozenLake-v1"), 300, seed=0).save("logs/episodes")
    return {"model": model, "deployed": deployed, "raw_observation": 0, "raw_observations": np.arange(3)}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_snippets(page)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = (
        create_example_inputs()
        if page.parent.name == "docs" and page.stem in ("targets", "replay-buffers", "safety")
        else {}
    )
    for snippet in read_snippets(page):
        exec(compile(snippet, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("record_and_compare.py", "Highest estimate"),
        ("frozenlake_bounds.py", "Stationary bound"),
        ("frozenlake_design.py", "(?i)optimized"),
        ("mountain_car_estimates.py --runs 1", "DR"),
        ("mountain_car_improvement.py --runs 1", "DR"),
    ],
)
def test_examples_run(command, expected, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")
    assert re.search(expected, capsys.readouterr().out)


def test_the_sepsis_example_runs_on_synthetic_data(tmp_path, monkeypatch, capsys):
    """Two treatments for one kind of patient, installed as the icu-sepsis package lays out its data."""
    transitions, rewards = np.zeros((2, 4, 2, 4))
    transitions[0, :, :3] = [[0.5, 0.25, 0.25], [0.5, 0.05, 0.45]]  # stay, die, survive
    transitions[1:, :, 3], rewards[0, :, 2] = 1, 1
    clinicians = [[0.5, 0.5], [0, 0], [0, 0], [0, 0]]
    for directory in ("icu_sepsis/envs/assets", "icu_sepsis-0.dist-info"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "icu_sepsis-0.dist-info/METADATA").write_text("Name: icu-sepsis\nVersion: 0\n")
    dynamics = tmp_path / "icu_sepsis/envs/assets/dynamics.npz"
    np.savez(dynamics, tx_mat=transitions, r_mat=rewards, d_0=[1, 0, 0, 0], expert_policy=clinicians)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = import_module("icu_sepsis")
    monkeypatch.setattr(example, "OUTPUT", tmp_path)
    example.main()
    # Half of the patients leave at each step: 0.35 alive under the clinicians, 0.36 with the better treatment at 55%.
    assert re.search(r"(?s)clinicians: 0\.70000.*value 0\.72,.*Stationary bound", capsys.readouterr().out)
    assert (tmp_path / "icu_sepsis.png").exists()
