"""The behavior policy's action probabilities in a dataset."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Literal, Self

import numpy as np

ProbabilitySource = Literal["exact", "declared", "fitted"]


@dataclass(frozen=True, eq=False)
class Behavior:
    """The behavior policy at each of a dataset's N steps.

    :param log_probs: [N], the log-probability of the executed action. For a Box it is a density in the env's units,
        except in a dimension that lies on a bound, where it is the mass clipped onto that bound.
        NaN marks a step for which no exact value exists.
    :param source: ``"exact"`` if logged as the action was taken; ``"declared"`` if computed afterwards from a policy
        that the user named; ``"fitted"`` if estimated from the dataset.
    :param probs: [N, A], every discrete action's probability. For MultiDiscrete and MultiBinary actions, those of
        each dimension's choices, side by side.
    :param mean: [N, D], the Gaussian's mean, before clipping or tanh. NaN marks a uniform draw.
    :param std: [N, D], likewise.
    :param latents: [N, D], the sample before tanh, which float32 actions lose. NaN where nothing was squashed.
    """

    log_probs: np.ndarray
    source: ProbabilitySource = "exact"
    probs: np.ndarray | None = None
    mean: np.ndarray | None = None
    std: np.ndarray | None = None
    latents: np.ndarray | None = None

    def get_columns(self) -> dict[str, np.ndarray]:
        """The arrays that are present, by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

    def __getitem__(self, steps: np.ndarray | slice) -> Self:
        return self.map_columns(lambda column: column[steps])

    def map_columns(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return replace(self, **{name: function(column) for name, column in self.get_columns().items()})  # type: ignore[arg-type]
