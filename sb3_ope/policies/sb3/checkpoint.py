"""Rebuild the network of a saved model. Unlike SB3's ``load``, this runs no code from it and builds no algorithm."""

import io
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import get_subspaces
from sb3_ope.policies.sb3.families import ARS_FAMILY, get_policy_family
from sb3_ope.policies.sb3.network import TRAINING_WEIGHTS
from sb3_ope.sb3_files.legacy_weights import is_legacy_format, read_legacy_weights
from sb3_ope.sb3_files.metadata import CheckpointMetadata
from sb3_ope.sb3_files.model_zip import SavedAttributes, read_member
from sb3_ope.sb3_files.unpickle import ObjectStub, get_qualified_name

_SAFE_MODULES = re.compile(
    r"torch\.nn\.modules\.(activation|linear)"
    r"|stable_baselines3\.((common|dqn|sac|td3)\.policies|common\.torch_layers)"
    r"|sb3_contrib\.(qrdqn|tqc|crossq|ars|common\.maskable|common\.recurrent)\.policies"
)
# These affect only training, and may hold arbitrary objects.
TRAINING_SETTINGS = ("optimizer_class", "optimizer_kwargs", "device", "ortho_init")


def read_checkpoint(path: Path, *, trust: bool) -> tuple[BasePolicy, CheckpointMetadata]:
    """The network, on the CPU, and the rest of the model's state."""
    saved = SavedAttributes(path)
    try:
        weights = _read_weights(read_member(path, "policy.pth"))
        observation_space, action_space = (
            _read_space(saved, name, path) for name in ("observation_space", "action_space")
        )
        policy_class, settings = _read_constructor(saved, path, trust)
        network = build_network(policy_class, observation_space, action_space, settings, weights, trust=trust)
        return network, CheckpointMetadata.from_attributes(saved.get)
    except InputError:
        raise
    except Exception as error:  # torch and SB3's constructors raise many types on settings that they do not know
        raise InputError(
            f"The policy in {path} cannot be rebuilt ({type(error).__name__}: {error!s:.200}). If the file is intact, "
            "load it with the version of SB3 that saved it, and pass the model."
        ) from error


def build_network(
    policy_class: type,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    settings: dict[str, Any],
    weights: dict[str, torch.Tensor],
    *,
    trust: bool = False,
) -> BasePolicy:
    """Construct the policy and load ``weights``. Raises ``ValueError`` if they do not fit ``settings``."""
    family = get_policy_family(policy_class, action_space)
    required_weight_count = max(_count_minimum_weights(settings), _count_one_hot_units(observation_space, action_space))
    if not trust and required_weight_count > sum(weight.numel() for weight in weights.values()):
        raise ValueError("it claims a network larger than the weights that it holds")
    arguments: list[Any] = [observation_space, action_space]
    if family is not ARS_FAMILY:  # which has no optimizer
        arguments.append(lambda _: 0.0)
        if not trust:  # the first real optimizer costs seconds of imports
            settings = settings | {"optimizer_class": lambda *_, **__: None}
    with _preserve_random_state():
        network = policy_class(*arguments, **settings)
    _load_weights(network, weights)
    return network


def import_safe_class(qualified_name: str) -> type | None:
    """The network class of torch, SB3 or sb3-contrib with this name; None for any other name."""
    module_name, _, class_name = qualified_name.rpartition(".")
    if not _SAFE_MODULES.fullmatch(module_name):
        return None
    try:
        value = getattr(import_module(module_name), class_name, None)
    except ModuleNotFoundError as error:
        raise InputError(f"The checkpoint is from sb3-contrib ({class_name}). Run: pip install sb3-contrib") from error
    return value if isinstance(value, type) and issubclass(value, torch.nn.Module) else None


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def _read_weights(content: bytes) -> dict[str, torch.Tensor]:
    if is_legacy_format(content):
        return {name: torch.tensor(weight) for name, weight in read_legacy_weights(content).items()}
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def _read_space(saved: SavedAttributes, name: str, path: Path) -> spaces.Space:
    space = saved.get(name)
    if not isinstance(space, spaces.Space):
        raise InputError(
            f"The {name} of {path} has the unknown type {get_qualified_name(space)}. "
            "Load the model yourself, and pass it."
        )
    return space


def _read_constructor(saved: SavedAttributes, path: Path, trust: bool) -> tuple[type, dict[str, Any]]:
    """The policy class, and its keyword arguments as the installed SB3 takes them."""
    settings = dict(saved.get("policy_kwargs", trust=trust) or {})
    settings = {name: value for name, value in settings.items() if name not in TRAINING_SETTINGS}
    custom_names: set[str] = set()
    policy_class, settings = _resolve_stubs([saved.get("policy_class", trust=trust), settings], custom_names)
    if custom_names:
        raise InputError(
            f"{path} needs code of its own: {', '.join(sorted(custom_names))}. Loading that can run arbitrary code. "
            "If you trust the file, use load_policy(path, trust=True), or load the model yourself and pass it."
        )
    if settings.get("sde_net_arch", ()) is None:  # an unused option of early versions
        del settings["sde_net_arch"]
    if isinstance(layers := settings.get("net_arch"), list) and layers and isinstance(layers[0], dict):
        settings["net_arch"] = layers[0]  # the form before SB3 1.8
    if issubclass(policy_class, ActorCriticPolicy):
        settings["use_sde"] = bool(saved.get("use_sde"))
    return policy_class, settings


def _resolve_stubs(value: Any, custom_names: set[str]) -> Any:
    """Replace stubs by the safe classes that they name, and add the names of all other stubs to ``custom_names``."""
    if isinstance(value, dict):
        return {key: _resolve_stubs(item, custom_names) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_resolve_stubs(item, custom_names) for item in value)
    is_class_stub = isinstance(value, type) and issubclass(value, ObjectStub)
    if not is_class_stub and not isinstance(value, ObjectStub):
        return value
    safe_class = import_safe_class(get_qualified_name(value)) if is_class_stub else None
    if safe_class is None:
        custom_names.add(get_qualified_name(value))
    return safe_class


def _count_minimum_weights(value: Any) -> int:
    """A lower bound on the weights that these settings allocate. A list of integers holds layer widths."""
    if isinstance(value, dict):
        counts = [count for key, count in value.items() if str(key).startswith("n_") or str(key).endswith("_dim")]
        counts.append(value.get("lstm_hidden_size", 0) ** 2 * value.get("n_lstm_layers", 1))
        return max([*counts, *map(_count_minimum_weights, value.values())], default=0)
    if isinstance(value, list | tuple) and all(isinstance(width, int) for width in value):
        return sum(input_width * output_width for input_width, output_width in pairwise([1, *value]))
    if isinstance(value, list | tuple):
        return max(map(_count_minimum_weights, value))
    return 0


def _count_one_hot_units(*network_spaces: spaces.Space) -> int:
    """A lower bound on the weights that discrete spaces allocate, which is the size of the largest."""
    subspaces = [subspace for space in network_spaces for subspace in get_subspaces(space).values()]
    return max((spaces.flatdim(space) for space in subspaces if not isinstance(space, spaces.Box)), default=0)


def _load_weights(network: BasePolicy, weights: dict[str, torch.Tensor]) -> None:
    """Every weight that affects the action must match. Critics changed between SB3 versions, and are skipped."""
    weights = {name.replace("_orig_mod.", ""): weight for name, weight in weights.items()}  # torch.compile's prefix
    weights = {name: weight for name, weight in weights.items() if not TRAINING_WEIGHTS.match(name)}
    missing, unexpected = network.load_state_dict(weights, strict=False)
    # Before SB3 1.7 the shared features extractor was saved under one name only.
    missing = [name for name in missing if not TRAINING_WEIGHTS.match(name) and name.removeprefix("pi_") not in weights]
    if missing or unexpected:
        raise ValueError(f"its weights do not fit its settings: {(missing + unexpected)[0]}")
