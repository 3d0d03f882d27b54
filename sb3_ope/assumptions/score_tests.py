"""Tests on sums of residuals, in which the steps of an episode, or the episodes of a cluster, may be dependent."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

_MIN_RECENT_COUNT = 5  # heuristic: fewer episodes hardly reach the significance level
_MIN_EARLY_SHARE = 0.03  # an earlier change is hardly visible in the dataset's mean
_SPLIT_RATIO = 1.5  # between successive split sizes; the nearest split then keeps 90% of a change's z-score
_SPLITS_PER_TEST = 3  # neighboring splits are correlated; benchmarks/assumption_checks.py verifies the resulting level
_WINDOW_SPLIT_COUNT = 4  # 1.5^4 = 5 times as many episodes
_WINSORIZED_SHARE = 0.03  # heuristic: removes the few episodes with large regression errors
_MAX_CANDIDATE_COUNT = 4  # bounds the time of the tail approximation
_TILTS = 2.0 ** np.arange(-4, 3.5, 0.5)  # multiples of the exponential tilt that is optimal for Gaussian scores


class Change(NamedTuple):
    """From episode ``split`` on, the slope of column ``outcome`` on column ``subgroup`` is higher by ``shift``."""

    split: int
    outcome: int
    subgroup: int
    shift: float
    z_score: float


def sum_by_unit(values: np.ndarray, units: np.ndarray, unit_count: int) -> np.ndarray:
    """[unit_count, K] sums of the rows of ``values``, for ascending ``units``."""
    if len(units) == unit_count and (np.diff(units) == 1).all():
        return values
    starts = np.flatnonzero(np.diff(units, prepend=-1))
    sums = np.zeros((unit_count, values.shape[1]), values.dtype)
    sums[units[starts]] = np.add.reduceat(values, starts)
    return sums


def find_change(
    residuals: np.ndarray,
    subgroups: np.ndarray,
    episodes: np.ndarray,
    *,
    levels: np.ndarray | float,
    min_shifts: np.ndarray | float = 0.0,
    clusters: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    split: int | None = None,
    is_exchangeable: bool = False,
) -> Change | None:
    """The most significant change over time in the slope of a residual column on a subgroup column.

    :param residuals: [n, J].
    :param subgroups: [n, K], indicators or standardized values.
    :param episodes: [n], ascending.
    :param levels: [J, K], the significance level of each pair of columns.
    :param min_shifts: [J], the smallest difference between the recent and the overall slope that is reported.
    :param clusters: a label for each episode. Changes are then sought within clusters and between clusters.
    :param split: the only split to test. By default splits of geometrically growing sizes are scanned.
    :param is_exchangeable: without a change the episodes have one distribution, not just one mean. Their scores are
        then winsorized and their variance is pooled, which detects a change in fewer episodes.
    """
    if not residuals.any():
        return None
    count, columns = episodes[-1] + 1, np.flatnonzero(residuals.any(axis=0))
    shape = residuals.shape[1], subgroups.shape[1]
    levels, min_shifts = np.broadcast_to(levels, shape)[columns], np.broadcast_to(min_shifts, shape[0])[columns]
    weighted = subgroups if weights is None else subgroups * weights[:, None].astype(np.float32)
    exposures = sum_by_unit(weighted * subgroups, episodes, count)
    scores = np.stack([sum_by_unit(weighted * residuals[:, [column]], episodes, count) for column in columns], axis=1)
    if is_exchangeable:
        scores = np.clip(scores, *np.quantile(scores, [_WINSORIZED_SHARE, 1 - _WINSORIZED_SHARE], axis=0)).astype(
            np.float32
        )
        exposures = np.broadcast_to(exposures.mean(axis=0), exposures.shape)
    scan_splits = partial(
        _scan_splits, min_shifts=min_shifts, is_exchangeable=is_exchangeable, is_weighted=weights is not None
    )
    if clusters is None:
        change = scan_splits(scores, exposures, levels, split)
    else:
        clusters = clusters[:count]
        by_cluster, size = np.argsort(clusters, kind="stable"), clusters.max() + 1
        score_sums = sum_by_unit(scores[by_cluster].reshape(count, -1), clusters[by_cluster], size).reshape(
            size, *scores.shape[1:]
        )
        exposure_sums = sum_by_unit(exposures[by_cluster], clusters[by_cluster], size)
        within = scores - (score_sums / np.maximum(exposure_sums, 1e-30)[:, None])[clusters] * exposures[:, None]
        change = scan_splits(within * (np.abs(within) > 1e-5 * np.abs(scores)), exposures, levels / 2, split)
        if change is None:
            # A random episode dates its cluster. The first or the mean position would depend on the cluster's size.
            dates, shuffled = np.zeros(size, int), np.random.default_rng(0).permutation(count)
            dates[clusters[shuffled]] = shuffled
            order = np.argsort(dates)
            cluster_split = None if split is None else int(np.searchsorted(dates[order], split))
            change = scan_splits(score_sums[order], exposure_sums[order], levels / 2, cluster_split)
            change = change and change._replace(split=int(dates[order[change.split]]))
    return change and change._replace(outcome=int(columns[change.outcome]))


def _list_splits(count: int) -> np.ndarray:
    sizes = count / 2 / _SPLIT_RATIO ** np.arange(40)
    early = sizes[sizes >= max(_MIN_EARLY_SHARE * count, _MIN_RECENT_COUNT)]
    return np.unique(np.r_[early, count - sizes[sizes >= _MIN_RECENT_COUNT]].astype(int))


def _scan_splits(
    scores: np.ndarray,
    exposures: np.ndarray,
    levels: np.ndarray,
    split: int | None,
    min_shifts: np.ndarray,
    is_exchangeable: bool,
    is_weighted: bool,
) -> Change | None:
    """``scores`` is [m, J, K] and ``exposures`` is [m, K]. A normal approximation proposes, a tail bound confirms."""
    count = len(scores)
    splits = _list_splits(count) if split is None else np.array([split] * (0 < split < count))
    if not len(splits):
        return None

    def sum_recent(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sums = np.add.reduceat(values, np.r_[0, splits], dtype=np.float64)[::-1].cumsum(axis=0)[::-1]
        return sums[1:], sums[0]

    exposures = exposures[:, None]
    (recent_exposure, exposure), (recent_count, exposed_count) = sum_recent(exposures), sum_recent(exposures > 0)
    scores = scores - exposures * (scores.sum(axis=0, dtype=np.float64) / np.maximum(exposure, 1e-30)).astype(
        np.float32
    )
    (sums, _), (recent_squares, squares) = sum_recent(scores), sum_recent(scores**2)
    with np.errstate(divide="ignore", invalid="ignore"):
        share, exposure_share = recent_count / exposed_count, recent_exposure / exposure
        pooled_variance = share * (1 - share) * squares
        # A behavior policy that learns changes the variance of the scores, though not their mean.
        separate_variance = (1 - exposure_share) ** 2 * (
            recent_squares - sums**2 / recent_count
        ) + exposure_share**2 * (squares - recent_squares - sums**2 / (exposed_count - recent_count))
        # A few recent scores may agree by chance, so their variance is also estimated from a wider window.
        wider = np.maximum(np.arange(len(splits)) - _WINDOW_SPLIT_COUNT, 0)
        local_variance = (1 - exposure_share) ** 2 * recent_count * (recent_squares / recent_count)[wider]
        if is_weighted:  # the weights of a rare action grow too fast for that window
            local_variance = np.maximum(local_variance, (1 - exposure_share) ** 2 * recent_squares)
        variance = np.maximum(np.maximum(pooled_variance, separate_variance), local_variance)
        z_scores = np.abs(sums) / np.sqrt(pooled_variance if is_exchangeable else variance)
        is_large = np.abs(sums) / recent_exposure >= min_shifts[:, None]
    levels = levels / 2 / max(len(splits) / _SPLITS_PER_TEST, 1)
    margins = np.where(is_large & (pooled_variance > 0), np.nan_to_num(z_scores) + special.ndtri(levels), -1)
    best_splits, margins = margins.argmax(axis=0), margins.max(axis=0)
    for flat_index in np.argsort(-margins, axis=None)[: min(_MAX_CANDIDATE_COUNT, (margins > 0).sum())]:
        outcome, subgroup = np.unravel_index(flat_index, margins.shape)
        index = best_splits[outcome, subgroup], outcome, subgroup
        column = scores[:, outcome, subgroup].astype(np.float64) * np.sign(sums[index])
        probability = _approximate_tail(column, share[index[0], 0, subgroup], z_scores[index])
        if probability < levels[outcome, subgroup]:
            best = splits[index[0]] if split is not None else _refine_split(column, splits, index[0])
            exposure_sums = np.add.reduceat(exposures[:, 0, subgroup], [0, best], dtype=np.float64)
            shift = scores[best:, outcome, subgroup].sum() * (1 / np.maximum(exposure_sums, 1e-30)).sum()
            return Change(int(best), int(outcome), int(subgroup), float(shift), float(z_scores[index]))
    return None


def _refine_split(scores: np.ndarray, splits: np.ndarray, index: int) -> int:
    """The split between the neighbors of ``splits[index]`` with the largest standardized cumulative sum."""
    candidates = np.arange(splits[max(index - 1, 0)], splits[min(index + 1, len(splits) - 1)] + 1)
    return candidates[np.argmin(scores.cumsum()[candidates - 1] / np.sqrt(candidates * (len(scores) - candidates)))]


def _approximate_tail(scores: np.ndarray, share: float, z_score: float) -> float:
    """P(sum_i (B_i - share) scores_i >= z_score standard deviations) for independent B_i ~ Bernoulli(share).

    The Chernoff exponent E gives the signed-root approximation Phi(-sqrt(2 E)). Unlike Phi(-z_score), it holds for rare
    events and heavy tails.
    """
    scores = scores[scores != 0] / np.sqrt(share * (1 - share) * (scores**2).sum())
    exponent = 0.0
    for tilt in _TILTS * z_score:
        cumulant = (np.logaddexp(np.log(share) + tilt * scores, np.log1p(-share)) - share * tilt * scores).sum()
        if tilt * z_score - cumulant < exponent:
            break  # the exponent is concave in the tilt
        exponent = tilt * z_score - cumulant
    return float(special.ndtr(-np.sqrt(2 * exponent)))


def find_association(
    predictors: np.ndarray,
    residuals: np.ndarray,
    subgroups: np.ndarray,
    units: np.ndarray,
    level: float,
    min_correlation: float = 0.0,
) -> tuple[int, int] | None:
    """The (residual, subgroup) columns in which a predictor column has its most significant correlation, if any.

    :param predictors: [n, P], centered given the same variables as ``residuals``, which is [n, J].
    :param units: [n], labels of independent groups of steps.
    """
    order = np.argsort(units, kind="stable")
    predictors, residuals, subgroups, units = predictors[order], residuals[order], subgroups[order], units[order]
    columns = np.flatnonzero(residuals.any(axis=0))
    predictors = predictors[:, predictors.any(axis=0)]
    if not (test_count := len(columns) * predictors.shape[1] * subgroups.shape[1]):
        return None
    best, best_z_score = None, -special.ndtri(level / 2 / test_count)
    squared_subgroups = subgroups**2
    for predictor in predictors.T:
        for column in columns:
            scores = sum_by_unit(subgroups * (predictor * residuals[:, column])[:, None], units, units[-1] + 1)
            sums, is_paired = np.abs(scores.sum(axis=0)), (predictor != 0) & (residuals[:, column] != 0)
            moments = (
                np.stack([predictor**2, residuals[:, column] ** 2, np.ones_like(predictor)])
                * is_paired
                @ squared_subgroups
            )
            with np.errstate(divide="ignore", invalid="ignore"):
                # The variance under independence covers a skewed product whose rare values were not observed.
                independent_variance = moments[0] * moments[1] / moments[2] ** 2 * (is_paired @ squared_subgroups**2)
                z_scores = sums / np.sqrt(np.maximum((scores**2).sum(axis=0), independent_variance))
                z_scores = np.nan_to_num(z_scores) * (sums >= min_correlation * np.sqrt(moments[0] * moments[1]))
            if z_scores.max() > best_z_score:
                best, best_z_score = (int(column), int(z_scores.argmax())), z_scores.max()
    return best
