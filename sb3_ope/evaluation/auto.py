"""The default estimator: selects between the model and importance weights, or blends them."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from sb3_ope.common.errors import NotApplicableError
from sb3_ope.evaluation.model_estimates import estimate_with_model, suspects_hidden_state
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.evaluation.weighted_estimates import estimate_with_weights
from sb3_ope.results.estimate import Estimate

_MAX_WIDTH_RATIO = 1.5  # heuristic: evidence that needs no model is worth an interval this much wider
_MIN_EFFECTIVE_EPISODES = 10  # heuristic: enough for a point estimate, though not for an interval
_CONTRADICTION_DEVIATIONS = 2.0  # two correct estimates differ by more with probability 0.05


def estimate_automatically(evaluation: PolicyEvaluation) -> Estimate:
    """Use marginal_dr if the weight diagnostics fail.

    Use importance sampling if the estimates differ by over 2 standard errors, or if its interval is at most 1.5 times
    as wide. Otherwise return their average, weighted to minimize the mean squared error.
    """
    try:
        episodes = evaluation.weighted_episodes
    except NotApplicableError:
        return estimate_with_best_model(evaluation)
    try:
        model = estimate_with_best_model(evaluation)
    except NotApplicableError:
        if episodes.problem and not evaluation.policy.metadata.required_inputs:
            raise
        return _estimate_with_best_weights(evaluation)
    diagnostics = replace(model.diagnostics, weights=episodes.diagnostics)
    if episodes.problem:
        return replace(_fall_back_on_weighted_value(evaluation, model), diagnostics=diagnostics)
    weighted = _estimate_with_best_weights(evaluation)
    if np.isinf(weighted.width):
        return replace(model, diagnostics=diagnostics)

    diagnostics = replace(diagnostics, weighted_value=weighted.value)
    width_in_errors = 2 * ndtri((1 + evaluation.config.confidence) / 2)
    weighted_error, model_error = weighted.width / width_in_errors, model.width / width_in_errors
    gap = weighted.value - model.value
    is_contradicted = abs(gap) > _CONTRADICTION_DEVIATIONS * np.hypot(weighted_error, model_error)

    if episodes.diagnostics.probabilities == "fitted":
        # Fitted probabilities are a model too, so they win only where the dynamics model shows its own error.
        selected = weighted if weighted.width < model.width and _shows_hidden_state(model) else model
        if is_contradicted:
            warning = f"The model gives {model.value:.4g} and fitted weights {weighted.value:.4g}; either may be right."
            low, high = min(model.low, weighted.low), max(model.high, weighted.high)
            selected = replace(selected, low=low, high=high, warnings=[warning, *selected.warnings])
        return replace(selected, diagnostics=diagnostics)
    if is_contradicted:
        warning = f"The weights contradict the model, which gives {model.value:.4g}. Part of the state may be hidden."
        return replace(weighted, diagnostics=diagnostics, warnings=[warning, *weighted.warnings])
    if weighted.width <= _MAX_WIDTH_RATIO * model.width:
        return replace(weighted, diagnostics=diagnostics)

    # MAGIC's rule (Thomas and Brunskill 2016) for two estimates, with the model's bias estimated from their gap.
    squared_bias = max(gap**2 - weighted_error**2 - model_error**2, 0)
    share = (squared_bias + model_error**2) / (squared_bias + model_error**2 + weighted_error**2)
    shift = share * gap
    low, high = model.low + min(2 * shift, 0), model.high + max(2 * shift, 0)
    return replace(
        model, value=model.value + shift, low=low, high=high, diagnostics=replace(diagnostics, weighted_share=share)
    )


def estimate_with_best_model(evaluation: PolicyEvaluation) -> Estimate:
    try:
        _ = evaluation.prediction
    except NotApplicableError:
        return estimate_with_model("fqe", evaluation)
    return estimate_with_model("marginal_dr", evaluation)


def _estimate_with_best_weights(evaluation: PolicyEvaluation) -> Estimate:
    """DR with a poor Q-hat can be worse than plain weights, so the narrowest interval decides."""
    estimates = (estimate_with_weights(name, evaluation) for name in ("wdr", "step_wis", "wis"))
    return min(estimates, key=lambda estimate: estimate.width)


def _fall_back_on_weighted_value(evaluation: PolicyEvaluation, model: Estimate) -> Estimate:
    """Weights that are too degenerate for an interval can still give the better point estimate."""
    episodes = evaluation.weighted_episodes
    effective_size = episodes.weights.effective_sample_size
    if episodes.missing_weight + episodes.unsupported_share >= 1e-6:
        return model
    if effective_size > 0.999 * len(episodes.indices) and np.isinf(model.width):
        return estimate_with_weights("wis", evaluation)  # the plain mean of on-policy episodes
    if effective_size >= _MIN_EFFECTIVE_EPISODES and _shows_hidden_state(model):
        value = estimate_with_weights("wis", evaluation).value
        return replace(model, estimator="wis", value=value, low=min(model.low, value), high=max(model.high, value))
    return model


def _shows_hidden_state(model: Estimate) -> bool:
    assert model.diagnostics.model is not None
    return suspects_hidden_state(model.diagnostics.model, model.width / 2)
