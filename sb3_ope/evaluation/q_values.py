"""Q-hat and V-hat at the logged steps, from the user's own Q-hat or from fits that never saw those episodes."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError, NotApplicableError
from sb3_ope.data.dataset import Dataset
from sb3_ope.estimators import step_baseline
from sb3_ope.evaluation.config import EvaluationConfig
from sb3_ope.evaluation.importance_weights import WeightedEpisodes
from sb3_ope.models.fitted_models import FittedModels
from sb3_ope.models.fitting import is_tabular
from sb3_ope.models.protocols import Objective, QFunction
from sb3_ope.models.splitting import make_independent_splits
from sb3_ope.policies.protocol import StatefulPolicy


class QValues(NamedTuple):
    """[N] each. Both are 0 where no weight is left, and in episodes that no independent fit covers."""

    q_hat: np.ndarray
    v_hat: np.ndarray


def compute_q_values(
    parts: Iterable[tuple[np.ndarray, QFunction]],
    policy: StatefulPolicy,
    episodes: WeightedEpisodes,
    rng: np.random.Generator,
) -> QValues:
    """Apply each Q-function to the segments that it is paired with."""
    data, values = episodes.data, QValues(*np.zeros((2, episodes.data.n_steps)))
    reachable = episodes.previous_log_weights > -np.inf
    for segments, q_function in parts:
        is_needed = np.repeat(np.isin(episodes.indices, segments), data.lengths) & reachable
        for chunk_steps, chunk in data.iterate_chunks():
            if len(steps := np.flatnonzero(is_needed[chunk_steps])):
                rows = chunk.rows[steps]
                compute_action_values = partial(q_function, chunk.times[steps], chunk.observations[rows])
                values.q_hat[chunk_steps][steps] = compute_action_values(chunk.actions[steps])
                values.v_hat[chunk_steps][steps] = policy.compute_logged_distribution(chunk, rows).compute_expectation(
                    compute_action_values, rng
                )
    return values


def cross_fit_q_functions(
    models: FittedModels,
    episodes: WeightedEpisodes,
    policy: StatefulPolicy,
    objective: Objective,
    config: EvaluationConfig,
    step_only: bool,
) -> Iterator[tuple[np.ndarray, QFunction]]:
    """A Q-function for each split: its model's, or a step-only baseline if ``step_only`` or no model applies."""
    data = models.data.select_signal(objective.signal)
    # Q-hat is needed for logged steps only, so a policy that never terminates needs no longer horizon.
    objective = objective._replace(horizon=objective.horizon or 4 * int(data.lengths.max()))
    step_only = (
        step_only
        or "history" in policy.metadata.required_inputs
        or ("masks" in policy.metadata.required_inputs and not is_tabular(data))
    )
    splits = make_independent_splits(data, config.folds, config.seed)
    splits = [split for split in splits if np.isin(split.score, episodes.indices).any()]
    if not step_only:
        models.fit_folds([split.fit for split in splits], config.n_jobs)
    for split in splits:
        try:
            model = None if step_only else models.get_model(split.fit)
        except NotApplicableError:
            model = None
        if model is not None:
            yield split.score, model.fit_q_function(policy, objective, np.random.default_rng([config.seed, 2]))
            continue
        training_data = data.take(split.fit[data.segments["has_start"][split.fit]], objective.horizon)
        baseline = step_baseline(training_data.rewards, training_data.lengths, gamma=objective.gamma)
        yield split.score, to_q_function(np.pad(baseline, (0, data.lengths.max())), data, step_only=True)


def to_q_function(q_hat: Any, data: Dataset, step_only: bool = False) -> QFunction:
    """From a function, or from an array [t, s, a], [s, a] or [t]."""
    if step_only and np.ndim(q_hat) != 1:
        raise InputError("dr_baseline's Q-hat depends on the step alone. Pass a q_hat with one number for each step.")
    if callable(q_hat):
        return q_hat
    table = np.asarray(q_hat, dtype=np.float64)
    if table.ndim > 1 and not all(isinstance(x, spaces.Discrete) for x in (data.observation_space, data.action_space)):
        raise InputError("A q_hat table needs discrete spaces. Pass a function of (steps, observations, actions).")

    def look_up_q_values(times: np.ndarray, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        index = {1: (times,), 2: (observations, actions), 3: (times, observations, actions)}.get(table.ndim)
        if index is None or any(part.max() >= size for part, size in zip(index, table.shape, strict=True)):
            raise InputError(
                f"q_hat has shape {table.shape}. Give [t, s, a] or [s, a] for every step, state and action."
            )
        return table[index]

    return look_up_q_values
