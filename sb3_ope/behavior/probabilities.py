"""Behavior probabilities for a dataset that was logged without them."""

from dataclasses import replace
from typing import Any

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.data.behavior import Behavior, ProbabilitySource
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.validation import describe_step
from sb3_ope.policies.adapt import adapt_policy
from sb3_ope.policies.compatibility import check_policy
from sb3_ope.policies.distributions import ActionDistribution, Gaussian, get_marginals

_MAX_MISFIT_Z_SCORE = 5.0  # the true behavior policy exceeds it with probability 6e-7, by the normal approximation
_MAX_LOG_PROB_DIFFERENCE = 5.0  # heuristic: a few larger differences would inflate the variance and hide themselves
# Beyond this latent u, float32's rounding of tanh(u), 6e-8, shifts u by 6e-8 * cosh(u)^2 > 0.0009.
_MAX_PRECISE_LATENT = 5.5
_MAX_IMPRECISE_SHARE = 0.01  # heuristic: fewer such steps hardly affect a weighted estimate


def is_declared_policy(behavior: Any) -> bool:
    return behavior is not None and not (isinstance(behavior, str) and behavior == "fit")


def with_behavior(data: Dataset, behavior: Any) -> Dataset:
    """The dataset with the probabilities of a policy, in its stochastic form, or with estimated ones for ``"fit"``.

    They replace any that the dataset had. ``behavior=None`` returns it unchanged.
    """
    if behavior is None:
        return data
    source: ProbabilitySource
    if is_declared_policy(behavior):
        source, (distribution, notes) = "declared", _compute_declared_distribution(data, behavior)
    else:
        from sb3_ope.behavior.fitting import fit_behavior  # loads torch for some datasets

        source, (distribution, notes) = "fitted", fit_behavior(data)
    columns = _get_parameter_columns(distribution, data.actions)
    if np.mean(np.abs(columns.get("latents", 0)) > _MAX_PRECISE_LATENT) > _MAX_IMPRECISE_SHARE:
        notes.append(
            "Many logged actions are so close to their bounds that rounding makes their densities imprecise. "
            "RecordCallback stores the samples before tanh."
        )
    behavior = Behavior(distribution.log_prob(data.actions), source, **columns)
    return replace(data, behavior=behavior, notes=(*data.notes, *notes))


def _compute_declared_distribution(data: Dataset, behavior: Any) -> tuple[ActionDistribution, list[str]]:
    policy = check_policy(adapt_policy(behavior, deterministic=False, action_space=data.action_space), data)
    if cause := policy.metadata.inexact_exploration:
        raise InputError(
            f"The behavior policy has no exact probabilities: {cause}. Use a model estimator or behavior='fit'. "
            "If the actions were independent samples from the network alone, pass model.policy."
        )
    distribution = policy.compute_logged_distribution(data, data.rows)
    if not distribution.has_density:
        raise InputError(
            "The behavior policy is deterministic, so its continuous actions have no density. Pass a policy that "
            "returns a Gaussian with the noise that was added, or behavior='fit', or use a model estimator."
        )
    log_probs = distribution.log_prob(data.actions)
    if (is_impossible := ~np.isfinite(log_probs)).any():
        raise InputError(
            f"The behavior policy could not have taken the action at {describe_step(is_impossible, data.lengths)}. "
            "Pass the policy that really acted, exploration included, or behavior='fit'."
        )
    notes = [f"Behavior policy: {note}" for note in policy.metadata.notes]
    if _compute_misfit_z_score(data, distribution, log_probs) > _MAX_MISFIT_Z_SCORE:
        notes.append(
            "The logged actions are not typical of the declared behavior policy, so weighted estimates are biased. "
            "A buffer filled during training came from a changing policy: try behavior='fit', or a model estimator."
        )
    return distribution, notes


def _compute_misfit_z_score(data: Dataset, distribution: ActionDistribution, log_probs: np.ndarray) -> float:
    """|z| of a paired test. If the policy sampled the logged actions, its own samples have the same log-probability."""
    differences = log_probs - distribution.log_prob(distribution.sample(np.random.default_rng(0)))
    differences = np.clip(differences, -_MAX_LOG_PROB_DIFFERENCE, _MAX_LOG_PROB_DIFFERENCE)
    dependent_env_count = data.segments["env"].max() + 1 if data.segments["shared_coin"].any() else 1
    variance = dependent_env_count * (differences**2).sum()
    return float(abs(differences.sum()) / np.sqrt(variance)) if variance else 0.0


def _get_parameter_columns(distribution: ActionDistribution, actions: np.ndarray) -> dict[str, Any]:
    if marginals := get_marginals(distribution):
        return {"probs": np.hstack(marginals)}
    if not isinstance(distribution, Gaussian):
        return {}
    columns = {"mean": distribution.mean, "std": np.array(distribution.std)}
    if distribution.squashed:
        columns["latents"] = distribution.to_latents(actions)
    return columns
