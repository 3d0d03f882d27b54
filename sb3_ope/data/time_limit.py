"""Envs that end every episode at a fixed step, and report that as a termination instead of a timeout."""

import numpy as np
from gymnasium import spaces

from sb3_ope.common.ragged import compute_offsets
from sb3_ope.common.segments import Ending
from sb3_ope.common.spaces import flatten_batch
from sb3_ope.data.dataset import Dataset

# Heuristics. A missed limit spreads its endings over all steps; a false one discards the last step's real endings.
_MIN_EPISODES = 3  # some episode is always the longest, and two can tie by chance
_MAX_MEAN_PROBABILITY = 0.6  # near 1 if the state causes the ending; at most 1/2 if time does, with 2 or more steps
_MAX_JOINT_PROBABILITY = 1e-4  # that all these episodes end at that step by chance
_NEIGHBOR_COUNT = 10  # resolves probabilities to 0.1, and keeps the neighborhood local
# These two only bound the time.
_MAX_EPISODES = 40
_MAX_SAMPLED_VALUES = 1_000_000


def infer_time_limit(data: Dataset) -> int | None:
    """The step at which the env itself terminates every episode that reaches it, if the dataset shows one.

    The evidence is that many episodes end at the maximum length, on transitions that at other times do not end an
    episode. A good behavior policy also gives many episodes of equal length, but those end at a goal state.
    """
    return data.memoize("time_limit", lambda: _find_time_limit(data))


def _find_time_limit(data: Dataset) -> int | None:
    max_length = int(data.lengths.max())
    has_ended = np.isin(data.segments["ending"], (Ending.TERMINATED, Ending.UNKNOWN))
    is_longest = data.lengths == max_length
    episodes = np.flatnonzero(has_ended & is_longest & data.segments["has_start"])
    are_all_longest = len(episodes) == len(data)
    if len(episodes) < (1 if are_all_longest else _MIN_EPISODES) or (is_longest & ~has_ended).any():
        return None
    if max_length == 1:
        return 1
    probabilities = _estimate_ending_probabilities(data, episodes[:_MAX_EPISODES], has_ended)
    is_significant = are_all_longest or probabilities.prod() < _MAX_JOINT_PROBABILITY
    return max_length if probabilities.mean() < _MAX_MEAN_PROBABILITY and is_significant else None


def _estimate_ending_probabilities(data: Dataset, episodes: np.ndarray, has_ended: np.ndarray) -> np.ndarray:
    """For the last step of each of ``episodes``, the fraction of the nearest steps that ended their episode."""
    sample_size = min(data.n_steps, _MAX_SAMPLED_VALUES // flatten_batch(data.observations[:1]).size)
    sample = np.random.default_rng(0).choice(data.n_steps, sample_size, replace=False)
    last_steps = data.first_steps + data.lengths - 1
    steps = np.concatenate([last_steps[episodes], np.setdiff1d(sample, last_steps[episodes])])
    segments = np.searchsorted(last_steps, steps)
    rows = compute_offsets(data.lengths + 1)[segments] + steps - data.first_steps[segments]
    points = np.hstack([flatten_batch(data.observations[rows]), flatten_batch(data.actions[steps])])
    points /= np.where(points.std(axis=0) > 0, points.std(axis=0), 1)
    is_ending = has_ended[segments] & (steps == last_steps[segments])

    probabilities = []
    for point in points[: len(episodes)]:
        distances = np.abs(points - point).sum(axis=1)
        has_exact_matches = isinstance(data.observation_space, spaces.Discrete) or (distances == 0).sum() > 1
        if has_exact_matches and isinstance(data.action_space, spaces.Discrete):
            probabilities.append(is_ending[distances == 0].mean())
        else:
            probabilities.append(is_ending[np.argsort(distances)[:_NEIGHBOR_COUNT]].mean())
    return np.array(probabilities)
