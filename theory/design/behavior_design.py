"""The behavior policy that minimizes the largest Cramer-Rao bound among several targets."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from numbers import Real
from typing import Any, get_args

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.common.validation import check_integer, check_name
from sb3_ope.policies.tabular import TabularPolicy
from sb3_ope.theory.design import solver
from sb3_ope.theory.design.objectives import MarkovObjective, Objective, TreeObjective, stack_occupancies
from sb3_ope.theory.mdp import support
from sb3_ope.theory.mdp.policy_tables import add_step_axis, prepare_targets
from sb3_ope.theory.mdp.tabular_mdp import TabularMDP
from sb3_ope.theory.mdp.validation import check_cell_count
from sb3_ope.theory.mdp.values import optimal_policy
from sb3_ope.theory.variance.bounds import Structure

_MAX_CELLS = 25_000_000  # the solver holds about a dozen [H, S, A] tables: 2.4 GB
_INITIAL_EPSILON = 0.1  # heuristic: every action starts with a probability that a few updates can raise
_MIN_NOISE_FLOOR = 1e-6  # keeps the support that a finite bound needs


class BehaviorDesign(TabularPolicy):
    """An optimized behavior policy. Pass it to ``collect``, or to the theory functions as ``behavior``.

    :param variances: [J], each target's bound under it, per episode.
    :param lower_bound: no behavior policy that meets ``min_value`` has a largest bound below this.
    :param value: the behavior policy's own expected return.
    """

    def __init__(
        self,
        behavior: np.ndarray,
        *,
        structure: Structure,
        variances: np.ndarray,
        lower_bound: float,
        value: float,
        warnings: tuple[str, ...],
    ) -> None:
        super().__init__(behavior)
        self.structure, self.variances, self.lower_bound = structure, variances, lower_bound
        self.value, self.warnings = value, warnings

    def __repr__(self) -> str:
        summary = (
            f"Behavior policy for {len(self.variances)} target(s): largest {self.structure} bound {self.variance:.6g} "
            f"per episode, duality gap {self.gap:.2%}, own value {self.value:.5g}"
        )
        return "\n".join([summary, *self.warnings])

    @property
    def behavior(self) -> np.ndarray:
        """The action probabilities, [H, S, A]."""
        return self.probs

    @property
    def variance(self) -> float:
        """The largest of the targets' bounds, per episode."""
        return float(self.variances.max())

    @property
    def gap(self) -> float:
        """The relative duality gap: the optimum is at most this share below ``variance``."""
        return max(1 - self.lower_bound / self.variance, 0.0) if self.variance else 0.0


def optimize_behavior(
    mdp: TabularMDP,
    targets: Sequence[Any] | Mapping[str, Any],
    structure: Structure = "stationary",
    min_value: float | None = None,
    *,
    baseline: Any = None,
    noise_floor: float = 0.05,
    tolerance: float = 1e-3,
    max_iterations: int = 2000,
    deterministic: bool = True,
) -> BehaviorDesign:
    """The behavior policy, [H, S, A], under which the largest of the targets' bounds is smallest.

    For ``dag`` and ``stationary`` the problem is convex in the occupancy, and the result is optimal among all behavior
    policies. For ``tree`` it is optimal among Markov policies, and for one target among all. Only ``tree`` with an
    active ``min_value`` gives a local optimum.

    :param targets: a list or dict of policies.
    :param min_value: the lowest expected return allowed to the behavior policy itself.
    :param baseline: minimizes the bounds of the differences, each target's value minus this policy's.
    :param noise_floor: the bounds give no weight to a deterministic transition, yet an estimator has to observe it.
        So every transition counts as having at least this share of the typical standard deviation. The reported
        variances and gap are those of the MDP itself.
    :param tolerance: the relative duality gap at which to stop.
    """
    check_name(structure, get_args(Structure), "structure")
    check_integer("max_iterations", max_iterations, 0)
    for name, number in (("tolerance", tolerance), ("noise_floor", noise_floor)):
        if not isinstance(number, Real) or not 0 <= float(number) < 1:
            raise InputError(f"{name} is {number!r}. Pass a share from 0 to below 1.")
    policies = list(targets.values()) if isinstance(targets, Mapping) else targets
    if not isinstance(policies, list | tuple) or not policies:
        raise InputError("targets must be a list of one or more policies. For one policy, pass [target].")
    estimands = [prepare_targets(mdp, target, baseline, deterministic) for target in policies]
    if mdp.is_infinite:
        raise InputError("optimize_behavior needs a finite horizon. Pass the time limit of the logged episodes.")
    check_cell_count(mdp.step_count * mdp.unobserved.size, "The behavior policy", _MAX_CELLS)
    tables = [table for estimand in estimands for table in estimand]
    messages = support.describe_unobserved_pairs(mdp, tables)

    mdp = copy(mdp)
    mdp.kernel = mdp.kernel.merge_equal_rows()
    with np.errstate(over="ignore", invalid="ignore"):
        objective = (
            TreeObjective(mdp, estimands)
            if structure == "tree"
            else MarkovObjective(mdp, estimands, is_pooled=structure == "stationary")
        )
        constraint = _create_constraint(objective, min_value)
        noisy = objective.add_noise(max(noise_floor, _MIN_NOISE_FLOOR))
        policy = _create_initial_policy(noisy, tables)
        # Under "tree" only the unconstrained problem is convex, so it supplies the lower bound.
        dual_constraint = None if structure == "tree" else constraint
        solution = dual = solver.solve_in_stages(noisy, policy, dual_constraint, tolerance, max_iterations)
        if constraint and solution.best.value < constraint.minimum:
            solution = solver.solve_in_stages(noisy, policy, constraint, tolerance, max_iterations)
            messages.append(
                "Under structure='tree' with min_value, the optimum is local, and the gap overstates its error."
            )
        best = objective.evaluate_policy(solution.best.policy)
        lower_bound = solver.compute_lower_bound(objective, dual.certificate, dual.multipliers)
    if not np.isfinite(best.variances).all():
        raise InputError(f"The {structure} bound overflows. Use a shorter horizon, or structure='stationary'.")
    if solution.lower_bound < (1 - tolerance) * solution.best.variances.max():
        messages.append(f"The gap is above tolerance after max_iterations={max_iterations}. Increase max_iterations.")
    return BehaviorDesign(
        best.policy,
        structure=structure,
        variances=best.variances,
        lower_bound=float(np.fmax(lower_bound, objective.start_terms.max())),
        value=best.value,
        warnings=support.emit_warnings(messages),
    )


def _create_constraint(objective: Objective, min_value: float | None) -> solver.ValueConstraint | None:
    if min_value is None or min_value == -math.inf:
        return None
    best = objective.evaluate_policy(solver.normalize_policy(add_step_axis(optimal_policy(objective.mdp))))
    if not isinstance(min_value, Real) or not min_value < best.value:
        raise InputError(
            f"min_value is {min_value!r}, and the optimal policy's value is {best.value:.6g}. "
            "Pass a number below that, so that the behavior policy can explore."
        )
    return solver.ValueConstraint(float(min_value), best)


def _create_initial_policy(objective: Objective, targets: list[np.ndarray]) -> np.ndarray:
    """The policy with the targets' mean occupancy, plus exploration; or the exact solution, if there is one."""
    if isinstance(objective, TreeObjective) and len(targets) == 1:
        return solver.normalize_policy(objective.solve_single_target())
    mdp = objective.mdp
    policy = solver.normalize_policy(np.asarray(sum(stack_occupancies(mdp, target) for target in targets)))
    epsilon = _INITIAL_EPSILON / (mdp.step_count if isinstance(objective, TreeObjective) else 1)
    return (1 - epsilon) * policy + epsilon / mdp.n_actions
