"""A plain function from observations to actions, as a deterministic policy."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import get_category_counts, split_fields
from sb3_ope.data.dataset import Dataset
from sb3_ope.policies.distributions import ActionDistribution, build_deterministic_distribution
from sb3_ope.policies.hashing import Fingerprint, get_object_fingerprint
from sb3_ope.policies.protocol import StatefulPolicy

# Two calls expose a function that deviates at random on 1% of the rows with probability 1 - 0.98^257 = 0.99.
_PROBE_ROW_COUNT = 257
_BATCH_TOLERANCE = 1e-4  # heuristic: a float32 matrix product rounds differently for each batch size, by about 1e-6


class FunctionPolicy(StatefulPolicy):
    """``function`` takes either a batch of observations or a single one. A probe determines which."""

    def __init__(self, function: Callable[[Any], Any], action_space: spaces.Space) -> None:
        self.source, self.action_space = function, action_space
        self._label = getattr(function, "__name__", type(function).__name__)
        self.name = None if self._label == "<lambda>" else self._label
        self._fingerprint = get_object_fingerprint(function)
        self._is_batched, self._probed_row_count = False, 0

    def __repr__(self) -> str:
        return f"FunctionPolicy({self._label})"

    def action_distribution(self, observations: np.ndarray) -> ActionDistribution:
        if self._probed_row_count < min(len(observations), 2):  # one row cannot show whether rows affect each other
            self._probe_function(observations)
        actions = self._compute_actions(observations, self._is_batched)
        is_valid = np.isfinite(actions)
        if not isinstance(self.action_space, spaces.Box):
            is_valid &= (actions == actions.round()) & (actions >= 0)
            is_valid &= actions < get_category_counts(self.action_space)
        if not is_valid.all():
            raise InputError(
                f"The function {self._label} returned the action {actions[~is_valid][0]:g}, which is not in "
                f"{self.action_space}. If the env's action space is another, pass action_space= with the dataset."
            )
        return build_deterministic_distribution(actions, self.action_space)

    def bind_dataset(self, data: Dataset) -> Self:
        rows = np.arange(min(_PROBE_ROW_COUNT, data.n_steps)) if data.is_streamed else data.rows
        self._probe_function(data.observations[_sample_evenly(rows, _PROBE_ROW_COUNT)])
        return self

    def compute_fingerprint(self) -> Fingerprint:
        return self._fingerprint

    def _compute_actions(self, observations: np.ndarray, is_batched: bool) -> np.ndarray:
        """[row_count, action_size]. Raises ``ValueError`` if the function returns another shape."""
        observations = observations.copy()  # the function may modify its argument
        if is_batched:
            actions = np.array(self.source(observations), np.float64)
        else:
            actions = np.array([np.array(self.source(observation), np.float64) for observation in observations])
        shape = (len(observations), int(np.prod(self.action_space.shape or ())))
        # A batched function that squeezes its result drops the batch axis of a single row.
        if actions.size != np.prod(shape) or (shape[0] > 1 and len(actions) != shape[0]):
            raise InputError(f"{self._label} returned shape {actions.shape}, not {shape}, for {shape[0]} observations")
        return actions.reshape(shape)

    def _probe_function(self, observations: np.ndarray) -> None:
        """Find the calling convention that gives one action per row, independent of other rows and earlier calls."""
        # If an axis of an observation had the batch's length, observation[0] could pass for a batch of actions.
        axis_sizes = {size for part in split_fields(observations).values() for size in part.shape[1:]}
        row_count = next(size for size in range(_PROBE_ROW_COUNT, 2**20) if size not in axis_sizes)
        batch = _sample_evenly(observations, row_count)
        failures = []
        for is_batched in (True, False):
            try:
                actions = self._compute_actions(batch, is_batched)
                is_repeatable = all(
                    np.allclose(
                        self._compute_actions(batch[rows], is_batched),
                        actions[rows],
                        rtol=_BATCH_TOLERANCE,
                        atol=_BATCH_TOLERANCE,
                        equal_nan=True,
                    )
                    for rows in (slice(None, None, -1), *(slice(row, row + 1) for row in range(0, row_count, 16)))
                )
            except Exception as error:  # the user's function can raise anything on the form that it does not take
                failures.append(f"{type(error).__name__}: {error!s:.150}")
                continue
            if is_repeatable:
                self._is_batched, self._probed_row_count = is_batched, len(observations)
                return
            failures.append("the same observation gave different actions")
        raise InputError(
            f"The function {self._label} is not a deterministic map from observations to actions of "
            f"{self.action_space}. Called with a batch: {failures[0]}. Called with each observation: {failures[1]}. "
            "For a stochastic policy, pass an object with an action_distribution(observations) method."
        )


def _sample_evenly(values: np.ndarray, count: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, count).astype(int)]
