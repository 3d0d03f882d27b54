"""Lower confidence bounds on a mean, for a fixed number of independent scores."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from sb3_ope.common.errors import InputError
from sb3_ope.estimators.intervals import compute_standard_error

_PILOT_SHARE = 0.05  # heuristic: enough scores to choose the clip level, at a cost of 2.5% in the bound's width
_CLIP_GRID = np.geomspace(1e-3, 1, 32)  # as shares of the largest pilot score, in steps of 25%

# (n, sample variance, range, delta) -> how far below the sample's mean the bound lies
Penalty = Callable[[int, float, float, float], float]


def check_delta(delta: float) -> None:
    if not 0 < delta < 0.5:
        raise InputError(f"delta is {delta}. Pass the probability of a wrong verdict, between 0 and 0.5, such as 0.05.")


def compute_hoeffding_penalty(n: int, variance: float, width: float, delta: float) -> float:
    """width * sqrt(log(1 / delta) / 2n) (Hoeffding 1963). A two-sided interval uses delta / 2 on each side."""
    return float(width * np.sqrt(np.log(1 / delta) / (2 * n)))


def compute_bernstein_penalty(n: int, variance: float, width: float, delta: float) -> float:
    """sqrt(2 variance log(2 / delta) / n) + 7 width log(2 / delta) / 3(n - 1) (Maurer and Pontil 2009)."""
    log_term = np.log(2 / delta)
    return float(np.sqrt(2 * variance * log_term / n) + 7 * width * log_term / (3 * (n - 1)))


def compute_clipped_lower_bound(scores: ArrayLike, delta: float, penalty: Penalty, clip: float | None = None) -> float:
    """mean(min(x, clip)) - penalty, for scores x >= 0, [n]. Clipping can only lower a mean (Thomas et al. 2015).

    :param clip: fixed before the scores were seen. By default the first 5% of them choose it, and are then left out.
    """
    check_delta(delta)
    scores = np.asarray(scores, dtype=np.float64)
    if not (scores >= 0).all():
        raise InputError("A clipped bound needs scores of 0 or more. Subtract the lowest possible return first.")

    def compute_bound(sample: np.ndarray, n: int, level: float) -> float:
        clipped = np.minimum(sample, level)
        return float(clipped.mean()) - penalty(n, float(clipped.var(ddof=1)), level, delta)

    pilot, rest = np.split(scores, [max(int(_PILOT_SHARE * len(scores)), 2) if clip is None else 0])
    if len(rest) < 2:
        return 0.0
    if clip is None:
        levels = (pilot.max() or 1.0) * _CLIP_GRID
        levels = levels[levels >= pilot.mean()]  # if all bounds are negative, the smallest level would win
        clip = max(levels, key=lambda level: compute_bound(pilot, len(rest), level))
    return max(compute_bound(rest, len(rest), clip), 0.0)


def compute_normal_lower_bound(scores: ArrayLike, standard_errors: float, groups: ArrayLike | None = None) -> float:
    """mean - C * standard error (Jiang and Li 2016). It is approximate, and too high where weights are skewed."""
    return float(
        np.asarray(scores).mean() - (standard_errors and standard_errors * compute_standard_error(scores, groups))
    )
