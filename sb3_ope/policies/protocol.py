"""The documented ``Policy`` protocol, and the ``StatefulPolicy`` interface that the package uses internally."""

from dataclasses import dataclass, fields
from typing import Any, Literal, Protocol, Self, runtime_checkable

import numpy as np

from sb3_ope.common.errors import NotApplicableError
from sb3_ope.common.ragged import compute_offsets
from sb3_ope.common.spaces import flatten_batch
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.training_point import TrainingPoint
from sb3_ope.policies.distributions import ActionDistribution, concatenate_distributions
from sb3_ope.policies.hashing import Fingerprint, get_object_fingerprint

PolicyInput = Literal["history", "masks"]

_UNAVAILABLE_INPUT_MESSAGES = {
    "history": "The policy is recurrent or time-dependent: it acts on an episode's history, and this estimator "
    "supplies only single observations. Use estimator='auto', or a weighted estimator such as wdr.",
    "masks": "The policy needs action masks, and this call supplies only observations. "
    "Pass the policy to evaluate() with a dataset that has masks.",
}


@runtime_checkable
class Policy(Protocol):
    """Any object that maps a batch of raw observations to a distribution over actions.

    Optional members: ``name``; ``notes``, a tuple of warnings that results repeat; ``check_data(data)``, which raises
    ``InputError`` for a dataset from another env; and ``features(observations)``, by which FQE compares images.
    """

    def action_distribution(self, observations: np.ndarray) -> ActionDistribution:
        """A ``Categorical``, ``MultiCategorical``, ``Gaussian`` or ``Deterministic`` with one row per observation."""
        ...


@dataclass(frozen=True, kw_only=True)
class PolicyMetadata:
    """
    :param step: the SB3 model's ``num_timesteps``.
    :param deterministic: the argument of ``model.predict``; None if the policy is not an SB3 model.
    :param notes: warnings that every result for this policy repeats.
    :param training_points: identify the recorded episodes on which the policy was trained.
    :param required_inputs: what the policy acts on besides the observation.
    :param inexact_exploration: why the model explored with another distribution in training; None if it did not.
    :param normalized: the network receives observations through ``VecNormalize`` statistics.
    :param uses_sde: the policy samples with gSDE.
    """

    name: str | None = None
    step: int | None = None
    deterministic: bool | None = None
    notes: tuple[str, ...] = ()
    training_points: tuple[TrainingPoint, ...] = ()
    required_inputs: tuple[PolicyInput, ...] = ()
    inexact_exploration: str | None = None
    normalized: bool = False
    uses_sde: bool = False

    @classmethod
    def from_attributes(cls, policy: object) -> Self:
        """Read the attributes of these names that ``policy`` has. A method of the same name is not metadata."""
        values: dict[str, Any] = {field.name: getattr(policy, field.name, field.default) for field in fields(cls)}
        return cls(**{name: value for name, value in values.items() if not callable(value)})


class StatefulPolicy:
    """A policy that may depend on the episode's history and on action masks. ``adapt_policy`` returns one.

    The state is a float32 array, [row_count, state_size], that is zero at an episode's start. So ``state[is_active]``
    drops finished episodes, and ``state[is_start] = 0`` restarts them. A Markov policy has ``state_size == 0``.
    A subclass overrides :meth:`compute_distribution`, or only :meth:`action_distribution` if it is Markov.
    """

    @property
    def state_size(self) -> int:
        return 0

    @property
    def metadata(self) -> PolicyMetadata:
        return PolicyMetadata.from_attributes(self)

    def create_state(self, batch_size: int) -> np.ndarray:
        return np.zeros((batch_size, self.state_size), np.float32)

    def compute_distribution(
        self, observations: np.ndarray, state: np.ndarray, masks: np.ndarray | None = None
    ) -> tuple[ActionDistribution, np.ndarray]:
        """One step of parallel episodes: the action distribution and the next state. No argument is modified.

        :param masks: [row_count, K], laid out as ``Dataset.masks``. A policy that does not require them ignores them.
        """
        return self.action_distribution(observations), state

    def action_distribution(self, observations: np.ndarray) -> ActionDistribution:
        """The distribution of a policy that requires neither history nor masks."""
        self.reject_required_inputs("history", "masks")
        return self.compute_distribution(observations, self.create_state(len(observations)))[0]

    def compute_logged_distribution(self, data: Dataset, rows: np.ndarray) -> ActionDistribution:
        """The distribution at ``data.observations[rows]``, given the logged masks and each episode's history."""

        def compute_step(step_rows: np.ndarray, state: np.ndarray) -> tuple[ActionDistribution, np.ndarray]:
            masks = None if data.masks is None else data.masks[step_rows]
            return self.compute_distribution(data.observations[step_rows], state, masks)

        if not self.state_size:
            chunks = split_rows(data, rows) if data.is_streamed else [rows]
            return concatenate_distributions(
                [compute_step(chunk, self.create_state(len(chunk)))[0] for chunk in chunks]
            )
        check_episode_starts(data, rows)
        current_rows, remaining_steps = compute_offsets(data.lengths + 1), data.lengths
        state, visited_rows, distributions = self.create_state(len(current_rows)), [], []
        while len(current_rows):
            distribution, state = compute_step(current_rows, state)
            distributions.append(distribution)
            visited_rows.append(current_rows)
            is_active = remaining_steps > 0
            current_rows, remaining_steps = current_rows[is_active] + 1, remaining_steps[is_active] - 1
            state = state[is_active]
        return concatenate_distributions(distributions, np.argsort(np.concatenate(visited_rows))[rows])

    def reject_required_inputs(self, *unavailable_inputs: PolicyInput) -> None:
        """Raise ``NotApplicableError`` if the policy requires one of these inputs."""
        for name in self.metadata.required_inputs:
            if name in unavailable_inputs:
                raise NotApplicableError(_UNAVAILABLE_INPUT_MESSAGES[name])

    def pad_frame_stack(self, observations: np.ndarray, step: int) -> np.ndarray:
        """Simulated observations of ``step``, with exact zeros in stacked frames that precede the episode's start."""
        return observations

    def extract_features(self, observations: np.ndarray) -> np.ndarray:
        """[row_count, feature_count], the vectors by which FQE compares images."""
        return flatten_batch(observations)

    def bind_dataset(self, data: Dataset) -> Self:
        """Raise ``InputError`` if ``data`` is from another env. Return this policy, or a copy with notes on it."""
        return self

    def list_components(self) -> "list[StatefulPolicy]":
        """The policies that a mixture combines, recursively. Any other policy is its own only component."""
        return [self]

    def compute_fingerprint(self) -> Fingerprint:
        return get_object_fingerprint(self)


def split_rows(data: Dataset, rows: np.ndarray) -> list[np.ndarray]:
    """Chunks of ``rows`` whose observations fit in memory."""
    return np.split(rows, range(data.chunk_rows, len(rows), data.chunk_rows))


def check_episode_starts(data: Dataset, rows: np.ndarray) -> None:
    """Raise ``NotApplicableError`` unless the history before each of the observation ``rows`` is logged."""
    segment_indices = np.searchsorted(compute_offsets(data.lengths + 1), rows, side="right") - 1
    if not data.segments["has_start"][segment_indices].all():
        raise NotApplicableError(
            "The policy is recurrent or time-dependent, and the dataset lacks the first steps of some episodes, so "
            "its state there is unknown. Keep only whole episodes: data.take(np.flatnonzero(data.is_whole))."
        )
