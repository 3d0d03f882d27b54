"""Martingales that combine others: for a sum of two independent samples' means, and as a mixture."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sb3_ope.estimators.bounds.betting import MEAN_TOLERANCE, BettingMartingale, Martingale

# Heuristic: a very large second sample then costs log(1 / 0.3) = 1.2 of log-wealth at most, and two samples of equal
# size log(1 / 0.7) = 0.36.
NO_BET_PRIOR = 0.3
_SPLIT_TOLERANCE = 1e-7  # the log-wealth is flat at its minimum, so its error is of the order of the square


@dataclass(frozen=True, eq=False)
class SumMartingale(Martingale):
    """For m = a m_1 + b m_2 - offset, where m_1 and m_2 in [0, 1] are the means of two independent samples.

        K(m) = min K_1(m_1) (q + (1 - q) K_2(m_2)), over all m_1 and m_2 that give m

    At the true means the product is a supermartingale, in whichever order the samples grow, so delta is not split.
    Both factors are log-convex, so the minimum is unique.

    :param scales: a and b.
    """

    first: BettingMartingale
    second: BettingMartingale
    scales: tuple[float, float] = (1.0, 1.0)
    offset: float = 0.0

    def compute_log_wealth(self, mean: float) -> float:
        from scipy.optimize import minimize_scalar  # slow to import

        low, high = self._get_second_mean_range(mean)
        result = minimize_scalar(
            self._compute_log_product,
            bounds=(low, high),
            args=(mean,),
            method="bounded",
            options={"xatol": _SPLIT_TOLERANCE},
        )
        return min(float(result.fun), self._compute_log_product(low, mean), self._compute_log_product(high, mean))

    def rejects_mean(self, mean: float, delta: float) -> bool:
        # The product at any split is an upper bound, which settles most calls without the minimization.
        second_mean = np.clip(
            np.average(self.second.scores[0], weights=self.second.exponents), *self._get_second_mean_range(mean)
        )
        return self._compute_log_product(second_mean, mean) > -np.log(delta) and super().rejects_mean(mean, delta)

    def _get_second_mean_range(self, mean: float) -> np.ndarray:
        return np.clip((mean + self.offset - np.array([self.scales[0], 0])) / self.scales[1], 0, 1)

    def _compute_log_product(self, second_mean: float, mean: float) -> float:
        first_mean = (mean + self.offset - self.scales[1] * second_mean) / self.scales[0]
        first = self.first.compute_log_wealth(max(first_mean, MEAN_TOLERANCE))
        second = self.second.compute_log_wealth(max(second_mean, MEAN_TOLERANCE))
        return first + float(np.logaddexp(np.log(NO_BET_PRIOR), np.log1p(-NO_BET_PRIOR) + second))


@dataclass(frozen=True, eq=False)
class MixtureMartingale(Martingale):
    """sum_j priors[j] K_j(m), for martingales on the same episodes. The priors sum to at most 1."""

    components: Sequence[Martingale]
    priors: Sequence[float]

    def compute_log_wealth(self, mean: float) -> float:
        log_wealths = [component.compute_log_wealth(mean) for component in self.components]
        return float(np.logaddexp.reduce(np.log(self.priors) + log_wealths))

    def rejects_mean(self, mean: float, delta: float) -> bool:
        # A weighted mean is at most its largest term.
        is_possible = any(component.rejects_mean(mean, delta) for component in self.components)
        return is_possible and super().rejects_mean(mean, delta)
