"""The time limit of a dataset's env, and which endings it explains."""

import math

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import Ending
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.time_limit import infer_time_limit
from sb3_ope.data.validation import check_horizon

HORIZON_REMEDY = "Pass the env's time limit as horizon= (--horizon on the command line)."


def resolve_horizon(data: Dataset, horizon: float | None = None) -> int | None:
    """The number of steps in a return: ``horizon``, else the dataset's, else that of its timeouts. None is no limit."""
    if horizon == math.inf:
        return None
    if horizon is not None or data.horizon is not None:
        return check_horizon(data.horizon if horizon is None else horizon)
    endings = data.segments["ending"]
    timeout_lengths = np.unique(data.lengths[(endings == Ending.TRUNCATED) & data.segments["has_start"]])
    if (endings == Ending.UNKNOWN).any():
        cause = "the dataset does not distinguish timeouts from terminations"
    elif len(timeout_lengths) == 1 and timeout_lengths[0] == data.lengths.max():
        return int(timeout_lengths[0])
    elif len(timeout_lengths):
        cause = f"an episode was truncated after {timeout_lengths[0]} steps, but another ran for {data.lengths.max()}"
    elif (endings == Ending.TRUNCATED).any():
        cause = "the dataset has timeouts, but not the first steps of those episodes"
    elif not (endings == Ending.TERMINATED).any():
        cause = "no episode ends in the dataset"
    else:
        return None
    raise InputError(f"The horizon is unknown: {cause}. {HORIZON_REMEDY}")


def classify_step_endings(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """[N] each: whether the step led to a terminal state, and whether that is known: it may have been a timeout."""
    endings, has_start = data.segments["ending"], data.segments["has_start"]
    has_ended = (endings == Ending.TERMINATED) | (endings == Ending.UNKNOWN)
    may_be_timeout = (endings == Ending.UNKNOWN) | (infer_time_limit(data) is not None)
    is_ambiguous = has_ended & may_be_timeout & ((data.lengths == data.lengths.max()) | ~has_start)
    last_steps = data.first_steps + data.lengths - 1
    is_terminal, is_known = np.zeros(data.n_steps, dtype=bool), np.ones(data.n_steps, dtype=bool)
    is_terminal[last_steps], is_known[last_steps] = has_ended & ~is_ambiguous, ~is_ambiguous
    return is_terminal, is_known
