"""Detection of a behavior policy that used information which is not in the dataset and which affects the outcomes."""

import numpy as np

from sb3_ope.assumptions.regression import (
    MAX_NEIGHBOR_COUNT,
    average_neighbors,
    center_within,
    compute_distances,
    compute_residuals,
    subsample_indices,
)
from sb3_ope.assumptions.score_tests import find_association
from sb3_ope.assumptions.sequences import combine_hashes
from sb3_ope.assumptions.step_sample import MAX_DIMENSION, StepSample, label_keys
from sb3_ope.assumptions.violation import SIGNIFICANCE_LEVEL, Violation, ViolationKind

_MIN_STEP_COUNT = 50  # heuristic: fewer steps cannot reach the significance level
_MIN_LOG_PROB_STD = 0.02  # heuristic: probabilities that vary by less than 2% are rounded, or too even to bias a model
_MIN_CORRELATION = 0.05  # heuristic: a model's bias per step is below this share of the outcome's standard deviation
_STEPS_PER_PERIOD, _MAX_PERIOD_COUNT = 200, 8  # heuristic: shorter periods leave too few steps in a cell
_HISTORY_LEVEL = 0.02  # heuristic: lenient, because missing the history's effect risks a false alarm
_MIN_REPEAT_COUNT = 20  # of equal histories; a balanced binary confounder is equal in all with probability 1e-6
_MIN_RETAINED_SHARE = 0.8  # heuristic: of the covariance, after adjusting for the history
_MIN_EPISODE_COUNT = 30  # heuristic: neighbors come from other episodes, so several are needed
_MIN_VARIANCE_SHARE = 0.1  # heuristic: of the log-probability's variance, unexplained by the observation
_MIN_NUGGET_SHARE = 0.4  # heuristic: 0 or less for a function of the observation, 1 for independent noise
_MAX_NEAR_RADIUS = 0.25  # heuristic: as a share of the typical distance; reached in up to about 6 dimensions
_MIN_FAR_STEP_COUNT = 1000  # heuristic: fewer steps show no local structure in many dimensions
_FAR_NEIGHBOR_RANK = 20  # heuristic: about twice the nearest neighbor's distance in 4 dimensions


def check_confounding(sample: StepSample, signal: str) -> Violation | None:
    """Test whether the logged probability predicts an outcome, given the observation, the action and the period."""
    data = sample.data
    if data.behavior is None or data.behavior.source != "exact":
        return None  # declared and fitted probabilities are functions of the observations
    # A policy that was recorded while it learned, or that has a fingerprint, saw only the observations.
    segments = data.segments[sample.segments]
    is_external = ~segments["learning"] & (segments["policy_fingerprint"] == 0)
    is_tested = is_external[sample.episodes] & ~np.isnan(data.behavior.log_probs[sample.steps])
    if is_tested.sum() < _MIN_STEP_COUNT or _get_log_probs(sample)[is_tested].std() < _MIN_LOG_PROB_STD:
        return None
    sample = sample.select(is_tested)
    outcome = _find_tabular_confounding(sample) if sample.cells is not None else _find_continuous_confounding(sample)
    if outcome is None:
        return None
    quantity = {0: signal, 1: "termination", 2: signal}.get(outcome, "next observation")
    return Violation(
        ViolationKind.CONFOUNDING,
        "The dataset is confounded: the logged probability varies for the same observation and action, and predicts "
        f"the {quantity}. The behavior policy used information "
        "that is not logged, so a model of the observations is biased. Add that information to the observations or "
        "as a context column, or use an importance-weighted estimator, which remains valid.",
        invalidates_weights=False,
    )


def _get_log_probs(sample: StepSample) -> np.ndarray:
    assert sample.data.behavior is not None
    return sample.data.behavior.log_probs[sample.steps, None].astype(np.float64)


def _label_periods(sample: StepSample) -> np.ndarray:
    """[n]. Comparing within a period and a recording removes the effect of learning and of pooled policies."""
    period_count = np.clip(len(sample.steps) // _STEPS_PER_PERIOD, 1, _MAX_PERIOD_COUNT)
    runs = sample.data.segments["run"][sample.segments][sample.episodes]
    return label_keys(combine_hashes(sample.episodes * period_count // len(sample.segments), runs))


def _test_association(sample: StepSample, log_probs: np.ndarray, residuals: np.ndarray) -> tuple[int, int] | None:
    if np.abs(log_probs).max() < _MIN_LOG_PROB_STD:
        return None
    units = sample.episodes if sample.clusters is None else sample.clusters[sample.episodes]
    return find_association(
        log_probs, residuals, sample.get_subgroups(), units, SIGNIFICANCE_LEVEL / 2, _MIN_CORRELATION
    )


def _find_tabular_confounding(sample: StepSample) -> int | None:
    assert sample.cells is not None
    periods, log_probs = _label_periods(sample), _get_log_probs(sample)
    strata = label_keys(combine_hashes(sample.cells, periods))
    if np.abs(centered := center_within(log_probs, strata)).max() < _MIN_LOG_PROB_STD:
        return None
    residuals = center_within(sample.outcomes, strata)
    if not (finding := _test_association(sample, centered, residuals)):
        return None
    history_strata = label_keys(combine_hashes(sample.label_histories(), periods))
    given_history = center_within(log_probs, history_strata)
    repeated = history_strata[(np.bincount(strata, np.abs(centered[:, 0]) > _MIN_LOG_PROB_STD) > 0)[strata]]
    if (
        len(repeated) - len(np.unique(repeated)) >= _MIN_REPEAT_COUNT
        and np.abs(given_history).max() < _MIN_LOG_PROB_STD
    ):
        return None  # the probability is a function of the history
    # If the history predicts the outcome, a history-dependent policy explains the association. Equal histories decide.
    history = center_within(sample.compute_history_features(), strata)
    subgroups = sample.get_subgroups()[:, [0, finding[1]]]
    if find_association(
        history, residuals[:, [finding[0]]], subgroups, sample.episodes, _HISTORY_LEVEL, _MIN_CORRELATION
    ):
        finding = _test_association(sample, given_history, center_within(sample.outcomes, history_strata))
    return finding and finding[0]


def _find_continuous_confounding(sample: StepSample) -> int | None:
    # Projected or unread dimensions would act as confounders.
    if sample.observations.shape[1] >= MAX_DIMENSION or (sample.states is None and not sample.observations.size):
        return None
    if sample.states is not None and sample.states.max() > sample.observations.shape[1]:
        return None
    for part in (sample, sample.select(sample.times == 0))[: 1 + sample.times.any()]:
        if len(part.steps) < _MIN_STEP_COUNT:
            continue
        periods = _label_periods(part)
        period_features = periods[:, None] == np.arange(min(periods.max(), 4 * _MAX_PERIOD_COUNT))
        values = np.column_stack([_get_log_probs(part), part.outcomes])
        residuals = compute_residuals(values, part.observations, part.actions, period_features)
        finding = _test_association(part, residuals[:, :1], residuals[:, 1:])
        if finding is None or not _varies_between_neighbors(part, residuals[:, :1]):
            continue
        if part.times.any():
            features = np.column_stack([period_features, part.compute_history_features()])
            adjusted = compute_residuals(values, part.observations, part.actions, features)
            subgroup = part.get_subgroups()[:, finding[1]]
            before, after = (subgroup @ (r[:, 0] * r[:, 1 + finding[0]]) for r in (residuals, adjusted))
            if after / before < _MIN_RETAINED_SHARE:
                continue
        return finding[0]
    return None


def _varies_between_neighbors(sample: StepSample, log_prob_residuals: np.ndarray) -> bool:
    """Whether the squared difference of two log-probabilities stays positive as the distance of their inputs goes to 0.

    The limit is the nugget of the variogram. It is extrapolated linearly from near and far neighbors, which gives 0
    for a function with jumps and less for a smooth one.
    """
    # The latest steps only, so that the slow change of a policy that learns does not count.
    start = min(
        max(len(sample.steps) - MAX_NEIGHBOR_COUNT, 0),
        np.searchsorted(sample.episodes, sample.episodes[-1] - _MIN_EPISODE_COUNT),
    )
    indices = start + subsample_indices(len(sample.steps) - start)
    distances = compute_distances(sample.get_match_coordinates()[indices], sample.episodes[indices])
    neighbors = np.argpartition(distances, (0, _FAR_NEIGHBOR_RANK), axis=1)[:, [0, _FAR_NEIGHBOR_RANK]]
    radii = np.sqrt(np.maximum(np.take_along_axis(distances, neighbors, axis=1), 0))
    if not np.isfinite(radii).all():
        return False
    log_probs = _get_log_probs(sample)[indices, 0]
    log_probs = np.clip(log_probs, *np.quantile(log_probs, [0.03, 0.97]))  # rare actions would dominate the squares
    is_close = radii[:, 0] <= np.median(radii[:, 0])
    near_radius, far_radius = radii[is_close].mean(axis=0)
    if near_radius > _MAX_NEAR_RADIUS * np.sqrt(2 * sample.observations.var(axis=0).sum()):
        # In many dimensions no neighbor is near. Any local structure then suggests a function that is merely rough.
        residuals = log_prob_residuals[indices]
        products = residuals * average_neighbors(residuals, distances)
        if len(indices) < _MIN_FAR_STEP_COUNT or products.sum() > np.sqrt((products**2).sum()):
            return False
    near, far = ((log_probs[:, None] - log_probs[neighbors]) ** 2)[is_close].T
    nuggets = near - (far - near) * near_radius / max(far_radius - near_radius, 1e-9)
    nugget = nuggets.mean() - 2 * nuggets.std() / np.sqrt(len(nuggets))
    return nugget > max(
        _MIN_NUGGET_SHARE * near.mean(), _MIN_LOG_PROB_STD**2, _MIN_VARIANCE_SHARE * 2 * log_probs.var()
    )
