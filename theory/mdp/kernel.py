"""The distribution of (reward, next state) for every state-action pair, and expectations over it."""

from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sb3_ope.common.ragged import compute_offsets, concatenate_ranges
from sb3_ope.theory.mdp.arithmetic import Arithmetic

_OPERATOR_OVERHEAD = 50_000  # a LinearOperator call takes about as long as a product with this many non-zeros


class Outcomes(NamedTuple):
    """K possible transitions. Each array is [K]."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    terminated: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    reward_var: np.ndarray

    def select_rows(self, indices: np.ndarray) -> "Outcomes":
        return Outcomes(*(column[indices] for column in self))

    def append_rows(self, other: "Outcomes") -> "Outcomes":
        return Outcomes(*map(np.concatenate, zip(self, other, strict=True)))

    def get_pair_indices(self, state_count: int) -> np.ndarray:
        """Each outcome's index in an [S, A] table that is flattened in Fortran order."""
        return self.action.astype(np.int64) * state_count + self.state


class TransitionKernel:
    """Outcomes sorted by pair index, with at least one for every state-action pair.

    [S, A] tables are in Fortran order: with few actions, NumPy is several times faster along the states.
    """

    def __init__(self, outcomes: Outcomes, shape: tuple[int, int], arithmetic: Arithmetic) -> None:
        self.outcomes, self.shape, self.arithmetic = outcomes, shape, arithmetic
        self.pair_indices = outcomes.get_pair_indices(shape[0])
        self.outcome_counts = np.bincount(self.pair_indices)
        self.row_starts = np.append(0, np.cumsum(self.outcome_counts))
        # Every termination leads to one extra absorbing state, with index S.
        self.successors = np.where(outcomes.terminated, shape[0], outcomes.next_state)
        self.matrix = self._operator = self.build_matrix(1)
        self._transposed = self.matrix.T
        self.mean_reward = self.compute_mean(outcomes.reward)
        self.mean_reward_var = self.compute_mean(outcomes.reward_var)

    def build_matrix(self, factor: Any) -> Any:
        """[S * A, S + 1], holding each outcome's probability times its ``factor``."""
        values = self.outcomes.probability * factor
        return self.arithmetic.build_matrix(values, self.successors, self.row_starts, self.shape[0] + 1)

    def merge_equal_rows(self) -> "TransitionKernel":
        """A copy that is faster for many products, if most pairs share their transition probabilities with others."""
        from scipy.sparse.linalg import aslinearoperator  # slow to import

        hashes = self.matrix @ np.random.default_rng(0).random((self.shape[0] + 1, 2))
        _, rows, inverse = np.unique(hashes, axis=0, return_index=True, return_inverse=True)
        distinct, merged = self.matrix[rows], copy(self)
        if 2 * (distinct.nnz + len(inverse)) + _OPERATOR_OVERHEAD < self.matrix.nnz:
            gather = self.arithmetic.build_matrix(
                np.ones(len(inverse)), inverse, np.arange(len(inverse) + 1), len(rows)
            )
            merged._operator = aslinearoperator(gather) @ aslinearoperator(distinct)
            merged._transposed = aslinearoperator(distinct.T) @ aslinearoperator(gather.T)
        return merged

    def to_table(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(self.shape, order="F")

    def compute_mean(self, values: np.ndarray) -> np.ndarray:
        """[S, A], the conditional mean of ``values``, [K]."""
        return self.to_table(np.add.reduceat(self.outcomes.probability * values, self.row_starts[:-1]))

    def compute_variance(self, values: np.ndarray) -> np.ndarray:
        """[S, A], the conditional variance of ``values``, [K]."""
        return self.to_table(self._compute_two_pass_variance(values, self.outcomes.probability, self.outcome_counts))

    def compute_expectation(self, values: np.ndarray, matrix: Any = None, terminal_value: int = 0) -> np.ndarray:
        """[S, A], E[values(s') | s, a]."""
        return self.to_table((self._operator if matrix is None else matrix) @ np.append(values, terminal_value))

    def propagate_mass(self, mass: np.ndarray) -> np.ndarray:
        """[S], sum_{s,a} mass(s, a) P(s' | s, a) over the outcomes that do not terminate."""
        return (self._transposed @ mass.ravel("F"))[:-1]

    def build_state_matrix(self, weights: np.ndarray) -> Any:
        """[S + 1, S], the matrix of ``propagate_mass(mass[:, None] * weights)``. It is faster for constant weights."""
        pairs = self.to_table(np.arange(weights.size)).ravel()
        row_starts = np.arange(0, weights.size + 1, self.shape[1])
        return (self.arithmetic.build_matrix(weights.ravel(), pairs, row_starts, weights.size) @ self.matrix).T

    def compute_backup_moments(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance over s' of R(s, a, s') + values(s'), each [S, A]."""
        mean_offset, mean_square_offset, moment_matrix, is_stochastic = self._reward_offsets
        mean = self.compute_expectation(values)
        padded = np.append(values, 0)
        second_moment = self.to_table(moment_matrix @ _interleave_arrays(padded * padded, padded))
        second_moment += mean_square_offset
        variance = mean + mean_offset
        variance *= variance
        np.subtract(second_moment, variance, out=variance)
        variance *= is_stochastic
        is_imprecise = self.arithmetic.detect_cancellation(variance, second_moment) & is_stochastic
        if len(pairs := np.flatnonzero(is_imprecise.ravel("F"))):
            counts = self.outcome_counts[pairs]
            rows = concatenate_ranges(self.row_starts[pairs], counts)
            returns = self.outcomes.reward[rows] + padded[self.successors[rows]]
            variance.T.flat[pairs] = self._compute_two_pass_variance(returns, self.outcomes.probability[rows], counts)
        mean += self.mean_reward
        return mean, variance

    @cached_property
    def _reward_offsets(self) -> tuple[np.ndarray, np.ndarray, Any, np.ndarray]:
        """With R relative to each pair's first reward, which keeps the variance and makes most R zero: E[R], E[R^2],
        the matrix that maps V^2 and V to E[V^2 + 2 R V] in one pass, and which pairs have more than one outcome.
        """
        reward, probability, columns = self.outcomes.reward, self.outcomes.probability, 2 * self.successors
        offsets = reward - np.repeat(reward[self.row_starts[:-1]], self.outcome_counts)
        entries = _interleave_arrays(probability, 2 * probability * offsets), _interleave_arrays(columns, columns + 1)
        matrix = self.arithmetic.build_matrix(*entries, 2 * self.row_starts, 2 * self.shape[0] + 2)
        is_stochastic = self.to_table(self.outcome_counts > 1)
        return self.compute_mean(offsets), self.compute_mean(offsets * offsets), matrix, is_stochastic

    def _compute_two_pass_variance(self, values: np.ndarray, probability: np.ndarray, counts: np.ndarray) -> np.ndarray:
        starts = compute_offsets(counts)
        mean = np.add.reduceat(probability * values, starts)
        deviations = values - np.repeat(mean, counts)
        variance = np.add.reduceat(probability * deviations * deviations, starts)
        return self.arithmetic.remove_rounding_error(variance, mean)


def _interleave_arrays(even: np.ndarray, odd: np.ndarray) -> np.ndarray:
    return np.column_stack((even, odd)).ravel()
