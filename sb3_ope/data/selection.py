"""Which episodes are complete, which a policy trained on, and which depend on each other."""

import numpy as np

from sb3_ope.common.errors import NotApplicableError
from sb3_ope.common.segments import Ending, argsort_chronologically
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.training_point import TrainingPoint

# Heuristic: up to this share of episodes, stray early endings are dropped, and the interval allows for them.
_MAX_INCOMPLETE_SHARE = 0.05
# Every recording stops inside an episode, so a few pooled recordings must stay usable however short they are.
_TOLERATED_RECORDING_STOPS = 4
# Heuristic: with this many episode lengths in a block, about a quarter of the episodes overlap a block's edge.
_EPISODES_PER_BLOCK = 4


def find_complete_episodes(data: Dataset, horizon: int | None) -> np.ndarray:
    """Indices, oldest first, of the episodes whose return up to the horizon is known, without favoring short ones.

    When a recording stops, the long episodes are the unfinished ones. So an episode that began while an unfinished one
    was running is omitted too, even if it finished.
    """
    order = argsort_chronologically(data.segments)
    order = order[data.segments["has_start"][order]]
    segments = data.segments[order]
    is_complete = _is_complete(segments, horizon)
    _check_censoring(data, segments, is_complete, find_interrupted_episodes(data, horizon)[order])
    start_times = _compute_start_times(segments)
    unfinished_until = np.maximum.accumulate(np.where(is_complete, 0, start_times + segments["length"]))
    return order[is_complete & (start_times >= unfinished_until)]


def find_interrupted_episodes(data: Dataset, horizon: int | None) -> np.ndarray:
    """[M], which episodes stopped before their end and before the horizon, other than by the end of the recording."""
    segments = data.segments
    if data.provenance.continuous_stream and not (segments["ending"] == Ending.TERMINATED).any():
        return np.zeros(len(segments), bool)  # no length depends on the outcome, so a short slice can be dropped
    order = np.lexsort((segments["clock"], segments["env"], segments["run"]))
    streams = segments[["run", "env"]][order]
    has_successor = np.zeros(len(segments), bool)
    has_successor[order[:-1]] = streams[:-1] == streams[1:]
    is_stopped = has_successor | (segments["ending"] == Ending.TRUNCATED)
    return segments["has_start"] & ~_is_complete(segments, horizon) & is_stopped


def _is_complete(segments: np.ndarray, horizon: int | None) -> np.ndarray:
    has_ended = np.isin(segments["ending"], (Ending.TERMINATED, Ending.UNKNOWN))
    return has_ended | (segments["length"] >= (horizon or np.inf))


def _check_censoring(data: Dataset, segments: np.ndarray, is_complete: np.ndarray, is_interrupted: np.ndarray) -> None:
    """Refuse to drop incomplete episodes where that would bias the rest."""
    # A step limit stops exactly the long episodes, so dropping even a few of those is biased.
    at_longest = is_interrupted & (segments["length"] == data.lengths.max())
    has_step_limit = at_longest.sum() > 1 or (segments["ending"][at_longest] == Ending.TRUNCATED).any()
    tolerated_count = _MAX_INCOMPLETE_SHARE * len(segments)
    stop_count = len(np.unique(segments["run"][~is_complete & ~is_interrupted]))
    if has_step_limit or is_interrupted.sum() > tolerated_count:
        censored = is_interrupted
    elif stop_count > max(tolerated_count, _TOLERATED_RECORDING_STOPS):
        censored = ~is_complete
    else:
        return
    raise NotApplicableError(
        f"{censored.sum():,} logged episodes were interrupted or truncated before the horizon, so their returns are "
        f"unknown. Pass horizon={segments['length'][censored].min()} or less, or use estimator='model'."
    )


def find_training_episodes(segments: np.ndarray, points: tuple[TrainingPoint, ...]) -> np.ndarray | None:
    """[M], which segments began before a policy's weights were saved. None if it is not from a recorded run."""
    is_recorded = segments["began_at"] >= 0
    runs = segments["run"][is_recorded]
    matching = [point for point in points if point.run in runs or (point.resumed and (runs < point.run).any())]
    if not matching:
        return None
    run, step, _ = max(matching)
    return is_recorded & ((segments["run"] < run) | ((segments["run"] == run) & (segments["began_at"] < step)))


def label_dependent_episodes(segments: np.ndarray) -> np.ndarray | None:
    """[M] labels that are equal for episodes which depend on each other. None if all are independent.

    A label is a declared cluster, or a block of time in which parallel envs shared their exploration draws.
    """
    in_cluster, is_coupled, lengths = segments["cluster"] >= 0, segments["shared_coin"], segments["length"]
    if not in_cluster.any() and not is_coupled.any():
        return None
    block_length = int(np.ceil(_EPISODES_PER_BLOCK * (lengths**2).sum() / lengths.sum()))
    kinds = np.select([in_cluster, is_coupled], [0, 1], 2)
    labels = [segments["cluster"], _compute_start_times(segments) // block_length, np.arange(len(segments))]
    return np.unique(np.column_stack([kinds, np.choose(kinds, labels)]), axis=0, return_inverse=True)[1].ravel()


def _compute_start_times(segments: np.ndarray) -> np.ndarray:
    """When each segment began, on one axis along which the runs follow each other."""
    run_duration = (segments["clock"] + segments["length"]).max(initial=0)
    return np.unique(segments["run"], return_inverse=True)[1] * run_duration + segments["clock"]
