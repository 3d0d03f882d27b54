"""Encode an SB3 policy, with its normalization statistics, as JSON and plain arrays."""

import inspect
import json
from typing import Any

import numpy as np
import torch

from sb3_ope.common.errors import InputError
from sb3_ope.data.training_point import TrainingPoint
from sb3_ope.policies.normalization.normalizer import Normalizer
from sb3_ope.policies.normalization.resolution import Normalization
from sb3_ope.policies.sb3.checkpoint import TRAINING_SETTINGS, build_network, import_safe_class
from sb3_ope.policies.sb3.families import ARS_FAMILY
from sb3_ope.policies.sb3.network import PolicyNetwork
from sb3_ope.policies.sb3.policy import SB3Policy
from sb3_ope.sb3_files.metadata import CheckpointMetadata
from sb3_ope.sb3_files.unpickle import get_qualified_name
from sb3_ope.storage.header_json import decode_space, encode_space

_EXCLUDED_PARAMETERS = ("observation_space", "action_space", "lr_schedule", *TRAINING_SETTINGS)


def encode_network(policy: SB3Policy, arrays: dict[str, np.ndarray], key: str) -> dict[str, Any]:
    """The JSON description. The weights and statistics are added to ``arrays``, under names that start with ``key``."""
    module, normalizer = policy.network.module, policy.normalization.normalizer
    arrays |= {f"{key}/weights/{name}": weight.cpu().numpy() for name, weight in module.state_dict().items()}
    if normalizer:
        arrays |= {f"{key}/moments/{name}": np.array(moments) for name, moments in normalizer.moments.items()}
    return {
        "name": policy.name,
        "deterministic": policy.deterministic,
        "constructor": json.dumps([type(module), _get_settings(policy.network)], default=_encode_value),
        "observation_space": encode_space(policy.observation_space),
        "action_space": encode_space(policy.action_space),
        "step": policy.step,
        "training_points": policy.training_points,
        "epsilon": policy.model_metadata.exploration_rate,
        "clip": normalizer and normalizer.clip,
    }


def decode_network(stored: dict[str, Any], arrays: dict[str, np.ndarray], key: str) -> SB3Policy:
    """The inverse of :func:`encode_network`. Raises ``ValueError`` on a description that names unsafe classes."""

    def select_arrays(prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    policy_class, settings = json.loads(stored["constructor"], object_hook=_decode_class)
    module = build_network(
        policy_class,
        decode_space(stored["observation_space"]),
        decode_space(stored["action_space"]),
        settings,
        {name: torch.tensor(array) for name, array in select_arrays(f"{key}/weights/").items()},
    )
    network = PolicyNetwork(module, deterministic=stored["deterministic"], epsilon=stored["epsilon"] or 0.0)
    metadata = CheckpointMetadata(
        step=stored["step"],
        training_points=tuple(TrainingPoint(*point) for point in stored["training_points"]),
        exploration_rate=stored["epsilon"],
    )
    moments = {name: (mean, std) for name, (mean, std) in select_arrays(f"{key}/moments/").items()}
    normalization = Normalization(Normalizer(moments, stored["clip"]) if moments else None)
    return SB3Policy(stored["name"], stored["deterministic"], network, metadata, normalization)


def _get_settings(network: PolicyNetwork) -> dict[str, Any]:
    """The constructor's keyword arguments, including those that ``_get_constructor_parameters`` omits."""
    module = network.module
    settings = module._get_constructor_parameters()
    if hasattr(module, "share_features_extractor"):
        settings["share_features_extractor"] = module.share_features_extractor
    if network.family is ARS_FAMILY:
        settings |= {"with_bias": module.action_net[0].bias is not None, "squash_output": module.squash_output}
        settings = {name: settings[name] for name in inspect.signature(type(module)).parameters if name in settings}
    return {name: value for name, value in settings.items() if name not in _EXCLUDED_PARAMETERS}


def _encode_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, type) or import_safe_class(get_qualified_name(value)) is not value:
        raise InputError(f"The policy needs code of its own, {value!r:.80}, which only pickle could save.")
    return {"class": get_qualified_name(value)}


def _decode_class(stored: dict[str, Any]) -> Any:
    if stored.keys() != {"class"}:
        return stored
    if (safe_class := import_safe_class(stored["class"])) is None:
        raise ValueError(f"it names {stored['class']}, which is not a network of torch or SB3")
    return safe_class
