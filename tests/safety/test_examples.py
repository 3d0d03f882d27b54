from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return import_module


def test_the_fast_mountain_car_moves_like_gymnasiums(example):
    task, rng, env = example("mountain_car_task"), np.random.default_rng(0), gym.make("MountainCar-v0").unwrapped
    states, actions = np.vstack([rng.uniform(task.LOW, task.HIGH, (300, 2)), [-1.19, -0.05]]), rng.integers(3, size=301)
    for state, action, expected in zip(
        states, actions, np.column_stack(task.step_dynamics(*states.T, actions)), strict=True
    ):
        env.state = state
        np.testing.assert_allclose(env.step(action)[0], expected, atol=1e-6)


def test_dr_beats_step_is_on_mountain_car(example):
    errors = example("mountain_car_estimates").run_experiment(run_count=1, episode_count=1000).loc[0.0]
    assert errors.loc["DR", 200] < errors.loc["step IS", 1000]


def test_dr_finds_a_gain_and_refuses_a_bad_candidate(example):
    gains = example("mountain_car_improvement").run_experiment(run_count=1, sizes=(600,))["gain"]
    assert gains["good", "DR", 1.645, 600] > 10 and gains["bad", "DR", 1.645, 600] == 0


def test_the_release_example_passes_one_candidate_and_refuses_the_other(example):
    verdicts = example("deploy_check").main()
    assert (verdicts["candidate.zip"].status, verdicts["damaged.zip"].status) == ("pass", "fail")
