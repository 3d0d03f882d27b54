"""Betting fractions for scores in [0, 1], such as the returns of a policy's own episodes."""

import numpy as np

from sb3_ope.common.ragged import cumsum_by_episode
from sb3_ope.estimators.bounds.betting import MAX_FRACTION, MEAN_TOLERANCE

# The best fraction for a success rate p against m is (p - m) / (1 - m), so a prior proportional to the fraction on a
# geometric grid is uniform in p. The exponent 3/4 moves some prior to small gaps. Of 1/2, 3/4 and 1, each was within
# 11% of the best on the tasks of benchmarks/gate_sequential.py.
FRACTIONS = 0.9 * (2 / 3) ** np.arange(16)[:, None]
PRIORS = FRACTIONS[:, 0] ** 0.75 / (FRACTIONS**0.75).sum()

_PSEUDO_COUNT = 0.5  # heuristic: after k equal scores, the fractions are scaled by sqrt(2 k + 1)


def compute_fraction_scales(scores: np.ndarray, stream_ids: np.ndarray) -> np.ndarray:
    """[n], sqrt(mean (1 - mean) / variance) of the earlier scores in the same stream, shrunk toward 1.

    It is 1 for scores of 0 and 1. Scores that vary little within their range get larger bets, which makes the prior
    one on the gap in standard deviations.

    :param scores: [n], in [0, 1], oldest first. NaN marks an unknown one.
    :param stream_ids: [n], equal for the episodes that one env ran in sequence.
    """
    order = np.argsort(stream_ids, kind="stable")
    lengths = np.unique(stream_ids, return_counts=True)[1]
    is_known, values = ~np.isnan(scores[order]), np.nan_to_num(scores[order])
    counts, totals, deficits = (
        cumsum_by_episode(terms, lengths) - terms for terms in (is_known.astype(float), values, values * (1 - values))
    )
    # sum x (1 - x) is the amount by which the variance falls short of a Bernoulli variable's.
    bernoulli_variances = totals * (1 - totals / np.maximum(counts, 1))
    deficit_shares = np.clip(deficits / np.maximum(bernoulli_variances, MEAN_TOLERANCE), 0, 1)
    scales = np.empty(len(scores))
    scales[order] = (1 - deficit_shares * counts / (counts + _PSEUDO_COUNT)) ** -0.5
    return scales


def find_kelly_fraction(scores: np.ndarray, mean: float) -> float:
    """The fraction, to two decimals, that maximizes the log-growth of bets on ``scores`` >= 0 against ``mean``."""
    fractions = np.linspace(0, MAX_FRACTION, 100)
    growth_rates = np.log1p(fractions[:, None] * (scores / max(mean, MEAN_TOLERANCE) - 1)).mean(axis=1)
    return float(fractions[growth_rates.argmax()])
