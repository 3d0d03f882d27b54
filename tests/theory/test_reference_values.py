"""Numbers actual by enumerating trajectories and inverting the Fisher matrix, without the package's formulas."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

from sb3_ope import theory
from tests.theory.cases import compute_bounds

GOLDEN = json.loads((Path(__file__).parent / "golden.json").read_text())["cases"]


def parse_fractions(fractions):
    return np.vectorize(lambda text: float(Fraction(text)))(fractions)


@pytest.mark.parametrize("layout", ["dense", "sparse", "absorbing"])
@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["name"])
def test_golden_cases(case, layout):
    given, expected = case["inputs"], case["results"]
    tables = [parse_fractions(given[name]) for name in ("transition", "reward_mean", "reward_var")]
    if layout == "sparse":
        tables = [sparse.csr_array(table.reshape(-1, len(table))) for table in tables]
    terminal = None if layout == "absorbing" else given["terminal_states"]
    gamma = float(Fraction(given["gamma"]))
    mdp = theory.TabularMDP(*tables[:2], parse_fractions(given["start"]), given["horizon"], gamma, tables[2], terminal)
    behavior, target, q_hat = (parse_fractions(given[name]) for name in ("behavior", "target", "qhat"))
    parts, analysis = (function(mdp, behavior, target, q_hat) for function in (theory.dr_variance, theory.analyze))
    actual = {
        "value": theory.value(mdp, target),
        "value_behavior": theory.value(mdp, behavior),
        "var_trajectory_is": theory.trajectory_is_variance(mdp, behavior, target),
        "var_step_is": theory.step_is_variance(mdp, behavior, target),
        "var_dr": parts.total,
        **dict(
            zip(("bound_stationary", "bound_dag", "bound_tree"), compute_bounds(mdp, behavior, target), strict=True)
        ),
    }
    assert actual.keys() == expected.keys() - {"terms"}
    for name, number in actual.items():
        assert number == pytest.approx(parse_fractions(expected[name]), rel=0, abs=1e-10), name
    for name, terms in expected["terms"].items():
        assert getattr(parts, name.replace("qhat", "q")) == pytest.approx(parse_fractions(terms), rel=0, abs=1e-10), (
            name
        )
    together = [analysis.dr.total, analysis.tree, analysis.dag, analysis.stationary]
    assert together == pytest.approx(
        [actual[name] for name in ("var_dr", "bound_tree", "bound_dag", "bound_stationary")]
    )


def test_model_win():
    transition, reward = np.zeros((3, 2, 3)), np.zeros((3, 2, 3))
    transition[0], transition[1:, :, 0], reward[0] = [[0, 0.4, 0.6], [0, 0.6, 0.4]], 1, [0, 1, -1]
    mdp, p = theory.TabularMDP(transition, reward, [1, 0, 0], 20), 1 / (1 + np.exp(-1))
    view = theory.efficiency(mdp, *([[first, 1 - first], [0.5, 0.5], [0.5, 0.5]] for first in (p, 1 - p)))
    actual = [view.value, *(view[name] for name in ("step_is", "tree", "dag", "stationary"))]
    assert [f"{number:.5g}" for number in actual] == ["0.92423", "3087.6", "2876.9", "20.027", "20.027"]


@pytest.mark.parametrize(
    ("steps", "slip", "expected"),
    [
        (4, 0, [2.32896, 1611.37, 234.310, 0, 0]),
        (4, 0.25, [1.16448, 869.450, 213.038, 103.145, 18.0056]),
        (16, 0, [8.28607, 2.78810e10, 2.12750e8, 0, 0]),
        (16, 0.25, [4.14303, 8.49665e9, 1.86252e8, 8.91836e7, 43.7229]),
    ],
)
def test_graph(steps, slip, expected):
    """Odd states pay +1 on arrival and even ones -1. The last step repeats that, whatever the action."""
    size = 2 * steps
    transition, reward = np.zeros((size, 2, size)), np.zeros((size, 2, size))
    for state in range(size - 3):
        odd = 2 * ((state + 1) // 2) + 1
        transition[state, :, odd : odd + 2] = [[1 - slip, slip], [slip, 1 - slip]]
        reward[state, :, odd : odd + 2] = [1, -1]
    transition[-3:, :, -1], reward[-3, :, -1], reward[-2, :, -1] = 1, 1, -1
    mdp = theory.TabularMDP(transition, reward, np.eye(size)[0], steps, 0.98, terminal=[size - 1])
    view = theory.efficiency(mdp, np.tile([0.2, 0.8], (size, 1)), np.tile([0.8, 0.2], (size, 1)))
    actual = [view.value, *(view[name] for name in ("trajectory_is", "step_is", "tree", "dag", "stationary"))]
    assert [float(f"{number:.6g}") for number in actual] == [*expected, expected[-1]]


def test_frozen_lake_keeps_the_covariance_of_reward_and_next_value():
    """Treating them as independent gives 2.6 times as much."""
    greedy = theory.optimal_policy(theory.TabularMDP.from_env("FrozenLake-v1", horizon=2000, gamma=0.99))[0]
    mdp, policy = theory.TabularMDP.from_env("FrozenLake-v1", gamma=0.99), theory.epsilon_greedy(greedy, 0.1)
    parts = theory.dr_variance(mdp, policy, policy, theory.q_values(mdp, policy))
    assert parts.total == pytest.approx(0.1267, abs=5e-5)
