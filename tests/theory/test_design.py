"""optimize_behavior against closed forms, a general-purpose optimizer and simulation."""

import gymnasium as gym
import numpy as np
import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

import sb3_ope as ope
from sb3_ope import theory
from tests.theory.cases import STRUCTURES, create_bandit, create_random_arrays, create_random_problem


def test_frozen_lake_reaches_the_reference_optimum():
    mdp = theory.TabularMDP.from_env("FrozenLake-v1", horizon=50)
    target = theory.optimal_policy(mdp)
    design = theory.optimize_behavior(mdp, [target], noise_floor=0, tolerance=1e-5)
    assert design.variance == pytest.approx(0.198894, abs=5e-6)
    assert design.lower_bound <= 0.1988945 and design.behavior.shape == (50, 16, 4)
    assert theory.cramer_rao_bound(mdp, target, target, "stationary") == pytest.approx(0.227281, abs=1e-6)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_bandit_gets_the_neyman_allocation(structure):
    """The arms have standard deviations 1 and 3."""
    design = theory.optimize_behavior(create_bandit(1, reward_var=[[1, 9]]), [[[0.5, 0.5]]], structure, tolerance=1e-7)
    assert design.behavior.ravel() == pytest.approx([0.25, 0.75], abs=1e-3)
    assert design.variance == pytest.approx(4)


def test_the_tree_recursion_solves_the_symbolic_optimality_conditions():
    """Two pulls with variances 1 and 9. The second pull may depend on the first arm, and gains nothing by that."""
    first, after_0, after_1 = symbols = sympy.symbols("b c d")
    e, variances = (sympy.Rational(1, 3), sympy.Rational(2, 3)), (1, 9)

    def sum_over_arms(b, values):
        return e[0] ** 2 / b * values[0] + e[1] ** 2 / (1 - b) * values[1]

    bound = sum_over_arms(first, [1 + sum_over_arms(after_0, variances), 9 + sum_over_arms(after_1, variances)])
    solution = sympy.nsolve([bound.diff(symbol) for symbol in symbols], symbols, [0.3, 0.15, 0.15])
    design = theory.optimize_behavior(create_bandit(2, reward_var=[variances]), [[[1 / 3, 2 / 3]]], "tree")
    assert design.behavior[[0, 1, 1], 0, 0] == pytest.approx(list(map(float, solution)))
    assert design.variance == pytest.approx(float(bound.subs(zip(symbols, solution, strict=True))))


@pytest.mark.parametrize(("has_minimum", "has_baseline"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_the_optimum_matches_slsqp_on_the_bounds_themselves(structure, has_minimum, has_baseline):
    mdp, first, third = create_random_problem(3, n_states=2, horizon=2)
    targets, baseline = [first, np.array([[0.9, 0.1], [0.2, 0.8]])], third if has_baseline else None
    best_value = theory.value(mdp, theory.optimal_policy(mdp))
    min_value = (best_value + theory.optimize_behavior(mdp, targets, structure).value) / 2 if has_minimum else None

    def to_policy(x):
        return np.stack([x[1:], 1 - x[1:]], axis=1).reshape(2, 2, 2)

    def compute_slacks(x):
        bounds = [theory.cramer_rao_bound(mdp, to_policy(x), e, structure, baseline=baseline) for e in targets]
        return [*(x[0] - np.array(bounds)), theory.value(mdp, to_policy(x)) - min_value if has_minimum else 1]

    constraint, limits = {"type": "ineq", "fun": compute_slacks}, [(0, None)] + [(1e-6, 1 - 1e-6)] * 4
    expected = minimize(lambda x: x[0], [5, 0.5, 0.5, 0.5, 0.5], constraints=constraint, bounds=limits).fun
    design = theory.optimize_behavior(mdp, targets, structure, min_value, baseline=baseline, noise_floor=0)
    assert design.variance == pytest.approx(expected, rel=1.1e-3)
    assert design.lower_bound <= expected * (1 + 1e-6)
    assert design.value >= (min_value or -np.inf)
    assert any("local" in message for message in design.warnings) == (structure == "tree" and has_minimum)


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from(STRUCTURES), st.sampled_from([0.5, 1.0]), st.integers(1, 5))
def test_the_reported_numbers_hold_and_no_other_policy_beats_the_lower_bound(seed, structure, gamma, horizon):
    mdp, *targets = create_random_problem(seed, n_actions=3, horizon=horizon, gamma=gamma, has_terminal=True)
    design = theory.optimize_behavior(mdp, targets, structure)
    assert design.variances == pytest.approx([theory.cramer_rao_bound(mdp, design, e, structure) for e in targets])
    assert design.value == pytest.approx(theory.value(mdp, design)) and design.gap < 2e-3
    for other in (*targets, theory.epsilon_greedy(design.behavior, 0.01)):
        assert max(theory.cramer_rao_bound(mdp, other, e, structure) for e in targets) >= design.lower_bound


def test_short_episodes_and_equal_rows_take_the_fast_paths_to_the_same_certified_result():
    rng = np.random.default_rng(0)
    transition = np.repeat(rng.dirichlet(np.append(np.ones(99), 60), (100, 1)), 8, axis=1)
    mdp = theory.TabularMDP(transition, rng.random(transition.shape), np.eye(100)[0], 80, terminal=[99])
    target = rng.dirichlet(np.ones(8), 100)
    assert mdp.kernel.merge_equal_rows()._operator is not mdp.kernel.matrix
    for structure in ("dag", "stationary"):
        design = theory.optimize_behavior(mdp, [target], structure)
        assert design.variance == pytest.approx(theory.cramer_rao_bound(mdp, design, target, structure))
        assert design.gap <= 1e-3


def test_a_deterministic_transition_is_still_visited():
    """The bound alone would never pull arm 0, whose reward is certain but unknown."""
    design = theory.optimize_behavior(create_bandit(1, reward_var=[[0, 1]]), [[[0.5, 0.5]]])
    assert design.behavior[0, 0, 0] == pytest.approx(0.025 / 1.025, rel=0.1)
    assert design.lower_bound <= 0.25 < design.variance


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_deterministic_mdp_has_a_bound_of_zero(structure):
    design = theory.optimize_behavior(create_bandit(3), [[[1, 0]], [[0, 1]]], structure)
    assert design.variance == design.gap == 0 and design.behavior[0] == pytest.approx(0.5, abs=0.01)


def test_the_pooled_model_attains_the_optimized_bound():
    rng = np.random.default_rng(0)
    mdp = theory.TabularMDP(**create_random_arrays(rng, 2, 2) | {"reward_var": [[9, 0.1], [0.1, 0.1]]}, horizon=3)
    target = np.array([[0.3, 0.7], [0.5, 0.5]])
    design = theory.optimize_behavior(mdp, [target])
    run = theory.monte_carlo(mdp, design, target, "model", n_episodes=200, repetitions=800, confidence=0.999)
    assert run.mse.covers(design.variance)
    assert run.mse.high < theory.cramer_rao_bound(mdp, target, target, "stationary")


def test_collect_follows_the_design():
    from sb3_ope.callbacks import collect

    mdp = theory.TabularMDP.from_env("FrozenLake-v1", horizon=10)
    design = theory.optimize_behavior(mdp, [theory.optimal_policy(mdp)])
    for policy in (design, design.behavior):
        data = collect(policy, gym.make("FrozenLake-v1", max_episode_steps=10), 20, seed=0)
        expected = design.behavior[data.times, data.observations[data.rows], data.actions]
        assert np.exp(data.behavior.log_probs) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": []}, "one or more"),
        ({"targets": np.array([[1, 0]])}, r"pass \[target\]"),
        ({"min_value": 2}, "optimal policy's value is 2"),
        ({"min_value": np.nan}, "min_value"),
        ({"structure": "forest"}, "tree, dag, stationary"),
        ({"tolerance": -1}, "tolerance"),
        ({"mdp": create_bandit(np.inf, gamma=0.5)}, "finite horizon"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ope.InputError, match=message):
        theory.optimize_behavior(**{"mdp": create_bandit(2), "targets": [[[1, 0]]]} | options)
