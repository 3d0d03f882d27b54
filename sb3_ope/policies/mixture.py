"""A mixture of two policies."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.data.dataset import Dataset
from sb3_ope.policies.custom import wrap_policy
from sb3_ope.policies.distributions import ActionDistribution, Categorical, Mixture
from sb3_ope.policies.hashing import Fingerprint, hash_values
from sb3_ope.policies.protocol import PolicyMetadata, StatefulPolicy


@dataclass(frozen=True, eq=False)
class MixturePolicy(StatefulPolicy):
    """At every step, follows ``second`` with probability ``weight`` and ``first`` otherwise.

    Each component is anything that ``evaluate`` takes; ``deterministic`` applies to those that are SB3 models.
    """

    first: Any
    second: Any
    weight: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.weight <= 1:
            raise InputError(f"The mixture's weight is {self.weight}. Give the second policy's share, from 0 to 1.")

    def __repr__(self) -> str:
        return f"MixturePolicy(weight={self.weight:g})"

    @cached_property
    def _components(self) -> tuple[StatefulPolicy, StatefulPolicy]:
        return wrap_policy(self.first), wrap_policy(self.second)

    @property
    def state_size(self) -> int:
        return sum(component.state_size for component in self._components)

    @property
    def metadata(self) -> PolicyMetadata:
        first, second = (component.metadata for component in self._components)
        return PolicyMetadata(
            notes=tuple(
                f"The mixture's {position} policy{f' ({metadata.name})' if metadata.name else ''}: {note}"
                for position, metadata in (("first", first), ("second", second))
                for note in metadata.notes
            ),
            training_points=first.training_points + second.training_points,
            required_inputs=first.required_inputs + second.required_inputs,
            inexact_exploration=first.inexact_exploration or second.inexact_exploration,
            normalized=first.normalized or second.normalized,
            uses_sde=first.uses_sde or second.uses_sde,
        )

    def compute_distribution(
        self, observations: np.ndarray, state: np.ndarray, masks: np.ndarray | None = None
    ) -> tuple[ActionDistribution, np.ndarray]:
        first, second = self._components
        first_distribution, first_state = first.compute_distribution(observations, state[:, : first.state_size], masks)
        second_distribution, second_state = second.compute_distribution(
            observations, state[:, first.state_size :], masks
        )
        return self._mix(first_distribution, second_distribution), np.hstack([first_state, second_state])

    def compute_logged_distribution(self, data: Dataset, rows: np.ndarray) -> ActionDistribution:
        return self._mix(*(component.compute_logged_distribution(data, rows) for component in self._components))

    def pad_frame_stack(self, observations: np.ndarray, step: int) -> np.ndarray:
        first, second = self._components
        return second.pad_frame_stack(first.pad_frame_stack(observations, step), step)

    def bind_dataset(self, data: Dataset) -> Self:
        first, second = (component.bind_dataset(data) for component in self._components)
        return replace(self, first=first, second=second)

    def list_components(self) -> list[StatefulPolicy]:
        return [leaf for component in self._components for leaf in component.list_components()]

    def compute_fingerprint(self) -> Fingerprint:
        first, second = (component.compute_fingerprint() for component in self._components)
        if self.weight in (0, 1):
            return second if self.weight else first
        value = first.value and second.value and hash_values("mixture", first.value, second.value, float(self.weight))
        return Fingerprint(value, first.requires_replay or second.requires_replay)

    def _mix(self, first: ActionDistribution, second: ActionDistribution) -> ActionDistribution:
        if self.weight in (0, 1):
            return second if self.weight else first
        if not isinstance(first, Categorical) and not isinstance(second, Categorical):
            return Mixture(first, second, self.weight)
        if (
            isinstance(first, Categorical)
            and isinstance(second, Categorical)
            and first.probs.shape == second.probs.shape
        ):
            return Categorical((1 - self.weight) * first.probs + self.weight * second.probs)
        raise InputError("The mixture's two policies have different action spaces. Mix policies of the same env.")
