"""The limits that the discounted infinite horizon needs: sums of series, and expected visit counts."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_ope.common.errors import InputError
from sb3_ope.theory.mdp.process import DecisionProcess

MAX_STATE_COUNT = 10_000  # the LU factors of an unstructured transition matrix are dense: 0.8 GB at this size
_NEGLIGIBLE_DISCOUNT = 1e-16  # the precision of float64
_BLOCK_LENGTH = 60  # a multiple of every period from 1 to 6, so that a periodic chain has a constant block ratio
_MIN_STEP_COUNT = 10 * _BLOCK_LENGTH  # heuristic: time for the subdominant eigenvalues to decay, at 0.1 ms a step
# Keeps I - P invertible if episodes never end. It changes the visits of an episode of L steps by a factor of L * 1e-13.
_TERMINATION_PROBABILITY = 1e-13


def count_effective_steps(gamma: float, state_count: int) -> int:
    """The number of steps after which discounted rewards no longer change a float64 value."""
    if gamma == 1:
        raise InputError("horizon is infinite and gamma is 1, so the return may diverge. Pass a gamma below 1.")
    if state_count > MAX_STATE_COUNT:
        raise InputError(
            f"An infinite horizon is limited to {MAX_STATE_COUNT:,} states, and the MDP has {state_count:,}. "
            "Pass a finite horizon."
        )
    return max(math.ceil(math.log(_NEGLIGIBLE_DISCOUNT, max(gamma, _NEGLIGIBLE_DISCOUNT))), _MIN_STEP_COUNT)


def add_series_remainder(terms: ArrayLike) -> np.ndarray:
    """The first terms of a series, [..., H], with the sum of all later terms added to the last.

    Second moments of importance weights evolve linearly, so the terms become geometric, with gamma^2 times a spectral
    radius as their ratio. The ratio q of the last two blocks of terms gives the remainder, block * q / (1 - q), which
    is infinite for q >= 1.
    """
    terms = np.array(terms, np.float64)
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        last = terms[..., -_BLOCK_LENGTH:].sum(axis=-1)
        ratio = last / terms[..., -2 * _BLOCK_LENGTH : -_BLOCK_LENGTH].sum(axis=-1)
        terms[..., -1] += np.where(last == 0, 0, np.where(np.abs(ratio) < 1 - 1e-9, last * ratio / (1 - ratio), np.inf))
    return terms


def solve_expected_visits(process: DecisionProcess, policy: np.ndarray) -> np.ndarray:
    """[S, A], sum_t d_t(s, a) over an unlimited episode of ``policy``, [S, A]. It is about 1e13 for recurrent pairs."""
    from scipy.sparse.linalg import spsolve  # slow to import

    matrix = (1 - _TERMINATION_PROBABILITY) * process.kernel.build_state_matrix(policy).tocsr()[:-1]
    visits = spsolve(sparse.eye_array(len(policy), format="csr") - matrix, process.start)
    return np.maximum(visits, 0)[:, None] * policy
