"""The upward bias of a tabular model for a policy that was trained on the same noise."""

import numpy as np


def estimate_optimism(q: np.ndarray, variances: np.ndarray, visits: np.ndarray) -> float:
    """Estimate the winner's curse, which is about 0 for a policy that is independent of the data. Arrays are [S, A].

    A policy that picks the larger estimate of two equal actions gains sqrt(2 / pi) v / sd from noise alone, where v
    is the variance of its action's Q and sd the standard error of the gap. With z = gap / sd, 1.5 z exp(-z^2 / 4) has
    that same mean for such a policy and mean 0 for an independent one, and it vanishes for a gap too large to be
    noise. The sum over the other actions is divided by the root of their count, which fits the maximum of several.
    Only visits in excess of a uniform choice count: a uniform policy cannot have selected anything.

    :param variances: of each entry of ``q``; infinite for an action that the dataset lacks.
    :param visits: the policy's expected discounted visits.
    """
    is_logged = np.isfinite(variances)
    uniform_visits = visits.sum(axis=1, keepdims=True) / is_logged.sum(axis=1, keepdims=True)
    states, actions = np.nonzero((visits.sum(axis=1, keepdims=True) > 0) & (variances > 0) & is_logged)
    own_variances = variances[states, actions, None]
    gap_errors = np.sqrt(own_variances + variances[states])
    z = (q[states, actions, None] - q[states]) / gap_errors
    alternative_counts = np.maximum(np.isfinite(gap_errors).sum(axis=1) - 1, 1)
    gains = (1.5 * own_variances / gap_errors * z * np.exp(-(z**2) / 4)).sum(axis=1) / np.sqrt(alternative_counts)
    return max(float((visits - uniform_visits)[states, actions] @ gains), 0.0)
