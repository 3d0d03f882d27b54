"""Nonnegative scores whose mean is at most the quantity to be bounded, with outcomes scaled to [0, 1]."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from sb3_ope.estimators.bounds.betting import MAX_FRACTION, BettingMartingale, Martingale
from sb3_ope.estimators.bounds.combination import SumMartingale
from sb3_ope.estimators.bounds.fixed_sample import (
    compute_bernstein_penalty,
    compute_clipped_lower_bound,
    compute_hoeffding_penalty,
)
from sb3_ope.estimators.bounds.on_policy import FRACTIONS, PRIORS, compute_fraction_scales
from sb3_ope.safety.config import SafetyCheckConfig
from sb3_ope.safety.criteria import Criterion, Interval


class BoundStatistic(ABC):
    """Bounds a quantity in [0, ``maximum``] from below: a policy's mean outcome, or 1 plus its lead."""

    @property
    def maximum(self) -> int:
        return 1

    @abstractmethod
    def build_complement(self) -> Self:
        """The statistic of ``maximum`` minus the quantity, which gives the upper bound."""

    @abstractmethod
    def compute_lower_bound(self, delta: float, config: SafetyCheckConfig) -> float: ...

    @abstractmethod
    def rejects_mean(self, mean: float, delta: float) -> bool:
        """Whether the betting bound is above ``mean``. It is much faster than computing the bound."""

    def compute_interval(self, criterion: Criterion, deltas: Interval, config: SafetyCheckConfig) -> Interval:
        """The lower and the upper bound in the units of the criterion's outcome."""
        low, high = criterion.outcome_range
        minimum = low if self.maximum == 1 else low - high
        lower = self.compute_lower_bound(deltas[0], config)
        upper = self.maximum - self.build_complement().compute_lower_bound(deltas[1], config)
        return minimum + (high - low) * lower, minimum + (high - low) * upper


class OneSampleStatistic(BoundStatistic):
    """One score for each episode of one sample."""

    @property
    @abstractmethod
    def scores(self) -> np.ndarray: ...

    @abstractmethod
    def build_betting_martingale(self) -> BettingMartingale: ...

    @cached_property
    def martingale(self) -> Martingale:
        return self.build_betting_martingale()

    def get_default_clip(self) -> float | None:
        return None

    def compute_lower_bound(self, delta: float, config: SafetyCheckConfig) -> float:
        if config.method == "betting":
            return self.martingale.compute_lower_bound(delta, self.maximum)
        penalty = compute_hoeffding_penalty if config.method == "hoeffding" else compute_bernstein_penalty
        clip = config.clip or self.get_default_clip()
        return min(compute_clipped_lower_bound(self.scores, delta, penalty, clip), self.maximum)

    def rejects_mean(self, mean: float, delta: float) -> bool:
        return self.martingale.rejects_mean(mean, delta)


@dataclass(frozen=True, eq=False)
class OnPolicyStatistic(OneSampleStatistic):
    """A policy's own n episodes, oldest first. Each has the weight 1, whatever the action space.

    :param outcomes: [n], in [0, 1]. NaN marks an incomplete episode, which scores 0 in both directions.
    :param stream_ids: [n], equal for the episodes that one env ran in sequence.
    """

    outcomes: np.ndarray
    stream_ids: np.ndarray
    exponents: np.ndarray | None = None
    cluster_ids: np.ndarray | None = None

    @property
    def scores(self) -> np.ndarray:
        return np.nan_to_num(self.outcomes)

    def get_default_clip(self) -> float:
        return 1.0

    def build_complement(self) -> Self:
        return replace(self, outcomes=1 - self.outcomes)

    def build_betting_martingale(self) -> BettingMartingale:
        fractions = FRACTIONS
        if self.cluster_ids is None:
            fractions = np.minimum(FRACTIONS * compute_fraction_scales(self.outcomes, self.stream_ids), MAX_FRACTION)
        martingale = BettingMartingale.from_fractions(self.scores, fractions, PRIORS, self.exponents)
        return martingale.merge_clusters(self.cluster_ids)


@dataclass(frozen=True, eq=False)
class TwoSampleStatistic(BoundStatistic):
    """The sum of two samples' quantities: a policy's mean outcome, and 1 minus the baseline's.

    :param is_independent: if the samples may depend on each other, each is bounded with half of delta.
    """

    first: OneSampleStatistic
    second: OneSampleStatistic
    is_independent: bool

    @property
    def maximum(self) -> int:
        return 2

    @cached_property
    def martingale(self) -> Martingale:
        return SumMartingale(self.first.build_betting_martingale(), self.second.build_betting_martingale())

    def build_complement(self) -> Self:
        return replace(self, first=self.first.build_complement(), second=self.second.build_complement())

    def compute_lower_bound(self, delta: float, config: SafetyCheckConfig) -> float:
        if self.is_independent and config.method == "betting":
            return self.martingale.compute_lower_bound(delta, self.maximum)
        return sum(sample.compute_lower_bound(delta / 2, config) for sample in (self.first, self.second))

    def rejects_mean(self, mean: float, delta: float) -> bool:
        if self.is_independent:
            return self.martingale.rejects_mean(mean, delta)
        return sum(sample.martingale.compute_lower_bound(delta / 2) for sample in (self.first, self.second)) > mean
