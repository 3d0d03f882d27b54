"""Bounds from a policy's own episodes with the help of a model. A wrong model costs episodes, never validity."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from sb3_ope.estimators.bounds.betting import BettingMartingale, Martingale
from sb3_ope.estimators.bounds.combination import MixtureMartingale, SumMartingale
from sb3_ope.estimators.bounds.on_policy import FRACTIONS, PRIORS
from sb3_ope.safety.finite_sample.statistics import OnPolicyStatistic

# Heuristic: a wrong model then costs at most log(1 / 0.5) = 0.7 of log-wealth for its bets, and log(1 / 0.3) = 1.2 for
# its control variate, beside the log(1 / 0.05) = 3 to be earned.
_PREDICTED_PRIOR = 0.5
_CONTROLLED_PRIOR = 0.7
# Dropping the control variate only lowers the wealth, so this level trades power alone: 0.1% false alarms per check.
_MAX_START_SHIFT = 3.3  # standard errors


@dataclass(frozen=True, eq=False)
class StartControl:
    """The control variate ``width * u(s_0)``, where u in [0, 1] is the model's value of a start state.

    :param width: the range of the model's values, in widths of the outcome's range.
    :param levels: the distinct values of u in an independent sample of start states, with their ``counts``.
    """

    width: float
    levels: np.ndarray
    counts: np.ndarray

    def is_consistent_with(self, start_values: np.ndarray) -> bool:
        """Whether these values of u may have the same mean as the independent sample."""
        mean = np.average(self.levels, weights=self.counts)
        variance = np.average((self.levels - mean) ** 2, weights=self.counts)
        standard_error = np.sqrt(variance * (1 / len(start_values) + 1 / self.counts.sum()))
        return bool(abs(start_values.mean() - mean) <= _MAX_START_SHIFT * standard_error)


@dataclass(frozen=True, eq=False, kw_only=True)
class AssistedStatistic(OnPolicyStatistic):
    """With G the outcome, E[G] = (1 + width) E[y] + width E[u] - width, for y = (G + width (1 - u)) / (1 + width).

    The residual y varies little if the model is good. The independent start states bound E[u].

    :param predicted_fractions: the bets that the model recommends, for the lower and for the upper bound. 0 marks a
        plausible mean at which no bet pays.
    :param start_values: [n], u at each episode's start state.
    """

    predicted_fractions: tuple[np.ndarray, np.ndarray]
    control: StartControl | None
    start_values: np.ndarray

    def build_complement(self) -> Self:
        return replace(
            self,
            outcomes=1 - self.outcomes,
            predicted_fractions=self.predicted_fractions[::-1],
            control=self.control and replace(self.control, levels=1 - self.control.levels),
            start_values=1 - self.start_values,
        )

    @cached_property
    def martingale(self) -> Martingale:
        plain = self._add_predicted_bets(self.build_betting_martingale())
        if self.control is None:
            return plain
        if not self.control.is_consistent_with(self.start_values):
            return MixtureMartingale([plain], [1 - _CONTROLLED_PRIOR])
        width = self.control.width
        residuals = OnPolicyStatistic((self.outcomes + width * (1 - self.start_values)) / (1 + width), self.stream_ids)
        starts = BettingMartingale.from_fractions(self.control.levels, FRACTIONS, PRIORS, self.control.counts)
        controlled = SumMartingale(residuals.build_betting_martingale(), starts, (1 + width, width), width)
        return MixtureMartingale([plain, controlled], [1 - _CONTROLLED_PRIOR, _CONTROLLED_PRIOR])

    def _add_predicted_bets(self, martingale: BettingMartingale) -> BettingMartingale:
        predicted = self.predicted_fractions[0]
        if not len(fractions := predicted[predicted > 0]):
            return martingale
        priors = np.full(len(fractions), _PREDICTED_PRIOR / len(predicted))
        return martingale.from_fractions(
            self.scores,
            np.vstack([martingale.fractions, np.repeat(fractions[:, None], len(self.outcomes), axis=1)]),
            np.r_[martingale.priors * (1 - priors.sum()), priors],
        )
