"""Comparison of earlier and recent steps with similar continuous observations, under a behavior policy that changed.

A regression's errors, and state that the observations hide, both change with the policy. So only steps whose
neighborhood both periods visited are compared, and only a difference far above those two effects counts.
"""

import numpy as np

from sb3_ope.assumptions.regression import MAX_NEIGHBOR_COUNT, compute_distances, compute_residuals, subsample_indices
from sb3_ope.assumptions.step_sample import StepSample

_NEIGHBOR_RANK = 5  # heuristic: a step is matched if one of this many nearest neighbors is from the other period
_MIN_PAIR_COUNT, _MIN_EPISODE_COUNT = 40, 10  # heuristic: fewer let a single trajectory decide
# Heuristic, from benchmarks/assumption_checks.py: the share of the pairs' mean squared difference that must be
# systematic, and the ratio of that part to the variance that the history explains within a period.
_MIN_SYSTEMATIC_SHARE = 0.3
_MIN_RATIO_TO_HISTORY = 4.0


def find_matched_difference(
    sample: StepSample, residuals: np.ndarray, split: int, min_shifts: np.ndarray
) -> int | None:
    """The outcome column that differs between matched steps before and after episode ``split``, if there is one."""
    pairs, subgroups = _match_steps(sample, split), sample.get_subgroups()
    for column in np.flatnonzero(residuals.any(axis=0)):
        earlier, recent = known_pairs = pairs[:, ~np.isnan(sample.outcomes[pairs, column]).any(axis=0)]
        episode_count = min(len(np.unique(sample.episodes[side])) for side in known_pairs)
        if len(recent) < _MIN_PAIR_COUNT or episode_count < _MIN_EPISODE_COUNT:
            continue
        differences = _clip_outliers(residuals[recent, column] - residuals[earlier, column])
        total = (differences**2).mean()
        systematic = total - _cross_validate(subgroups[recent], differences, sample.episodes[recent] % 2 == 0)
        if systematic > max(_MIN_SYSTEMATIC_SHARE * total, min_shifts[column] ** 2) and all(
            systematic > _MIN_RATIO_TO_HISTORY * _measure_history_effect(sample, column, split, side)
            for side in known_pairs
        ):
            return int(column)
    return None


def _match_steps(sample: StepSample, split: int) -> np.ndarray:
    """[2, P], the indices of the earlier and the recent step of each pair."""
    sides = np.split(np.arange(len(sample.steps)), [np.searchsorted(sample.episodes, split)])
    indices = np.concatenate([side[subsample_indices(len(side), MAX_NEIGHBOR_COUNT // 2)] for side in sides])
    episodes, positions = sample.episodes[indices], np.arange(len(indices))
    distances = compute_distances(sample.get_match_coordinates()[indices], episodes)
    matches = np.where((episodes[:, None] >= split) != (episodes >= split), distances, np.inf).argmin(axis=1)
    ranks = (distances < distances[positions, matches, None]).sum(axis=1)
    pairs = np.sort(np.stack([positions, matches])[:, ranks < _NEIGHBOR_RANK], axis=0)
    return indices[np.unique(pairs, axis=1)]


def _clip_outliers(values: np.ndarray) -> np.ndarray:
    limit = np.quantile(np.abs(values), 0.9)
    return np.clip(values, -limit, limit, dtype=np.float64)


def _cross_validate(design: np.ndarray, targets: np.ndarray, is_first_fold: np.ndarray) -> float:
    """The mean squared error of least squares, predicting each of two folds from the other."""
    error = 0.0
    for is_held_out in (is_first_fold, ~is_first_fold):
        coefficients = np.linalg.lstsq(design[~is_held_out], targets[~is_held_out], rcond=1e-3)[0]
        error += ((targets[is_held_out] - design[is_held_out] @ coefficients) ** 2).sum()
    return error / len(targets)


def _measure_history_effect(sample: StepSample, column: int, split: int, indices: np.ndarray) -> float:
    """The mean squared change of the prediction at these steps when a fit to their period also sees the history."""
    if not sample.times.any():
        return 0.0
    in_period = (sample.episodes >= split) == (sample.episodes[indices[0]] >= split)
    period = sample.select(in_period)
    inputs = period.outcomes[:, [column]], period.observations, period.actions
    changes = compute_residuals(*inputs) - compute_residuals(*inputs, period.compute_history_features())
    return float((_clip_outliers(changes[indices - in_period.argmax(), 0]) ** 2).mean())
