"""Compute the action distribution of an SB3 network."""

import copy
import math
import re
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import BernoulliDistribution, Distribution
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import get_device

from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import get_category_counts, get_subspaces, split_fields
from sb3_ope.policies.distributions import (
    ActionDistribution,
    Categorical,
    Gaussian,
    build_deterministic_distribution,
    build_discrete_distribution,
)
from sb3_ope.policies.hashing import Fingerprint, hash_values
from sb3_ope.policies.sb3.families import CUSTOM_POLICY_REMEDY, check_predict_method, get_policy_family

# Critics and target networks, which do not affect the action.
TRAINING_WEIGHTS = re.compile(r"critic|\w+_target\.|value_net\.|vf_features_extractor\.|mlp_extractor\.value_net\.")
# Settings that affect the action, and appear neither in the weights nor in a module's extra_repr().
_ACTING_SETTINGS = ("normalize_images", "squash_output", "use_sde", "use_expln", "clip_mean", "eps", "epsilon")
_LIBRARY_PACKAGES = ("torch", "stable_baselines3", "sb3_contrib")
_KNOWN_DISTRIBUTION_MODULES = ("stable_baselines3.common.distributions", "sb3_contrib.common.maskable.distributions")
# These bound the memory of one forward pass.
_MAX_CHUNK_ROWS = 8192
_MAX_CHUNK_VALUES = 2**22


def copy_network(model: Any) -> BasePolicy:
    """An uncompiled copy of the network of a live model or SB3 policy, which further training does not change."""
    network = _unwrap_compiled(model.policy if isinstance(model, BaseAlgorithm) else model)
    if not isinstance(network, BasePolicy):
        raise InputError(
            f"A {type(model).__name__} is not an SB3 model, an SB3 policy or a path. {CUSTOM_POLICY_REMEDY}"
        )
    get_policy_family(type(network), network.action_space)
    check_predict_method(model)
    substitutes: dict[int, Any] = {}  # deepcopy's memo
    for module in network.modules():
        for member in vars(module).values():
            for value in vars(member).values() if isinstance(member, Distribution) else [member]:
                # Tensors cached by the last training pass belong to its graph, and cannot be copied.
                is_cached = isinstance(value, torch.Tensor) and not value.is_leaf
                first = value[0] if isinstance(value, list) and value else value
                if is_cached or isinstance(first, torch.distributions.Distribution | torch.optim.Optimizer):
                    substitutes[id(value)] = value.detach() if is_cached else None
    for module in reversed(list(network.modules())):  # children before their parents
        if (original := _unwrap_compiled(module)) is not module:
            substitutes[id(module)] = copy.deepcopy(original, substitutes)
    return copy.deepcopy(network, substitutes)


def _unwrap_compiled(module: Any) -> Any:
    """The module that was passed to ``torch.compile``."""
    return getattr(module, "_modules", {}).get("_orig_mod", module)


def get_discrete_logits(distribution: Any) -> torch.Tensor:
    """[row_count, K], the concatenated log-probabilities of each dimension of a discrete SB3 distribution."""
    if isinstance(distribution, BernoulliDistribution):
        logits = distribution.distribution.logits
        return torch.nn.functional.logsigmoid(torch.stack([-logits, logits], dim=2)).flatten(1)
    parts = distribution.distributions if hasattr(distribution, "distributions") else distribution.distribution
    return torch.cat([part.logits for part in parts], dim=1) if isinstance(parts, list) else parts.logits


class PolicyNetwork:
    """Maps the inputs of ``module``, an SB3 policy that this object owns, to the distribution of its ``predict``.

    :param epsilon: the probability of a uniform discrete action, in the stochastic form of a Q-network.
    """

    def __init__(self, module: Any, *, deterministic: bool, epsilon: float) -> None:
        self.module, self.device = module, module.device
        self.family = get_policy_family(type(module), module.action_space)
        check_predict_method(module)
        if not all(weight.isfinite().all() for weight in module.parameters()):
            raise InputError(
                "The policy's weights contain NaN or infinity: training diverged. Use an earlier checkpoint."
            )
        module.set_training_mode(False)
        self._epsilon = 0.0 if deterministic else min(max(float(epsilon), 0.0), 1.0)
        self.is_sampling = not deterministic and self.family.sampler is not None
        self.uses_sde = self.is_sampling and bool(getattr(self._sampler, "use_sde", False))
        # The hidden state and the cell state of each LSTM layer.
        self.state_size = (
            2 * math.prod(module.lstm_hidden_state_shape) if "history" in self.family.required_inputs else 0
        )
        row_size = sum(math.prod(space.shape or ()) for space in get_subspaces(module.observation_space).values())
        self.chunk_rows = min(max(_MAX_CHUNK_VALUES // row_size, 1), _MAX_CHUNK_ROWS)
        if not deterministic and (
            module._predict.__module__ != self.family.module
            or (self.is_sampling and type(self._sampler.action_dist).__module__ not in _KNOWN_DISTRIBUTION_MODULES)
        ):
            raise InputError(
                f"{type(module).__name__} samples actions in its own way, so their probabilities are unknown. "
                "Use deterministic=True, or pass an object with an action_distribution(observations) method."
            )

    @property
    def _sampler(self) -> Any:
        return self.module.actor if self.family.sampler == "actor" else self.module

    def move_to_device(self, device: torch.device | str) -> "PolicyNetwork":
        """This network if it is on ``device``, otherwise a copy there."""
        device = torch.empty(0, device=get_device(device)).device  # resolves "cuda" to its index
        if device == self.device:
            return self
        moved = copy.copy(self)
        moved.module, moved.device = copy_network(self.module).to(device), device
        return moved

    def compute_fingerprint(self) -> Fingerprint:
        """Covers the spaces, the sampling mode, and the modules and weights that determine the action."""
        values: list[object] = [self.is_sampling, self._epsilon]
        for space in (self.module.action_space, *get_subspaces(self.module.observation_space).values()):
            bounds = (space.low, space.high) if isinstance(space, spaces.Box) else get_category_counts(space).tolist()
            values += [np.array(space.shape), *bounds]
        modules = {
            name: module for name, module in self.module.named_modules() if not TRAINING_WEIGHTS.match(f"{name}.")
        }
        for name, module in modules.items():
            owners = (module, getattr(module, "action_dist", None))
            settings = [getattr(owner, setting, None) or None for owner in owners for setting in _ACTING_SETTINGS]
            values += [name, type(module).__name__, module.extra_repr(), settings]
        for name, weight in self.module.state_dict().items():
            if not TRAINING_WEIGHTS.match(name):
                values += [name, weight.cpu().double().numpy()]
        # A custom class, a hook, or a method that was replaced on the instance.
        has_custom_code = any(
            type(module).__module__.partition(".")[0] not in _LIBRARY_PACKAGES
            or module._forward_hooks
            or module._forward_pre_hooks
            or any(callable(value) and hasattr(type(module), name) for name, value in vars(module).items())
            for module in modules.values()
        )
        return Fingerprint(hash_values(has_custom_code, *values), requires_replay=has_custom_code)

    def _to_tensors(self, inputs: np.ndarray) -> Any:
        if inputs.dtype.names:
            return {key: self._to_tensors(field) for key, field in split_fields(inputs).items()}
        return torch.from_numpy(inputs.copy()).to(self.device)  # a copy, since a network may modify its input

    @torch.inference_mode()
    def extract_features(self, inputs: np.ndarray) -> np.ndarray:
        # The actor's extractor is registered before that of any critic or target network.
        extractor = next(module for module in self.module.modules() if isinstance(module, BaseFeaturesExtractor))
        return BaseModel.extract_features(self.module, self._to_tensors(inputs), extractor).cpu().numpy()

    @torch.inference_mode()
    def compute_outputs(
        self, inputs: np.ndarray, masks: np.ndarray | None = None, state: np.ndarray | None = None
    ) -> np.ndarray:
        """For each input: the action, the probabilities of all discrete choices, or a Gaussian's mean and std.

        :param state: [episode_count, state_size], for a recurrent network. It is advanced in place past ``inputs``,
            which hold the same number of consecutive steps for each episode.
        """
        arguments = [self._to_tensors(inputs)]
        options = {} if masks is None else {"action_masks": np.array(masks)}
        if state is not None:
            layer_count = self.module.lstm_actor.num_layers
            lstm_state = torch.tensor(state, device=self.device).unflatten(1, (2, layer_count, -1))
            episode_starts = torch.zeros(len(inputs), device=self.device)
            arguments += [tuple(lstm_state.permute(1, 2, 0, 3).contiguous()), episode_starts]
        if not self.is_sampling:
            result = self.module._predict(*arguments, deterministic=True, **options)
        elif self.family.sampler == "policy":
            result = self.module.get_distribution(*arguments, **options)
        else:
            mean, log_std, extra_parameters = self._sampler.get_action_dist_params(*arguments)
            result = self._sampler.action_dist.proba_distribution(mean, log_std, **extra_parameters)
        if state is not None:
            result, next_state = result
            state[...] = torch.stack(next_state).permute(2, 0, 1, 3).flatten(1).cpu().numpy()
        if not self.is_sampling:
            return result.cpu().numpy()
        if not isinstance(self.module.action_space, spaces.Box):
            return get_discrete_logits(result).cpu().double().softmax(dim=1).numpy()
        return torch.stack([result.distribution.loc, result.distribution.scale], dim=1).cpu().numpy()

    def build_distribution(self, outputs: np.ndarray) -> ActionDistribution:
        """From the result of :meth:`compute_outputs`."""
        space, is_squashed = self.module.action_space, self.module.squash_output
        if self.is_sampling and isinstance(space, spaces.Box):
            return Gaussian(outputs[:, 0], outputs[:, 1], space.low, space.high, is_squashed)
        if self.is_sampling:
            return (
                Categorical(outputs)
                if isinstance(space, spaces.Discrete)
                else build_discrete_distribution(outputs, space)
            )
        if isinstance(space, spaces.Discrete):
            return Categorical.from_greedy_actions(outputs, int(space.n), self._epsilon)
        if isinstance(space, spaces.Box) and is_squashed:
            outputs = self.module.unscale_action(outputs.reshape(len(outputs), *space.shape))
        return build_deterministic_distribution(outputs, space)
