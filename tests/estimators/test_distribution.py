import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sb3_ope.estimators.distribution import DistributionUncertainty, ReturnDistribution


def make_distribution(returns, weights=None, **options):
    size = len(returns) if weights is None else weights.sum() ** 2 / (weights @ weights)
    uncertainty = DistributionUncertainty(confidence=0.95, effective_sample_size=size, **options)
    return ReturnDistribution(returns, weights, uncertainty)


def test_an_unweighted_probability_has_the_exact_binomial_interval():
    probability = make_distribution(np.arange(200.0)).probability_below(30)
    expected = stats.binomtest(30, 200).proportion_ci()
    assert (probability, probability.low, probability.high) == pytest.approx((0.15, expected.low, expected.high))


def test_weighted_tail_intervals_cover():
    rng, covered = np.random.default_rng(0), []
    expected = stats.norm.ppf(0.1), -stats.norm.pdf(stats.norm.ppf(0.1)) / 0.1, stats.norm.cdf(-1)
    for _ in range(100):
        returns = rng.normal(0.4, 1, 500)
        distribution = make_distribution(returns, stats.norm.pdf(returns) / stats.norm.pdf(returns, 0.4))
        statistics = distribution.quantile(0.1), distribution.cvar(0.1), distribution.probability_below(-1)
        covered.append([x.low < value < x.high < x.low + 1.5 for x, value in zip(statistics, expected, strict=True)])
    assert (np.mean(covered, axis=0) >= 0.9).all()


def test_a_tail_beyond_the_sample_is_bounded_only_by_the_return_range():
    assert make_distribution(np.arange(20.0)).quantile(0.05).low == -np.inf
    assert make_distribution(np.arange(20.0), return_range=(-7, 30)).cvar(0.05).low == pytest.approx(-7)


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=80), st.floats(0.01, 1))
def test_statistics_match_their_definitions_and_lie_in_their_intervals(returns, level):
    distribution = make_distribution(np.array(returns), return_range=(-5, 5))
    quantile, cvar = distribution.quantile(level), pickle.loads(pickle.dumps(distribution.cvar(level)))
    assert np.mean(np.less(returns, quantile)) <= level <= np.mean(np.less_equal(returns, quantile)) + 1e-9
    assert -5 - 1e-9 <= cvar.low <= cvar <= cvar.high <= quantile.high + 1e-9
