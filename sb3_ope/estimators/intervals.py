"""Two-sided intervals for a mean of per-episode scores."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from sb3_ope.common.errors import InputError
from sb3_ope.common.validation import check_name
from sb3_ope.estimators.bootstrap import resample_means

IntervalMethod = Literal["t", "normal", "bootstrap"]


def check_interval_options(confidence: float, method: str) -> None:
    if not 0 < confidence < 1:
        raise InputError(f"confidence is {confidence}. Pass a level between 0 and 1, such as 0.95.")
    check_name(method, get_args(IntervalMethod), "interval")


def compute_standard_error(scores: ArrayLike, groups: ArrayLike | None = None) -> float:
    """sqrt(G / (G - 1) * sum_g (sum_{i in g} (x_i - mean))^2) / n, over G independent groups of the n scores.

    This is the cluster-robust form (Liang and Zeger 1986). With one score a group it is the usual s / sqrt(n).
    """
    totals, counts = _sum_by_group(scores, groups)
    if len(totals) < 2:
        return np.inf
    deviations = totals - counts * totals.sum() / counts.sum()
    return float(np.hypot.reduce(deviations) * np.sqrt(len(totals) / (len(totals) - 1)) / counts.sum())


def confidence_interval(
    scores: ArrayLike,
    *,
    confidence: float = 0.95,
    method: IntervalMethod = "t",
    groups: ArrayLike | None = None,
    seed: int = 0,
) -> tuple[float, float]:
    """mean +- quantile * standard error, or the percentile bootstrap. Unbounded with fewer than two groups.

    :param scores: [n]
    :param groups: [n], one label for all the scores that depend on each other. The bootstrap resamples whole groups.
    """
    check_interval_options(confidence, method)
    totals, counts = _sum_by_group(scores, groups)
    if len(totals) < 2:
        return -np.inf, np.inf
    level = (1 + confidence) / 2
    if method == "bootstrap":
        low, high = np.quantile(resample_means(totals, counts, np.random.default_rng(seed)), [1 - level, level])
        return float(low), float(high)
    half_width = (stdtrit(len(totals) - 1, level) if method == "t" else ndtri(level)) * compute_standard_error(
        scores, groups
    )
    mean = totals.sum() / counts.sum()
    return float(mean - half_width), float(mean + half_width)


def compute_skew_correction(influences: np.ndarray) -> float:
    """sum x^3 / sum x^2, for terms x that add up to an estimate's error.

    If the error comes from k rare events of size c, this is c. A Poisson count's upper 95% limit is about
    k + 2 sqrt(k) + 2, so a symmetric interval falls short by 2 c on that side. For symmetric terms it is near 0.
    """
    scale = np.abs(influences).max(initial=0)
    return float(scale * ((influences / scale) ** 3).sum() / ((influences / scale) ** 2).sum()) if scale else 0.0


def widen_for_rare_events(
    value: float, interval: tuple[float, float], skew: float, unseen: float, returns: np.ndarray
) -> tuple[float, float]:
    """Widen an interval for rare outcomes, which a sample's variance does not reflect.

    :param skew: from :func:`compute_skew_correction`.
    :param unseen: the probability of an outcome that the sample may lack. Its return may be any among ``returns``.
    """
    low = min(interval[0] + 2 * min(skew, 0), value - min(unseen, 1) * (value - returns.min()))
    high = max(interval[1] + 2 * max(skew, 0), value + min(unseen, 1) * (returns.max() - value))
    return float(low), float(high)


def bound_unseen_probability(n: float, confidence: float) -> float:
    """The largest probability that an outcome can have and plausibly be absent from n draws: the rule of three."""
    return float(-np.log(1 - confidence) / n)


def _sum_by_group(scores: ArrayLike, groups: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
    scores = np.asarray(scores, dtype=np.float64)
    if groups is None:
        return scores, np.ones(len(scores))
    labels = np.unique(groups, return_inverse=True)[1]
    return np.bincount(labels, scores), np.bincount(labels)
