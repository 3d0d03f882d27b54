"""Convert an action distribution to the columns of ``Behavior``."""

import numpy as np

from sb3_ope.callbacks.action_capture.base import UnknownBehaviorError
from sb3_ope.data.behavior import Behavior
from sb3_ope.policies.distributions import (
    ActionDistribution,
    Gaussian,
    Mixture,
    get_marginals,
)
from sb3_ope.policies.exploration import Uniform


def build_behavior_columns(
    distribution: ActionDistribution, actions: np.ndarray, latents: np.ndarray | None = None
) -> Behavior:
    if not distribution.has_density:
        raise UnknownBehaviorError("a deterministic policy with continuous actions has no density")
    if marginals := get_marginals(distribution):
        return Behavior(distribution.log_prob(actions), probs=np.hstack(marginals))
    if isinstance(distribution, Uniform):
        uniform = np.full((len(actions), actions[0].size), np.nan)
        return Behavior(distribution.log_prob(actions), mean=uniform, std=uniform)
    gaussian = distribution.first if isinstance(distribution, Mixture) else distribution
    if latents is None and isinstance(gaussian, Gaussian) and gaussian.squashed:
        latents = gaussian.to_latents(actions)
    log_probs = distribution.log_prob(actions, latents)
    if isinstance(distribution, Gaussian):
        return Behavior(log_probs, mean=distribution.mean, std=distribution.std, latents=latents)
    return Behavior(log_probs, latents=latents)
