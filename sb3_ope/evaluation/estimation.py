"""Runs one estimator on one policy, under the rules that hold for every estimator."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from sb3_ope.assumptions import find_violations
from sb3_ope.common.errors import NotApplicableError
from sb3_ope.estimators.distribution import DistributionUncertainty, ReturnDistribution
from sb3_ope.evaluation.efficiency import compute_efficiency
from sb3_ope.evaluation.policy_evaluation import LoggedPolicy, PolicyEvaluation, check_return_variance
from sb3_ope.evaluation.registry import ESTIMATORS
from sb3_ope.evaluation.violations import estimate_despite_violations
from sb3_ope.results.estimate import Estimate

# Heuristic: a model is validated on mean returns only, so its spread gets this allowance (benchmarks/decisions.py).
_SIMULATED_SCALE_ERROR = 1.25


def run_estimator(evaluation: PolicyEvaluation, estimator: str) -> Estimate:
    """Raises ``NotApplicableError`` if the estimator does not apply to the policy."""
    name = "wis" if isinstance(evaluation.policy, LoggedPolicy) else estimator
    estimate = estimate_despite_violations(
        evaluation, name, _estimate_by_default if name == "auto" else ESTIMATORS[name]
    )
    estimate = _reject_constant_returns(evaluation, estimate)
    estimate = evaluation.finalize_estimate(_add_tail_uncertainty(evaluation, estimate))
    if find_violations(evaluation.data, *evaluation.objective):  # the bound assumes what they contradict
        return estimate
    return replace(estimate, efficiency=compute_efficiency(evaluation, estimate))


def _estimate_by_default(evaluation: PolicyEvaluation) -> Estimate:
    """``auto``, or the mean of the policy's own episodes if that is more precise."""
    estimate = ESTIMATORS["auto"](evaluation)
    with suppress(NotApplicableError):
        if evaluation.weighted_episodes.is_on_policy:
            mean = ESTIMATORS["wis"](evaluation)
            if mean.width < estimate.width:
                return replace(mean, diagnostics=replace(estimate.diagnostics, weights=mean.diagnostics.weights))
    return estimate


def _reject_constant_returns(evaluation: PolicyEvaluation, estimate: Estimate) -> Estimate:
    """A model of constant returns has no error to measure, but a rarer outcome may differ."""
    returns = evaluation.logged_returns
    if (
        estimate.width
        or not len(returns)
        or not (cause := check_return_variance(evaluation.get_possible_returns(returns)))
    ):
        return estimate
    return evaluation.build_unreliable_estimate(
        estimate.estimator, estimate.value, cause, evidence=estimate.evidence, diagnostics=estimate.diagnostics
    )


def _add_tail_uncertainty(evaluation: PolicyEvaluation, estimate: Estimate) -> Estimate:
    """Give simulated returns the error of their mean, and the sampling error of as many real episodes."""
    distribution, model, config = estimate.distribution, estimate.diagnostics.model, evaluation.config
    if distribution is None or distribution.uncertainty is not None or model is None:
        return estimate
    returns = distribution.returns
    errors = estimate.low - returns.mean(), estimate.high - returns.mean()
    # A shift cannot move mass between a few distinct returns, so there the mean's error may also do that.
    is_discrete = 1 < len(np.unique(returns)) < len(returns) / 2
    uncertainty = DistributionUncertainty(
        confidence=config.confidence,
        effective_sample_size=min(model.starts, model.effective_episodes or math.inf, len(returns)),
        uncovered_share=model.off_data_share,
        movable_share=min(estimate.width / 2 / np.ptp(returns), 1) if is_discrete else 0,
        shift=(min(errors[0], 0), max(errors[1], 0)),
        scale=_SIMULATED_SCALE_ERROR,
        return_range=config.return_range,
    )
    return replace(estimate, distribution=ReturnDistribution(returns, uncertainty=uncertainty))
