"""Bounds without a finite-sample guarantee: the normal approximation, and the model's confidence interval."""

from dataclasses import replace

import numpy as np
from scipy.special import log_ndtr, ndtri

from sb3_ope.common.errors import NotApplicableError
from sb3_ope.data.selection import label_dependent_episodes
from sb3_ope.estimators.bounds.fixed_sample import compute_normal_lower_bound
from sb3_ope.estimators.intervals import compute_standard_error
from sb3_ope.evaluation.auto import estimate_with_best_model
from sb3_ope.evaluation.difference import estimate_difference
from sb3_ope.evaluation.importance_weights import WeightedEpisodes, weight_own_episodes
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation, PredictionBatch
from sb3_ope.evaluation.weighted_estimates import compute_weighted_scores
from sb3_ope.results.estimate import Estimate
from sb3_ope.safety.context import Bounds, CheckContext
from sb3_ope.safety.criteria import Criterion, Interval

# Heuristic: returns that agree to three digits are one outcome with measurement noise, and show no rare outcome.
_MIN_RELATIVE_SPREAD = 1e-3


def compute_normal_bounds(evaluation: PolicyEvaluation, criterion: Criterion, context: CheckContext) -> Bounds:
    config, evaluation = context.config, criterion.select_fit_target(evaluation)
    baseline = context.baseline if criterion.has_baseline else None
    multipliers = -ndtri(context.get_deltas(criterion))
    if config.standard_errors is not None:
        multipliers = np.full(2, config.standard_errors)
    for item in filter(None, (evaluation, baseline)):
        if item.weighted_episodes.problem:
            raise NotApplicableError(item.weighted_episodes.problem)
    episodes = evaluation.weighted_episodes
    returns = episodes.data.returns(criterion.gamma if criterion.bad_below is None else 1.0)
    if np.ptp(returns) <= _MIN_RELATIVE_SPREAD * np.abs(returns).max() and np.isinf(criterion.outcome_range).any():
        raise NotApplicableError(
            f"Every episode returned about {returns[0]:.4g}, so the standard error cannot show how different a rare "
            "outcome may be. Pass return_range=(lowest, highest)."
        )
    possible = evaluation.get_possible_returns(returns)
    # The probability of an outcome that the episodes may lack, at the same level (the rule of three).
    unseen = np.minimum(-log_ndtr(-multipliers) / episodes.weights.effective_sample_size, 1) * (multipliers > 0)

    def compute_interval(scores: np.ndarray, groups: np.ndarray | None, extremes: Interval) -> Interval:
        mean = scores.mean()
        low = compute_normal_lower_bound(scores, multipliers[0], groups)
        high = -compute_normal_lower_bound(-scores, multipliers[1], groups)
        return min(low, mean - unseen[0] * (mean - extremes[0])), max(high, mean + unseen[1] * (extremes[1] - mean))

    scores = compute_weighted_scores(config.estimator, evaluation).episodes
    scores = scores if criterion.bad_below is None else 1 - scores
    value, lead = compute_interval(scores, episodes.groups, (possible.min(), possible.max())), None
    lead_extremes = -np.ptp(possible), np.ptp(possible)
    if baseline:
        other = baseline.weighted_episodes
        other_scores = compute_weighted_scores(config.estimator, baseline).episodes
        shared, positions, other_positions = np.intersect1d(episodes.indices, other.indices, return_indices=True)
        if len(shared) > 1:
            groups = None if episodes.groups is None else episodes.groups[positions]
            lead = compute_interval(scores[positions] - other_scores[other_positions], groups, lead_extremes)
        else:
            lead = _subtract_independent_mean(scores.mean(), value, other_scores, other.groups, multipliers)
    elif criterion.has_baseline and config.has_logged_baseline:
        lead = compute_interval(scores - returns, episodes.groups, lead_extremes)
    elif criterion.has_baseline:
        other = _select_baseline_episodes(evaluation, context)
        other_returns = other.data.returns(criterion.gamma, signal=criterion.signal)
        lead = _subtract_independent_mean(scores.mean(), value, other_returns, other.groups, multipliers)
    notes = (episodes.independence, *episodes.notes, "A normal bound misses outcomes that are rare in the dataset.")
    return Bounds(value, lead, "approximate", len(scores), notes)


def compute_model_bounds(evaluation: PolicyEvaluation, criterion: Criterion, context: CheckContext) -> Bounds:
    evaluation = criterion.select_signal(evaluation)
    baseline = context.baseline if criterion.has_baseline else None
    batch = PredictionBatch([item.policy for item in (evaluation, baseline) if item])

    def estimate_at_level(item: PolicyEvaluation, delta: float) -> tuple[PolicyEvaluation, Estimate]:
        item = replace(item, config=replace(item.config, confidence=1 - 2 * delta), batch=batch)
        estimate = estimate_with_best_model(item)
        if not np.isfinite(estimate.width):
            raise NotApplicableError(estimate.trust)
        return item, estimate

    def compute_bounds(delta: float) -> Bounds:
        has_logged_mean = criterion.has_baseline and not baseline
        bound, estimate = estimate_at_level(evaluation, delta / (1 + has_logged_mean))
        lead = None
        if baseline:
            difference = estimate_difference(bound, estimate, estimate_at_level(baseline, delta)[1])
            lead = difference.low, difference.high
        elif has_logged_mean:
            data = (context.baseline_episodes or context.episodes).data
            returns = data.returns(*evaluation.objective)
            if len(returns) < 2:
                raise NotApplicableError("The baseline has fewer than two whole episodes, so its return is unknown.")
            groups = label_dependent_episodes(data.segments[data.is_whole])
            half_width = -ndtri(delta / 2) * compute_standard_error(returns, groups)
            lead = estimate.low - returns.mean() - half_width, estimate.high - returns.mean() + half_width
        notes = (estimate.trust, *estimate.warnings)
        return Bounds((estimate.low, estimate.high), lead, "model", len(evaluation.data), notes)

    bounds = {delta: compute_bounds(delta) for delta in set(context.get_deltas(criterion))}
    lower, upper = (bounds[delta] for delta in context.get_deltas(criterion))
    lead = lower.lead and upper.lead and (lower.lead[0], upper.lead[1])
    return replace(lower, value=(lower.value[0], upper.value[1]), lead=lead)


def _select_baseline_episodes(evaluation: PolicyEvaluation, context: CheckContext) -> WeightedEpisodes:
    assert context.baseline_episodes is not None
    data = context.baseline_episodes.data
    episodes = weight_own_episodes(data, np.ones(len(data.segments), bool), evaluation.objective.horizon)
    if episodes.problem:
        raise NotApplicableError(f"In baseline_data: {episodes.problem}")
    return episodes


def _subtract_independent_mean(
    mean: float, interval: Interval, scores: np.ndarray, groups: np.ndarray | None, multipliers: np.ndarray
) -> Interval:
    """The bounds on ``mean`` minus the mean of an independent sample, whose errors add in quadrature."""
    half_widths = np.hypot(np.subtract(interval, mean), multipliers * compute_standard_error(scores, groups))
    return mean - scores.mean() - half_widths[0], mean - scores.mean() + half_widths[1]
