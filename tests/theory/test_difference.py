"""Variances and bounds for a difference of two values, and for signals. test_symbolic.py proves the formulas."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sb3_ope as ope
from benchmarks.theory_bounds import create_drifting_chain
from sb3_ope import theory
from tests.theory.cases import STRUCTURES, create_bandit, create_random_problem


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_bandit_by_hand(structure):
    """sum_a (e - c)^2 / b * variance = 0.16 / 0.2 + 0.16 / 0.8 * 9."""
    mdp = create_bandit(1, reward_var=[[1, 9]])
    bound = theory.cramer_rao_bound(mdp, [[0.2, 0.8]], [[0.9, 0.1]], structure, baseline=[[0.5, 0.5]])
    assert bound == pytest.approx(2.6)


@given(st.integers(0, 10**6), st.booleans())
def test_a_difference_is_symmetric_ordered_and_zero_for_equal_policies(seed, by_step):
    mdp, behavior, target = create_random_problem(seed, by_step=by_step, has_terminal=True)
    baseline = target[..., ::-1]
    view, swapped = (
        theory.efficiency(mdp, behavior, e, baseline=c) for e, c in [(target, baseline), (baseline, target)]
    )
    assert view.value == pytest.approx(theory.value(mdp, target) - theory.value(mdp, baseline))
    assert [row.variance for row in view.rows] == pytest.approx([row.variance for row in swapped.rows])
    assert view["stationary"] <= view["dag"] <= view["tree"] <= min(view["step_is"], view["trajectory_is"])
    equal = theory.efficiency(mdp, behavior, target, baseline=target)
    assert [row.variance for row in equal.rows] == pytest.approx([0] * 5, abs=1e-12)
    twice = theory.ChangingBehavior([behavior] * 2)
    assert theory.cramer_rao_bound(mdp, twice, target, baseline=baseline) == pytest.approx(view["tree"])


@pytest.mark.parametrize(("estimator", "structure"), [("dr", "tree"), ("model", "stationary")])
def test_paired_estimators_attain_the_bounds(estimator, structure):
    mdp, behavior, target = create_drifting_chain()
    baseline = np.array([[0.7, 0.3], [0.6, 0.4]])
    q_hat = (theory.q_values(mdp, target), theory.q_values(mdp, baseline)) if estimator == "dr" else None
    run = theory.monte_carlo(mdp, behavior, target, estimator, baseline=baseline, q_hat=q_hat, confidence=0.999)
    assert run.bias.covers(0)
    assert run.mse.covers(theory.cramer_rao_bound(mdp, behavior, target, structure, baseline=baseline))
    assert run.mse.high < theory.cramer_rao_bound(mdp, behavior, target, structure)


def test_the_baseline_needs_support_and_its_own_q_hat():
    with pytest.warns(ope.EvaluationWarning, match="baseline can take action 1"):
        assert theory.cramer_rao_bound(create_bandit(2), [[1, 0]], [[1, 0]], "dag", baseline=[[0, 1]]) == np.inf
    with pytest.raises(ope.InputError, match="baseline's Q-hat"):
        theory.dr_variance(create_bandit(2), [[1, 0]], [[1, 0]], [[1, 2]], baseline=[[1, 0]])


def test_a_signal_replaces_the_reward():
    mdp, behavior, target = create_drifting_chain()
    data = theory.sample(mdp, behavior, 200)
    data = replace(data, signals={"cost": -3 * data.rewards})
    reward, cost = (theory.TabularMDP.from_dataset(data, signal=signal) for signal in ("reward", "cost"))
    assert theory.value(cost, target) == pytest.approx(-3 * theory.value(reward, target))
    assert theory.analyze(cost, behavior, target, 0).dag == pytest.approx(
        9 * theory.analyze(reward, behavior, target, 0).dag
    )
    with pytest.raises(ope.InputError, match="Did you mean 'cost'"):
        theory.TabularMDP.from_dataset(data, signal="costs")
