"""The result of a failed assumption check."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

# The level of one test. About five tests apply to a dataset; repeated at ten sizes as it grows, they raise a false
# alarm with probability 5 * 10 * 2e-4 = 1% by the union bound. benchmarks/assumption_checks.py measures the rate.
SIGNIFICANCE_LEVEL = 2e-4


class ViolationKind(Enum):
    """Which assumption the dataset contradicts."""

    DUPLICATED_EPISODES = auto()
    REPEATED_SEEDS = auto()  # episodes share the env's random numbers
    REPLAYED_ACTIONS = auto()  # recordings share the behavior policy's random numbers
    DRIFT = auto()
    CONFOUNDING = auto()
    WRONG_PROBABILITIES = auto()


@dataclass(frozen=True, eq=False)
class Violation:
    """An assumption of the estimators that the dataset contradicts.

    :param message: the cause and the remedy, as sentences for the user.
    :param invalidates_weights: importance-weighted estimates and bounds from the whole dataset are invalid.
    :param invalidates_models: estimates from a model fitted to the whole dataset are invalid.
    :param usable_segments: ascending indices of the segments that are free of this violation; None if no subset is.
        For ``DRIFT`` they are the recent segments, which describe the env's last state but do not predict its next.
    """

    kind: ViolationKind
    message: str
    invalidates_weights: bool = True
    invalidates_models: bool = True
    usable_segments: np.ndarray | None = None
