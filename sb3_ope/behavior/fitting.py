"""Estimate a dataset's behavior policy. In a training log the fit also receives the time, since the policy changes."""

import numpy as np
from gymnasium import spaces
from scipy.special import gammaln

from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import encode_one_hot, get_category_counts, get_subspaces, split_fields
from sb3_ope.data.dataset import Dataset
from sb3_ope.policies.distributions import ActionDistribution, Categorical, Gaussian

_PERIOD_COUNTS = (1, 2, 4, 8, 16, 32, 64)  # candidates; the marginal likelihood selects one
_PRIOR_COUNT = 0.5  # Jeffreys' prior for a categorical distribution, Dirichlet(1/2, ..., 1/2)
_MAX_FEATURE_COUNT = 2048  # heuristic: wider observations are images, which a small MLP does not fit
_FOLD_COUNT = 3  # heuristic: each fit uses two thirds of the data, and more folds cost more fits
_MIN_EPISODES_PER_FOLD = 10  # heuristic: with fewer episodes, folds of whole episodes cover different states
_MIN_NOISE_SHARE = 0.05  # heuristic: fitted noise below this share of the actions' std may be the fit's own error


def fit_behavior(data: Dataset) -> tuple[ActionDistribution, list[str]]:
    """The estimated distribution at each of the dataset's steps, and notes on it."""
    space = data.action_space
    if not isinstance(space, spaces.Discrete | spaces.Box):
        raise InputError(f"behavior='fit' covers Discrete and Box actions, not {space}. Flatten them to Discrete.")
    if isinstance(space, spaces.Discrete) and isinstance(data.observation_space, spaces.Discrete):
        return _fit_frequencies(data, int(space.n))
    features, folds = _encode_features(data), _assign_folds(data)
    from sb3_ope.behavior.network import fit_categorical, fit_gaussian  # loads torch

    if isinstance(space, spaces.Discrete):
        return fit_categorical(features, data.actions, int(space.n), folds), []
    actions = data.actions.reshape(data.n_steps, -1).astype(np.float64)
    candidates = [
        fit_gaussian(features, actions, folds, space.low.ravel(), space.high.ravel(), squashed=squashed)
        for squashed in ([False, True] if space.is_bounded() else [False])
    ]
    best = max(candidates, key=lambda candidate: candidate.log_prob(actions).sum())
    return best, _check_action_noise(best, actions)


def _compute_time_ranks(data: Dataset) -> np.ndarray:
    """[N], each step's rank in time, scaled to [0, 1). Steps of parallel envs share a rank."""
    run_indices = np.repeat(np.unique(data.segments["run"], return_inverse=True)[1], data.lengths)
    clocks = np.repeat(data.segments["clock"], data.lengths) + data.times
    times, ranks = np.unique(run_indices * (clocks.max() + 1) + clocks, return_inverse=True)
    return ranks / len(times)


def _fit_frequencies(data: Dataset, action_count: int) -> tuple[Categorical, list[str]]:
    """Frequencies by state and period, with the number of periods that maximizes the Dirichlet marginal likelihood."""
    states, time_ranks = data.observations[data.rows], _compute_time_ranks(data)

    def count_actions(period_count: int) -> tuple[np.ndarray, np.ndarray]:
        periods = (time_ranks * period_count).astype(np.int64)
        groups, group_indices = np.unique(states * period_count + periods, return_inverse=True)
        counts = np.bincount(group_indices * action_count + data.actions, minlength=len(groups) * action_count)
        return counts.reshape(-1, action_count), group_indices

    def compute_log_evidence(period_count: int) -> float:
        counts, prior_total = count_actions(period_count)[0], _PRIOR_COUNT * action_count
        action_terms = gammaln(counts + _PRIOR_COUNT) - gammaln(_PRIOR_COUNT)
        return action_terms.sum() - (gammaln(counts.sum(axis=1) + prior_total) - gammaln(prior_total)).sum()

    is_learning = data.segments["learning"].any()
    counts, group_indices = count_actions(max(_PERIOD_COUNTS, key=compute_log_evidence) if is_learning else 1)
    notes = []
    if unsupported_share := (counts == 0).any(axis=1)[group_indices].mean():
        notes.append(
            f"At {unsupported_share:.1%} of the steps some action was never seen in that state and period. Its fitted "
            "probability is 0 there, so weighted estimates omit its return."
        )
    return Categorical((counts / counts.sum(axis=1, keepdims=True))[group_indices]), notes


def _encode_features(data: Dataset) -> np.ndarray:
    subspaces = get_subspaces(data.observation_space)
    if sum(map(spaces.flatdim, subspaces.values())) > _MAX_FEATURE_COUNT:
        raise InputError(
            f"behavior='fit' covers observations of up to {_MAX_FEATURE_COUNT} numbers, not {data.observation_space}. "
            "Pass the policy that acted, or record with RecordCallback."
        )
    columns = [_compute_time_ranks(data)[:, None]] if data.segments["learning"].any() else []
    for key, field in split_fields(data.observations[data.rows]).items():
        values = field.reshape(data.n_steps, -1)
        if not isinstance(subspaces[key], spaces.Box):
            values = encode_one_hot(values, list(map(np.arange, get_category_counts(subspaces[key]))))
        columns.append(values)
    return np.concatenate(columns, axis=1, dtype=np.float32)


def _assign_folds(data: Dataset) -> np.ndarray:
    """[N]. Episodes stay together if there are enough, since the next observation reveals a step's action."""
    if data.n_steps < 2 * _FOLD_COUNT:
        raise InputError(f"{data.n_steps} steps are too few for behavior='fit'. Log more, or pass the policy.")
    if len(data.segments) < _MIN_EPISODES_PER_FOLD * _FOLD_COUNT:
        return np.arange(data.n_steps) % _FOLD_COUNT
    return np.repeat(np.arange(len(data.segments)) % _FOLD_COUNT, data.lengths)


def _check_action_noise(fit: Gaussian, actions: np.ndarray) -> list[str]:
    noise_std = np.abs(fit.to_actions(fit.mean + fit.std) - fit.to_actions(fit.mean - fit.std)).mean(axis=0) / 2
    action_std = actions.std(axis=0)
    if (noise_std > _MIN_NOISE_SHARE * action_std).all() and action_std.all():
        return []
    return [
        "The logged actions are nearly a function of the observations. If no noise was added they have no density, "
        "and weighted estimates are invalid: use a model estimator."
    ]
