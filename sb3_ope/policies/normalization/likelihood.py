"""The likelihood ratio of an off-policy model's last two observations, given a dataset from its env.

``raw`` is a real observation. ``inputs``, what the network received, is either ``raw`` normalized or, without
``VecNormalize``, the real observation after it: the next step's, or a new episode's first. Both are [env_count, D].
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats
from scipy.special import expit

from sb3_ope.common.spaces import flatten_batch
from sb3_ope.data.dataset import Dataset

NO_EVIDENCE = 0.5  # the probability at even prior odds

_MAX_SAMPLED_VALUES = 200_000  # heuristic: keeps the test to a few milliseconds
_MIN_ROWS_PER_TERM = 10  # heuristic: with fewer rows a fit finds invariants that do not exist
_MIN_DISTINCT_SHARE = 0.25  # heuristic: the few values of a flag or a counter would pass for an invariant
_ROUNDING_ERROR = 1e-5  # in standard deviations: 100 times float32's precision
_MIN_VIOLATION_SHARE = 0.005  # heuristic: of the violation that normalization is expected to cause
_RESET_PROBABILITY = 0.02  # heuristic: episodes of about 50 steps
_MIN_SCALE = 0.01  # heuristic, in standard deviations: the model's run may leave the region of the dataset
# Heuristic: heavy tails tolerate observations that another run's dataset lacks. Start states vary less between runs.
_DEGREES_OF_FREEDOM = 2
_START_DEGREES_OF_FREEDOM = 8
# Heuristic: if the dataset's mean and std are this close to 0 and 1, normalization hardly changes the inputs.
_NEGLIGIBLE_SHIFT = 0.1
_DEFAULT_CLIP = 10  # VecNormalize's clip_obs


def estimate_normalization_probability(raw: np.ndarray, inputs: np.ndarray, data: Dataset, step_count: int) -> float:
    """P(``inputs`` is ``raw`` normalized) at even prior odds, after ``step_count`` steps of each env."""
    rows = data.rows[data.has_next]
    rows = rows[:: 1 + len(rows) * raw.shape[1] // _MAX_SAMPLED_VALUES]
    if not len(rows):
        return NO_EVIDENCE
    before, after = (flatten_batch(data.observations[rows + offset], np.float64) for offset in (0, 1))
    has_starts = data.segments["has_start"].any()
    starts = flatten_batch(data.start_observations[: len(rows)], np.float64) if has_starts else before
    is_varying = np.ptp(before, axis=0) > 0
    if not is_varying.any():
        return NO_EVIDENCE
    mean, std = before.mean(axis=0)[is_varying], before.std(axis=0)[is_varying]
    # From here on, all values are standardized by the dataset's statistics, which approximate the model's.
    raw, inputs, before, after, starts = ((x[:, is_varying] - mean) / std for x in (raw, inputs, before, after, starts))
    z_scores = np.clip(raw, -_DEFAULT_CLIP, _DEFAULT_CLIP)
    expected = (z_scores - mean) / std

    # `raw` is from the model's run, so it shows whether the invariants hold beyond this dataset.
    raw_violation, violation, expected_violation = _measure_violations(
        np.vstack([before, after]), raw, inputs, expected
    )
    if raw_violation < 2 * _ROUNDING_ERROR and expected_violation > 1000 * _ROUNDING_ERROR:
        if violation > _MIN_VIOLATION_SHARE * expected_violation:
            return 1.0
        # Only some keys of a Dict may be normalized, and the invariants may all concern the others.
        if violation < 2 * _ROUNDING_ERROR and not data.observations.dtype.names:
            return 0.0

    # Each density is conditional on `raw`, and weighted by how much likelier `raw` is at that step than at any.
    start_parameters = starts.mean(axis=0), starts.std(axis=0) + _MIN_SCALE + 1 / len(starts)
    degrees = np.clip(len(starts) - 1, _DEGREES_OF_FREEDOM, _START_DEGREES_OF_FREEDOM)
    start_log_odds = _compute_log_density(raw, *start_parameters, degrees) - _compute_log_density(raw, 0, 1, degrees)
    reset_probability = _estimate_reset_probability(step_count, data)
    step_log_density = _compute_log_density(inputs, *_predict_next_observation(raw, before, after))
    raw_log_likelihood = _mix_log_densities(
        reset_probability,
        _compute_log_density(inputs, *start_parameters, degrees),
        step_log_density + _mix_log_densities(_RESET_PROBABILITY, start_log_odds, 0),
    ).sum()

    # The model's statistics differ from the dataset's by sampling error alone, which gives a z-score the variance
    # (1 + z^2 / 2) / n for each sample; or, heuristically, by 0.5 in mean and 30% in scale if it visited other states.
    inverse_count = 1 / max(step_count * len(raw), 1) + 1 / len(rows)
    scales = np.sqrt((1 + z_scores**2 / 2) * inverse_count) + _MIN_SCALE, 0.5 + 0.3 * np.abs(z_scores)
    normalized_log_likelihood = _mix_log_densities(
        0.5, *(_compute_log_density(inputs, expected, scale / std).sum() for scale in scales)
    ) + np.sum(_mix_log_densities(reset_probability, start_log_odds, 0))
    probability = float(expit(normalized_log_likelihood - raw_log_likelihood))
    is_standardized = max(np.abs(mean).max(), np.abs(std - 1).max()) < _NEGLIGIBLE_SHIFT
    return min(probability, NO_EVIDENCE) if is_standardized else probability


def _measure_violations(logged: np.ndarray, *batches: np.ndarray) -> list[float]:
    """How far each batch is from the invariants sum_j (a_j x_j^2 + b_j x_j) = c of all ``logged`` observations.

    A sine and a cosine satisfy one, and so does a unit quaternion. Even a slight normalization violates it.
    """
    is_continuous = (np.diff(np.sort(logged, axis=0), axis=0) > 0).mean(axis=0) > _MIN_DISTINCT_SHARE
    logged_terms, *batch_terms = (
        np.c_[np.ones(len(x)), x[:, is_continuous], x[:, is_continuous] ** 2] for x in (logged, *batches)
    )
    if len(logged_terms) < _MIN_ROWS_PER_TERM * logged_terms.shape[1]:
        return [0.0] * len(batches)
    directions = np.linalg.svd(logged_terms, full_matrices=False)[2].T
    invariants = directions[:, np.abs(logged_terms @ directions).max(axis=0) < _ROUNDING_ERROR]
    return [np.abs(terms @ invariants).max(initial=0) for terms in batch_terms]


def _estimate_reset_probability(step_count: int, data: Dataset) -> float:
    """That the model's last step ended an episode. A round ``step_count`` is often a multiple of the time limit."""
    if step_count % data.lengths.max():
        return _RESET_PROBABILITY
    return 1 - _RESET_PROBABILITY if (data.lengths[data.is_whole] == data.lengths.max()).all() else 0.5


def _predict_next_observation(raw: np.ndarray, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The expected observation after ``raw`` and its RMS error, by a linear fit if the dataset is large enough."""
    residuals, expected = after - before, raw
    if len(before) >= _MIN_ROWS_PER_TERM * before.shape[1]:
        slopes = np.linalg.lstsq(before, residuals, rcond=1e-3)[0]
        residuals, expected = residuals - before @ slopes, raw + raw @ slopes
    return expected, np.sqrt((residuals**2).mean(axis=0)) + _MIN_SCALE


def _mix_log_densities(first_weight: float, first: ArrayLike, second: ArrayLike) -> np.ndarray:
    return np.logaddexp(np.log(first_weight) + first, np.log1p(-first_weight) + second)


def _compute_log_density(
    points: np.ndarray, center: ArrayLike, scale: ArrayLike, degrees: float = _DEGREES_OF_FREEDOM
) -> np.ndarray:
    """[env_count], with an independent Student's t in each dimension."""
    return stats.t.logpdf(points, degrees, center, scale).sum(axis=1)
