"""The base class and helpers for capturing actions in ``learn()``.

``capture_step`` runs right after the env's step and before any callback's ``on_step``. At that moment the weights, the
model's last observation and the policy's cached distribution are still those that acted.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_ope.callbacks.action_capture.base import ActionCapture, UnknownBehaviorError
from sb3_ope.data.behavior import Behavior
from sb3_ope.policies.distributions import Gaussian

# float32 resolves 1.2e-7 of the mean, so below this relative std a sample takes under 100 values per std: no density.
_MIN_RELATIVE_STD = 1e-5
# Heuristic: SB3 computes in float32, whose error is far smaller; another forward pass differs by far more.
_AGREEMENT_TOLERANCE = 1e-3
FOREIGN_ACTIONS_CAUSE = (
    "the actions taken were not drawn from the policy's distribution: something else uses or overrides it"
)


class TrainingCapture(ActionCapture):
    """The actions of any algorithm, without probabilities.

    An env may modify the array that it receives, so Box actions are recomputed from those that the algorithm stores.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._space = model, model.action_space
        self._is_on_policy = isinstance(model, OnPolicyAlgorithm)
        on_policy_key = "clipped_actions" if model.policy.squash_output else "actions"
        self.action_key = on_policy_key if self._is_on_policy else "buffer_actions"

    def capture_step(self, step: dict[str, Any]) -> Any:
        """What ``build_behavior`` will need of this step, given the locals of ``collect_rollouts``."""
        return None

    def compute_executed_actions(self, buffered_actions: np.ndarray) -> np.ndarray:
        if not isinstance(self._space, spaces.Box):
            return buffered_actions
        actions, low, high = buffered_actions, self._space.low, self._space.high
        if not self._is_on_policy:  # rounding can leave an action at the top of its range beside the bound
            actions = np.where(buffered_actions == 1, high, self._model.policy.unscale_action(buffered_actions))
        return np.clip(actions, low, high)

    def _is_warming_up(self, step: dict[str, Any]) -> bool:
        return self._model.num_timesteps - self._model.n_envs < step["learning_starts"]

    def _build_gaussian(self, mean: np.ndarray, std: np.ndarray, squashed: bool = False) -> Gaussian:
        if not (std > 0).all():
            raise UnknownBehaviorError("the policy's standard deviation is zero or NaN")
        return Gaussian(mean, std, self._space.low, self._space.high, squashed)


def unwrap_compiled(module: Any) -> Any:
    """The module that ``torch.compile`` wrapped, or ``module`` itself."""
    return getattr(module, "_orig_mod", module)


def get_policy_input(model: Any) -> Any:
    """What the policy acts on next; during ``capture_step``, what it has just acted on."""
    return model._last_obs


def copy_to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Thousands of retained tensors would trigger full garbage collections; arrays do not."""
    return (tensor if tensor.is_cpu else tensor.cpu()).numpy().copy()


def concatenate_captures(captures: list[Any]) -> list[np.ndarray]:
    return [np.concatenate(arrays, dtype=np.float64) for arrays in zip(*captures, strict=True)]


def check_agreement(actual: np.ndarray, expected: np.ndarray, tolerance: float = _AGREEMENT_TOLERANCE) -> None:
    if not np.allclose(actual, expected, rtol=tolerance, atol=tolerance):
        raise UnknownBehaviorError(FOREIGN_ACTIONS_CAUSE)


def mask_degenerate_steps(behavior: Behavior) -> Behavior:
    """Set the log-probability to NaN where the standard deviation is too small for a density."""
    assert behavior.mean is not None and behavior.std is not None
    behavior.log_probs[(behavior.std < _MIN_RELATIVE_STD * np.abs(behavior.mean).clip(min=1)).any(axis=1)] = np.nan
    return behavior
