"""MAGIC: a blend of estimates that trust the weights for the first j steps and the model from there on."""

import numpy as np
from numpy.typing import ArrayLike

from sb3_ope.common.ragged import check_flat_arrays, concatenate_ranges
from sb3_ope.estimators.intervals import confidence_interval
from sb3_ope.estimators.weighted import Scores, wdr

_PARTIAL_RETURNS = 10  # heuristic: geometrically spaced switching steps; each costs one pass of WDR


def magic(
    rewards: ArrayLike,
    log_ratios: ArrayLike,
    lengths: ArrayLike,
    q_hat: ArrayLike,
    v_hat: ArrayLike,
    *,
    gamma: float = 1.0,
) -> Scores:
    """sum_j x_j g_j, with x on the simplex minimizing x^T (Cov(g) + b b^T) x (Thomas and Brunskill 2016).

    g_j is WDR with the weights set to 0 from step j on: g_0 is the model alone, and the last is WDR. The bias b_j is
    the distance from g_j to WDR's 90% interval, here the t interval. The arguments are those of ``wdr``.
    """
    from scipy.optimize import nnls  # slow to import

    lengths, log_ratios = check_flat_arrays(lengths, log_ratios=log_ratios)
    times = concatenate_ranges(np.zeros_like(lengths), lengths)
    switches: np.ndarray = np.unique(np.geomspace(1, lengths.max() + 1, _PARTIAL_RETURNS).round()) - 1
    ratios = (np.where(times < switch, log_ratios, -np.inf) for switch in switches)
    scores: np.ndarray = np.column_stack(
        [wdr(rewards, truncated_ratios, lengths, q_hat, v_hat, gamma=gamma).episodes for truncated_ratios in ratios]
    )

    values: np.ndarray = scores.mean(axis=0)
    low, high = confidence_interval(scores[:, -1], confidence=0.9)
    bias: np.ndarray = values - values.clip(low, high)
    errors: np.ndarray = np.vstack([(scores - values) / len(scores), bias])
    # Least squares over x >= 0 with one more row for sum(x) = 1 gives the simplex's minimizer, up to scale.
    system = np.vstack([errors / (np.abs(errors).max() or 1), np.ones(len(switches))])
    blend, _ = nnls(system, np.append(np.zeros(len(errors)), 1))
    return Scores(scores @ blend / blend.sum())
