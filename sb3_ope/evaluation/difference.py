"""The difference between two policies' values. Pairing cancels the errors that their estimates share."""

import math
from dataclasses import replace

import numpy as np

from sb3_ope.data.selection import label_dependent_episodes
from sb3_ope.estimators import confidence_interval
from sb3_ope.estimators.intervals import bound_unseen_probability, compute_skew_correction, widen_for_rare_events
from sb3_ope.evaluation.model_estimates import estimate_model_difference
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.models.protocols import Prediction
from sb3_ope.results.estimate import Difference, EpisodeInfluence, Estimate


def estimate_difference(evaluation: PolicyEvaluation, estimate: Estimate, baseline: Estimate) -> Difference:
    """``estimate`` minus ``baseline``. Both are from the dataset, objective and options of ``evaluation``."""
    value = estimate.value - baseline.value
    if not (estimate.reliable and baseline.reliable):
        return Difference(baseline.policy, value, -math.inf, math.inf, "model")
    if estimate.influence is not None and baseline.influence is not None:
        low, high = _pair_episodes(evaluation, value, estimate.influence, baseline.influence)
        return Difference(baseline.policy, value, low, high, "approximate")

    # Unpaired, the errors are taken as independent; those of one dataset are more often positively correlated.
    low = value - math.hypot(estimate.value - estimate.low, baseline.high - baseline.value)
    high = value + math.hypot(estimate.high - estimate.value, baseline.value - baseline.low)
    paired = _pair_predictions(evaluation, value, estimate, baseline)
    if paired is not None and paired[1] - paired[0] < high - low:
        low, high = paired
    return Difference(baseline.policy, value, low, high, "model")


def _pair_predictions(
    evaluation: PolicyEvaluation, value: float, estimate: Estimate, baseline: Estimate
) -> tuple[float, float] | None:
    """The model's paired interval, extended to be centered on ``value`` too. None unless the model predicted both."""
    evaluations = []
    for item in (estimate, baseline):
        prediction = item.diagnostics.model
        if not isinstance(prediction, Prediction) or item.estimator == "fqe":
            return None
        evaluations.append(replace(evaluation, known_prediction=prediction))
    model_value, low, high = estimate_model_difference(*evaluations)
    # Importance weights may have moved either estimate away from the model's.
    shift = value - model_value
    return min(low, low + shift), max(high, high + shift)


def _pair_episodes(
    evaluation: PolicyEvaluation, value: float, first: EpisodeInfluence, second: EpisodeInfluence
) -> tuple[float, float]:
    """The interval of a mean of paired influences, over the union of both estimates' episodes."""
    config, indices = evaluation.config, np.union1d(first.episode_indices, second.episode_indices)
    influences, weight_gaps = np.zeros((2, len(indices)))
    for sign, part in ((1, first), (-1, second)):
        positions = np.searchsorted(indices, part.episode_indices)
        influences[positions] += sign * part.values / len(positions)
        weight_gaps[positions] += sign * part.weights / len(positions)
    groups = label_dependent_episodes(evaluation.data.segments[indices])
    interval = confidence_interval(
        value + len(indices) * influences,
        confidence=config.confidence,
        method=config.interval,
        groups=groups,
        seed=config.seed,
    )
    # An unobserved outcome changes the difference only by the mass on which the two policies differ.
    gaps = np.abs(weight_gaps) if evaluation.data.cluster_ids is None else np.bincount(groups, np.abs(weight_gaps))
    typical_gap = max(gaps @ gaps / max(gaps.sum(), 1e-12), 1 / len(indices))
    unseen_probability = bound_unseen_probability(1 / typical_gap, config.confidence)
    unseen_probability += first.uncovered_share + second.uncovered_share
    reach = np.ptp(evaluation.get_possible_returns(evaluation.logged_returns))
    extremes = np.array([value - reach, value + reach])
    return widen_for_rare_events(value, interval, compute_skew_correction(influences), unseen_probability, extremes)
