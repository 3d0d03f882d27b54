"""Minimizes the largest of several bounds, subject to a minimum value, by an augmented Lagrangian method."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sb3_ope.theory.design.objectives import (
    Iterate,
    Objective,
    TreeObjective,
    compute_advantages,
    get_discounted_rewards,
    stack_occupancies,
)

# These settings affect only the speed, as the duality gap certifies the result. They are heuristic, from trials on
# FrozenLake, Taxi, ICU-Sepsis and random MDPs.
_SMOOTHING_POWER = 8  # the maximum over targets is replaced by a weighted power mean with this exponent
_PENALTY = 4  # of the squared constraint violation, in units of the slack to the optimal value
_ROUND_LENGTH = 10  # policy updates between updates of the multipliers
_MAX_LOG_STEP = 2
_MIN_WEIGHT = 1e-4  # so that a target that becomes the worst again regains its weight within a few rounds
_NEGLIGIBLE_SURVIVAL = 0.01  # the share of episodes, relative to the tolerance, that the first stage may cut short
MIN_PROBABILITY = 1e-12  # multiplicative updates cannot leave 0


class ValueConstraint(NamedTuple):
    minimum: float
    best: Iterate  # a policy with the optimal value


class Solution(NamedTuple):
    """The best feasible policy, and the multipliers that gave the largest lower bound, at ``certificate``."""

    best: Iterate
    lower_bound: float
    certificate: Iterate
    multipliers: "Multipliers"
    iteration_count: int


@dataclass(frozen=True)
class Multipliers:
    """Dual variables: ``weights`` of the targets, which sum to 1, and ``value_weight`` of the scaled constraint."""

    weights: np.ndarray
    value_weight: float
    constraint: ValueConstraint | None

    def compute_merit(self, iterate: Iterate) -> float:
        """The augmented Lagrangian: the log of the power mean of the bounds, plus the constraint's penalty."""
        largest = iterate.variances.max()
        log_mean = (
            np.log(largest)
            + np.log(self.weights @ (iterate.variances / largest) ** _SMOOTHING_POWER) / _SMOOTHING_POWER
        )
        return log_mean + self.update(iterate).value_weight ** 2 / (2 * _PENALTY)

    def update(self, iterate: Iterate) -> "Multipliers":
        """The multipliers for which the plain Lagrangian has the gradient of :meth:`compute_merit` at ``iterate``."""
        weights = self.weights * (iterate.variances / iterate.variances.max()) ** _SMOOTHING_POWER
        violation = (self.constraint.minimum - iterate.value) / self._get_slack() if self.constraint else 0.0
        value_weight = max(self.value_weight + _PENALTY * violation, 0.0)
        return Multipliers(weights / weights.sum(), value_weight, self.constraint)

    def get_linear_weights(self, iterate: Iterate) -> tuple[np.ndarray, float]:
        """The weights of the bounds themselves and of the value, where the fields weight their logarithms."""
        weights = self.weights / iterate.variances
        return weights / weights.sum(), self.value_weight and self.value_weight / self._get_slack() / weights.sum()

    def _get_slack(self) -> float:
        assert self.constraint is not None
        return self.constraint.best.value - self.constraint.minimum


def normalize_policy(weights: np.ndarray) -> np.ndarray:
    """Rows that sum to 1, with no probability of 0. A row of zeros becomes uniform."""
    policy = weights / np.maximum(weights.sum(axis=2, keepdims=True), np.finfo(float).tiny)
    policy += MIN_PROBABILITY
    policy /= policy.sum(axis=2, keepdims=True)
    return policy


def minimize_largest_bound(
    objective: Objective, policy: np.ndarray, multipliers: Multipliers, tolerance: float, max_iterations: int
) -> Solution:
    """Multiplicative policy updates with momentum, which restart when the merit function increases."""
    iterate, constraint = objective.evaluate_policy(policy), multipliers.constraint
    solution = Solution(_restore_feasibility(objective, iterate, constraint), -np.inf, iterate, multipliers, 0)
    velocity, momentum_age, step_size = np.zeros_like(policy), 0, 1.0
    for iteration in range(max_iterations + 1):
        if iteration % _ROUND_LENGTH == 0 or iteration == max_iterations:
            multipliers = multipliers.update(iterate) if iteration else multipliers
            solution = _update_solution(objective, solution, iterate, multipliers)._replace(iteration_count=iteration)
            if solution.lower_bound >= (1 - tolerance) * solution.best.variances.max():
                break
            weights = np.maximum(multipliers.weights, _MIN_WEIGHT)
            multipliers = Multipliers(weights / weights.sum(), multipliers.value_weight, constraint)
        velocity *= momentum_age / (momentum_age + 3)
        velocity += step_size * _compute_direction(objective, iterate, multipliers.update(iterate))
        candidate = objective.evaluate_policy(normalize_policy(iterate.policy * np.exp(velocity)))
        if multipliers.compute_merit(candidate) <= multipliers.compute_merit(iterate):
            iterate, momentum_age, step_size = candidate, momentum_age + 1, min(1.1 * step_size, 1)
        else:
            momentum_age, step_size = 0, step_size if momentum_age > 1 else step_size / 2
    return solution


def solve_in_stages(
    objective: Objective, policy: np.ndarray, constraint: ValueConstraint | None, tolerance: float, max_iterations: int
) -> Solution:
    """If episodes end long before the horizon, solve for their first steps, and start the full problem from there.

    Both stop below ``tolerance``, which leaves room for the effects of truncation and of the noise floor.
    """
    multipliers = Multipliers(np.full(len(objective.estimands), 1 / len(objective.estimands)), 0.0, constraint)
    survival = stack_occupancies(objective.mdp, policy).sum(axis=(1, 2))
    step_count = max(int(np.sum(survival > _NEGLIGIBLE_SURVIVAL * tolerance)), 2)
    if 2 * step_count < len(policy):
        short = objective.truncate_steps(step_count)
        if constraint:
            best = short.evaluate_policy(constraint.best.policy[:step_count])
            constraint = ValueConstraint(constraint.minimum + best.value - constraint.best.value, best)
        initial = replace(multipliers, constraint=constraint)
        first = minimize_largest_bound(short, policy[:step_count], initial, 0.5 * tolerance, max_iterations)
        multipliers, policy = replace(first.multipliers, constraint=multipliers.constraint), policy.copy("K")
        policy[:step_count], max_iterations = first.certificate.policy, max_iterations - first.iteration_count
    return minimize_largest_bound(objective, policy, multipliers, 0.7 * tolerance, max_iterations)


def compute_lower_bound(objective: Objective, iterate: Iterate, multipliers: Multipliers) -> float:
    """By weak duality, no feasible behavior policy has a largest bound below this."""
    weights, multiplier = multipliers.get_linear_weights(iterate)
    offset = multiplier * multipliers.constraint.minimum if multipliers.constraint else 0
    return objective.compute_dual_bound(iterate, weights, multiplier) + offset


def _update_solution(objective: Objective, solution: Solution, iterate: Iterate, multipliers: Multipliers) -> Solution:
    feasible = _restore_feasibility(objective, iterate, multipliers.constraint)
    if feasible.variances.max() < solution.best.variances.max():
        solution = solution._replace(best=feasible)
    if (lower_bound := compute_lower_bound(objective, iterate, multipliers)) > solution.lower_bound:
        solution = solution._replace(lower_bound=lower_bound, certificate=iterate, multipliers=multipliers)
    return solution


def _compute_direction(objective: Objective, iterate: Iterate, multipliers: Multipliers) -> np.ndarray:
    """The change of log b: half the log of each action's gain over the state's mean gain.

    For one step that is the exact minimizer, b ~ sqrt(c). A positive advantage in value adds to the action's gain,
    and a negative one to the mean, which keeps both positive and leaves the fixed points unchanged.
    """
    weights, multiplier = multipliers.get_linear_weights(iterate)
    gains, scale = objective.compute_gains(iterate, weights)
    mean_gains = np.einsum("tsa,tsa->ts", iterate.policy, gains)[..., None]
    if multiplier:
        advantages = compute_advantages(objective.mdp, iterate.policy, get_discounted_rewards(objective.mdp))
        advantages *= multiplier * scale
        gains, mean_gains = gains + np.maximum(advantages, 0), mean_gains - np.minimum(advantages, 0)
    tiny = np.finfo(float).tiny
    gains += tiny
    gains /= mean_gains + tiny
    np.clip(gains, np.exp(-2 * _MAX_LOG_STEP), np.exp(2 * _MAX_LOG_STEP), out=gains)
    np.log(gains, out=gains)
    gains /= 2
    return gains


def _restore_feasibility(objective: Objective, iterate: Iterate, constraint: ValueConstraint | None) -> Iterate:
    """The value is linear in the occupancy, so mixing in the optimal policy's occupancy meets the constraint."""
    if constraint is None or iterate.value >= constraint.minimum:
        return iterate
    share = (constraint.minimum - iterate.value) / (constraint.best.value - iterate.value)
    # In a state that the optimal policy often visits, that mixture can remove the other actions, which "tree" needs.
    while isinstance(objective, TreeObjective):
        share = min(2 * share + 1e-9, (1 + share) / 2)
        mixed = objective.evaluate_policy((1 - share) * iterate.policy + share * constraint.best.policy)
        if mixed.value >= constraint.minimum:
            return mixed
    share += 1e-6 * (1 - share)  # a margin for rounding, and for MIN_PROBABILITY
    occupancy = (1 - share) * iterate.occupancy + share * constraint.best.occupancy
    return objective.evaluate_policy(normalize_policy(occupancy))
