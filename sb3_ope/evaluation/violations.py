"""Estimates on a dataset that violates an assumption: from the part that remains valid, or none."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce

import numpy as np

from sb3_ope.assumptions import Violation, ViolationKind, find_violations
from sb3_ope.common.errors import NotApplicableError
from sb3_ope.evaluation.auto import estimate_with_best_model
from sb3_ope.evaluation.model_estimates import MODEL_ESTIMATORS
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.evaluation.registry import ESTIMATORS
from sb3_ope.results.diagnostics import UnreliableReason
from sb3_ope.results.estimate import Estimate

Estimator = Callable[[PolicyEvaluation], Estimate]


def estimate_despite_violations(evaluation: PolicyEvaluation, name: str, estimator: Estimator) -> Estimate:
    """Run ``estimator``, which is registered as ``name``, as far as the dataset's violations allow."""
    violations = find_violations(evaluation.data, *evaluation.objective)
    uses_weights = name not in (*MODEL_ESTIMATORS, "dice")
    uses_model = not uses_weights or name == "auto"
    violations = tuple(
        item
        for item in violations
        if (item.invalidates_models and uses_model) or (item.invalidates_weights and uses_weights)
    )
    drifts = [item for item in violations if item.kind is ViolationKind.DRIFT]
    repairable = [item for item in violations if item.usable_segments is not None and item not in drifts]
    blocking = [item for item in violations if item.usable_segments is None and item not in drifts]
    if name == "auto" and blocking:
        if not any(item.invalidates_weights for item in blocking) and _has_weights(evaluation):
            estimator, repairable, blocking = _estimate_with_weights_alone, repairable + blocking, []
        elif not any(item.invalidates_models for item in blocking):
            estimator, repairable, blocking = estimate_with_best_model, repairable + blocking, []

    estimate = _estimate_on_usable_segments(evaluation, estimator, repairable)
    if blocking or drifts:
        causes = [item.message for item in (*blocking, *drifts)]
        if not blocking:
            causes.append(_describe_recent_part(evaluation, estimator, [*repairable, *drifts]))
        return _mark_unreliable(estimate, " ".join(causes))
    if repairable and not np.isfinite(estimate.width):
        return _mark_unreliable(estimate, " ".join(item.message for item in repairable))
    return replace(estimate, warnings=[*(item.message for item in repairable), *estimate.warnings])


def _has_weights(evaluation: PolicyEvaluation) -> bool:
    with suppress(NotApplicableError):
        return evaluation.weighted_episodes.problem is None
    return False


def _estimate_with_weights_alone(evaluation: PolicyEvaluation) -> Estimate:
    return min((ESTIMATORS[name](evaluation) for name in ("step_wis", "wis")), key=lambda estimate: estimate.width)


def _estimate_on_usable_segments(
    evaluation: PolicyEvaluation, estimator: Estimator, violations: Sequence[Violation]
) -> Estimate:
    subsets = [item.usable_segments for item in violations if item.usable_segments is not None]
    if not subsets:
        return estimator(evaluation)
    data, indices = evaluation.data, reduce(np.intersect1d, subsets)
    estimate = estimator(evaluation.with_data(data.memoize(("subset", indices.tobytes()), lambda: data.take(indices))))
    influence = estimate.influence
    return replace(
        estimate, influence=influence and influence._replace(episode_indices=indices[influence.episode_indices])
    )


def _describe_recent_part(evaluation: PolicyEvaluation, estimator: Estimator, violations: Sequence[Violation]) -> str:
    with suppress(NotApplicableError):
        recent = evaluation.finalize_estimate(_estimate_on_usable_segments(evaluation, estimator, violations))
        if recent.reliable:
            return f"The recent part alone gives {recent.format_value()} ({recent.format_interval()})."
    return "The recent part alone supports no estimate."


def _mark_unreliable(estimate: Estimate, cause: str) -> Estimate:
    return replace(
        estimate,
        low=-np.inf,
        high=np.inf,
        trust=f"Do not rely on this estimate. {cause}",
        warnings=[cause, *estimate.warnings * (not np.isfinite(estimate.width))],
        distribution=None,
        influence=None,
        diagnostics=replace(estimate.diagnostics, unreliable_reason=UnreliableReason.VIOLATED_ASSUMPTION),
    )
