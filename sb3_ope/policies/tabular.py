"""A policy given as a table of action probabilities."""

from typing import Self

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_ope.common.errors import InputError
from sb3_ope.data.dataset import Dataset
from sb3_ope.policies.distributions import Categorical, check_probability_rows
from sb3_ope.policies.hashing import Fingerprint, hash_values
from sb3_ope.policies.protocol import PolicyInput, StatefulPolicy


class TabularPolicy(StatefulPolicy):
    """Takes action a in state s with probability ``probs[s, a]``, regardless of ``deterministic``.

    A time-dependent policy has one table for each step, ``probs[t, s, a]``. Later steps use the last table.
    """

    def __init__(self, probs: ArrayLike) -> None:
        probs = np.asarray(probs, np.float64)
        rows = probs.reshape(-1, probs.shape[-1]) if probs.ndim == 3 and probs.size else probs
        self.probs = check_probability_rows(rows, "The policy's probabilities").reshape(probs.shape)

    def __repr__(self) -> str:
        steps = f"{len(self.probs)} steps, " if self.state_size else ""
        return "TabularPolicy({}{} states, {} actions)".format(steps, *self.probs.shape[-2:])

    @property
    def state_size(self) -> int:
        """The state of a time-dependent policy is the step index."""
        return self.probs.ndim - 2

    @property
    def required_inputs(self) -> tuple[PolicyInput, ...]:
        return ("history",) if self.state_size else ()

    def action_distribution(self, observations: np.ndarray) -> Categorical:
        if self.state_size:
            self.reject_required_inputs("history")
        return Categorical(self.probs[observations])

    def compute_distribution(
        self, observations: np.ndarray, state: np.ndarray, masks: np.ndarray | None = None
    ) -> tuple[Categorical, np.ndarray]:
        if not self.state_size:
            return self.action_distribution(observations), state
        steps = np.minimum(state[:, 0].astype(np.int64), len(self.probs) - 1)
        return Categorical(self.probs[steps, observations]), state + 1

    def bind_dataset(self, data: Dataset) -> Self:
        def is_compatible(size: int, space: spaces.Space, values: np.ndarray) -> bool:
            # An inferred space includes states that only end episodes, in which no policy acts.
            return isinstance(space, spaces.Discrete) and bool(
                size > values.max() if data.spaces_inferred else size == space.n
            )

        state_count, action_count = self.probs.shape[-2:]
        if not (
            isinstance(data.observation_space, spaces.Discrete)
            and is_compatible(state_count, data.observation_space, data.observations[data.rows])
            and is_compatible(action_count, data.action_space, data.actions)
        ):
            raise InputError(
                f"{self!r} does not match the dataset's observation space {data.observation_space} and action space "
                f"{data.action_space}. Give the table one row for each state and one column for each action."
            )
        return self

    def compute_fingerprint(self) -> Fingerprint:
        if type(self) is not TabularPolicy:  # a subclass may override how it acts
            return super().compute_fingerprint()
        # float32 discards the last bits, which change each time that the rows are normalized.
        return Fingerprint(hash_values("table", self.probs.astype(np.float32)), requires_replay=False)
