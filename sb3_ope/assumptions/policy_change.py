"""Whether a change of the behavior policy could explain a change of the outcomes."""

import numpy as np
from scipy import special

from sb3_ope.assumptions.regression import (
    average_neighbors,
    center_within,
    compute_distances,
    compute_residuals,
    subsample_indices,
)
from sb3_ope.assumptions.score_tests import Change, find_change
from sb3_ope.assumptions.sequences import count_occurrences
from sb3_ope.assumptions.step_sample import StepSample

# A change of policy shows in the actions at least as clearly as in their outcomes (data processing inequality).
# Heuristic: the tests below capture at least this share of that z-score.
_CAPTURED_Z_SHARE = 0.25
_MIN_LEVEL = 0.005  # heuristic: the share of clear drifts that chance attributes to the policy
_MAX_EXPLAINED_SHARE = 0.15  # heuristic: neighbors capture only part of a rough function


def is_policy_constant(sample: StepSample, change: Change) -> bool:
    """Whether the behavior policy is the same before and after the change, as far as the dataset shows."""
    data, segments = sample.data, sample.data.segments[sample.segments]
    if segments["learning"].any() or data.provenance.continuous_stream:
        return False
    fingerprints = segments["policy_fingerprint"]
    if fingerprints[0] and (fingerprints == fingerprints[0]).all():
        return True
    if not sample.observations.size and sample.states is None:
        return False
    level = max(2 * special.ndtr(-_CAPTURED_Z_SHARE * change.z_score), _MIN_LEVEL) / 2
    columns = [sample.actions]
    if data.behavior is not None:
        columns.append(np.nan_to_num(data.behavior.log_probs[sample.steps]))
    if sample.cells is not None and sample.states is not None:
        columns.append(count_occurrences(sample.cells) / count_occurrences(sample.states))
    values = np.column_stack(columns).astype(np.float64)
    if sample.states is not None:
        residuals = center_within(values, sample.states)
    else:
        residuals = compute_residuals(values, sample.observations, sample.actions[:, :0])
        if _has_agreement_changed(sample, residuals[:, : sample.actions.shape[1]], change.split, level):
            return False
    subgroups = np.column_stack([np.ones(len(residuals), np.float32), sample.observations])
    levels = level / 2 / max(residuals.shape[1], 1) / subgroups.shape[1]
    return not any(
        find_change(residuals, subgroups, sample.episodes, levels=levels, split=change.split, is_exchangeable=flag)
        for flag in (False, True)
    )


def is_explained_by_neighbors(sample: StepSample, residuals: np.ndarray, change: Change) -> bool:
    """Whether the recent steps merely moved to where the regression errs at all times, as their neighbors show."""
    indices = subsample_indices(len(sample.steps))
    episodes, subgroup = sample.episodes[indices], sample.get_subgroups()[indices, change.subgroup]
    predictions = average_neighbors(
        residuals[indices, change.outcome], compute_distances(sample.get_match_coordinates()[indices], episodes)
    )
    earlier, recent = (
        predictions[side] @ subgroup[side] / max(subgroup[side] @ subgroup[side], 1)
        for side in (episodes < change.split, episodes >= change.split)
    )
    return bool((recent - earlier) / change.shift > _MAX_EXPLAINED_SHARE)


def _has_agreement_changed(sample: StepSample, action_residuals: np.ndarray, split: int, level: float) -> bool:
    """A policy that learns moves toward or away from its average action, in a direction that need not be linear."""
    indices = subsample_indices(len(sample.steps))
    episodes, residuals = sample.episodes[indices], action_residuals[indices]
    fitted = sample.actions[indices] - sample.actions.mean(axis=0) - residuals
    local_means = average_neighbors(residuals, compute_distances(sample.observations[indices], episodes))
    agreements = np.column_stack([(residuals * average).sum(axis=1) for average in (fitted, local_means)])
    ones = np.ones((len(indices), 1), np.float32)
    return find_change(agreements, ones, episodes, levels=level / 2, split=split) is not None
