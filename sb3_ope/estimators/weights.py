"""Cumulative importance weights, and how much of a log they leave."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sb3_ope.common.ragged import Block, check_flat_arrays, compute_offsets, cumsum_by_episode, iterate_blocks

_NO_WEIGHT = np.finfo(float).min  # the log of 0, but unlike -inf it can be subtracted from itself


@dataclass(frozen=True)
class WeightDiagnostics:
    """The final weights w of n episodes.

    :param effective_sample_size: (sum w)^2 / sum w^2; 0 if every weight is 0 (Kong 1992).
    :param mean_weight: its expectation is 1 under support, so a shortfall is target probability that the log misses.
    :param mean_weight_error: the standard error of ``mean_weight``.
    :param surviving_episodes: how many weights are above 0.
    """

    effective_sample_size: float
    mean_weight: float
    mean_weight_error: float
    surviving_episodes: int


def log_weights(log_ratios: ArrayLike, lengths: ArrayLike) -> np.ndarray:
    """log w_t = log rho_0 + ... + log rho_t within each episode; flat, like ``log_ratios``."""
    lengths, log_ratios = check_flat_arrays(lengths, log_ratios=log_ratios)
    return cumsum_by_episode(log_ratios, lengths)


def compute_log_weight_totals(log_ratios: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """[longest], the log of the sum over episodes of w_t. A finished episode keeps its last weight."""
    return compute_totals_and_means(log_ratios, lengths)[0]


def compute_totals_and_means(
    log_ratios: np.ndarray, lengths: np.ndarray, values: Callable[[Block], np.ndarray] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """:func:`compute_log_weight_totals`, and from the same pass each step's weighted mean of ``values``.

    A finished episode's values are 0, and so is the mean at a step where no weight is left.
    """
    steps = np.arange(lengths.max())
    totals, means = np.full(len(steps), _NO_WEIGHT), np.zeros(len(steps))
    for block in iterate_blocks(lengths):
        log_w, end = block.cumsum(log_ratios), block.length
        largest = log_w.max(axis=0, initial=_NO_WEIGHT)
        log_w -= largest
        relative = np.exp(log_w, out=log_w)
        with np.errstate(divide="ignore"):  # scipy's logsumexp takes several times as long
            added = largest + np.log(relative.sum(axis=0))
        before, totals = totals, np.logaddexp(totals, added.take(steps, mode="clip"))
        if values:
            means *= np.exp(before - totals)
            means[:end] += np.einsum("et,et->t", relative, values(block)) * np.exp(largest - totals[:end])
    return np.where(totals == _NO_WEIGHT, -np.inf, totals), means


def weight_diagnostics(log_ratios: ArrayLike, lengths: ArrayLike) -> WeightDiagnostics:
    lengths, log_ratios = check_flat_arrays(lengths, log_ratios=log_ratios)
    final = np.add.reduceat(log_ratios, compute_offsets(lengths))
    if final.max() == -np.inf:
        return WeightDiagnostics(0.0, 0.0, 0.0, 0)
    relative = np.exp(final - final.max())
    with np.errstate(over="ignore", divide="ignore"):
        mean, error = np.exp(final.max() + np.log([relative.mean(), relative.std() / np.sqrt(len(final))]))
    effective = relative.sum() ** 2 / (relative**2).sum()
    return WeightDiagnostics(float(effective), float(mean), float(error), int((final > -np.inf).sum()))
