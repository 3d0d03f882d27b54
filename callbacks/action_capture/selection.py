"""Select the ``TrainingCapture`` that matches how a model acts in ``learn()``."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import distributions
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.td3.policies import TD3Policy

from sb3_ope.callbacks.action_capture.base import SDE_CAUSE, UnknownBehaviorError
from sb3_ope.callbacks.action_capture.off_policy import EpsilonGreedyCapture, NoisyActorCapture, SquashedGaussianCapture
from sb3_ope.callbacks.action_capture.on_policy import (
    CategoricalCapture,
    ClippedGaussianCapture,
    MultiCategoricalCapture,
)
from sb3_ope.callbacks.action_capture.training import TrainingCapture, unwrap_compiled

_ACTING_METHODS = (
    "collect_rollouts",
    "_sample_action",
    "predict",
    "_predict",
    "forward",
    "_get_action_dist_from_latent",
    "scale_action",
    "unscale_action",
    "sample",
)
_KNOWN_PACKAGES = ("stable_baselines3", "sb3_contrib", "gymnasium")


def select_capture(model: Any) -> TrainingCapture:
    """The capture of this model's exact probabilities. Raises ``UnknownBehaviorError`` if there is none."""
    policy, space = unwrap_compiled(model.policy), model.action_space
    is_box = isinstance(space, spaces.Box)
    if is_box and not np.issubdtype(space.dtype, np.floating):
        raise UnknownBehaviorError(f"SB3 sends floats to the integer space {space}")
    if model.use_sde:
        raise UnknownBehaviorError(SDE_CAUSE)
    actor = unwrap_compiled(getattr(policy, "actor", policy))
    action_dist = getattr(actor, "action_dist", None)
    for owner in (model, policy, actor, action_dist, space):
        for name in _ACTING_METHODS:
            if hasattr(owner, name) and not _is_library_code(getattr(owner, name)):
                raise UnknownBehaviorError(f"{type(owner).__name__} has its own {name}, so how it acts is unknown")
    if action_dist is not None and not _is_library_code(type(action_dist)):
        raise UnknownBehaviorError(f"{type(action_dist).__name__} is not one of SB3's distributions")

    if isinstance(model, OnPolicyAlgorithm):
        if not is_box:
            return CategoricalCapture(model) if isinstance(space, spaces.Discrete) else MultiCategoricalCapture(model)
        if type(action_dist) is distributions.DiagGaussianDistribution:
            return ClippedGaussianCapture(model)
    elif type(action_dist) is distributions.SquashedDiagGaussianDistribution:
        return SquashedGaussianCapture(model)
    elif isinstance(policy, TD3Policy):
        return NoisyActorCapture(model)
    elif hasattr(model, "exploration_rate") and action_dist is None and not is_box:
        return EpsilonGreedyCapture(model)
    raise UnknownBehaviorError(f"it is unknown how {type(model).__name__} with a {type(policy).__name__} acts")


def _is_library_code(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in _KNOWN_PACKAGES
