"""The recursions behind the variances and bounds. The symbolic checks run this same code on polynomials.

Steps are t = 0..H-1. b is the behavior policy, e the target, rho = e / b, and w_t = rho_0 ... rho_t. Q_t and V_t are
the target's true values. A policy or Q-hat is [H, S, A], or [1, S, A] if it does not depend on t.

``targets`` is [e] for one value, or [e, c] for the difference between the values of e and a baseline c. Estimates and
influence functions subtract, so each variance of a difference is B(e, e) - 2 B(e, c) + B(c, c) for a bilinear form B.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from sb3_ope.theory.mdp.kernel import TransitionKernel
from sb3_ope.theory.mdp.process import (
    DecisionProcess,
    compute_initial_values,
    iterate_backups,
    iterate_occupancies,
    sum_over_actions,
)

_STEP_BLOCK_SIZE = 64
_OUTCOME_BLOCK_SIZE = 512


def get_bilinear_terms(targets: Sequence[np.ndarray]) -> list[tuple[int, int, int]]:
    """(coefficient, i, j) for each B(targets[i], targets[j]) in the variance."""
    return [(1, 0, 0)] if len(targets) == 1 else [(1, 0, 0), (-2, 0, 1), (1, 1, 1)]


def subtract_baseline(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else values[0] - values[1]


class StepMoments(NamedTuple):
    """One step's moments. With Y_i = R(s, a, s') + gamma V^i_{t+1}(s') for target i:"""

    t: int
    q: list[np.ndarray]  # [S, A] for each target, E[Y_i]
    covariances: list[np.ndarray]  # [S, A] for each bilinear term, Cov_{s'}(Y_i, Y_j)
    next_values: list[np.ndarray]  # [S] for each target, gamma V^i_{t+1}


class Accumulator(Protocol):
    def add_step(self, step: StepMoments) -> None: ...


def sweep_steps(
    process: DecisionProcess, targets: Sequence[np.ndarray], accumulators: Sequence[Accumulator]
) -> tuple[Any, Any]:
    """Pass every step to the accumulators. Returns the value and the start term, Var V_0(s_0).

    Only V is stored, and Q is recomputed in the forward pass, so memory is O(H S) and not O(H S A).
    """
    if process.is_infinite:
        initial_values = [compute_initial_values(process, target)[1] for target in targets]
        step = _compute_moments(process, 0, initial_values)
        steps: Iterable[StepMoments] = (step._replace(t=t) for t in range(process.step_count))
    else:
        stacks = [[process.start * 0, *(values for _, values in iterate_backups(process, e))] for e in targets]
        initial_values = [stack.pop() for stack in stacks]
        steps = (_compute_moments(process, t, [stack.pop() for stack in stacks]) for t in range(process.step_count))
    for step in steps:
        for accumulator in accumulators:
            accumulator.add_step(step)
    values = subtract_baseline(initial_values)
    mean = process.start @ values
    return mean, process.kernel.arithmetic.remove_rounding_error(process.start @ (values - mean) ** 2, mean)


def _compute_moments(process: DecisionProcess, t: int, values: list[np.ndarray]) -> StepMoments:
    next_values = [array * process.gamma for array in values]
    q, covariances = map(list, zip(*map(process.kernel.compute_backup_moments, next_values), strict=True))
    if len(values) == 2:  # the polarization identity
        midpoint_variance = process.kernel.compute_backup_moments((next_values[0] + next_values[1]) / 2)[1]
        covariances.insert(1, midpoint_variance * 2 - (covariances[0] + covariances[1]) / 2)
    return StepMoments(t, q, covariances, next_values)


class DRTerms:
    """The terms of Var(DR) at each step. With k = e^2 / b and m_t(s) = E[w_{t-1}^2; s_t = s]:

        transition_t = gamma^2t sum_{s,a} m_t k Var_{s'}[R(s, a, s') + gamma V_{t+1}(s')]
        reward_t     = gamma^2t sum_{s,a} m_t k E_{s'}[Var(r | s, a, s')]
        q_error_t    = gamma^2t sum_s m_t Var_{a ~ b}[rho (Qhat_t - Q_t)]

    This is Theorem 1 of Jiang and Li (2016), with the covariance of r and V(s') that it omits. B(e, c) has
    k = e c / b, and covariances in place of the variances.

    :param q_hat_sets: any number of choices of Q-hat, each with one table for each target.
    """

    def __init__(
        self,
        process: DecisionProcess,
        behavior: np.ndarray,
        targets: Sequence[np.ndarray],
        q_hat_sets: Sequence[Sequence[np.ndarray]],
    ) -> None:
        ratios = [compute_likelihood_ratios(process.kernel, behavior, target) for target in targets]
        self._kernel, self._terms = process.kernel, get_bilinear_terms(targets)
        self._masses = [
            iterate_occupancies(process, targets[i] * ratios[j], process.gamma**2) for _, i, j in self._terms
        ]
        self._behavior, self._ratios = process.broadcast_steps(behavior), list(map(process.broadcast_steps, ratios))
        self._q_hat_sets = [list(map(process.broadcast_steps, q_hats)) for q_hats in q_hat_sets]
        self.transition: list[Any] = []
        self.reward: list[Any] = []
        self.q_errors: list[list[Any]] = [[] for _ in q_hat_sets]

    def add_step(self, step: StepMoments) -> None:
        behavior = self._behavior[step.t]
        state_masses, pair_masses = zip(*map(next, self._masses), strict=True)
        self.transition.append(self._sum_terms(pair_masses, step.covariances))
        self.reward.append(self._sum_terms(pair_masses, [self._kernel.mean_reward_var] * len(self._terms)))
        for q_hats, q_error in zip(self._q_hat_sets, self.q_errors, strict=True):
            errors = [q_hat[step.t] - q for q_hat, q in zip(q_hats, step.q, strict=True)]
            for error, ratios in zip(errors, self._ratios, strict=True):
                error *= ratios[step.t]
                error -= sum_over_actions(behavior, error)[:, None]
            covariances = [np.einsum("sa,sa,sa->s", behavior, errors[i], errors[j]) for _, i, j in self._terms]
            q_error.append(self._sum_terms(state_masses, covariances))

    def _sum_terms(self, masses: Sequence[np.ndarray], covariances: Sequence[np.ndarray]) -> Any:
        products = map(self._kernel.arithmetic.sum_products, masses, covariances)
        return sum(product * term[0] for product, term in zip(products, self._terms, strict=True))


class MarkovNumerators:
    """The parts of the DAG and stationary bounds that do not depend on the behavior policy.

    With D_t = gamma^t d^e_t, the target's discounted state-action occupancy:

        step numerator_t(s, a) = Var(D_t (r + gamma V_{t+1}(s')) | s, a)
        pooled numerator(s, a) = Var(sum_t D_t (r + gamma V_{t+1}(s')) | s, a)

    In the second, one draw of (r, s') serves the whole sum. For a difference, the baseline's expression is subtracted
    inside each variance.
    """

    def __init__(self, process: DecisionProcess, targets: Sequence[np.ndarray]) -> None:
        self._kernel, self._terms = process.kernel, get_bilinear_terms(targets)
        self._occupancies = [iterate_occupancies(process, target, process.gamma) for target in targets]
        self._sums = [_OccupancySums(process, target) for target in targets]

    def compute_step_numerator(self, step: StepMoments) -> np.ndarray:
        """Call it once for each step, in order."""
        state_masses, masses = zip(*map(next, self._occupancies), strict=True)
        for sums, *arguments in zip(self._sums, state_masses, masses, step.next_values, strict=True):
            sums.add_step(*arguments)
        return sum(  # type: ignore[return-value]
            masses[i] * masses[j] * (covariance + self._kernel.mean_reward_var) * coefficient
            for (coefficient, i, j), covariance in zip(self._terms, step.covariances, strict=True)
        )

    def compute_pooled_numerator(self) -> np.ndarray:
        kernel = self._kernel
        mass, weighted_values = map(subtract_baseline, zip(*(sums.get_totals() for sums in self._sums), strict=True))
        variance = kernel.compute_variance(mass[kernel.pair_indices] * kernel.outcomes.reward + weighted_values)
        return variance + kernel.to_table(mass**2) * kernel.mean_reward_var


class MarkovBounds:
    """The DAG and stationary bounds, without the start term. With d^b_t the behavior policy's occupancy:

        dag        = sum_t sum_{s,a} step numerator_t / d^b_t
        stationary = sum_{s,a} pooled numerator / sum_t d^b_t

    The first is Theorem 3 of Jiang and Li (2016).

    :param visits: d^b_t for each step, [S, A].
    """

    def __init__(self, process: DecisionProcess, visits: Iterable[np.ndarray], targets: Sequence[np.ndarray]) -> None:
        self._arithmetic, self._visits = process.kernel.arithmetic, iter(visits)
        self._numerators = MarkovNumerators(process, targets)
        self.total_visits = process.kernel.mean_reward * 0
        self.dag_terms: list[Any] = []

    def add_step(self, step: StepMoments) -> None:
        visits = next(self._visits)
        self.dag_terms.append(self._arithmetic.divide(self._numerators.compute_step_numerator(step), visits).sum())
        self.total_visits += visits

    def compute_stationary_bound(self) -> Any:
        return self._arithmetic.divide(self._numerators.compute_pooled_numerator(), self.total_visits).sum()


class _OccupancySums:
    """sum_t D_t(s, a) for each pair, and sum_t D_t(s, a) gamma V_{t+1}(s') for each outcome.

    Steps are summed in blocks, so that each random memory access fetches the values of a whole block. A target that
    does not depend on t is factored out of the sums, which then run over states and not pairs.
    """

    def __init__(self, process: DecisionProcess, target: np.ndarray) -> None:
        self._kernel, self._constant_target = process.kernel, target[0] if len(target) == 1 else None
        self._rows = self._kernel.pair_indices if self._constant_target is None else self._kernel.outcomes.state
        block_size, dtype = min(_STEP_BLOCK_SIZE, process.step_count), process.start.dtype
        self._masses = np.zeros((block_size, self._rows.max() + 1), dtype)
        self._next_values = np.zeros((block_size, len(process.start) + 1), dtype)
        self._total_mass, self._weighted_values = np.zeros_like(self._masses[0]), np.zeros(len(self._rows), dtype)
        self._pending_count = 0

    def add_step(self, state_mass: np.ndarray, pair_mass: np.ndarray, next_values: np.ndarray) -> None:
        self._masses[self._pending_count] = pair_mass.ravel("F") if self._constant_target is None else state_mass
        self._next_values[self._pending_count, :-1] = next_values
        self._pending_count += 1
        if self._pending_count == len(self._masses):
            self._flush_block()

    def get_totals(self) -> tuple[np.ndarray, np.ndarray]:
        if self._pending_count:
            self._flush_block()
        if (target := self._constant_target) is None:
            return self._total_mass, self._weighted_values
        probabilities = target.ravel("F")[self._kernel.pair_indices]
        return (self._total_mass[:, None] * target).ravel("F"), self._weighted_values * probabilities

    def _flush_block(self) -> None:
        self._total_mass += self._masses[: self._pending_count].sum(axis=0)
        masses, next_values = (block[: self._pending_count].T.copy() for block in (self._masses, self._next_values))
        for first in range(0, len(self._rows), _OUTCOME_BLOCK_SIZE):
            block = slice(first, first + _OUTCOME_BLOCK_SIZE)
            factors = masses.take(self._rows[block], axis=0), next_values.take(self._kernel.successors[block], axis=0)
            self._weighted_values[block] += np.einsum("ot,ot->o", *factors)
        self._pending_count = 0


def iterate_trajectory_is_moments(
    process: DecisionProcess, behavior: np.ndarray, first: np.ndarray, second: np.ndarray
) -> Iterator[Any]:
    """E[w^first_last w^second_last G^2] for the return G of the last 1, 2, ..., H steps.

    With k = first * second / b, T[f](s) = sum_{a,s'} k P f, and (u0, u1, u2) = (1, 0, 0) after the last step:

    u0 <- T[u0],   u1 <- T[r u0 + gamma u1],   u2 <- T[r^2 u0 + 2 gamma r u1 + gamma^2 u2]
    """
    kernel, gamma, reward = process.kernel, process.gamma, process.kernel.outcomes.reward
    rewards, squares = kernel.build_matrix(reward), kernel.build_matrix(reward * reward + kernel.outcomes.reward_var)
    u0, u1, u2, expect = process.start * 0 + 1, process.start * 0, process.start * 0, kernel.compute_expectation
    for k in process.broadcast_steps(first * compute_likelihood_ratios(kernel, behavior, second))[::-1]:
        tables = (
            expect(u0, terminal_value=1),
            expect(u0, rewards, terminal_value=1) + expect(u1 * gamma),
            expect(u0, squares, terminal_value=1) + expect(u1 * gamma * 2, rewards) + expect(u2 * gamma**2),
        )
        u0, u1, u2 = (kernel.arithmetic.multiply(table, k).sum(axis=1) for table in tables)
        yield kernel.arithmetic.sum_products(u2, process.start)


def compute_weight_moment(process: DecisionProcess, behavior: np.ndarray, target: np.ndarray, power: int) -> Any:
    """E[w_last^power], by u <- sum_{a,s'} b rho^power P u from u = 1. A terminated episode keeps its weight."""
    kernel, u = process.kernel, process.start * 0 + 1
    weights = behavior * compute_likelihood_ratios(kernel, behavior, target) ** power
    for table in process.broadcast_steps(weights)[::-1]:
        u = kernel.arithmetic.multiply(kernel.compute_expectation(u, terminal_value=1), table).sum(axis=1)
    return kernel.arithmetic.sum_products(u, process.start)


def compute_likelihood_ratios(kernel: TransitionKernel, behavior: np.ndarray, target: np.ndarray) -> np.ndarray:
    """e / b, and 0 for an action that b never takes. The caller checks whether the target reaches that action."""
    ratios = kernel.arithmetic.divide(*np.broadcast_arrays(target, behavior))
    ratios[np.broadcast_to(behavior == 0, ratios.shape)] = 0
    return ratios
