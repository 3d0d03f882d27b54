"""Detection of an env that changed during logging. A behavior policy that changed is not drift."""

import numpy as np
from gymnasium import spaces

from sb3_ope.assumptions.matched_steps import find_matched_difference
from sb3_ope.assumptions.policy_change import is_explained_by_neighbors, is_policy_constant
from sb3_ope.assumptions.regression import center_within, compute_residuals
from sb3_ope.assumptions.score_tests import Change, find_association, find_change
from sb3_ope.assumptions.sequences import combine_hashes, count_occurrences, hash_rows
from sb3_ope.assumptions.step_sample import StepSample, encode_frequent_labels, label_keys, project_columns, standardize
from sb3_ope.assumptions.violation import SIGNIFICANCE_LEVEL, Violation, ViolationKind
from sb3_ope.common.spaces import flatten_batch

_MIN_EPISODE_COUNT = 20  # 10 of 20 episodes differ from the rest by chance with probability 1e-5
# Heuristic: drift matters if the recent mean differs from the overall mean by this many standard deviations of one
# episode. That is 0.025 for a success rate of 0.5, and the half-width of a 95% interval from 1,500 episodes.
_MIN_EFFECT_SIZE = 0.05
# In a deterministic env the standard deviation of the residuals is 0, so the change must also be this share of the
# outcome's root mean square. Heuristic: far above rounding, far below a change of parameters.
_MIN_RELATIVE_SHIFT = 0.002
_HISTORY_LEVEL = 0.02  # heuristic: lenient, because missing hidden state risks a false alarm
_PERIOD_COUNT = 4  # heuristic: more periods remove more gradual drift, and leave fewer steps in a cell
_MAX_WINSORIZED_COUNT = 2000  # with more episodes the last 2% suffice for the plain test
_MAX_REFINEMENT_COUNT = 4  # bounds the time; each refinement about halves the recent part


def check_drift(sample: StepSample, order: np.ndarray, signal: str) -> Violation | None:
    """Test whether start states, and outcomes given observations and actions, have one distribution over time."""
    if not (finding := _find_drift(sample, signal)):
        return None
    split, description = finding
    for _ in range(_MAX_REFINEMENT_COUNT):  # gradual drift continues within the recent part
        if not (finding := _find_drift(sample.select_recent(split), signal)):
            break
        split += finding[0]
    recent = order[np.flatnonzero(order == sample.segments[split])[0] :]
    return Violation(
        ViolationKind.DRIFT,
        f"The env drifted during logging: {description}. The whole dataset therefore does not describe the current "
        f"env. Evaluate on the last {len(recent):,} of the {len(order):,} episodes, or record new ones. Episodes "
        "must be in time order; if they are grouped by user or machine, declare that column as the cluster.",
        usable_segments=np.sort(recent),
    )


def _find_drift(sample: StepSample, signal: str) -> tuple[int, str] | None:
    """The first episode after the change, and a description."""
    if len(sample.segments) < _MIN_EPISODE_COUNT:
        return None
    first_steps = sample.select(sample.times == 0)
    is_stream = sample.data.provenance.continuous_stream  # its start states depend on the behavior policy
    change = _find_tabular_change(sample) if sample.cells is not None else _find_continuous_change(sample)
    if change is None and not is_stream:
        if start_change := _find_start_change(first_steps):
            return start_change.split, "the distribution of the start states changed"
        change = _find_weighted_change(first_steps)
    if change is None:
        return None
    quantities = {0: f"the mean {signal}", 1: "the probability of termination", 2: f"the spread of the {signal}"}
    quantity = quantities.get(change.outcome, "the next observation")
    return change.split, f"{quantity} changed for the same observation and action"


def _test_outcomes(
    sample: StepSample,
    residuals: np.ndarray,
    subgroups: np.ndarray,
    level: float,
    weights: np.ndarray | None = None,
    is_exchangeable: bool = False,
) -> Change | None:
    """Half of the level goes to the signal's mean, overall and by action, and half to all other columns."""
    levels = np.full((residuals.shape[1], subgroups.shape[1]), level / 2 / residuals.shape[1] / subgroups.shape[1])
    primary_count = 1 + sample.actions.shape[1]
    levels[0, :primary_count] += level / 2 / primary_count
    steps_per_episode = len(sample.steps) / len(sample.segments)
    min_shifts = np.maximum(
        _MIN_EFFECT_SIZE * residuals.std(axis=0) / np.sqrt(steps_per_episode),
        _compute_min_shifts(sample),
    )
    return find_change(
        residuals,
        subgroups,
        sample.episodes,
        levels=levels,
        min_shifts=min_shifts,
        clusters=sample.clusters,
        weights=weights,
        is_exchangeable=is_exchangeable,
    )


def _compute_min_shifts(sample: StepSample) -> np.ndarray:
    scales = np.sqrt((np.nan_to_num(sample.outcomes) ** 2).mean(axis=0))
    scales[2] = scales[0]  # the signal's spread has the signal's scale
    return _MIN_RELATIVE_SHIFT * scales


def _find_start_change(first_steps: StepSample) -> Change | None:
    if not first_steps.observations.size:
        return None
    data = first_steps.data
    observations = data.observations[first_steps.steps + first_steps.segments[first_steps.episodes]]
    if isinstance(data.observation_space, spaces.Discrete):
        labels = label_keys(observations)
        # The index and the frequency respond to a change that is spread over many start states.
        features = standardize(
            np.column_stack([encode_frequent_labels(labels), observations, count_occurrences(labels)])
        )
    else:
        features = project_columns(standardize(flatten_batch(observations)))
        features = standardize(np.column_stack([features, np.abs(features).round(4)]))
    return find_change(
        features,
        np.ones((len(features), 1), np.float32),
        first_steps.episodes,
        levels=SIGNIFICANCE_LEVEL / 2 / max(features.shape[1], 1),
        min_shifts=_MIN_EFFECT_SIZE,
        clusters=first_steps.clusters,
    )


def _find_weighted_change(first_steps: StepSample) -> Change | None:
    """Test the first steps with inverse-probability weights, which remove the behavior policy without a regression."""
    data = first_steps.data
    if data.behavior is None or data.behavior.source != "exact" or isinstance(data.action_space, spaces.Box):
        return None
    weights = np.exp(-data.behavior.log_probs[first_steps.steps].astype(np.float64))
    if np.isnan(weights).any() or weights.max() > 1e12 or not first_steps.actions.size:
        return None
    actions = label_keys(hash_rows(data.actions[first_steps.steps]))
    residuals = center_within(first_steps.outcomes, actions)
    change = _test_outcomes(first_steps, residuals, first_steps.actions, SIGNIFICANCE_LEVEL / 2, weights)
    if change is None:
        return None
    # The weights of an action average 1. Any shortfall is a region where the behavior policy stopped taking it.
    is_recent, weights = first_steps.episodes >= change.split, weights * first_steps.actions[:, change.subgroup]
    missing_weight = abs(1 - weights[is_recent].mean()) + abs(1 - weights[~is_recent].mean())
    return change if abs(change.shift) > missing_weight * np.abs(residuals[weights > 0, change.outcome]).max() else None


def _find_tabular_change(sample: StepSample) -> Change | None:
    assert sample.cells is not None
    subgroups = sample.get_subgroups()
    change = _test_outcomes(sample, center_within(sample.outcomes, sample.cells), subgroups, SIGNIFICANCE_LEVEL)
    if change is None or not sample.times.any() or is_policy_constant(sample, change):
        return change
    # If the observations hide part of the state, a change of policy changes the outcomes of a cell too.
    periods = 2 * (sample.episodes * _PERIOD_COUNT // len(sample.segments)) + (sample.episodes >= change.split)
    strata = label_keys(combine_hashes(sample.cells, periods))
    history = center_within(sample.compute_history_features(), strata)
    residuals = center_within(sample.outcomes[:, [change.outcome]], strata)
    if not find_association(history, residuals, subgroups[:, [0, change.subgroup]], sample.episodes, _HISTORY_LEVEL):
        return change
    if sample.data.provenance.continuous_stream:
        return None
    return _test_outcomes(
        sample, center_within(sample.outcomes, sample.label_histories()), subgroups, SIGNIFICANCE_LEVEL
    )


def _find_continuous_change(sample: StepSample) -> Change | None:
    residuals = compute_residuals(sample.outcomes, sample.observations, sample.actions)
    subgroups = sample.get_subgroups()
    change = _test_outcomes(sample, residuals, subgroups, SIGNIFICANCE_LEVEL)
    if change is None and len(sample.segments) < _MAX_WINSORIZED_COUNT:
        change = _test_outcomes(sample, residuals, subgroups, SIGNIFICANCE_LEVEL / 2, is_exchangeable=True)
    if change is None:
        return None
    # Under a constant policy the episodes are exchangeable, so the regression's errors cannot cause a false alarm.
    # Without probabilities a change of policy is harder to see, so those errors are checked as well.
    is_unverified = sample.data.behavior is None and sample.observations.size
    if is_policy_constant(sample, change) and not (
        is_unverified and is_explained_by_neighbors(sample, residuals, change)
    ):
        return change
    if not sample.observations.size:
        return None
    for split in (change.split, len(sample.segments) // 2):
        if (outcome := find_matched_difference(sample, residuals, split, _compute_min_shifts(sample))) is not None:
            return change._replace(split=split, outcome=outcome)
    return None
