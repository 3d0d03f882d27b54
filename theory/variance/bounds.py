"""Cramer-Rao lower bounds on the variance of one episode's estimate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.common.validation import check_name
from sb3_ope.data.validation import check_horizon
from sb3_ope.theory.mdp import support
from sb3_ope.theory.mdp.infinite_horizon import add_series_remainder
from sb3_ope.theory.mdp.policy_tables import BehaviorMixture, prepare_behavior, prepare_q_hats, prepare_targets
from sb3_ope.theory.mdp.tabular_mdp import TabularMDP
from sb3_ope.theory.variance.decomposition import DRVariance, clip_variances, decompose_variance
from sb3_ope.theory.variance.mixture_tree import MixtureTreeBound
from sb3_ope.theory.variance.recursions import MarkovBounds, sweep_steps
from sb3_ope.theory.variance.visitation import Visitation, compute_policy_visitation

Structure = Literal["tree", "dag", "stationary"]

_ENDLESS_VISIT_COUNT = 1e7  # per episode; solve_expected_visits gives 1e13 times the probability of never terminating
_ENDLESS_EPISODES = (
    "The behavior policy's episodes may never terminate, so one episode holds unlimited data and the stationary bound "
    "omits its transitions. For logged episodes of a finite length, pass episode_length= to cramer_rao_bound."
)


@dataclass(frozen=True, eq=False)
class Analysis:
    """DR's decomposition and the bounds, all per episode.

    :param tree: None under a ``ChangingBehavior``, where ``dr.intrinsic`` is a floor for DR but not a bound.
    """

    value: float
    dr: DRVariance
    tree: float | None
    dag: float
    stationary: float
    warnings: tuple[str, ...]


def cramer_rao_bound(
    mdp: TabularMDP,
    behavior: Any,
    target: Any,
    structure: Structure = "tree",
    *,
    baseline: Any = None,
    episode_length: int | None = None,
    deterministic: bool = True,
) -> float:
    """The least variance of any estimator that is unbiased, or regular for large n, in every MDP of a structure.

    - ``"tree"``: the distribution of (r, s') may depend on the whole history. It limits IS, step-wise IS and DR with
      any independent Q-hat, and DR attains it with the true Q (Jiang and Li 2016, Theorem 2).
    - ``"dag"``: it depends on (t, s, a). This limits estimators that rely on the Markov property, and a tabular model
      for each step attains it for large n (their Theorem 3).
    - ``"stationary"``: it depends on (s, a). This limits estimators that also pool the steps, and the pooled tabular
      model attains it for large n.

    Biased estimators, WIS and WDR among them, can go below a bound at a finite n. Missing support gives infinity,
    with a warning that names the state and action. The equations are in :mod:`sb3_ope.theory.variance.recursions`.

    :param baseline: bounds the difference, the target's value minus this policy's.
    :param episode_length: for ``"stationary"`` under an infinite horizon, the time limit of the logged episodes.
    """
    check_name(structure, get_args(Structure), "structure")
    if episode_length is not None and not (structure == "stationary" and mdp.is_infinite):
        raise InputError("episode_length needs structure='stationary' and horizon=math.inf. Otherwise set the horizon.")
    targets, mixture = prepare_targets(mdp, target, baseline, deterministic), prepare_behavior(mdp, behavior)
    if structure == "tree":
        bound, violation = _compute_tree_bound(mdp, mixture, targets)
        messages = support.describe_violation(violation, "the tree bound is")
    else:
        visitation = compute_policy_visitation(mdp, mixture, targets, check_horizon(episode_length))
        bound = compute_markov_bounds(mdp, visitation, targets)[1][structure]
        messages = describe_visitation(visitation, [structure])
    support.emit_warnings(messages + support.describe_unobserved_pairs(mdp, targets))
    return bound


def analyze(
    mdp: TabularMDP, behavior: Any, target: Any, q_hat: Any, *, baseline: Any = None, deterministic: bool = True
) -> Analysis:
    """``dr_variance`` and all three bounds, from one sweep over the steps."""
    targets = prepare_targets(mdp, target, baseline, deterministic)
    q_hats = prepare_q_hats(mdp, q_hat, len(targets))
    (analysis,) = analyze_tables(mdp, prepare_behavior(mdp, behavior), targets, [q_hats])
    support.emit_warnings(analysis.warnings)
    return analysis


def analyze_tables(
    mdp: TabularMDP, behavior: BehaviorMixture, targets: list[np.ndarray], q_hat_sets: Sequence[list[np.ndarray]]
) -> list[Analysis]:
    visitation = compute_policy_visitation(mdp, behavior, targets)
    accumulator = MarkovBounds(mdp, visitation.by_step, targets)
    value, variances = decompose_variance(mdp, behavior, targets, q_hat_sets, [accumulator])
    bounds = _finalize_bounds(mdp, visitation, variances[0].start, accumulator)
    tree = variances[0].intrinsic if len(behavior.tables) == 1 else None
    messages = (*variances[0].warnings, *describe_visitation(visitation, list(bounds)))
    return [Analysis(value, dr, tree, bounds["dag"], bounds["stationary"], messages) for dr in variances]


def compute_markov_bounds(
    mdp: TabularMDP, visitation: Visitation, targets: list[np.ndarray]
) -> tuple[float, dict[str, float]]:
    """The value, and the DAG and stationary bounds."""
    accumulator = MarkovBounds(mdp, visitation.by_step, targets)
    with np.errstate(over="ignore"):
        value, start = map(float, sweep_steps(mdp, targets, [accumulator]))
    return value, _finalize_bounds(mdp, visitation, start, accumulator)


def describe_visitation(visitation: Visitation, structures: list[str]) -> list[str]:
    messages = []
    for structure in structures:
        messages += support.describe_violation(visitation.violations[structure], f"the {structure} bound is")
    is_endless = visitation.total is not None and visitation.total.sum() > _ENDLESS_VISIT_COUNT
    return [*messages, _ENDLESS_EPISODES] if is_endless and "stationary" in structures else messages


def _finalize_bounds(
    mdp: TabularMDP, visitation: Visitation, start: float, accumulator: MarkovBounds
) -> dict[str, float]:
    if visitation.total is not None:
        accumulator.total_visits = visitation.total
    with np.errstate(over="ignore"):
        dag_terms = clip_variances(accumulator.dag_terms)
        sums = {
            "dag": (add_series_remainder(dag_terms) if mdp.is_infinite else dag_terms).sum(),
            "stationary": accumulator.compute_stationary_bound(),
        }
    return {name: np.inf if visitation.violations[name] else start + float(total) for name, total in sums.items()}


def _compute_tree_bound(
    mdp: TabularMDP, behavior: BehaviorMixture, targets: list[np.ndarray]
) -> tuple[float, str | None]:
    if len(behavior.tables) == 1:
        if violation := support.find_weight_violation(mdp, behavior.tables, targets):
            return np.inf, violation
        return decompose_variance(mdp, behavior, targets, [prepare_q_hats(mdp, 0, len(targets))])[1][0].intrinsic, None
    tree = MixtureTreeBound(mdp, behavior, targets)
    with np.errstate(over="ignore", invalid="ignore"):
        start = sweep_steps(mdp, targets, [tree])[1]
    return (np.inf if tree.violation else float(start + clip_variances(tree.total))), tree.violation
