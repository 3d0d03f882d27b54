"""What a model of an offline dataset contributes to a sequential trial: bets, and a control variate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import ndtri

from sb3_ope.assumptions import find_violations
from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import compute_row_keys
from sb3_ope.estimators.bounds.betting import MEAN_TOLERANCE
from sb3_ope.estimators.bounds.on_policy import find_kelly_fraction
from sb3_ope.evaluation.auto import estimate_with_best_model
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.safety.criteria import Criterion
from sb3_ope.safety.dataset_checks import EpisodeSubset
from sb3_ope.safety.sequential.assisted_statistic import StartControl

_MEAN_QUANTILES = ndtri(np.linspace(0.1, 0.9, 5))  # five equally probable values of the model's error
_LEVEL_COUNT = 64  # rounding u adds 1 / (12 * 63^2) to its variance, and makes a bet on the start states cheap
_MAX_TRAINING_EPISODES = 1000  # heuristic: beyond this, an episode is worth more as a start state than for the fit
_RANGE_SAMPLE_SIZE = 200  # about 1% of the values then fall outside the sample's range, and are clipped
_MAX_RETURN_SAMPLE = 2000  # quantiles of the simulated returns


@dataclass(frozen=True, eq=False)
class OfflinePrediction:
    """For one criterion. See :class:`~sb3_ope.safety.sequential.assisted_statistic.AssistedStatistic`.

    :param compute_start_values: u, from a batch of start observations.
    """

    fractions: tuple[np.ndarray, np.ndarray]
    control: StartControl | None = None
    compute_start_values: Callable[[np.ndarray], np.ndarray] | None = None


def hold_out_start_states(evaluation: PolicyEvaluation) -> tuple[PolicyEvaluation, np.ndarray]:
    """``evaluation`` on a training part of its dataset, and the start observations of the other episodes."""
    source = evaluation.data
    for violation in find_violations(source, *evaluation.objective):
        if violation.invalidates_weights and violation.invalidates_models:
            raise InputError(f"start_states='offline' needs independent resets. In offline_data: {violation.message}")
    data = EpisodeSubset.from_independent_episodes(source, evaluation.objective).data
    training_count = min(len(data.segments) // 2, _MAX_TRAINING_EPISODES)
    is_dependent = source.provenance.continuous_stream or source.cluster_ids is not None
    if is_dependent or not training_count or not data.segments["has_start"][training_count:].any():
        raise InputError(
            "start_states='offline' needs independent resets, and offline_data has clusters, is a continuous stream or "
            "is too short. Pass a number of resets as start_states, or omit it."
        )
    training, held_out = map(data.take, np.split(np.arange(len(data.segments)), [training_count]))
    return evaluation.with_data(training), held_out.start_observations


def predict_offline(
    evaluation: PolicyEvaluation, criteria: Sequence[Criterion], start_observations: np.ndarray | None
) -> dict[Criterion, OfflinePrediction]:
    """``start_observations`` must be independent draws from the env's reset that the model was not fitted to."""
    predictions = {}
    for criterion in criteria:
        selected = criterion.select_signal(evaluation)
        fractions = _predict_fractions(selected, criterion)
        has_control = start_observations is not None and criterion.bad_below is None
        control = _build_control(selected, criterion, start_observations) if has_control else ()
        predictions[criterion] = OfflinePrediction(fractions, *control)
    return predictions


def _predict_fractions(evaluation: PolicyEvaluation, criterion: Criterion) -> tuple[np.ndarray, np.ndarray]:
    """The growth-optimal bets on the simulated returns, rescaled to each plausible mean."""
    estimate = estimate_with_best_model(evaluation)
    if estimate.distribution is None or not np.isfinite(estimate.width):
        return np.empty(0), np.empty(0)
    levels = (np.arange(_MAX_RETURN_SAMPLE) + 0.5) / _MAX_RETURN_SAMPLE
    outcomes = criterion.compute_scaled_outcomes(np.quantile(estimate.distribution.returns, levels))
    means = np.array([outcomes.mean()])
    if criterion.bad_below is None:
        standard_error = estimate.width / (2 * ndtri((1 + estimate.confidence) / 2))
        means = criterion.scale_values(estimate.value + standard_error * _MEAN_QUANTILES)

    def find_fractions(scores: np.ndarray, plausible_means: np.ndarray, limit: float) -> np.ndarray:
        unit_scores = scores / max(scores.mean(), MEAN_TOLERANCE)
        return np.array([find_kelly_fraction(unit_scores * mean, limit) for mean in plausible_means])

    limit = criterion.scaled_limit
    return find_fractions(outcomes, means, limit), find_fractions(1 - outcomes, 1 - means, 1 - limit)


def _build_control(
    evaluation: PolicyEvaluation, criterion: Criterion, start_observations: np.ndarray
) -> tuple[StartControl, Callable[[np.ndarray], np.ndarray]] | tuple[()]:
    value_function = _StartValueFunction(evaluation)

    def predict_outcomes(observations: np.ndarray) -> np.ndarray:
        return criterion.scale_values(value_function(observations))

    training_values = predict_outcomes(evaluation.data.start_observations[:_RANGE_SAMPLE_SIZE])
    lowest, width = training_values.min(), float(np.ptp(training_values))
    if not width > MEAN_TOLERANCE:  # the start state predicts nothing
        return ()

    def compute_start_values(observations: np.ndarray) -> np.ndarray:
        values = np.nan_to_num((predict_outcomes(observations) - lowest) / width).clip(0, 1)
        return np.round(values * (_LEVEL_COUNT - 1)) / (_LEVEL_COUNT - 1)

    levels, counts = np.unique(compute_start_values(start_observations), return_counts=True)
    return StartControl(width, levels, counts.astype(float)), compute_start_values


class _StartValueFunction:
    """V-hat at step 0, as a deterministic function of the observation.

    The control variate must be the same function in the trial as on the other start states. A model's Q-hat can
    depend on a row's position in its batch, so each distinct observation is evaluated alone, and once.
    """

    def __init__(self, evaluation: PolicyEvaluation) -> None:
        self._policy, self._rng = evaluation.policy, evaluation.create_rng()
        self._q_function = evaluation.models.get_model().fit_q_function(self._policy, evaluation.objective, self._rng)
        self._values: dict[bytes, float] = {}

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        _, unique, inverse = np.unique(compute_row_keys(observations), return_index=True, return_inverse=True)
        return np.array([self._compute_value(observations[index : index + 1]) for index in unique])[inverse]

    def _compute_value(self, observation: np.ndarray) -> float:
        if (key := observation.tobytes()) not in self._values:
            distribution, _ = self._policy.compute_distribution(observation, self._policy.create_state(1))
            compute_action_values = partial(self._q_function, np.zeros(1, int), observation)
            self._values[key] = float(distribution.compute_expectation(compute_action_values, self._rng)[0])
        return self._values[key]
