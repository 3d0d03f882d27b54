from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sb3_ope import InputError, estimators
from sb3_ope.common import ragged
from sb3_ope.estimators import ReturnDistribution, confidence_interval
from sb3_ope.estimators.bootstrap import resample_means
from sb3_ope.estimators.intervals import compute_skew_correction, compute_standard_error


def compute_padded_wdr(episodes, gamma, counts):
    """Thomas and Brunskill's formula on padded episodes, each counted `counts` times."""
    longest = max(len(episode[0]) for episode in episodes)
    r, log_rho, q, v = np.array([[np.pad(x, (0, longest - len(x))) for x in episode] for episode in episodes]).swapaxes(
        0, 1
    )
    w = np.c_[counts, counts[:, None] * np.exp(log_rho.cumsum(axis=1))]
    w = w / w.sum(axis=0)
    return (gamma ** np.arange(longest) * (w[:, 1:] * (r - q) + w[:, :-1] * v)).sum()


@given(st.lists(st.integers(1, 6), min_size=2, max_size=8), st.integers(0, 1000))
def test_wdr_and_its_influences_match_the_padded_formula(lengths, seed):
    rng, n = np.random.default_rng(seed), len(lengths)
    episodes = [rng.normal(size=(4, length)) for length in lengths]
    r, log_rho, q, v = np.hstack(episodes)
    scores = estimators.wdr(r, log_rho, lengths, q, v, gamma=0.9)
    assert scores.value == pytest.approx(compute_padded_wdr(episodes, 0.9, np.ones(n)))
    slopes = [
        (compute_padded_wdr(episodes, 0.9, 1 + step) - compute_padded_wdr(episodes, 0.9, 1 - step)) / 2e-6
        for step in 1e-6 * np.eye(n)
    ]
    assert scores.episodes - scores.value == pytest.approx(n * np.array(slopes), abs=1e-5)


def test_episodes_split_across_blocks_keep_their_own_scores():
    rng = np.random.default_rng(0)
    lengths = np.append(rng.choice([40, 41], 3000), 50_000)
    rewards = rng.normal(size=lengths.sum())
    expected = [part.sum() for part in np.split(rewards, lengths.cumsum()[:-1])]
    assert estimators.step_is(rewards, 0 * rewards, lengths).episodes == pytest.approx(expected)


def test_long_episodes_give_no_nan():
    rewards, lengths = np.ones(6000), [3000, 3000]
    drifting = np.repeat(np.log([2.0, 0.5]), 3000)
    assert estimators.wis(rewards, drifting, lengths).value == pytest.approx(3000)
    assert estimators.step_wis(rewards, drifting, lengths).value == pytest.approx(3000)
    assert estimators.trajectory_is(rewards, np.tile(np.log([4, 0.25]), 3000), lengths).value == pytest.approx(3000)
    with pytest.raises(InputError, match="Check the logged probabilities"):
        estimators.step_is(rewards, drifting, lengths)


def test_collapsed_weights_are_zero_and_leave_the_model():
    arrays = [1.0, 1.0], [-np.inf, 0.0], [2]
    assert estimators.step_wis(*arrays).value == estimators.wis(*arrays).value == 0
    assert estimators.wdr(*arrays, [5, 5], [7, 7]).value == estimators.dr(*arrays, [5, 5], [7, 7]).value == 7
    assert estimators.weight_diagnostics(*arrays[1:]).effective_sample_size == 0


def test_weight_diagnostics_by_hand():
    actual = estimators.weight_diagnostics([np.log(2), np.log(0.5), 0, -np.inf], [1, 2, 1])
    assert actual.effective_sample_size == pytest.approx(2.5**2 / 4.25)
    assert (actual.mean_weight, actual.surviving_episodes) == (pytest.approx(2.5 / 3), 2)


def test_step_baseline_by_hand():
    assert estimators.step_baseline([4, 1, 2, 8], [1, 3], gamma=0.5) == pytest.approx([(4 + 4) / 2, 6, 8])


def test_magic_keeps_a_right_model_and_drops_a_wrong_one():
    rng, true_q, wrong_q = np.random.default_rng(0), np.tile([4.0, 3, 2, 1], 500), np.full(2000, 9.0)
    logs = [(rng.normal(1, 3, 2000), np.log(rng.choice([0.5, 1.5], 2000)), np.full(500, 4)) for _ in range(40)]

    def compute_squared_error(estimator, q):
        return np.mean([(estimator(*arrays, q, q).value - 4) ** 2 for arrays in logs])

    assert compute_squared_error(estimators.magic, true_q) < 0.2 * compute_squared_error(estimators.wdr, true_q)
    assert compute_squared_error(estimators.magic, wrong_q) < 2 * compute_squared_error(estimators.wdr, wrong_q) < 1


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (([1, np.nan], [0, 0], [2]), "rewards.*NaN"),
        (([1, 1], [0, np.inf], [2]), "log_ratios.*infinity"),
        (([1, -np.inf], [0, 0], [2]), "rewards.*infinity"),
        (([1, 1], [0, 0], [3]), "without padding"),
        (([], [], []), "lengths"),
    ],
)
def test_bad_arrays_are_named(arrays, message):
    with pytest.raises(InputError, match=message):
        estimators.step_is(*arrays)


def test_intervals_agree_with_scipy():
    x = np.random.default_rng(0).exponential(size=40)
    assert confidence_interval(x, confidence=0.9) == pytest.approx(stats.ttest_1samp(x, 0).confidence_interval(0.9))
    assert confidence_interval(x, method="normal") == pytest.approx(stats.norm.interval(0.95, x.mean(), stats.sem(x)))
    reference = stats.bootstrap([x], np.mean, method="percentile", rng=1).confidence_interval
    assert confidence_interval(x, method="bootstrap") == pytest.approx(reference, abs=0.02)
    assert confidence_interval([1.0]) == (-np.inf, np.inf)


@pytest.mark.parametrize("method", ["t", "normal", "bootstrap"])
def test_copies_within_a_group_add_no_information(method):
    x = np.random.default_rng(0).normal(size=30)
    groups = np.repeat(np.arange(30), 8)
    assert compute_standard_error(np.repeat(x, 8), groups) == pytest.approx(stats.sem(x))
    grouped = confidence_interval(np.repeat(x, 8), groups=groups, method=method)
    assert grouped == pytest.approx(confidence_interval(x, method=method))


def test_the_skew_correction_is_the_size_of_the_rare_events():
    assert compute_skew_correction(np.array([0, 0, -3.0, 0, -3.0])) == pytest.approx(-3)
    assert compute_skew_correction(np.array([1.0, -1.0])) == compute_skew_correction(np.zeros(3)) == 0


def test_return_distribution_by_hand():
    distribution = ReturnDistribution([10, 0, 4], weights=[7, 1, 2])
    assert [distribution.quantile(level) for level in (0.05, 0.2, 0.5)] == [0, 4, 10]
    assert distribution.cvar(0.2) == pytest.approx(2)
    assert distribution.cvar(1) == pytest.approx(7.8)
    assert distribution.probability_below(10) == pytest.approx(0.3)


@pytest.mark.parametrize("estimator", [estimators.dr, estimators.wdr])
def test_wide_blocks_agree_with_narrow_ones(estimator, monkeypatch):
    rng = np.random.default_rng(0)
    lengths = rng.choice([1, 2, 7], 1500)
    r, log_rho, q, v = rng.normal(size=(4, lengths.sum()))
    log_rho[rng.random(len(r)) < 0.1] = -np.inf
    wide = estimator(r, log_rho, lengths, q, v, gamma=0.9).episodes
    monkeypatch.setattr(ragged, "_BLOCK_STEPS", 20)
    assert estimator(r, log_rho, lengths, q, v, gamma=0.9).episodes == pytest.approx(wide)


def test_finite_values_pass_the_check_even_if_their_sum_overflows():
    assert estimators.step_is([1e308, 1e308], [0, -np.inf], [1, 1]).value == 5e307


@pytest.mark.parametrize(("n", "index"), [(7, 0), (7, 5), (7, 6), (1025, 1023), (1025, 1024), (16_387, 16_383)])
def test_the_bootstrap_draws_each_score_a_binomial_number_of_times(n, index):
    times = np.round(n * resample_means(1.0 * (np.arange(n) == index), np.ones(n), np.random.default_rng(0)))
    expected = len(times) * np.diff(stats.binom.cdf([-1, 0, 1, 2, n], n, 1 / n))
    assert stats.chisquare(np.bincount(np.minimum(times, 3).astype(int)), expected).pvalue > 1e-3


def test_the_bootstrap_of_uneven_groups_matches_enumeration():
    totals, counts = np.array([1.0, 7, 30]), np.array([1, 2, 5])
    picks = np.array(list(product(range(3), repeat=3)))
    means, ways = np.unique(totals[picks].sum(axis=1) / counts[picks].sum(axis=1), return_counts=True)
    drawn, times = np.unique(resample_means(totals, counts, np.random.default_rng(0)), return_counts=True)
    assert drawn == pytest.approx(means)
    assert stats.chisquare(times, times.sum() * ways / 27).pvalue > 1e-3
