"""The backward recursion for values and the forward recursion for occupancies, in any arithmetic.

Steps are t = 0..H-1. A policy is [H, S, A], or [1, S, A] if it does not depend on t.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_ope.theory.mdp.kernel import TransitionKernel


@dataclass(eq=False, repr=False)
class DecisionProcess:
    """The parts of an MDP that the recursions use.

    :param step_count: H. Under an infinite horizon, a step at which gamma^t is below the precision of float64.
    """

    kernel: TransitionKernel
    start: np.ndarray
    step_count: int
    gamma: Any
    is_infinite: bool = False

    def broadcast_steps(self, table: np.ndarray) -> np.ndarray:
        return np.broadcast_to(table, (self.step_count, *self.kernel.shape))


def sum_over_actions(weights: np.ndarray, table: np.ndarray) -> np.ndarray:
    return np.einsum("sa,sa->s", weights, table)


def iterate_backups(process: DecisionProcess, policy: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Q_t = E[r + gamma V_{t+1}(s') | s, a] and V_t = sum_a policy Q_t, from the last step to the first. V_H = 0."""
    values = process.start * 0
    for table in process.broadcast_steps(policy)[::-1]:
        q = process.kernel.mean_reward + process.kernel.compute_expectation(values * process.gamma)
        values = sum_over_actions(table, q)
        yield q, values


def compute_initial_values(process: DecisionProcess, policy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Q_0 and V_0. Under an infinite horizon they hold at every step."""
    return deque(iterate_backups(process, policy), maxlen=1)[0]


def compute_value(process: DecisionProcess, policy: np.ndarray) -> Any:
    return process.start @ compute_initial_values(process, policy)[1]


def iterate_optimal_backups(process: DecisionProcess, rewards: np.ndarray, discount: float) -> Iterator[np.ndarray]:
    """Q*_t = rewards_t + discount E[max_a' Q*_{t+1}(s', a')], from the last step to the first."""
    values = process.start * 0
    for reward in process.broadcast_steps(rewards)[::-1]:
        q = reward + process.kernel.compute_expectation(discount * values)
        values = q.max(axis=1)
        yield q


def iterate_occupancies(
    process: DecisionProcess, weights: np.ndarray, discount: Any = 1
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """x_t [S] and x_t * weights_t [S, A], where x_0 = start and x_{t+1}(s') = discount * sum_{s,a} x_t weights_t P.

    With a policy as the weights, these are its occupancies. With target^2 / behavior, x_t(s) is E[w_{t-1}^2; s_t = s].
    """
    kernel, state_mass = process.kernel, process.start
    matrix = kernel.build_state_matrix(weights[0]) if len(weights) == 1 else None
    for table in process.broadcast_steps(weights):
        pair_mass = kernel.arithmetic.multiply(state_mass[:, None], table)
        yield state_mass, pair_mass
        state_mass = (kernel.propagate_mass(pair_mass) if matrix is None else (matrix @ state_mass)[:-1]) * discount
