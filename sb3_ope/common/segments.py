"""The table that splits a dataset's flat steps into segments: consecutive steps of one episode of one env."""

import hashlib
import secrets
from collections.abc import Iterable
from enum import IntEnum
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from sb3_ope.common.ragged import compute_offsets


class Ending(IntEnum):
    """How a segment ends."""

    OPEN = 0  # the data ends before the episode did
    TERMINATED = 1
    TRUNCATED = 2  # by the time limit
    UNKNOWN = 3  # the episode ended, and the source does not say how


SEGMENT = np.dtype(
    [
        ("length", np.int64),
        ("ending", np.int8),
        ("has_start", np.bool_),  # False if the episode's first steps are missing
        ("has_last", np.bool_),  # False if the final observation is missing. Its row is then a placeholder
        ("run", np.int64),  # when the recording began, in ns; for a learn() call, the model's `start_time`
        ("env", np.int32),  # index among the run's parallel envs
        ("clock", np.int64),  # vector steps that the run had taken before the segment's first
        ("began_at", np.int64),  # the model's `num_timesteps` at that step, or -1 if unknown
        ("learning", np.bool_),  # the behavior policy was being trained on these episodes
        ("shared_coin", np.bool_),  # one random draw decided exploration for all parallel envs, as in DQN
        ("reset_seed", np.int64),  # the seed passed to the episode's reset(); -1 if none was, or it is not known
        ("policy_fingerprint", np.uint64),  # identifies the policy that acted at every step; 0 if unknown or changing
        ("cluster", np.int64),  # the episode's user or machine, from `encode_cluster_labels`; -1 if there is none
    ]
)


def make_segments(length: ArrayLike, ending: ArrayLike, **columns: ArrayLike) -> np.ndarray:
    """A ``SEGMENT`` array. The defaults describe one env that runs whole episodes in sequence."""
    length = np.asarray(length, dtype=np.int64)
    segments = np.zeros(len(length), SEGMENT)
    defaults = {"has_start": True, "has_last": True, "clock": compute_offsets(length), "began_at": -1}
    defaults |= {"reset_seed": -1, "cluster": -1}
    for name, values in {"length": length, "ending": ending, **defaults, **columns}.items():
        segments[name] = values
    return segments


def create_segment_ids(count: int, *content: bytes | np.ndarray) -> np.ndarray:
    """Consecutive ids from a 62-bit offset: a hash of ``content``, or random if there is none."""
    return np.arange(count) + (_hash_content(content) if content else secrets.randbits(62))


def encode_cluster_labels(labels: Iterable[object]) -> np.ndarray:
    """The ``cluster`` field for labels such as user names. None and NaN mean no cluster.

    An id depends only on its label, so a user who appears in two pooled datasets is one cluster. 7, 7.0 and "7" match.
    """

    def encode_label(label: object) -> int:
        if label is None or label != label:
            return -1
        text = str(int(label) if isinstance(label, Real) and label % 1 == 0 else label)  # type: ignore[call-overload]
        return _hash_content([text.encode()])

    return np.fromiter(map(encode_label, labels), np.int64)


def _hash_content(content: Iterable[bytes | np.ndarray]) -> int:
    digest = hashlib.sha256()
    for item in content:
        digest.update(item if isinstance(item, bytes) else np.ascontiguousarray(item).view(np.uint8).data)
    return int.from_bytes(digest.digest()[:8]) >> 2


def compute_final_rows(lengths: np.ndarray) -> np.ndarray:
    """The row index of each segment's final observation."""
    return np.cumsum(lengths + 1) - 1


def argsort_chronologically(segments: np.ndarray) -> np.ndarray:
    """The indices of the segments in the order in which they began."""
    return np.lexsort((segments["env"], segments["clock"], segments["run"]))
