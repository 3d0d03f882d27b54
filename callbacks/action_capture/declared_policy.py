"""Verify the actions that the user's loop chooses against the policy that the user declared."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ope.callbacks.action_capture.base import SDE_CAUSE, UnknownBehaviorError
from sb3_ope.callbacks.action_capture.behavior_columns import build_behavior_columns
from sb3_ope.callbacks.action_capture.frozen_policy import FrozenPolicy
from sb3_ope.callbacks.action_capture.mismatch import MismatchTest
from sb3_ope.callbacks.recording.step_buffer import StepBuffer
from sb3_ope.data.behavior import Behavior
from sb3_ope.policies.distributions import ActionDistribution, Deterministic
from sb3_ope.policies.mixture import MixturePolicy

# Heuristic: float32 outputs differ by about 1e-6 of their scale between batch sizes; exploration noise is far larger.
_ACTION_TOLERANCE = 1e-5
_REMEDY = "Pass RecordEpisodes the policy, deterministic=, epsilon= and vec_normalize= that the loop uses"
_UNDECLARED_MODE_NOTE = (
    "RecordEpisodes was not told whether the policy acts deterministically. It keeps probabilities only once the "
    "actions show sampling, and they support no guarantee. Pass deterministic=True or False, as given to predict()."
)


class ParameterSnapshot:
    """The weights and normalization statistics of the user's live objects, as opposed to their frozen copies.

    Values are compared, because fused optimizers and writes to ``.data`` do not change a tensor's version counter.
    """

    def __init__(self, policy: Any, vec_normalize: Any) -> None:
        sources = _list_sources(policy)
        modules = [source.policy if isinstance(source, BaseAlgorithm) else source for source in sources]
        self._weights = [
            (weight, weight.detach().clone())
            for module in modules
            if isinstance(module, torch.nn.Module)
            for weight in module.parameters()
        ]
        model_normalizers = [source.get_vec_normalize_env() for source in sources if isinstance(source, BaseAlgorithm)]
        normalizers = model_normalizers if vec_normalize is None else [vec_normalize]
        self._normalizers = [env for env in normalizers if isinstance(env, VecNormalize) and env.norm_obs]
        self._sample_counts = self._get_sample_counts()

    def describe_change(self) -> str | None:
        if not all(torch.equal(weight.data, copy.to(weight.device)) for weight, copy in self._weights):
            return "the model's weights changed. Record training with RecordCallback"
        if self._get_sample_counts() != self._sample_counts:
            return "the VecNormalize statistics changed. Set its training attribute to False"
        return None

    def _get_sample_counts(self) -> list[float]:
        statistics = (normalizer.obs_rms for normalizer in self._normalizers)
        return [rms.count for item in statistics for rms in (item.values() if isinstance(item, dict) else [item])]


def _list_sources(policy: Any) -> list[Any]:
    return _list_sources(policy.first) + _list_sources(policy.second) if isinstance(policy, MixturePolicy) else [policy]


class DeclarationVerifier:
    """Retracts the buffer's probabilities and fingerprint, for the whole recording, if the actions contradict them.

    The fingerprint needs every action to be the only one that the policy can take. A test cannot prove that sampled
    actions come from a distribution, and keeping just the episodes that agree would select them by their outcome.

    :param is_mode_declared: the user said whether ``predict`` is deterministic.
    """

    def __init__(
        self, policy: FrozenPolicy, snapshot: ParameterSnapshot, buffer: StepBuffer, is_mode_declared: bool
    ) -> None:
        self._policy, self._snapshot, self._buffer, self._is_mode_declared = policy, snapshot, buffer, is_mode_declared
        self._test = MismatchTest()
        if not policy.fingerprint:
            buffer.withheld.add("policy_fingerprint")
        if policy.metadata.uses_sde:
            self.reject_declaration(SDE_CAUSE)
        elif not is_mode_declared:
            buffer.add_note(_UNDECLARED_MODE_NOTE)
            buffer.has_unconfirmed_probabilities = True

    def reject_declaration(self, cause: str) -> None:
        withheld = self._buffer.withheld
        if "probabilities" not in withheld:
            self._buffer.withhold_probabilities(cause)
        elif "policy_fingerprint" not in withheld:
            self._buffer.add_note(f"The episodes do not count as the declared policy's own, because {cause}.")
        withheld.add("policy_fingerprint")

    def reject_if_stateful(self) -> None:
        if self._policy.policy.state_size:
            self.reject_declaration("a step was missed, so the recurrent policy's state is unknown")

    def verify_step(self, observation: Any, action: Any, mask: np.ndarray | None, is_start: bool) -> Behavior | None:
        """The step's behavior probabilities, or None if they are withheld."""
        buffer = self._buffer
        if buffer.withheld >= {"probabilities", "policy_fingerprint"}:
            return None
        distribution = self._policy.compute_distribution([observation], mask, [is_start])
        action = self._policy.conform_actions(action)
        if change := self._snapshot.describe_change():
            self.reject_declaration(change)
            return None
        if not isinstance(distribution, Deterministic):
            if not distribution.has_density or distribution.log_prob(action)[0] != 0:
                buffer.withheld.add("policy_fingerprint")
        elif not self._is_same_action(distribution.actions, action):
            self.reject_declaration(f"an action differs from the declared policy's. {_REMEDY}")
        return None if "probabilities" in buffer.withheld else self._test_action(distribution, action)

    def _is_same_action(self, expected: np.ndarray, action: np.ndarray) -> bool:
        space: Any = self._buffer.config.action_space
        # An unbounded dimension has no range to give the scale.
        scale = np.minimum(np.ravel(space.high / 2 - space.low / 2), 1 + np.abs(expected))
        return bool((np.abs(action.reshape(expected.shape) - expected) <= _ACTION_TOLERANCE * scale).all())

    def _test_action(self, distribution: ActionDistribution, action: np.ndarray) -> Behavior | None:
        try:
            behavior = build_behavior_columns(distribution, action)
        except UnknownBehaviorError as cause:
            self._buffer.withhold_probabilities(str(cause))
            return None
        if mismatch := self._test.find_mismatch(distribution, action, behavior.log_probs[0]):
            self.reject_declaration(f"{mismatch}. {_REMEDY}")
            return None
        if self._is_mode_declared:
            return behavior
        self._buffer.has_unconfirmed_probabilities = not self._test.has_sampled
        return replace(behavior, source="declared")
