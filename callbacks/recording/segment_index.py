"""Maps the rows of a ``StepBuffer``, which interleave parallel envs, to the segments of a dataset."""

from typing import Any, NamedTuple

import numpy as np

from sb3_ope.common.ragged import concatenate_ranges
from sb3_ope.common.segments import Ending, compute_final_rows, make_segments


class SegmentEnd(NamedTuple):
    """The end of one env's segment, and what is known about the segment that follows it.

    :param observation: the final observation; None if it is not available.
    :param statistics: ``info["episode"]``, to compare with the recorded return and length.
    :param mask: the action mask of the final observation.
    :param keys_equal_to_next_start: the fields of the final observation that ``reset`` may have overwritten.
    :param discard_next: the following segment is not recorded.
    """

    env_index: int
    ending: Ending
    observation: Any
    statistics: Any = None
    mask: np.ndarray | None = None
    keys_equal_to_next_start: frozenset[str] = frozenset()
    next_reset_seed: int = -1
    discard_next: bool = False


class SegmentStart(NamedTuple):
    """The segment table's columns at a segment's start, and its totals in the shards that were already drained."""

    run: int
    clock: int
    began_at: int
    has_start: bool
    reset_seed: int = -1
    is_discarded: bool = False
    drained_step_count: int = 0
    drained_return: float = 0.0


class BufferedSegment(NamedTuple):
    first_step: int  # index in the buffer
    length: int
    start: SegmentStart
    end: SegmentEnd


class SegmentIndex:
    """The segment table of buffered segments, in chronological order, and the buffer rows of each segment."""

    def __init__(self, buffered: list[BufferedSegment], **columns: Any) -> None:
        buffered = sorted(buffered, key=lambda segment: (segment.first_step, segment.end.env_index))
        starts, self._ends = [segment.start for segment in buffered], [segment.end for segment in buffered]
        self.continues = np.array([start.drained_step_count > 0 for start in starts])
        for name in ("run", "clock", "began_at", "reset_seed"):
            columns[name] = [getattr(start, name) for start in starts]
        self.segments = make_segments(
            [segment.length for segment in buffered],
            [end.ending for end in self._ends],
            has_start=np.array([start.has_start for start in starts]) & ~self.continues,
            has_last=[end.observation is not None for end in self._ends],
            env=[end.env_index for end in self._ends],
            **columns,
        )
        self.lengths = self.segments["length"]
        self._first_steps = np.array([segment.first_step for segment in buffered])
        self._final_rows = compute_final_rows(self.lengths)
        self._observation_index = (
            concatenate_ranges(self._first_steps, self.lengths + 1),
            np.repeat(self.segments["env"], self.lengths + 1),
        )

    def compute_step_rows(self, env_count: int) -> np.ndarray:
        """Each step's row in a buffer of shape [step_count, env_count] after it is flattened."""
        env_indices = np.repeat(self.segments["env"], self.lengths)
        return concatenate_ranges(self._first_steps, self.lengths) * env_count + env_indices

    def gather_observations(self, buffered: np.ndarray) -> np.ndarray:
        """After an episode's last step the buffer holds the next start, which the final observation replaces."""
        observations = buffered[self._observation_index]
        for row, end in zip(self._final_rows, self._ends, strict=True):
            observations[row] = observations[row - 1] if end.observation is None else end.observation[0]
        return observations

    def gather_masks(self, buffered: np.ndarray) -> np.ndarray:
        masks = buffered[self._observation_index]
        for row, end in zip(self._final_rows, self._ends, strict=True):
            masks[row] = False if end.mask is None else end.mask
        return masks
