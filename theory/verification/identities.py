"""Both sides of each identity: one by enumeration, the other from the recursions that the numeric functions use."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from sb3_ope.theory.mdp.kernel import Outcomes, TransitionKernel
from sb3_ope.theory.mdp.process import DecisionProcess, compute_value, iterate_backups, iterate_occupancies
from sb3_ope.theory.variance import recursions
from sb3_ope.theory.verification import enumeration
from sb3_ope.theory.verification.enumeration import TERMINAL, Enumeration, SymbolicMDP

MODEL_BUILDERS = (
    enumeration.build_fully_symbolic_mdp,
    enumeration.build_three_step_mdp,
    enumeration.build_difference_mdp,
)


def check_identities(build_model: Callable[[], SymbolicMDP]) -> dict[tuple[str, str], bool]:
    """Whether each identity holds, by (its name, the model's description)."""
    mdp, expected = _compute_by_enumeration(build_model)
    actual = _compute_by_recursion(mdp, expected["decomposition"])
    results = {name: bool(actual[name] == side) for name, side in expected.items()}
    if len(mdp.targets) == 2:  # the means of a difference follow from those of one target
        results = {f"difference_{name}": results[name] for name in results if name not in ("value", "unbiased")}
    return {(name, mdp.description): holds for name, holds in results.items()}


@cache
def _compute_by_enumeration(build_model: Callable[[], SymbolicMDP]) -> tuple[SymbolicMDP, dict[str, Any]]:
    paths = Enumeration(build_model())
    tree = paths.compute_fisher_bound(lambda history: history)
    return paths.mdp, {
        "value": paths.value,
        "unbiased": paths.compute_mean(paths.estimate_dr),
        "decomposition": paths.compute_mean(lambda path: paths.estimate_dr(path) ** 2) - paths.value**2,
        "trajectory_is": paths.compute_mean(lambda path: paths.estimate_trajectory_is(path) ** 2),
        "attains": tree,
        "tree": tree,
        "dag": paths.compute_fisher_bound(lambda history: (len(history), history[-1])),
        "stationary": paths.compute_fisher_bound(lambda history: history[-1]),
    }


def _compute_by_recursion(mdp: SymbolicMDP, enumerated_dr_variance: Any) -> dict[str, Any]:
    process, behavior, targets = _build_process(mdp), mdp.behavior, mdp.targets
    terms = recursions.DRTerms(process, behavior, targets, [mdp.q_hats])
    markov = recursions.MarkovBounds(process, (pairs for _, pairs in iterate_occupancies(process, behavior)), targets)
    value, start = recursions.sweep_steps(process, targets, [terms, markov])
    tree = start + sum(terms.transition) + sum(terms.reward)
    true_q = np.array([[q for q, _ in iterate_backups(process, target)][::-1] for target in targets])
    return {
        "value": recursions.subtract_baseline([compute_value(process, target) for target in targets]),
        "unbiased": value,
        "decomposition": tree + sum(terms.q_errors[0]),
        "trajectory_is": sum(
            coefficient * [*recursions.iterate_trajectory_is_moments(process, behavior, targets[i], targets[j])][-1]
            for coefficient, i, j in recursions.get_bilinear_terms(targets)
        ),
        "attains": mdp.arithmetic.substitute_symbols(enumerated_dr_variance, np.array(mdp.q_hats).flat, true_q.flat),
        "tree": tree,
        "dag": start + sum(markov.dag_terms),
        "stationary": start + markov.compute_stationary_bound(),
    }


def _build_process(mdp: SymbolicMDP) -> DecisionProcess:
    rows = [(s, a, branch) for a in (0, 1) for s in (0, 1) for branch in mdp.branches[s, a]]
    state, action, next_state = np.array([(s, a, branch.next_state) for s, a, branch in rows]).T
    columns = zip(*((branch.probability, branch.reward, branch.noise**2) for *_, branch in rows), strict=True)
    outcomes = Outcomes(state, action, next_state, next_state == TERMINAL, *map(mdp.arithmetic.to_array, columns))
    return DecisionProcess(TransitionKernel(outcomes, (2, 2), mdp.arithmetic), mdp.start, mdp.horizon, mdp.gamma)
