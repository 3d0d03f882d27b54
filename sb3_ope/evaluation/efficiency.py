"""Compares an estimate's variance with the Cramer-Rao bound, for small tabular tasks."""

import math
from dataclasses import replace

import numpy as np
from gymnasium import spaces
from scipy.special import ndtri

from sb3_ope.common.errors import InputError
from sb3_ope.estimators.intervals import compute_standard_error
from sb3_ope.evaluation.importance_weights import WeightedEpisodes
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.results.efficiency import EstimateEfficiency
from sb3_ope.results.estimate import Estimate
from sb3_ope.theory import TabularMDP
from sb3_ope.theory.mdp.policy_tables import tabulate_policy
from sb3_ope.theory.mdp.support import compute_unobserved_mass
from sb3_ope.theory.variance.plug_in import MAX_UNOBSERVED_SHARE
from sb3_ope.theory.variance.recursions import MarkovNumerators, StepMoments, sweep_steps

# The efficiency is computed with every estimate, so these limits keep it to about 0.1 s.
_MAX_STEP_COUNT = 300_000
_MAX_HORIZON = 500
_MAX_SWEPT_CELLS = 1_000_000  # horizon x states x actions


def compute_efficiency(evaluation: PolicyEvaluation, estimate: Estimate) -> EstimateEfficiency | None:
    """None unless the task is tabular and small, and the dataset covers the policy."""
    data, objective = evaluation.data, evaluation.objective
    if not (estimate.reliable and 0 < estimate.width < math.inf and len(data) and _is_small_table(evaluation)):
        return None
    if has_memory(estimate):
        return None
    try:
        mdp = data.memoize(("mdp", objective), lambda: fit_tabular_mdp(evaluation))
        target = tabulate_policy(mdp, evaluation.policy)
    except InputError:  # a final observation is missing, or the policy needs more than the state
        return None
    if compute_unobserved_mass(mdp, target).sum() > MAX_UNOBSERVED_SHARE:
        return None
    terms = _VarianceTerms(mdp, target, evaluation.weighted_episodes if estimate.influence else None)
    start = float(sweep_steps(mdp, [target], [terms])[1])
    bound = start / len(data) + terms.compute_pooled_variance()
    if estimate.influence is None:
        variance = float(estimate.width / 2 / ndtri((1 + estimate.confidence) / 2)) ** 2
        return EstimateEfficiency(variance, bound, min(bound, variance), 0.0)
    influences = estimate.influence.values
    variance = compute_standard_error(influences, evaluation.weighted_episodes.groups) ** 2
    intrinsic = min((start + terms.weighted_variance / len(influences)) / len(influences), variance)
    return EstimateEfficiency(variance, bound, intrinsic, variance - intrinsic) if variance else None


def has_memory(estimate: Estimate) -> bool:
    """Whether the estimate's model needed the history. The bounds treat observations as states, so they then fail."""
    return bool(estimate.diagnostics.model and estimate.diagnostics.model.memory)


def fit_tabular_mdp(evaluation: PolicyEvaluation) -> TabularMDP:
    """The MDP gets a copy of the dataset, so that the dataset's cache can hold the MDP without a reference cycle."""
    data, objective = evaluation.data, evaluation.objective
    horizon = objective.count_modeled_steps(data)
    return TabularMDP.from_dataset(replace(data), horizon=horizon, gamma=objective.gamma, signal=objective.signal)


def _is_small_table(evaluation: PolicyEvaluation) -> bool:
    data = evaluation.data
    states, actions = data.observation_space, data.action_space
    if not (isinstance(states, spaces.Discrete) and isinstance(actions, spaces.Discrete)):
        return False
    horizon = evaluation.objective.count_modeled_steps(data)
    cell_count = horizon * int(states.n) * int(actions.n)
    return data.n_steps <= _MAX_STEP_COUNT and horizon <= _MAX_HORIZON and cell_count <= _MAX_SWEPT_CELLS


class _VarianceTerms:
    """Accumulates the stationary bound, and sum gamma^2t w_t^2 Var(r + gamma V_{t+1} | s, a) over the logged steps.

    The logged weights take the place of a behavior table, so the behavior policy may have changed.
    """

    def __init__(self, mdp: TabularMDP, target: np.ndarray, episodes: WeightedEpisodes | None) -> None:
        self._mdp, self._numerators = mdp, MarkovNumerators(mdp, [target])
        self._squared_weights = np.zeros((mdp.step_count, *mdp.kernel.shape))
        self.weighted_variance = 0.0
        if episodes is not None:
            data, is_swept = episodes.data, episodes.data.times < mdp.step_count
            index = (data.times, data.observations[data.rows], data.actions)
            squares = np.exp(2 * (episodes.previous_log_weights + episodes.log_ratios)) * mdp.gamma ** (2 * data.times)
            np.add.at(self._squared_weights, tuple(x[is_swept] for x in index), squares[is_swept])

    def add_step(self, step: StepMoments) -> None:
        self._numerators.compute_step_numerator(step)
        variances = step.covariances[0] + self._mdp.kernel.mean_reward_var
        self.weighted_variance += float(np.vdot(self._squared_weights[step.t], variances))

    def compute_pooled_variance(self) -> float:
        """The stationary bound of the whole dataset, without the start term."""
        mdp = self._mdp
        assert mdp.sample is not None
        counts = np.bincount(mdp.sample.steps.get_pair_indices(mdp.n_states), minlength=mdp.unobserved.size)
        return float((self._numerators.compute_pooled_numerator() / mdp.kernel.to_table(np.maximum(counts, 1))).sum())
