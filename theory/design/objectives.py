"""The targets' bounds as functions of the behavior policy b, [H, S, A], with their gradients and dual bounds."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np

from sb3_ope.theory.mdp.arithmetic import SMALLEST_NORMAL
from sb3_ope.theory.mdp.process import iterate_occupancies, iterate_optimal_backups, sum_over_actions
from sb3_ope.theory.mdp.tabular_mdp import TabularMDP
from sb3_ope.theory.variance import recursions
from sb3_ope.theory.variance.recursions import StepMoments, get_bilinear_terms


class Iterate(NamedTuple):
    """A behavior policy and what follows from it."""

    policy: np.ndarray  # [H, S, A]
    occupancy: np.ndarray  # [H, S, A]
    value: float
    variances: np.ndarray  # [J], each target's bound


def allocate_steps(mdp: TabularMDP) -> np.ndarray:
    """[H, S, A], with each step in Fortran order, like the kernel's tables."""
    return np.empty((mdp.step_count, mdp.n_actions, mdp.n_states)).swapaxes(1, 2)


def stack_occupancies(mdp: TabularMDP, weights: np.ndarray, discount: float = 1) -> np.ndarray:
    result = allocate_steps(mdp)
    for row, (_, pairs) in zip(result, iterate_occupancies(mdp, weights, discount), strict=True):
        row[:] = pairs
    return result


def stack_q_values(mdp: TabularMDP, weights: np.ndarray, rewards: np.ndarray, discount: float = 1) -> np.ndarray:
    """Q_t = rewards_t + discount E[sum_a' weights_{t+1} Q_{t+1}], for ``rewards`` that may depend on the step."""
    result, values = allocate_steps(mdp), np.zeros(mdp.n_states)
    weights, rewards = mdp.broadcast_steps(weights), mdp.broadcast_steps(rewards)
    for t in reversed(range(mdp.step_count)):
        np.add(rewards[t], mdp.kernel.compute_expectation(discount * values), out=result[t])
        values = sum_over_actions(weights[t], result[t])
    return result


def compute_advantages(mdp: TabularMDP, policy: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    advantages = stack_q_values(mdp, policy, rewards)
    advantages -= np.einsum("tsa,tsa->ts", policy, advantages)[..., None]
    return advantages


def get_discounted_rewards(mdp: TabularMDP) -> np.ndarray:
    """[1 or H, S, A], gamma^t R(s, a)."""
    discounts = mdp.gamma ** np.arange(1 if mdp.gamma == 1 else mdp.step_count)
    return discounts[:, None, None] * mdp.kernel.mean_reward


class Objective(ABC):
    """The bounds f_j(b) of J estimands, each a list of one target, or of a target and a baseline.

    :ivar tables: for each estimand, the [1 or H, S, A] coefficients of its bound.
    """

    def __init__(self, mdp: TabularMDP, estimands: Sequence[list[np.ndarray]]) -> None:
        self.mdp, self.estimands = mdp, estimands
        self.start_terms = np.zeros(len(estimands))
        self.tables: list[list[np.ndarray]] = []

    def evaluate_policy(self, policy: np.ndarray) -> Iterate:
        occupancy = stack_occupancies(self.mdp, policy)
        rewards_by_step = np.einsum("tsa,sa->t", occupancy, self.mdp.kernel.mean_reward)
        value = float(rewards_by_step @ self.mdp.gamma ** np.arange(self.mdp.step_count))
        return Iterate(policy, occupancy, value, self.start_terms + self.compute_variances(policy, occupancy))

    def truncate_steps(self, step_count: int) -> Self:
        """This objective without the steps from ``step_count`` on."""
        truncated = copy(self)
        truncated.mdp, truncated.tables = copy(self.mdp), [[x[:step_count] for x in tables] for tables in self.tables]
        truncated.mdp.step_count = step_count
        truncated.estimands = [[target[:step_count] for target in targets] for targets in self.estimands]
        return truncated

    @abstractmethod
    def compute_variances(self, policy: np.ndarray, occupancy: np.ndarray) -> np.ndarray:
        """[J], without the start terms."""

    @abstractmethod
    def compute_gains(self, iterate: Iterate, weights: np.ndarray) -> tuple[np.ndarray, Any]:
        """Non-negative G, [H, S, A], and a scale u, with -d(weights . f) / d b_t(a | s) = G d^b_t(s) / u."""

    @abstractmethod
    def compute_dual_bound(self, iterate: Iterate, weights: np.ndarray, multiplier: float) -> float:
        """A lower bound on the minimum over b of weights . f(b) - multiplier * value(b)."""

    @abstractmethod
    def add_noise(self, relative_std: float) -> "Objective":
        """This objective if the outcome of every pair had at least this share of the typical standard deviation."""

    def _collect_steps(self, index: int, compute: Callable[[StepMoments], Any]) -> list[Any]:
        results: list[Any] = []
        accumulator = SimpleNamespace(add_step=lambda step: results.append(compute(step)))
        self.start_terms[index] = recursions.sweep_steps(self.mdp, self.estimands[index], [accumulator])[1]
        return results


class MarkovObjective(Objective):
    """f_j = start_j + sum c_j / d, where d is the occupancy by step (``dag``) or its sum over steps (``stationary``).

    It is convex in d. Its negative gradient g = c / d^2 acts as a reward, so a linearized problem is an MDP.
    """

    def __init__(self, mdp: TabularMDP, estimands: Sequence[list[np.ndarray]], *, is_pooled: bool) -> None:
        super().__init__(mdp, estimands)
        self._is_pooled = is_pooled
        for index, targets in enumerate(estimands):
            numerators = recursions.MarkovNumerators(mdp, targets)
            by_step = self._collect_steps(index, numerators.compute_step_numerator)
            tables = [numerators.compute_pooled_numerator()] if is_pooled else by_step
            self.tables.append([np.maximum([table.T for table in tables], 0).swapaxes(1, 2)])

    def compute_variances(self, policy: np.ndarray, occupancy: np.ndarray) -> np.ndarray:
        visits = self._pool_steps(occupancy)
        return np.array([self.mdp.kernel.arithmetic.divide(c, visits).sum() for (c,) in self.tables])

    def compute_gains(self, iterate: Iterate, weights: np.ndarray) -> tuple[np.ndarray, Any]:
        return stack_q_values(self.mdp, iterate.policy, self._compute_gradient(iterate, weights)[1]), 1

    def compute_dual_bound(self, iterate: Iterate, weights: np.ndarray, multiplier: float) -> float:
        """c / d >= 2 sqrt(c g) - g d for every g >= 0, and the maximum of the linear part is a planning problem.

        With g = c / d^2 this is the Frank-Wolfe bound. Subtracting each pair's advantage from g removes the planner's
        gain from small errors in b, so the gap shrinks with their square.
        """
        mdp, (numerator, gradient) = self.mdp, self._compute_gradient(iterate, weights)
        value_rewards = multiplier * get_discounted_rewards(mdp)
        advantages = compute_advantages(mdp, iterate.policy, gradient + value_rewards)
        if self._is_pooled:
            visits = np.maximum(self._pool_steps(iterate.occupancy), SMALLEST_NORMAL)
            advantages = self._pool_steps(advantages * iterate.occupancy) / visits
        bounds = []
        for g in (gradient, np.maximum(gradient - advantages, 0) * (numerator > 0)):
            (q,) = deque(iterate_optimal_backups(mdp, g + value_rewards, 1), maxlen=1)
            bounds.append(2 * np.sqrt(numerator * g).sum() - mdp.start @ q.max(axis=1))
        return float(weights @ self.start_terms + max(bounds))

    def add_noise(self, relative_std: float) -> "MarkovObjective":
        noisy, is_live = copy(self), ~self.mdp.terminal[:, None]
        noisy.tables = []
        for (numerator,), targets in zip(self.tables, self.estimands, strict=True):
            occupancies = (stack_occupancies(self.mdp, target, self.mdp.gamma) for target in targets)
            squares = sum(self._pool_steps(occupancy) ** 2 for occupancy in occupancies) * is_live
            typical_std = np.sqrt(numerator).sum() / np.sqrt(squares).sum()
            noisy.tables.append([np.maximum(numerator, (relative_std * (typical_std or 1)) ** 2 * squares)])
        return noisy

    def _pool_steps(self, occupancy: np.ndarray) -> np.ndarray:
        return occupancy.sum(axis=0, keepdims=True) if self._is_pooled else occupancy

    def _compute_gradient(self, iterate: Iterate, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        divide, visits = self.mdp.kernel.arithmetic.divide, self._pool_steps(iterate.occupancy)
        numerator = np.asarray(sum(weight * c for weight, (c,) in zip(weights, self.tables, strict=True)))
        return numerator, divide(divide(numerator, visits), visits)


class TreeObjective(Objective):
    """f_j = start_j + sum over histories of a non-negative coefficient / prod_t b_t, which is convex in the table b."""

    def __init__(self, mdp: TabularMDP, estimands: Sequence[list[np.ndarray]]) -> None:
        super().__init__(mdp, estimands)
        for index in range(len(estimands)):
            by_step = self._collect_steps(index, lambda step: step.covariances)
            self.tables.append(list(np.swapaxes(by_step, 0, 1) + mdp.kernel.mean_reward_var))

    def solve_single_target(self) -> np.ndarray:
        """The exact minimizer for one target e, by Cauchy-Schwarz in each state, from the last step to the first:

        U_t = Var(r + gamma V_{t+1}) + gamma^2 E[W_{t+1}(s')],   b_t ~ e sqrt(U_t),   W_t = (sum_a e sqrt(U_t))^2
        """
        mdp, ((target,),), ((variances,),) = self.mdp, self.estimands, self.tables
        policy, minimum = allocate_steps(mdp), np.zeros(mdp.n_states)
        for t in reversed(range(mdp.step_count)):
            policy[t] = target[t % len(target)] * np.sqrt(variances[t] + mdp.kernel.compute_expectation(minimum))
            minimum = (mdp.gamma * policy[t].sum(axis=1)) ** 2
        return policy

    def compute_variances(self, policy: np.ndarray, occupancy: np.ndarray) -> np.ndarray:
        variances = np.zeros(len(self.estimands))
        for index, coefficient, k, covariance in self._iterate_terms(policy):
            variances[index] += coefficient * np.sum(stack_occupancies(self.mdp, k, self.mdp.gamma**2) * covariance)
        return np.maximum(variances, 0)

    def compute_gains(self, iterate: Iterate, weights: np.ndarray) -> tuple[np.ndarray, Any]:
        gains, discount = np.zeros_like(iterate.policy), self.mdp.gamma**2
        for index, coefficient, k, covariance in self._iterate_terms(iterate.policy):
            masses, q = stack_occupancies(self.mdp, k, discount), stack_q_values(self.mdp, k, covariance, discount)
            gains += weights[index] * coefficient * masses * q
        return np.maximum(gains, 0) / iterate.policy, iterate.occupancy.sum(axis=2, keepdims=True)

    def compute_dual_bound(self, iterate: Iterate, weights: np.ndarray, multiplier: float) -> float:
        """The minimum of the linearization in b. With a multiplier it is only a local test: value(b) is not concave."""
        gains, state_occupancy = self.compute_gains(iterate, weights)
        if multiplier:
            gains += (
                multiplier
                * state_occupancy
                * compute_advantages(self.mdp, iterate.policy, get_discounted_rewards(self.mdp))
            )
        gap = gains.max(axis=2).sum() - (gains * iterate.policy).sum()
        variances = self.start_terms + self.compute_variances(iterate.policy, iterate.occupancy)
        return float(weights @ variances - multiplier * iterate.value - gap)

    def add_noise(self, relative_std: float) -> "TreeObjective":
        noisy, is_live = copy(self), ~self.mdp.terminal[:, None]
        noisy.tables = [list(covariances) for covariances in self.tables]
        for covariances, targets in zip(noisy.tables, self.estimands, strict=True):
            for index, target in zip((0, -1), targets, strict=False):
                occupancy = stack_occupancies(self.mdp, target, self.mdp.gamma) * is_live
                typical_std = np.average(np.sqrt(covariances[index]), weights=occupancy)
                covariances[index] = np.maximum(covariances[index], (relative_std * (typical_std or 1)) ** 2 * is_live)
        return noisy

    def _iterate_terms(self, policy: np.ndarray) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        """For each bilinear term: the estimand's index, the coefficient, k = e_i e_j / b, and the covariances."""
        for index, (targets, covariances) in enumerate(zip(self.estimands, self.tables, strict=True)):
            for (coefficient, i, j), covariance in zip(get_bilinear_terms(targets), covariances, strict=True):
                yield index, coefficient, targets[i] * targets[j] / policy, covariance
