from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sb3_ope as ope
from sb3_ope import theory
from tests.theory.cases import compute_bounds, create_bandit, create_random_arrays, create_random_problem

problems = st.builds(
    create_random_problem,
    seed=st.integers(0, 10**6),
    n_states=st.integers(1, 5),
    n_actions=st.integers(1, 3),
    horizon=st.integers(1, 7),
    gamma=st.sampled_from([0.0, 0.5, 0.97, 1.0]),
    by_step=st.booleans(),
    has_terminal=st.booleans(),
)


@given(problems, st.floats(-3, 3))
def test_the_bounds_are_ordered_and_lie_below_dr(problem, scale):
    q_hat = scale * np.random.default_rng(0).normal(size=problem.target.shape)
    chain = [0, *compute_bounds(*problem), theory.dr_variance(*problem, q_hat).total]
    assert all(low <= high * (1 + 1e-12) for low, high in pairwise(chain))
    assert chain[3] <= theory.trajectory_is_variance(*problem) * (1 + 1e-9)
    if problem.mdp.horizon == 1:
        assert chain[1] == pytest.approx(chain[3])


@given(problems)
def test_the_true_q_leaves_only_the_tree_bound(problem):
    parts = theory.dr_variance(*problem, theory.q_values(problem.mdp, problem.target))
    assert parts.q_error.sum() < 1e-20
    assert parts.total == pytest.approx(theory.cramer_rao_bound(*problem))


def test_markov_bounds_match_a_direct_dense_sum_over_many_steps_and_outcomes():
    """Large enough to cross the edges of the blocks in which the stationary bound is summed."""
    rng, horizon, gamma = np.random.default_rng(0), 70, 0.98
    arrays = create_random_arrays(rng, 40, 3)
    transition, reward, noise, start = arrays.values()
    behavior, target = rng.dirichlet(np.ones(3), (2, 40))
    values, flows = np.zeros((horizon + 1, 40)), np.zeros((2, horizon, 40, 3))
    for t in reversed(range(horizon)):
        values[t] = np.einsum("sa,sax,sax->s", target, transition, reward + gamma * values[t + 1])
    for steps, policy in zip(flows, (behavior, target), strict=True):
        for t in range(horizon):
            steps[t] = policy * (np.einsum("sa,sax->x", steps[t - 1], transition) if t else start)[:, None]

    def compute_variance(x):
        return (transition * x**2).sum(axis=-1) - (transition * x).sum(axis=-1) ** 2

    demand = flows[1] * gamma ** np.arange(horizon)[:, None, None]
    gains, noise = demand[..., None] * (reward + gamma * values[1:, None, None]), (transition * noise).sum(axis=2)
    first = start @ values[0] ** 2 - (start @ values[0]) ** 2
    dag = first + ((compute_variance(gains) + demand**2 * noise) / flows[0]).sum()
    stationary = first + ((compute_variance(gains.sum(0)) + demand.sum(0) ** 2 * noise) / flows[0].sum(0)).sum()
    mdp = theory.TabularMDP(**arrays, horizon=horizon, gamma=gamma)
    assert compute_bounds(mdp, behavior, target)[:2] == pytest.approx([stationary, dag], rel=1e-10)
    assert theory.occupancies(mdp, target) == pytest.approx(flows[1])
    assert (theory.q_values(mdp, target) * target).sum(axis=2) == pytest.approx(values[:-1])


def create_chain():
    """Action 0 moves from state 0 to 1, and from 1 to 2. Action 1 stays."""
    return theory.TabularMDP(np.eye(3)[[[1, 0], [2, 1], [2, 2]]], 1, [1, 0, 0], horizon=2, reward_var=1)


@pytest.mark.parametrize("structure", ["tree", "dag", "stationary"])
def test_missing_support_is_infinite_and_named(structure):
    with pytest.warns(ope.EvaluationWarning, match="action 1 in state 1"):
        bound = theory.cramer_rao_bound(create_chain(), [[0.5, 0.5], [1, 0], [1, 0]], np.full((3, 2), 0.5), structure)
    assert bound == np.inf


def test_missing_support_makes_the_variances_infinite():
    problem = create_chain(), [[0.5, 0.5], [1, 0], [1, 0]], np.full((3, 2), 0.5)
    parts = theory.dr_variance(*problem, 0)
    assert parts.total == parts.intrinsic == theory.trajectory_is_variance(*problem) == np.inf
    assert "action 1 in state 1 at step 1" in parts.warnings[0]


@pytest.mark.filterwarnings("error")
def test_a_gap_that_the_target_cannot_reach_in_time_is_harmless():
    assert compute_bounds(create_chain(), [[1, 0], [1, 0], [1, 0]], [[1, 0], [1, 0], [0, 1]]) == [2, 2, 2]


def test_pooling_covers_an_action_that_is_only_logged_at_another_step():
    behavior = [[[1, 0]], [[0, 1]]]
    assert compute_bounds(create_bandit(2, reward_var=1), behavior, [[1, 0]]) == [4, np.inf, np.inf]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("horizon", [300, 1500])
def test_long_horizons_overflow_to_infinity(horizon):
    """E[w_t^2] = 2^(t + 1), and each step's reward has a variance of 1."""
    view = theory.efficiency(create_bandit(horizon, reward=(-1, 1), reward_var=1), [[0.5, 0.5]], [[1, 0]], half_width=1)
    assert view["tree"] == (pytest.approx(2.0 ** (horizon + 1) - 2) if horizon < 1000 else np.inf)
    assert view["tree"] <= min(view["step_is"], view["trajectory_is"])
    assert view["dag"] == view["stationary"] == pytest.approx(2 * horizon)
    assert "nan" not in str(view)


@pytest.mark.filterwarnings("error")
def test_huge_weights_do_not_blow_rounding_up_into_a_variance():
    """Moves are random, but every step pays 0.1, so nothing is uncertain."""
    arrays = create_random_arrays(np.random.default_rng(0), 5, 2) | {"reward": 0.1, "reward_var": None}
    mdp = theory.TabularMDP(**arrays, horizon=1200)
    assert compute_bounds(mdp, np.full((5, 2), 0.5), np.tile([0.95, 0.05], (5, 1))) == [0, 0, 0]


@pytest.mark.filterwarnings("error")
def test_occupancies_may_underflow():
    """On-policy, a tenth of the episodes survives each step: the bound is the expected length."""
    mdp = theory.TabularMDP([[[0.1, 0.9]], [[0, 1]]], 0, [1, 0], 1000, reward_var=1, terminal=[1])
    assert compute_bounds(mdp, [[1], [1]], [[1], [1]]) == pytest.approx([1 / 0.9] * 3)


def test_a_large_offset_in_the_rewards_changes_nothing():
    arrays, (_, behavior, target) = create_random_arrays(np.random.default_rng(1), 3, 2), create_random_problem(1)
    plain, shifted = (
        compute_bounds(theory.TabularMDP(**arrays | {"reward": arrays["reward"] + offset}, horizon=4), behavior, target)
        for offset in (0, 1e7)
    )
    assert shifted == pytest.approx(plain, rel=1e-7)


def test_a_changing_behavior_by_hand():
    """Two pulls of arm 0, with unit noise. The policies pick it with 0.2 and 0.8, and the second plays 3 in 4."""
    mdp, target = create_bandit(2, reward_var=1), [[1, 0]]
    changing = theory.ChangingBehavior([[[0.2, 0.8]], [[0.8, 0.2]]], episodes=[10, 30])
    once, twice = 0.25 * 0.2 + 0.75 * 0.8, 0.25 * 0.2**2 + 0.75 * 0.8**2
    assert compute_bounds(mdp, changing, target) == pytest.approx([2 / once, 2 / once, 1 / once + 1 / twice])
    floor = 0.25 * (1 / 0.2 + 1 / 0.2**2) + 0.75 * (1 / 0.8 + 1 / 0.8**2)
    view = theory.efficiency(mdp, changing, target)
    assert view["dr_floor"] == pytest.approx(floor)
    assert "not a bound" in str(view) and "Tree bound" not in str(view)


@given(st.integers(0, 10**6), st.booleans())
def test_the_mixture_tree_bound_lies_between_dag_and_the_harmonic_mean(seed, has_terminal):
    mdp, first, target = create_random_problem(seed, has_terminal=has_terminal)
    second = first[:, ::-1]
    _, dag, tree = compute_bounds(mdp, theory.ChangingBehavior([first, second]), target)
    alone = [theory.cramer_rao_bound(mdp, behavior, target) for behavior in (first, second)]
    assert dag <= tree <= 2 / (1 / alone[0] + 1 / alone[1]) * (1 + 1e-12)
    assert theory.cramer_rao_bound(mdp, theory.ChangingBehavior([first] * 2), target) == pytest.approx(alone[0])


def test_policies_can_cover_each_others_gaps_except_for_dr():
    changing, uniform = theory.ChangingBehavior([[[1, 0]], [[0, 1]]]), [[0.5, 0.5]]
    assert compute_bounds(create_bandit(1, reward_var=1), changing, uniform) == [1, 1, 1]
    assert compute_bounds(create_bandit(2, reward_var=1), changing, uniform) == [
        2,
        2,
        np.inf,
    ]  # no episode switches arms
    assert theory.dr_variance(create_bandit(1), changing, uniform, 0).total == np.inf


def test_too_many_histories_are_refused():
    mdp, behavior, target = create_random_problem(0, horizon=50)
    with pytest.raises(ope.InputError, match="floor for DR"):
        theory.cramer_rao_bound(mdp, theory.ChangingBehavior([behavior, target]), target)


def test_the_optimal_policy_matches_the_best_of_all_deterministic_ones():
    mdp = create_random_problem(2, n_states=2, horizon=3).mdp
    best = max(theory.value(mdp, np.eye(2)[np.reshape(plan, (3, 2))]) for plan in product((0, 1), repeat=6))
    assert theory.value(mdp, theory.optimal_policy(mdp)) == pytest.approx(best)
