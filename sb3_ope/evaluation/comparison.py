"""Several policies against a baseline and constraints."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sb3_ope.evaluation.constraint import Constraint
from sb3_ope.evaluation.difference import estimate_difference
from sb3_ope.evaluation.evaluator import Evaluator
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.results.estimate import ConstraintEstimate, Estimate


def compare_policies(
    evaluator: Evaluator,
    evaluations: Sequence[PolicyEvaluation],
    estimators: Sequence[str],
    *,
    baseline: Any = None,
    constraints: Sequence[Constraint] = (),
    progress_bar: bool = False,
) -> tuple[list[Estimate], Estimate | None]:
    """One estimate for each policy and estimator, with its difference and constraints; then the baseline's estimate."""
    candidate_count = len(evaluations) * len(estimators)
    if baseline is not None:
        evaluations = [*evaluations, evaluator.prepare_baseline(baseline)]
    # Built first, so that a value outside a constraint's range is refused before any fit.
    signal_evaluators = [evaluator.with_signal(item.signal, item.get_value_range()) for item in constraints]
    estimates = evaluator.estimate_values(evaluations, estimators, progress_bar=progress_bar)
    for constraint, signal_evaluator in zip(constraints, signal_evaluators, strict=True):
        rebound = [signal_evaluator.rebind(evaluation) for evaluation in evaluations]
        signal_estimates = signal_evaluator.estimate_values(rebound, estimators, progress_bar=progress_bar)
        estimates = [
            replace(estimate, constraints=(*estimate.constraints, _check_constraint(constraint, signal_estimate)))
            for estimate, signal_estimate in zip(estimates, signal_estimates, strict=True)
        ]
    estimates, baselines = estimates[:candidate_count], estimates[candidate_count:]
    if not baselines:
        return estimates, None
    fallback = next((estimate for estimate in baselines if estimate.reliable), baselines[0])
    baselines = [estimate if estimate.reliable else fallback for estimate in baselines]
    return [
        replace(estimate, difference=estimate_difference(evaluations[-1], estimate, baselines[index % len(baselines)]))
        for index, estimate in enumerate(estimates)
    ], fallback


def _check_constraint(constraint: Constraint, estimate: Estimate) -> ConstraintEstimate:
    margin = constraint.compute_margin(estimate.value)
    result = partial(ConstraintEstimate, constraint.describe(), estimate, margin)
    if not estimate.reliable:
        return result("unknown")
    if min(map(constraint.compute_margin, (estimate.low, estimate.high))) >= 0:
        return result("satisfied")
    if margin >= 0:
        return result("likely satisfied")
    is_above = constraint.maximum is not None and estimate.low > constraint.maximum
    is_below = constraint.minimum is not None and estimate.high < constraint.minimum
    return result("violated" if is_above or is_below else "likely violated")
