"""How an estimate's variance compares with the Cramer-Rao bound."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class EstimateEfficiency:
    """Variances of the estimate itself, not per episode. All are plug-in values from the MDP fitted to the dataset.

    :param variance: the squared standard error. For a model estimator, the one that its interval implies.
    :param bound: the stationary bound: the least variance of any estimator that assumes only Markov observations.
    :param intrinsic: the part of ``variance`` that the env's randomness causes in an estimator of this kind. For
        importance weights it is DR's variance with the true Q, and for a model it is ``bound``.
    :param q_error: the part that a better Q-hat would remove. IS counts as DR with a Q-hat of 0. It is 0 for a model,
        where the rest of ``variance`` allows for rare outcomes and for errors of the model.
    """

    variance: float
    bound: float
    intrinsic: float
    q_error: float

    @property
    def ratio(self) -> float:
        """How many times as many episodes this estimator needs as one that attains the bound."""
        return self.variance / self.bound if self.bound else math.inf

    def __repr__(self) -> str:
        return (
            f"The variance is {self.ratio:.3g} times the Cramer-Rao bound: {self.intrinsic / self.variance:.0%} of it "
            f"is intrinsic" + (f", and {self.q_error / self.variance:.0%} comes from Q-hat." if self.q_error else ".")
        )
