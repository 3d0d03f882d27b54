"""Checks of recorded episodes: against the time limit and ``info["episode"]``, and for invalid values."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sb3_ope.common.ragged import compute_offsets
from sb3_ope.common.segments import Ending, compute_final_rows
from sb3_ope.common.spaces import split_fields
from sb3_ope.data.validation import MAX_HORIZON

# Heuristic: far above the error of float32 sums and of Monitor's rounding to 6 decimals, below any reward shaping.
_RETURN_TOLERANCE = 1e-4
# Heuristic: an env that returns to its start state in half of its episodes does so 10 times in a row once in 1,000.
_MIN_OVERWRITTEN_EPISODES = 10


def get_common_time_limit(limits: Iterable[int | None]) -> int | None:
    """The time limit that all envs share, or None."""
    distinct_limits = set(limits)
    limit = distinct_limits.pop() if len(distinct_limits) == 1 else None
    return int(limit) if limit and limit <= MAX_HORIZON else None


def contradicts_horizon(horizon: int | None, step_count: int, is_truncated: bool) -> bool:
    return horizon is not None and (step_count > horizon or (is_truncated and step_count < horizon))


def parse_episode_statistics(statistics: Any) -> tuple[float, int] | None:
    """The return and length in an ``info["episode"]``; None if the env uses that key for something else."""
    try:
        return float(statistics["r"]), int(statistics["l"])
    except (TypeError, ValueError, LookupError):
        return None


def describe_statistics_mismatch(statistics: Any, step_count: int, episode_return: float) -> str | None:
    """How a recorded episode differs from its ``info["episode"]``, if it does."""
    expected_return, expected_length = parse_episode_statistics(statistics) or (episode_return, step_count)
    if expected_length != step_count:
        return (
            "The recorded episodes are not those of info['episode']: a wrapper skips steps or splits episodes. "
            "Estimates are for the episodes that the agent observes, whose start states may depend on the behavior "
            "policy."
        )
    if abs(expected_return - episode_return) > _RETURN_TOLERANCE * (abs(episode_return) + step_count):
        return (
            "The recorded returns differ from info['episode']['r']: a wrapper changes the rewards between the two. "
            "Estimates are in the recorded units. Put Monitor directly around the rewards that you want to estimate."
        )
    return None


def find_finite_segments(batch: np.ndarray, row_counts: np.ndarray) -> np.ndarray:
    """[M], whether each run of ``row_counts`` rows holds only finite numbers."""
    is_finite = np.ones(len(batch), bool)
    for field in split_fields(batch).values():
        if field.dtype.kind == "f":
            is_finite &= np.isfinite(field).reshape(len(field), -1).all(axis=1)
    return np.logical_and.reduceat(is_finite, compute_offsets(row_counts))


class OverwriteDetector:
    """Detects an env that reuses its observation array, so that a VecEnv's reset overwrites the final observation.

    A field is then equal to the next episode's start in every episode. One episode in which it differs clears the
    field for the whole recording, so episodes that end in the start state by chance keep their final observations.
    """

    def __init__(self) -> None:
        self._suspect_keys: frozenset[str] | None = None
        self._varying_keys: set[str] = set()  # a constant field has the right value even if it is overwritten
        self._episode_count = 0

    def add_episode(self, keys_equal_to_next_start: frozenset[str]) -> None:
        self._episode_count += 1
        previous_keys = keys_equal_to_next_start if self._suspect_keys is None else self._suspect_keys
        self._suspect_keys = previous_keys & keys_equal_to_next_start

    def remove_overwritten(self, observations: np.ndarray, segments: np.ndarray) -> str | None:
        """Mark suspect final observations as missing, in place. Returns a note once chance cannot explain them."""
        if not self._suspect_keys:
            return None
        fields = split_fields(observations)
        self._varying_keys |= {key for key, field in fields.items() if (field != field[0]).any()}
        # A VecEnv wrapper can rename the fields.
        if not any(key in self._varying_keys if key in fields else self._varying_keys for key in self._suspect_keys):
            return None
        is_ended = segments["ending"] != Ending.OPEN
        final_rows = compute_final_rows(segments["length"])[is_ended]
        observations[final_rows] = observations[final_rows - 1]
        segments["has_last"][is_ended] = False
        if self._episode_count < _MIN_OVERWRITTEN_EPISODES:
            return None
        return (
            "Each final observation equals the next episode's first, so final observations are stored as missing. "
            "This happens if the env reuses one observation array, which reset() overwrites. Return a copy from step()."
        )
