"""The distribution of one episode's return, with confidence intervals for its quantiles and tails."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from sb3_ope.common.errors import InputError
from sb3_ope.estimators.intervals import compute_standard_error

# The confidence band is computed at these cumulative probabilities, which are dense in both tails.
_BAND_LEVELS = np.unique(np.r_[np.geomspace(1e-4, 0.1, 60), np.linspace(0.1, 0.9, 41), 1 - np.geomspace(1e-4, 0.1, 60)])


class Statistic(float):
    """A number that also has a confidence interval, from ``low`` to ``high``. An end may be infinite."""

    low: float
    high: float

    def __new__(cls, value: float, low: float = -math.inf, high: float = math.inf) -> Self:
        statistic = super().__new__(cls, value)
        statistic.low, statistic.high = float(min(low, value)), float(max(high, value))
        return statistic

    @property
    def value(self) -> float:
        return float(self)


@dataclass(frozen=True, kw_only=True, eq=False)
class DistributionUncertainty:
    """How far the true distribution may be from the weighted sample.

    :param groups: [n], equal for returns that depend on each other.
    :param uncovered_share: probability mass that may lie anywhere in ``return_range``.
    :param movable_share: probability mass that may lie anywhere within the sample's own range.
    :param shift: the lowest and highest error that all returns may share.
    :param scale: the factor by which distances from the mean may be too small or too large.
    """

    confidence: float
    effective_sample_size: float
    groups: np.ndarray | None = None
    uncovered_share: float = 0.0
    movable_share: float = 0.0
    shift: tuple[float, float] = (0.0, 0.0)
    scale: float = 1.0
    return_range: tuple[float, float] = (-math.inf, math.inf)


class ReturnDistribution:
    """Logged returns with their importance weights, or simulated ones with equal weights.

    Each method returns a :class:`Statistic`: a float with ``.low`` and ``.high``. The intervals invert a pointwise
    Clopper-Pearson band on the distribution function, at the effective sample size (Korn and Graubard 1998).
    Without ``uncertainty`` they are unbounded.
    """

    def __init__(
        self, returns: ArrayLike, weights: ArrayLike | None = None, uncertainty: DistributionUncertainty | None = None
    ) -> None:
        returns = np.asarray(returns, dtype=np.float64)
        weights = np.ones(len(returns)) if weights is None else np.asarray(weights, dtype=np.float64)
        self._order = np.argsort(returns)
        self.returns, self.weights = returns[self._order], weights[self._order] / weights.sum()
        self.uncertainty = uncertainty

    def __repr__(self) -> str:
        quantiles = map(self.quantile, (0.05, 0.5, 0.95))
        return "ReturnDistribution(5%: {:.4g}, median: {:.4g}, 95%: {:.4g})".format(*quantiles)

    def quantile(self, level: float) -> Statistic:
        """The lowest return x with P(return <= x) >= level."""
        _check_level(level)
        return Statistic(*(_compute_quantile(*sample, level) for sample in self._samples))

    def cvar(self, level: float) -> Statistic:
        """The mean of the worst ``level`` share of returns: q - E[(q - return)+] / level, with q that quantile."""
        _check_level(level)
        return Statistic(*(self._compute_cvar(*sample, level) for sample in self._samples))

    def probability_below(self, threshold: float) -> Statistic:
        """P(return < threshold)."""
        probability = float(self.weights[self.returns < threshold].sum())
        if (uncertainty := self.uncertainty) is None:
            return Statistic(probability, 0, 1)
        low, high = (
            self._bound_probability(int(np.count_nonzero(self._move_returns(self.returns, -side) < threshold)), side)
            for side in (-1, 1)
        )
        lowest, highest = uncertainty.return_range
        return Statistic(probability, 1 if threshold > highest else low, 0 if threshold <= lowest else high)

    def to_dict(self) -> dict[str, Any]:
        statistics = {
            "quantiles": {f"{level:g}": self.quantile(level) for level in (0.05, 0.25, 0.5, 0.75, 0.95)},
            "cvar": {"0.05": self.cvar(0.05)},
        }
        intervals = {
            kind: {level: {"low": value.low, "high": value.high} for level, value in values.items()}
            for kind, values in statistics.items()
        }
        return statistics | {"intervals": intervals}

    @cached_property
    def _samples(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Sorted returns and weights: the estimate, then the lowest and the highest distribution within the band."""
        samples = [(self.returns, self.weights)]
        if self.uncertainty is None:
            return samples
        # The band steps at these counts of returns, each of which ends a run of equal returns.
        knots = np.append(self.returns[[0, -1]], _compute_quantile(self.returns, self.weights, _BAND_LEVELS))
        knots = np.unique(knots)
        lowest, highest = self.uncertainty.return_range
        below, through = (np.searchsorted(self.returns, knots, side).tolist() for side in ("left", "right"))
        upper = [
            self._bound_probability(0, 1, movable=False),
            *(self._bound_probability(count, 1) for count in below[1:]),
            1,
        ]
        lower = [
            *(self._bound_probability(count, -1) for count in through[:-1]),
            self._bound_probability(len(self.returns), -1, movable=False),
            1,
        ]
        for returns, levels in (
            (np.append(lowest, self._move_returns(knots, -1)), np.maximum.accumulate(upper)),
            (np.append(self._move_returns(knots, 1), highest), np.minimum.accumulate(lower[::-1])[::-1]),
        ):
            samples.append((returns, np.diff(levels, prepend=0)))
        return samples

    def _move_returns(self, returns: np.ndarray, side: int) -> np.ndarray:
        """The lowest (side -1) or highest (side 1) that each return may be, given the shared shift and scale error."""
        assert self.uncertainty is not None
        uncertainty, deviations = self.uncertainty, returns - self.weights @ self.returns
        factors = np.where(side * deviations > 0, uncertainty.scale, 1 / uncertainty.scale)
        return np.clip(returns + (factors - 1) * deviations + uncertainty.shift[side > 0], *uncertainty.return_range)

    def _bound_probability(self, count: int, side: int, *, movable: bool = True) -> float:
        """A lower (side -1) or upper (side 1) confidence limit on the mass of the ``count`` lowest returns."""
        assert self.uncertainty is not None
        uncertainty, probability = self.uncertainty, min(float(self._cumulative_weights[0, count]), 1.0)
        variance, size = self._compute_variance(count, probability), uncertainty.effective_sample_size
        if 1e-9 < probability < 1 - 1e-9 and 0 < variance < math.inf:
            size = min(size, probability * (1 - probability) / variance)
        # The upper limit is 1 minus the lower limit of the complement.
        successes = size * (probability if side < 0 else 1 - probability)
        limit = betaincinv(successes, size - successes + 1, (1 - uncertainty.confidence) / 2) if successes > 0 else 0
        limit = max(limit - uncertainty.uncovered_share - movable * uncertainty.movable_share, 0)
        return float(limit if side < 0 else 1 - limit)

    @cached_property
    def _cumulative_weights(self) -> np.ndarray:
        """[2, n + 1], the running sums of the weights and of their squares."""
        return np.pad(np.cumsum([self.weights, self.weights**2], axis=1), ((0, 0), (1, 0)))

    def _compute_variance(self, count: int, probability: float) -> float:
        """Of the mass of the ``count`` lowest returns: sum_g (sum_{i in g} w_i (1[i < count] - probability))^2."""
        assert self.uncertainty is not None
        if (groups := self.uncertainty.groups) is None:
            inside, total = self._cumulative_weights[1, [count, -1]]
            return float((1 - probability) ** 2 * inside + probability**2 * (total - inside))
        influences = len(self.weights) * self.weights * ((np.arange(len(self.weights)) < count) - probability)
        return compute_standard_error(influences, groups[self._order]) ** 2

    def _compute_cvar(self, returns: np.ndarray, weights: np.ndarray, level: float) -> float:
        quantile = _compute_quantile(returns, weights, level)
        if math.isinf(quantile):
            return quantile
        if returns[0] == -math.inf:
            # No range is known. As in an exponential tail, unobserved returns lie one mean excess below the lowest.
            tail = self.returns[: max(np.searchsorted(self.weights.cumsum(), level) + 1, 2)]
            returns = np.append(returns[1] - (tail[-1] - tail[:-1].mean()), returns[1:])
        return float(quantile - weights @ np.maximum(quantile - returns, 0) / level)


def _compute_quantile(sorted_returns: np.ndarray, weights: np.ndarray, level: Any) -> Any:
    indices = np.searchsorted(weights.cumsum(), np.multiply(level, 1 - 1e-12))  # the sums are rounded
    return sorted_returns[np.minimum(indices, len(weights) - 1)]


def _check_level(level: float) -> None:
    if not 0 < level <= 1:
        raise InputError(f"level is {level}. Pass a share above 0 and at most 1, such as 0.05 for the worst 5%.")
