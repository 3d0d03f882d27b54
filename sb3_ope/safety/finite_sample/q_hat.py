"""Q-hat for the control variate. An episode's Q-hat is fixed before it begins, and stays so as the dataset grows."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import NotApplicableError
from sb3_ope.common.ragged import cumsum_by_episode, shift_by_episode
from sb3_ope.common.segments import argsort_chronologically
from sb3_ope.data.dataset import Dataset
from sb3_ope.estimators import step_baseline
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.evaluation.q_values import to_q_function
from sb3_ope.models.fitting import is_tabular
from sb3_ope.models.protocols import Objective, QFunction
from sb3_ope.models.tabular.model import TabularModel
from sb3_ope.policies.protocol import split_rows
from sb3_ope.safety.criteria import Criterion
from sb3_ope.safety.finite_sample.sample import EpisodeSample

# Episodes into a run. Heuristic: with a ratio of 3, each fit has seen at least a third of the earlier episodes, and
# all fits together cost at most 1.5 fits of the whole run.
_REFIT_EPISODES = 12 * 3 ** np.arange(18)
_MIN_VISITS = 20  # heuristic: with fewer per state and action, on average, a table is noisier than a step baseline


def predict_action_returns(
    evaluation: PolicyEvaluation, criterion: Criterion, sample: EpisodeSample, action_count: int
) -> np.ndarray:
    """[N, A]: the outcome so far plus gamma^t Q-hat(t, s, a). NaN where there is no Q-hat yet."""
    evaluation, data = criterion.select_fit_target(evaluation), sample.data
    q_hat = np.full((data.n_steps, action_count), np.nan)
    for is_covered, q_function in _iterate_q_functions(evaluation, sample):
        for steps in split_rows(data, np.flatnonzero(np.repeat(is_covered, data.lengths))):
            q_hat[steps] = _evaluate_all_actions(q_function, data, steps, action_count)
    if criterion.bad_below is not None:  # the indicator is paid at the last step, and is not discounted
        return 1 - q_hat
    discounts = (criterion.gamma ** np.arange(data.lengths.max()))[data.times]
    partial_returns = cumsum_by_episode(discounts * data.get_signal(criterion.signal), data.lengths)
    q_hat *= discounts[:, None]
    q_hat += shift_by_episode(partial_returns, data.lengths, 0)[:, None]
    return q_hat


def _evaluate_all_actions(q_function: QFunction, data: Dataset, steps: np.ndarray, action_count: int) -> np.ndarray:
    times, observations = data.times[steps], data.observations[data.rows[steps]]
    inverse: np.ndarray | slice = slice(None)
    if isinstance(data.observation_space, spaces.Discrete):  # evaluate each distinct (step, state) once
        _, unique, inverse = np.unique(observations * (times.max() + 1) + times, return_index=True, return_inverse=True)
        times, observations = times[unique], observations[unique]
    columns = [q_function(times, observations, np.full(len(times), action)) for action in range(action_count)]
    return np.column_stack(columns)[inverse]


def _iterate_q_functions(evaluation: PolicyEvaluation, sample: EpisodeSample) -> Iterator[tuple[np.ndarray, QFunction]]:
    """Masks of the sample's episodes, each with its Q-hat. Runs may overlap in time, so each uses only its own past."""
    data, objective = evaluation.data, evaluation.objective
    if evaluation.config.q_hat is not None:
        yield np.ones(len(sample.indices), bool), to_q_function(evaluation.config.q_hat, data)
        return
    segments, order = data.segments, argsort_chronologically(data.segments)
    order = order[segments["has_start"][order]]
    for run in np.split(order, np.flatnonzero(np.diff(segments["run"][order])) + 1):
        end_clocks = segments["clock"][run] + segments["length"][run]
        for block in np.split(run, _REFIT_EPISODES[len(run) > _REFIT_EPISODES])[1:]:
            is_covered, earlier = np.isin(sample.indices, block), run[end_clocks <= segments["clock"][block[0]]]
            if is_covered.any() and len(earlier):
                fit = data.memoize((_PastFit, objective, block[0]), partial(_PastFit, data, earlier, objective))
                yield is_covered, fit.build_q_function(evaluation)


class _PastFit:
    """A tabular model of earlier episodes, if the visits suffice, and a step baseline. Both serve any policy."""

    def __init__(self, source: Dataset, indices: np.ndarray, objective: Objective) -> None:
        data = source.take(indices, objective.horizon).select_signal(objective.signal)
        model = TabularModel(data) if is_tabular(data) else None
        self.model = model if model and data.n_steps >= _MIN_VISITS * np.count_nonzero(model.counts) else None
        step_limit = 2 * int(data.lengths.max())
        self.objective = Objective(objective.gamma, min(objective.horizon or step_limit, step_limit))
        self.baseline = np.append(step_baseline(data.rewards, data.lengths, gamma=objective.gamma), 0)

    def build_q_function(self, evaluation: PolicyEvaluation) -> QFunction:
        if self.model and "history" not in evaluation.policy.metadata.required_inputs:
            with suppress(NotApplicableError):
                return self.model.fit_q_function(evaluation.policy, self.objective, evaluation.create_rng())
        return lambda times, observations, actions: self.baseline.take(times, mode="clip")
