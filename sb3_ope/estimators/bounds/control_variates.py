"""The doubly robust control variate, capped so that a bet on the corrected score cannot lose more than its wealth."""

from functools import reduce

import numpy as np

from sb3_ope.common.ragged import compute_offsets, iterate_blocks

_CHUNK_ROWS = 8192  # small enough for the CPU cache


def compute_capped_controls(
    gains: np.ndarray, probs: np.ndarray, actions: np.ndarray, lengths: np.ndarray, budgets: np.ndarray
) -> np.ndarray:
    """[J, n]: M = sum_t u_t(a_t) - sum_a b_t(a) u_t(a), with each u_t shrunk so that no action takes M past a budget.

    With u_t(a) = w_{t-1} rho_t(a) Q-hat_t(a) and no shrinking, w G - M is the DR score. The shrinking depends only on
    what was known before the action was drawn, so M has mean 0 whatever u is: it needs neither support nor a bound
    on the weights.

    :param gains: [N, A], u >= 0.
    :param probs: [N, A], b, the distribution from which ``actions``, [N], were drawn.
    :param budgets: [J]
    """
    increments = np.empty((3, len(actions)))
    for first in range(0, len(actions), _CHUNK_ROWS):
        rows = slice(first, first + _CHUNK_ROWS)
        increments[:, rows] = _compute_increments(gains[rows], probs[rows], actions[rows])
    means, taken_increments, largest_increments = increments
    finals, peaks = _accumulate_increments(taken_increments, largest_increments, lengths)
    controls = np.tile(finals, (len(budgets), 1))

    # Iterate over steps only for episodes in which M could exceed a budget, longest first.
    order = np.argsort(-lengths, kind="stable")
    ranks, budget_indices = np.nonzero(peaks[order, None] > budgets)
    episodes = order[ranks]
    first_steps, limits, totals = compute_offsets(lengths)[episodes], budgets[budget_indices], np.zeros(len(episodes))
    for t, active_count in enumerate(len(episodes) - np.cumsum(np.bincount(lengths[episodes]))[:-1]):
        steps, headroom = first_steps[:active_count] + t, np.maximum(limits[:active_count] - totals[:active_count], 0)
        increment, capped = taken_increments[steps], np.flatnonzero(largest_increments[steps] > headroom)
        if len(capped_steps := steps[capped]):
            increment[capped] = _compute_capped_increments(
                gains[capped_steps], probs[capped_steps], actions[capped_steps], means[capped_steps], headroom[capped]
            )
        totals[:active_count] += increment
    controls[budget_indices, episodes] = totals
    return np.minimum(controls, budgets[:, None])  # corrects rounding errors only


def _compute_increments(
    gains: np.ndarray, probs: np.ndarray, actions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each step: the mean gain, the increment of M, and the largest increment that any possible action gives."""
    gains, (n, n_actions) = np.where(probs > 0, gains, 0), gains.shape
    # With few actions, sum(axis=1) and max(axis=1) are many times slower.
    means, largest = (probs * gains) @ np.ones(n_actions), reduce(np.maximum, gains.T)
    return means, gains.take(np.arange(n) * n_actions + actions) - means, largest - means


def _accumulate_increments(
    taken_increments: np.ndarray, largest_increments: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """With no cap: each episode's final M, and the highest M that any action could have given."""
    finals, peaks = np.empty((2, len(lengths)))
    for block in iterate_blocks(lengths):
        path = block.cumsum(taken_increments)
        finals[block.episodes] = path[:, -1]
        path[:, :-1] += block(largest_increments)[:, 1:]
        peaks[block.episodes] = np.maximum(block(largest_increments)[:, 0], path[:, :-1].max(axis=1, initial=0))
    return finals, peaks


def _compute_capped_increments(
    gains: np.ndarray, probs: np.ndarray, actions: np.ndarray, means: np.ndarray, headroom: np.ndarray
) -> np.ndarray:
    # Clip the gains first, so that one very rare action does not scale the whole increment to 0.
    _, taken_increments, largest_increments = _compute_increments(
        np.minimum(gains, (headroom + means)[:, None]), probs, actions
    )
    return taken_increments * np.divide(
        headroom, largest_increments, np.ones_like(headroom), where=largest_increments > headroom
    )
