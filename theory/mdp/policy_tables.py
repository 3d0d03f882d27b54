"""Converts policies and Q-hat to the tables that the recursions take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import Ending, make_segments
from sb3_ope.data.dataset import Dataset
from sb3_ope.policies.adapt import adapt_policy
from sb3_ope.policies.compatibility import check_policy
from sb3_ope.policies.distributions import Categorical, check_probability_rows
from sb3_ope.policies.protocol import StatefulPolicy
from sb3_ope.policies.tabular import TabularPolicy
from sb3_ope.theory.mdp.arithmetic import SMALLEST_NORMAL
from sb3_ope.theory.mdp.support import emit_warnings
from sb3_ope.theory.mdp.tabular_mdp import TabularMDP
from sb3_ope.theory.mdp.validation import to_finite_array


@dataclass(frozen=True, eq=False)
class ChangingBehavior:
    """A behavior policy that differs between episodes: ``policies[i]`` generates ``episodes[i]`` of them.

    Only the proportions of ``episodes`` matter. By default they are equal.
    """

    policies: Sequence[Any]
    episodes: ArrayLike | None = None


class BehaviorMixture(NamedTuple):
    """The tables of one or more behavior policies, and each one's share of the episodes."""

    tables: list[np.ndarray]
    shares: np.ndarray


def policy_table(mdp: TabularMDP, policy: Any, *, deterministic: bool = True) -> np.ndarray:
    """The action probabilities, [S, A] or [H, S, A], of an array or of anything that ``evaluate`` takes.

    In an MDP fitted with a discretizer, a policy over observations is averaged over each state's logged steps.
    Rows at terminal states are never used: they may be empty, and they are returned as uniform.
    """
    if not isinstance(mdp, TabularMDP):
        raise InputError(f"A {type(mdp).__name__} is not a TabularMDP. Build one, as with TabularMDP.from_env(env).")
    if isinstance(policy, TabularPolicy):
        policy = policy.probs
    elif not isinstance(policy, np.ndarray | list | tuple):
        adapted = adapt_policy(policy, deterministic=deterministic, action_space=spaces.Discrete(mdp.n_actions))
        adapted = check_policy(adapted, mdp.sample.data if mdp.sample else _create_placeholder_dataset(mdp))
        emit_warnings(adapted.metadata.notes)
        policy = tabulate_policy(mdp, adapted)[0]
    table = _check_table_shape(mdp, to_finite_array(policy, "policy"), "The policy")
    table = np.where(mdp.terminal[:, None], 1 / mdp.n_actions, table)
    table[np.abs(table) < SMALLEST_NORMAL] = 0  # so that every ratio of two probabilities is finite
    for t, rows in enumerate(table.reshape(-1, *mdp.kernel.shape)):
        rows[:] = check_probability_rows(rows, "The policy's probabilities" + f" at step {t}" * (table.ndim == 3))
    return table


def epsilon_greedy(table: ArrayLike, epsilon: float) -> np.ndarray:
    """The policy that acts uniformly at random with probability ``epsilon``, and otherwise follows ``table``."""
    if not 0 <= epsilon <= 1:
        raise InputError(f"epsilon is {epsilon}. Pass the probability of a random action, from 0 to 1.")
    table = to_finite_array(table, "table")
    return (1 - epsilon) * table + epsilon / table.shape[-1]


def prepare_policy(mdp: TabularMDP, policy: Any, deterministic: bool) -> np.ndarray:
    return add_step_axis(policy_table(mdp, policy, deterministic=deterministic))


def prepare_targets(mdp: TabularMDP, target: Any, baseline: Any, deterministic: bool) -> list[np.ndarray]:
    """The target's table and, if there is a baseline whose value is subtracted, that one's."""
    policies = [target] if baseline is None else [target, baseline]
    return [prepare_policy(mdp, policy, deterministic) for policy in policies]


def prepare_behavior(mdp: TabularMDP, behavior: Any) -> BehaviorMixture:
    """An SB3 model is taken in its stochastic form, because that is how it explores."""
    changing = behavior if isinstance(behavior, ChangingBehavior) else ChangingBehavior([behavior])
    policies, episodes = changing.policies, changing.episodes
    counts = np.ones(len(policies)) if episodes is None else to_finite_array(episodes, "episodes")
    if counts.shape != (len(policies),) or not len(counts) or counts.min() <= 0:
        raise InputError("A ChangingBehavior needs one or more policies, each with a number of episodes above 0.")
    return BehaviorMixture([prepare_policy(mdp, policy, False) for policy in policies], counts / counts.sum())


def prepare_q_hats(mdp: TabularMDP, q_hat: Any, target_count: int) -> list[np.ndarray]:
    """One table for each target. For a difference, ``q_hat`` is one number, or a pair for (target, baseline)."""
    if q_hat is None:
        raise InputError("DR needs q_hat. Pass a table, q_values(mdp, target) for the true Q, or 0 for step-wise IS.")
    is_pair = target_count == 2 and isinstance(q_hat, tuple) and len(q_hat) == 2
    if target_count == 2 and not (is_pair or np.isscalar(q_hat)):
        raise InputError("With a baseline, q_hat must be one number or a tuple (target's Q-hat, baseline's Q-hat).")
    tables = []
    for values in q_hat if is_pair else [q_hat] * target_count:
        table = to_finite_array(values, "q_hat")
        table = _check_table_shape(mdp, np.full(mdp.kernel.shape, table) if table.ndim == 0 else table, "`q_hat`")
        tables.append(add_step_axis(np.where(mdp.terminal[:, None], 0.0, table)))
    return tables


def average_by_state(mdp: TabularMDP, states: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """[S, K], the mean of ``probs``, [N, K], over the steps in each state. It is uniform in a state with no steps."""
    counts = np.bincount(states, minlength=mdp.n_states)[:, None]
    totals = np.stack([np.bincount(states, column, mdp.n_states) for column in probs.T], axis=1)
    return np.where(counts > 0, totals / np.maximum(counts, 1), 1 / probs.shape[1])


def add_step_axis(table: np.ndarray) -> np.ndarray:
    """[1 or H, S, A], with each step in Fortran order, like the kernel's tables."""
    return np.ascontiguousarray(table.reshape(-1, *table.shape[-2:]).swapaxes(1, 2)).swapaxes(1, 2)


def tabulate_policy(mdp: TabularMDP, policy: StatefulPolicy) -> np.ndarray:
    """[1 or H, S, A], for a policy that is already adapted and checked. Raises if it needs more than the state."""
    if isinstance(policy, TabularPolicy) and policy.probs.shape[-2:] == mdp.kernel.shape:
        if policy.probs.ndim == 2:
            return add_step_axis(policy.probs)
        if not mdp.is_infinite:
            return add_step_axis(policy.probs.take(np.arange(mdp.step_count), axis=0, mode="clip"))
    if (sample := mdp.sample) and sample.is_discretized:
        observations, states = sample.data.observations[sample.data.rows], sample.steps.state
    else:
        observations = states = np.arange(mdp.n_states)
    if isinstance(policy, TabularPolicy) and observations.max() >= policy.probs.shape[-2]:
        raise InputError(f"{policy!r} does not cover the MDP's {mdp.n_states} states. Add a row for each.")
    distribution = policy.action_distribution(observations)
    assert isinstance(distribution, Categorical)
    return add_step_axis(_check_table_shape(mdp, average_by_state(mdp, states, distribution.probs), "The policy"))


def _create_placeholder_dataset(mdp: TabularMDP) -> Dataset:
    """Policies are checked against a dataset's spaces, so this one carries the MDP's."""
    return Dataset(
        np.zeros(2, np.int64),
        np.zeros(1, np.int64),
        np.zeros(1),
        make_segments([1], [Ending.OPEN]),
        observation_space=spaces.Discrete(mdp.n_states),
        action_space=spaces.Discrete(mdp.n_actions),
    )


def _check_table_shape(mdp: TabularMDP, table: np.ndarray, name: str) -> np.ndarray:
    shape = mdp.kernel.shape
    if table.shape not in (shape, (mdp.horizon, *shape)):
        by_step = "" if mdp.is_infinite else f", or [t, s, a] of shape {(mdp.horizon, *shape)}"
        is_inferred = mdp.sample and mdp.sample.data.spaces_inferred
        hint = " If the dataset lacks some states or actions, give it the env's spaces." if is_inferred else ""
        raise InputError(f"{name} has shape {table.shape}. Pass [s, a] of shape {shape}{by_step}.{hint}")
    return table
