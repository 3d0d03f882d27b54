"""Exact values and occupancies."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from sb3_ope.theory.mdp.policy_tables import prepare_policy
from sb3_ope.theory.mdp.process import compute_value, iterate_backups, iterate_occupancies, iterate_optimal_backups
from sb3_ope.theory.mdp.support import describe_unobserved_pairs, emit_warnings
from sb3_ope.theory.mdp.tabular_mdp import TabularMDP
from sb3_ope.theory.mdp.validation import check_cell_count


def value(mdp: TabularMDP, target: Any, *, deterministic: bool = True) -> float:
    """E[sum_t gamma^t r_t] over one episode of the target."""
    table = prepare_policy(mdp, target, deterministic)
    emit_warnings(describe_unobserved_pairs(mdp, [table]))
    return float(compute_value(mdp, table))


def q_values(mdp: TabularMDP, target: Any, *, deterministic: bool = True) -> np.ndarray:
    """[H, S, A], or [S, A] under an infinite horizon: Q_t(s, a) = E[r + gamma V_{t+1}(s') | s, a], with V_H = 0."""
    return _stack_backups(mdp, (q for q, _ in iterate_backups(mdp, prepare_policy(mdp, target, deterministic))))


def occupancies(mdp: TabularMDP, policy: Any, *, deterministic: bool = True) -> np.ndarray:
    """[H, S, A]: the undiscounted probability that an episode is still running at step t, and takes a in s.

    Under an infinite horizon H is ``mdp.step_count``.
    """
    table, result = prepare_policy(mdp, policy, deterministic), _allocate_steps(mdp)
    for row, (_, pairs) in zip(result, iterate_occupancies(mdp, table), strict=True):
        row[:] = pairs
    result[:, mdp.terminal] = 0
    return result


def optimal_policy(mdp: TabularMDP) -> np.ndarray:
    """One-hot, shaped like ``q_values``: the first action that maximizes Q*_t(s, a)."""
    backups = iterate_optimal_backups(mdp, mdp.kernel.mean_reward, mdp.gamma)
    return _stack_backups(mdp, (np.equal.outer(q.argmax(axis=1), np.arange(mdp.n_actions)) for q in backups))


def _stack_backups(mdp: TabularMDP, tables: Iterable[np.ndarray]) -> np.ndarray:
    """``tables`` runs from the last step to the first."""
    if mdp.is_infinite:
        return deque(tables, maxlen=1)[0].astype(np.float64)
    result = _allocate_steps(mdp)
    for row, table in zip(result[::-1], tables, strict=True):
        row[:] = table
    return result


def _allocate_steps(mdp: TabularMDP) -> np.ndarray:
    check_cell_count(mdp.step_count * mdp.n_states * mdp.n_actions, "A table by step, state and action")
    return np.empty((mdp.step_count, *mdp.kernel.shape))
