import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import binom

from sb3_ope import InputError
from sb3_ope.estimators.bounds.betting import BettingMartingale
from sb3_ope.estimators.bounds.combination import SumMartingale
from sb3_ope.estimators.bounds.control_variates import compute_capped_controls
from sb3_ope.estimators.bounds.fixed_sample import (
    compute_bernstein_penalty,
    compute_clipped_lower_bound,
    compute_hoeffding_penalty,
    compute_normal_lower_bound,
)
from sb3_ope.estimators.bounds.on_policy import compute_fraction_scales
from sb3_ope.safety.finite_sample.statistics import OnPolicyStatistic

SCORES = arrays(float, st.integers(1, 40), elements=st.floats(0, 1e6))


@pytest.mark.parametrize(("n", "half_width"), [(100, 0.1358), (400, 0.0679)])
def test_two_sided_95_percent_hoeffding_half_width(n, half_width):
    scores = np.linspace(0, 1, n)
    assert 0.5 - compute_clipped_lower_bound(scores, 0.025, compute_hoeffding_penalty, clip=1) == pytest.approx(
        half_width, abs=5e-5
    )


def test_bernstein_by_hand():
    # Clipped: fifty 0s and fifty 2s. The variance is 100/99, and log(2 / delta) is 3.68888.
    expected = 1 - (2 * 100 / 99 * 3.68888 / 100) ** 0.5 - 7 * 2 * 3.68888 / 297
    assert compute_clipped_lower_bound([0, 9] * 50, 0.05, compute_bernstein_penalty, clip=2) == pytest.approx(
        expected, abs=1e-5
    )


def test_the_scores_that_choose_the_clip_are_left_out():
    scores = np.r_[np.ones(10), np.full(190, 50.0)]
    assert compute_clipped_lower_bound(scores, 0.05, compute_hoeffding_penalty) == pytest.approx(
        1 - (np.log(20) / 380) ** 0.5
    )


def test_normal_bound_by_hand():
    assert compute_normal_lower_bound([1, 3], 1.645) == pytest.approx(2 - 1.645)
    assert compute_normal_lower_bound([4], 0) == 4


def test_one_component_by_hand():
    # (1/2 + 1/2m)^3 = 8 at m = 1/3.
    martingale = BettingMartingale(np.ones((1, 3)), np.zeros(1), np.array([[0.5]]), np.ones(1), np.ones(3))
    assert martingale.compute_lower_bound(1 / 8) == pytest.approx(1 / 3)


@pytest.mark.parametrize(("probability", "size"), [(0.5, 1), (0.9, 1), (0.02, 30)])
def test_exact_probability_of_ever_exceeding_the_mean_is_under_delta(probability, size):
    mean, surviving, crossed = probability * size, np.ones(1), 0.0
    for n in range(1, 81):
        surviving = np.convolve(surviving, [1 - probability, probability])
        over = [
            BettingMartingale.from_scores(size * (np.arange(n) < successes)).compute_log_wealth(mean) >= np.log(5)
            for successes in range(n + 1)
        ]
        crossed += surviving[over].sum()
        surviving[over] = 0
    assert 0.01 < crossed <= 0.2


@pytest.mark.parametrize("successes", [200, 150, 20])
def test_the_bound_lies_under_the_exact_binomial_one_but_not_far(successes):
    bound = BettingMartingale.from_scores(np.arange(200) < successes).compute_lower_bound(0.05)
    assert 1e-4 < binom.sf(successes - 1, 200, bound) < 0.05


@given(SCORES)
def test_the_bound_ignores_order_and_stays_under_the_mean(scores):
    bound = BettingMartingale.from_scores(scores).compute_lower_bound(0.05)
    assert 0 <= bound <= min(scores.mean(), 1)
    assert BettingMartingale.from_scores(np.sort(scores)).compute_lower_bound(0.05) == pytest.approx(bound, abs=1e-8)
    assert BettingMartingale.from_scores(scores).compute_lower_bound(0.01) <= bound + 1e-8


def test_copies_with_their_exponents_count_once():
    scores = np.random.default_rng(0).random(50)
    copies = BettingMartingale.from_scores(np.repeat(scores, 8), exponents=np.full(400, 1 / 8))
    assert copies.compute_lower_bound(0.05) == pytest.approx(
        BettingMartingale.from_scores(scores).compute_lower_bound(0.05)
    )


def test_the_estimated_sample_size_gives_the_stated_power():
    n = BettingMartingale.from_scores([0, 1] * 50).estimate_sample_size(0.6, 0.1, 0.05)  # so the scores are 0 and 1.4
    passing = next(
        successes
        for successes in range(n)
        if BettingMartingale.from_scores(1.4 * (np.arange(n) < successes)).compute_log_wealth(0.6) > np.log(20)
    )
    assert binom.sf(passing - 1, n, 0.5) == pytest.approx(0.8, abs=0.05)


@given(st.integers(0, 10**6))
def test_controls_have_mean_zero_and_keep_their_budgets(seed):
    """Every path of three steps, where each history has gains and probabilities of its own."""
    rng = np.random.default_rng(seed)
    nodes = {
        history: (rng.lognormal(0, 2, 3), rng.permutation([*rng.dirichlet([0.5, 0.5]), 0]))
        for depth in range(3)
        for history in itertools.product(range(3), repeat=depth)
    }
    # An episode that opens with action 0 ends there.
    paths = [(0,), *(path for path in itertools.product(range(3), repeat=3) if path[0])]
    probabilities = {path: np.prod([nodes[path[:t]][1][action] for t, action in enumerate(path)]) for path in paths}
    paths = [path for path in paths if probabilities[path]]
    gains, probs = np.array([nodes[path[:t]] for path in paths for t in range(len(path))]).transpose(1, 0, 2)
    budgets = np.array([0.1, 1, 10, 1e9])
    controls = compute_capped_controls(gains, probs, np.concatenate(paths), np.array(list(map(len, paths))), budgets)
    np.testing.assert_allclose(controls @ [probabilities[path] for path in paths], 0, atol=1e-9)
    assert (controls <= budgets[:, None]).all()
    plain = [sum(nodes[p[:t]][0][a] - np.dot(*nodes[p[:t]]) for t, a in enumerate(p)) for p in paths]
    np.testing.assert_allclose(controls[-1], plain, atol=1e-9)


@pytest.mark.parametrize("scores", [[], [-0.1], [np.nan], [np.inf]])
def test_betting_refuses_scores_that_it_cannot_bound(scores):
    with pytest.raises(InputError, match="0 or more"):
        BettingMartingale.from_scores(scores)


@pytest.mark.parametrize("values", [(0.0, 1.0), (0.1, 0.9), (0.85, 0.9)])
def test_expected_wealth_on_own_episodes_is_one(values):
    """Every sequence of six episodes from two envs. The fractions adapt, but never to the current outcome."""
    mean, expected_wealth = 0.25 * values[0] + 0.75 * values[1], 0.0
    for is_high in map(np.array, itertools.product((0, 1), repeat=6)):
        martingale = OnPolicyStatistic(np.take(values, is_high), np.array([0, 1, 0, 0, 1, 0])).martingale
        expected_wealth += np.where(is_high, 0.75, 0.25).prod() * np.exp(martingale.compute_log_wealth(mean))
    assert expected_wealth == pytest.approx(1)


def test_fraction_scales_by_hand():
    assert (compute_fraction_scales(np.array([1.0, 0, 1, 1]), np.zeros(4, int)) == 1).all()
    scales = compute_fraction_scales(np.array([0.9, 0.9, np.nan, 0.9, 0.9]), np.array([0, 0, 0, 0, 1]))
    np.testing.assert_allclose(scales**2, [1, 3, 5, 5, 1])


@given(st.integers(0, 10**6))
@settings(max_examples=15, deadline=None)
def test_the_sum_of_two_samples_takes_the_least_favorable_split(seed):
    rng = np.random.default_rng(seed)
    first, second = (
        BettingMartingale.from_scores(rng.beta(*rng.uniform(0.2, 5, 2), n)) for n in rng.integers(1, 60, 2)
    )
    mean, martingale = rng.uniform(0.1, 1.9), SumMartingale(first, second)
    log_products = [
        first.compute_log_wealth(mean - split)
        + np.logaddexp(np.log(0.3), np.log(0.7) + second.compute_log_wealth(split))
        for split in np.linspace(max(mean - 1, 1e-9), min(mean - 1e-9, 1), 400)
    ]
    assert min(log_products) - 0.05 <= martingale.compute_log_wealth(mean) <= min(log_products) + 1e-6
    assert martingale.rejects_mean(mean, 0.05) == (martingale.compute_lower_bound(0.05, 2) > mean)
