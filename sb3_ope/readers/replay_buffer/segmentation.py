"""Split a replay buffer's transitions into segments. SB3 writes no ``done`` when something else resets the env."""

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import Ending, argsort_chronologically, make_segments
from sb3_ope.readers.replay_buffer.view import ReplayBufferView


def find_segments(view: ReplayBufferView, horizon: int | None) -> np.ndarray:
    """The segments in chronological order. ``clock`` is the index of each one's first step in ``view``."""
    discontinuities = view.find_discontinuities()
    if discontinuities.sum() > max((~view.dones).sum() / 2, discontinuities.shape[1]):
        raise InputError(
            "Most steps of this replay buffer do not begin where the previous one ended, so it holds no episodes. "
            "Add transitions in chronological order, or build the dataset with from_episodes."
        )
    # A new learn() resets all envs at once. One env may by chance restart at its current observation.
    resets = discontinuities.any(axis=1)
    segments = _split_steps(view, resets)
    time_limit = _find_majority_time_limit(segments)
    if time_limit is None:
        return segments
    resets[_find_continuous_resets(view, segments, time_limit) - 1] = True
    segments = _split_steps(view, resets)
    is_early = _is_timed_out(segments) & (segments["length"] < time_limit)
    # An early timeout after a discontinuity shows that the env was not reset there, but was already in mid-episode.
    segments["has_start"][is_early & discontinuities[segments["clock"] - 1, segments["env"]]] = False
    if view.is_her:  # loading a HER buffer marks its unfinished episodes as timed out
        segments["ending"][is_early] = Ending.OPEN
    segments = _split_spliced_episodes(segments, time_limit, horizon)
    return segments[argsort_chronologically(segments)]


def _split_steps(view: ReplayBufferView, resets: np.ndarray) -> np.ndarray:
    """``resets``, [T], flags the steps after which all envs were reset."""
    is_last = view.dones | resets[:, None]
    is_last[-1] = True
    envs, last_steps = np.nonzero(is_last.T)
    lengths = np.diff(envs * len(is_last) + last_steps, prepend=-1)
    first_steps = last_steps + 1 - lengths
    if view.timeouts is None:
        endings = np.full(len(last_steps), Ending.UNKNOWN)
    else:
        endings = np.where(view.timeouts[last_steps, envs], Ending.TRUNCATED, Ending.TERMINATED)
    endings = np.where(view.dones[last_steps, envs], endings, Ending.OPEN)
    has_start = (first_steps > 0) | (not view.is_full)
    segments = make_segments(lengths, endings, has_start=has_start, env=envs, clock=first_steps)
    return segments[argsort_chronologically(segments)]


def _is_timed_out(segments: np.ndarray) -> np.ndarray:
    return segments["has_start"] & (segments["ending"] == Ending.TRUNCATED)


def _find_majority_time_limit(segments: np.ndarray) -> int | None:
    """The length that at least half of the timed-out episodes share; the larger one in a tie."""
    lengths, counts = np.unique(segments["length"][_is_timed_out(segments)], return_counts=True)
    majority_lengths = lengths[2 * counts >= counts.sum()]
    return int(majority_lengths[-1]) if len(majority_lengths) else None


def _find_continuous_resets(view: ReplayBufferView, segments: np.ndarray, time_limit: int) -> np.ndarray:
    """The steps that follow a reset to the env's current observation: a late timeout comes ``time_limit`` steps on."""
    late = segments[_is_timed_out(segments) & (segments["length"] > time_limit)]
    steps = late["clock"] + late["length"] - time_limit
    if not len(steps):
        return steps
    started = segments[segments["has_start"]]
    starts = {start.tobytes() for start in view.get_observations(started["clock"], started["env"])}
    return steps[[observation.tobytes() in starts for observation in view.get_observations(steps, late["env"])]]


def _split_spliced_episodes(segments: np.ndarray, time_limit: int, horizon: int | None) -> np.ndarray:
    """Undo the resets of an ``EvalCallback`` on the training env, which show as isolated late timeouts.

    After the evaluation the model acts on a stale observation, so the step ``time_limit`` before the timeout is not
    a real transition. Under ``VecNormalize``, the step before it is not. Both are removed.
    """
    segments = segments[np.lexsort((segments["clock"], segments["env"]))]
    is_late = _is_timed_out(segments) & (segments["length"] > max(time_limit, horizon or 0))
    has_other_limit = (is_late[1:] & is_late[:-1] & (np.diff(segments["env"]) == 0)).any()
    if not is_late.any() or has_other_limit:
        return segments
    if (segments["ending"] == Ending.TERMINATED).any():  # a spliced episode that terminates cannot be located
        longest = segments["length"][is_late].max()
        raise InputError(
            f"The replay buffer's episodes time out after {time_limit} steps, but {is_late.sum()} ran for up to "
            f"{longest}. An EvalCallback on the training env causes this: it resets the env and splices two episodes. "
            f"Train again with a separate eval_env. If the time limit does vary, pass horizon={longest}."
        )
    heads, tails = segments[is_late], segments[is_late]
    heads["length"] -= time_limit + 1
    heads["ending"] = Ending.OPEN
    tails["clock"] += heads["length"] + 2
    tails["length"], tails["has_start"] = time_limit - 1, False
    segments = np.concatenate([segments[~is_late], heads, tails])
    return segments[segments["length"] > 0]
