"""The exact variance of one episode's estimate, for the unbiased estimators. Divide by n for the mean of n episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_ope.theory.mdp import support
from sb3_ope.theory.mdp.infinite_horizon import add_series_remainder
from sb3_ope.theory.mdp.policy_tables import BehaviorMixture, prepare_behavior, prepare_q_hats, prepare_targets
from sb3_ope.theory.mdp.process import compute_value
from sb3_ope.theory.mdp.tabular_mdp import TabularMDP
from sb3_ope.theory.variance import recursions

_VIOLATION_SUBJECT = "IS and DR are biased, and their variances are reported as"


@dataclass(frozen=True, eq=False)
class DRVariance:
    """Var(DR) = start + sum_t (transition_t + reward_t + q_error_t).

    The three arrays are [H]. Under an infinite horizon their last entry includes all later steps.

    :param start: from the random first state.
    :param transition: from the random next state, with the part of the reward that the next state explains.
    :param reward: from the reward's remaining noise.
    :param q_error: from the errors of Q-hat; the only term that a better Q-hat removes.
    """

    start: float
    transition: np.ndarray
    reward: np.ndarray
    q_error: np.ndarray
    warnings: tuple[str, ...] = ()

    @property
    def intrinsic(self) -> float:
        """The variance when Q-hat is the true Q. Under one behavior policy, this is the tree bound."""
        return _sum_terms(self.start, self.transition, self.reward)

    @property
    def total(self) -> float:
        return _sum_terms(self.intrinsic, self.q_error)

    def __repr__(self) -> str:
        names = ("total", "start", "transition", "reward", "q_error")
        fields = ", ".join(f"{name}={_sum_terms(getattr(self, name)):.6g}" for name in names)
        return "\n".join([f"DRVariance({fields})", *self.warnings])


def dr_variance(
    mdp: TabularMDP, behavior: Any, target: Any, q_hat: Any, *, baseline: Any = None, deterministic: bool = True
) -> DRVariance:
    """Var(DR) and its terms by step; :class:`~sb3_ope.theory.variance.recursions.DRTerms` has the equations.

    Without support DR is biased, and the terms are infinite. Under a ``ChangingBehavior`` they are averaged.

    :param q_hat: [H, S, A], [S, A] or one number. It must be independent of the episode that it is used for.
    :param baseline: gives the variance of the paired difference, target minus baseline. ``q_hat`` is then one number
        or a tuple with a table for each of the two.
    """
    targets = prepare_targets(mdp, target, baseline, deterministic)
    q_hats = prepare_q_hats(mdp, q_hat, len(targets))
    (terms,) = decompose_variance(mdp, prepare_behavior(mdp, behavior), targets, [q_hats])[1]
    support.emit_warnings(terms.warnings)
    return terms


def step_is_variance(
    mdp: TabularMDP, behavior: Any, target: Any, *, baseline: Any = None, deterministic: bool = True
) -> float:
    """Var(sum_t gamma^t w_t r_t), which is DR's with a Q-hat of 0."""
    return dr_variance(mdp, behavior, target, 0, baseline=baseline, deterministic=deterministic).total


def trajectory_is_variance(
    mdp: TabularMDP, behavior: Any, target: Any, *, baseline: Any = None, deterministic: bool = True
) -> float:
    """Var(w_last sum_t gamma^t r_t). The weight is constant after the episode ends."""
    targets, mixture = prepare_targets(mdp, target, baseline, deterministic), prepare_behavior(mdp, behavior)
    violation = support.find_weight_violation(mdp, mixture.tables, targets)
    messages = support.describe_violation(violation, _VIOLATION_SUBJECT)
    support.emit_warnings(messages + support.describe_unobserved_pairs(mdp, targets))
    return np.inf if violation else compute_trajectory_is_variance(mdp, mixture, targets)


def compute_trajectory_is_variance(mdp: TabularMDP, behavior: BehaviorMixture, targets: list[np.ndarray]) -> float:
    """The caller checks support."""
    moments = np.zeros(mdp.step_count)
    with np.errstate(over="ignore", invalid="ignore"):
        for table, share in zip(*behavior, strict=True):
            for coefficient, i, j in recursions.get_bilinear_terms(targets):
                series = recursions.iterate_trajectory_is_moments(mdp, table, targets[i], targets[j])
                moments += share * coefficient * np.fromiter(series, np.float64)
        second_moment = moments[-1]
        if mdp.is_infinite:
            increments = np.diff(moments, prepend=0)
            is_rounding_error = mdp.kernel.arithmetic.remove_rounding_error(increments**2, moments) == 0
            second_moment = add_series_remainder(np.where(is_rounding_error, 0, increments)).sum()
    mean = recursions.subtract_baseline([compute_value(mdp, target) for target in targets])
    return float(clip_variances(second_moment - mean**2))


def decompose_variance(
    mdp: TabularMDP,
    behavior: BehaviorMixture,
    targets: list[np.ndarray],
    q_hat_sets: Sequence[list[np.ndarray]],
    accumulators: Sequence[recursions.Accumulator] = (),
) -> tuple[float, list[DRVariance]]:
    """The value, and DR's terms for each choice of Q-hat, from one sweep that the other ``accumulators`` share."""
    violation = support.find_weight_violation(mdp, behavior.tables, targets)
    messages = support.describe_violation(violation, _VIOLATION_SUBJECT)
    messages += support.describe_unobserved_pairs(mdp, targets)
    terms = [] if violation else [recursions.DRTerms(mdp, table, targets, q_hat_sets) for table in behavior.tables]
    with np.errstate(over="ignore", invalid="ignore"):
        value, start = map(float, recursions.sweep_steps(mdp, targets, [*terms, *accumulators]))
        series = np.full((2 + len(q_hat_sets), mdp.step_count), np.inf)
        if not violation:
            by_policy = clip_variances([[term.transition, term.reward, *term.q_errors] for term in terms])
            series = np.einsum("b,bkt->kt", behavior.shares, by_policy)
    transition, reward, *q_errors = add_series_remainder(series) if mdp.is_infinite else series
    return value, [DRVariance(start, transition, reward, q_error, tuple(messages)) for q_error in q_errors]


def clip_variances(variances: ArrayLike) -> np.ndarray:
    """A difference of terms can round to below 0, or be infinity minus infinity if the weights overflow."""
    return np.where(np.isfinite(variances), np.maximum(variances, 0.0), np.inf)


def _sum_terms(*terms: float | np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.hstack(terms).sum())
