"""Convert each accepted form of a policy to a ``StatefulPolicy``."""

import os
from dataclasses import replace
from typing import Any

from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.policies.custom import wrap_policy
from sb3_ope.policies.function import FunctionPolicy
from sb3_ope.policies.mixture import MixturePolicy
from sb3_ope.policies.protocol import Policy, StatefulPolicy
from sb3_ope.policies.sb3.policy import SB3Policy, load_policy


def adapt_policy(
    policy: Any,
    *,
    deterministic: bool = True,
    vec_normalize: Any = None,
    check_statistics: bool = True,
    trust: bool = False,
    device: Any = None,
    action_space: spaces.Space | None = None,
) -> StatefulPolicy:
    """Adapt an SB3 model, a checkpoint, a mixture, a ``Policy`` or a function from observations to actions.

    :param action_space: that of the dataset or env. A function requires it. :func:`load_policy` has the other options.
    """
    options: dict[str, Any] = {"deterministic": deterministic, "vec_normalize": vec_normalize, "trust": trust}
    options |= {"check_statistics": check_statistics, "device": device}
    if isinstance(policy, MixturePolicy):
        first, second = (
            adapt_policy(part, **options, action_space=action_space) for part in (policy.first, policy.second)
        )
        return replace(policy, first=first, second=second)
    if isinstance(policy, SB3Policy):
        return policy.move_to_device(device)
    if isinstance(policy, type):
        raise InputError(f"{policy.__name__} is a class, not a policy. Pass an instance of it.")
    if isinstance(policy, Policy):
        return wrap_policy(policy)
    if isinstance(policy, str | os.PathLike) or hasattr(policy, "predict") or hasattr(policy, "read"):
        return load_policy(policy, **options)
    if callable(policy) and action_space is not None:
        return FunctionPolicy(policy, action_space)
    raise InputError(
        f"A {type(policy).__name__} is not a policy. Pass an SB3 model, a checkpoint's path, TabularPolicy(probs), "
        "a function from observations to actions, or an object with an action_distribution(observations) method."
    )
