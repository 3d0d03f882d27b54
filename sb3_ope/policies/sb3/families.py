"""The supported families of SB3 policy, identified by class name so that sb3-contrib stays optional."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import check_starts_at_zero
from sb3_ope.policies.protocol import PolicyInput

CUSTOM_POLICY_REMEDY = (
    "Pass a function from observations to actions, or an object with an action_distribution(observations) method."
)


@dataclass(frozen=True)
class PolicyFamily:
    """:param sampler: the module whose ``action_dist`` draws the stochastic action; None if nothing is drawn."""

    module: str
    class_name: str
    sampler: Literal["policy", "actor"] | None
    required_inputs: tuple[PolicyInput, ...] = ()


ARS_FAMILY = PolicyFamily("sb3_contrib.ars.policies", "ARSPolicy", None)
_FAMILIES = {
    (family.module, family.class_name): family
    for family in (
        PolicyFamily("stable_baselines3.common.policies", "ActorCriticPolicy", "policy"),
        PolicyFamily("sb3_contrib.common.recurrent.policies", "RecurrentActorCriticPolicy", "policy", ("history",)),
        PolicyFamily("sb3_contrib.common.maskable.policies", "MaskableActorCriticPolicy", "policy", ("masks",)),
        PolicyFamily("stable_baselines3.sac.policies", "SACPolicy", "actor"),
        PolicyFamily("sb3_contrib.tqc.policies", "TQCPolicy", "actor"),
        PolicyFamily("sb3_contrib.crossq.policies", "CrossQPolicy", "actor"),
        PolicyFamily("stable_baselines3.dqn.policies", "DQNPolicy", None),
        PolicyFamily("sb3_contrib.qrdqn.policies", "QRDQNPolicy", None),
        PolicyFamily("stable_baselines3.td3.policies", "TD3Policy", None),
        ARS_FAMILY,
    )
}
_KNOWN_PREDICT_MODULES = (
    "stable_baselines3.common.base_class",
    "stable_baselines3.common.policies",
    "stable_baselines3.dqn.dqn",
    "sb3_contrib.qrdqn.qrdqn",
    "sb3_contrib.ppo_mask.ppo_mask",
    "sb3_contrib.common.maskable.policies",
    "sb3_contrib.common.recurrent.policies",
)


def get_policy_family(policy_class: type, action_space: spaces.Space) -> PolicyFamily:
    """The family of the nearest supported base class. Raises ``InputError`` on an unsupported class or space."""
    base_names = [(base.__module__, base.__qualname__) for base in policy_class.__mro__]
    family = next((_FAMILIES[name] for name in base_names if name in _FAMILIES), None)
    if family is None:
        raise InputError(f"{policy_class.__name__} is not a supported kind of SB3 policy. {CUSTOM_POLICY_REMEDY}")
    check_starts_at_zero(action_space, "policy's actions")
    if isinstance(action_space, spaces.Box) and not np.issubdtype(action_space.dtype, np.floating):
        raise InputError(
            f"The action space {action_space} is not supported: SB3 sends floats to an integer Box. "
            "Give the env a float Box or a MultiDiscrete, with gymnasium.wrappers.TransformAction."
        )
    return family


def check_predict_method(owner: Any) -> None:
    if getattr(owner.predict, "__module__", None) not in _KNOWN_PREDICT_MODULES:
        raise InputError(f"{type(owner).__name__} overrides predict, so how it acts is unknown. {CUSTOM_POLICY_REMEDY}")
