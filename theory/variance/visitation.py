"""How often the data visits each state-action pair: the denominators of the DAG and stationary bounds."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.theory.mdp import support
from sb3_ope.theory.mdp.infinite_horizon import solve_expected_visits
from sb3_ope.theory.mdp.policy_tables import BehaviorMixture
from sb3_ope.theory.mdp.process import DecisionProcess, iterate_occupancies
from sb3_ope.theory.mdp.tabular_mdp import TabularMDP


class Visitation(NamedTuple):
    """
    :param by_step: d^b_t for each step, [S, A].
    :param violations: for ``"dag"`` and ``"stationary"``, a description of a pair that lacks support, or None.
    :param total: [S, A], the visits per episode, if they are not the sum of ``by_step``.
    """

    by_step: Iterable[np.ndarray]
    violations: dict[str, str | None]
    total: np.ndarray | None = None


def compute_policy_visitation(
    mdp: TabularMDP, behavior: BehaviorMixture, targets: list[np.ndarray], episode_length: int | None = None
) -> Visitation:
    """Fisher information adds over episodes, so d^b_t is the mean of the behavior policies' occupancies."""

    def iterate_covered() -> Iterator[np.ndarray]:
        for pairs in zip(*(support.iterate_reachable_pairs(mdp, table) for table in behavior.tables), strict=True):
            yield np.any(pairs, axis=0)

    def iterate_visits(process: DecisionProcess) -> Iterator[np.ndarray]:
        for steps in zip(*(iterate_occupancies(process, table) for table in behavior.tables), strict=True):
            pairs = [pairs for _, pairs in steps]
            yield pairs[0] if len(pairs) == 1 else sum(map(np.multiply, behavior.shares, pairs))

    is_supported = any(support.has_full_support(table, targets) for table in behavior.tables)
    violations = (
        dict.fromkeys(("dag", "stationary")) if is_supported else _find_violations(mdp, iterate_covered, targets)
    )
    total = None
    if episode_length is not None:
        total = np.asarray(sum(iterate_visits(DecisionProcess(mdp.kernel, mdp.start, episode_length, mdp.gamma))))
        violations["stationary"] = support.find_pooled_violation(mdp, [total > 0], targets)
    elif mdp.is_infinite:
        total = np.tensordot(behavior.shares, [solve_expected_visits(mdp, table[0]) for table in behavior.tables], 1)
    return Visitation(iterate_visits(mdp), violations, total)


def count_logged_visitation(mdp: TabularMDP, targets: list[np.ndarray]) -> Visitation:
    """d^b_t counted in the complete episodes of a fitted MDP's dataset. The behavior policy may have changed."""
    assert mdp.sample is not None
    data, segment_weights = mdp.sample.data, mdp.sample.segment_weights * mdp.sample.data.is_whole
    if not len(data):
        raise InputError("The dataset has no complete episode, so its visits per episode are unknown. Pass a behavior.")
    order = np.argsort(data.times, kind="stable")
    pairs = mdp.sample.steps.get_pair_indices(mdp.n_states)[order]
    weights = (segment_weights / segment_weights.sum()).repeat(data.lengths)[order]
    edges = np.searchsorted(data.times[order], np.arange(mdp.step_count + 1))

    def count_visits(rows: slice) -> np.ndarray:
        return mdp.kernel.to_table(np.bincount(pairs[rows], weights[rows], mdp.unobserved.size))

    def iterate_visits() -> Iterator[np.ndarray]:
        return map(count_visits, map(slice, edges[:-1], edges[1:]))

    violations = _find_violations(mdp, lambda: (table > 0 for table in iterate_visits()), targets)
    return Visitation(iterate_visits(), violations, count_visits(slice(None)) if mdp.is_infinite else None)


def _find_violations(
    mdp: TabularMDP, iterate_covered: Callable[[], Iterable[np.ndarray]], targets: list[np.ndarray]
) -> dict[str, str | None]:
    by_step = support.find_step_violation(mdp, iterate_covered(), targets)
    return {"dag": by_step, "stationary": by_step and support.find_pooled_violation(mdp, iterate_covered(), targets)}
