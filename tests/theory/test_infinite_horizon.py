import math

import numpy as np
import pytest
import sympy

import sb3_ope as ope
from sb3_ope import theory
from tests.theory.cases import compute_bounds, create_bandit, create_random_problem
from tests.theory.test_reference_values import GOLDEN, parse_fractions


@pytest.mark.parametrize("gamma", ["1/2", "9/10", "9999/10000 * 10/11"])
def test_a_repeated_bandit_matches_the_series_that_sympy_sums(gamma):
    """E[rho^2] = 1.21, so the series diverge from gamma = 10/11. Just below it most of the sum is in the remainder."""
    gamma, t, n = sympy.sympify(gamma), *sympy.symbols("t n", integer=True)
    behavior, target = [[100 / 121, 21 / 121]], [[1, 0]]
    mdp = create_bandit(math.inf, reward_var=1, gamma=float(gamma))
    k, value = sympy.Rational(121, 100), sympy.summation(gamma**t, (t, 0, sympy.oo))
    tree = sympy.summation(k * (gamma**2 * k) ** t, (t, 0, sympy.oo))
    dag = sympy.summation(k * (gamma**2) ** t, (t, 0, sympy.oo))
    # Step-wise IS is X = rho (r + gamma X'), so its second moment solves a linear equation.
    (second_moment,) = sympy.solve(sympy.Eq(n, k * (2 + 2 * gamma * value + gamma**2 * n)), n, check=False)
    analysis = theory.analyze(mdp, behavior, target, 0)
    actual = [analysis.value, analysis.tree, analysis.dag, analysis.dr.total]
    assert actual == pytest.approx(list(map(float, [value, tree, dag, second_moment - value**2])), rel=1e-8)
    stationary = theory.cramer_rao_bound(mdp, behavior, target, "stationary", episode_length=7)
    assert stationary == pytest.approx(float(value**2 * k / 7))


def test_a_divergent_series_is_infinite_and_endless_episodes_are_declared():
    with pytest.warns(ope.EvaluationWarning, match="episode_length"):
        view = theory.efficiency(create_bandit(math.inf, reward_var=1, gamma=0.91), [[100 / 121, 21 / 121]], [[1, 0]])
    assert view["tree"] == view["step_is"] == view["trajectory_is"] == np.inf and view["dag"] < np.inf


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["name"])
def test_enumerated_cases_hold_when_the_time_limit_is_part_of_the_state(case):
    inputs, expected = case["inputs"], case["results"]
    horizon, gamma = inputs["horizon"], min(float(parse_fractions(inputs["gamma"])), 1)
    if gamma == 1:
        with pytest.raises(ope.InputError, match="gamma below 1"):
            create_bandit(math.inf)
        return
    shift = np.eye(horizon + 1, k=1)[:, None, :]
    tables = [np.kron(shift, parse_fractions(inputs[name])) for name in ("transition", "reward_mean", "reward_var")]
    start = np.kron(np.eye(horizon + 1)[0], parse_fractions(inputs["start"]))
    state_count = len(inputs["start"])
    terminal = [
        s for s in range(len(start)) if s // state_count == horizon or s % state_count in inputs["terminal_states"]
    ]
    mdp = theory.TabularMDP(*tables[:2], start, math.inf, gamma, tables[2], terminal)
    view = theory.efficiency(
        mdp, *(np.tile(parse_fractions(inputs[x]), (horizon + 1, 1)) for x in ("behavior", "target"))
    )
    actual = [view.value, *(view[name] for name in ("trajectory_is", "step_is", "tree", "dag", "stationary"))]
    names = ["value", "var_trajectory_is", "var_step_is", "bound_tree", "bound_dag", "bound_dag"]
    assert actual == pytest.approx([float(parse_fractions(expected[name])) for name in names], abs=1e-9)


def test_it_is_the_limit_of_long_horizons_and_simulation_agrees():
    mdp, behavior, target = create_random_problem(1, horizon=math.inf, has_terminal=True)
    behavior = (behavior + 4 * target) / 5  # so that the weights have a fourth moment
    finite = create_random_problem(1, horizon=400, has_terminal=True).mdp
    bounds = compute_bounds(mdp, behavior, target)
    assert bounds == pytest.approx(compute_bounds(finite, behavior, target), rel=1e-9)
    assert theory.optimal_policy(mdp) == pytest.approx(theory.optimal_policy(finite)[0])
    q = theory.q_values(mdp, target)
    assert q == pytest.approx(theory.q_values(finite, target)[0])
    run = theory.monte_carlo(mdp, behavior, target, q_hat=q, n_episodes=100, confidence=0.999)
    assert not run.heavy_tailed and run.bias.covers(0) and run.variance.covers(bounds[2])


def test_truncated_episodes_support_only_the_stationary_bound():
    data = theory.sample(create_bandit(5, reward_var=1), [[0.5, 0.5]], 4000)
    mdp = theory.TabularMDP.from_dataset(data, horizon=math.inf, gamma=0.9)
    view = theory.efficiency(mdp, None, [[1, 0]], n_resamples=0)
    assert view["dag"] == np.inf and view["stationary"] == pytest.approx(10**2 / 2.5, rel=0.05)
