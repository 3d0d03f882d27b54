"""Hashes of episodes, and measures of how improbable a repeated sequence is."""

from itertools import pairwise

import numpy as np
from gymnasium import spaces

from sb3_ope.common.ragged import compute_offsets, concatenate_ranges
from sb3_ope.common.spaces import flatten_batch
from sb3_ope.data.dataset import Dataset

HASH_BASE = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / golden ratio; odd, so it is invertible modulo 2^64
_MAX_HASHED_STEP_BYTES = 32  # wider observations are hashed at an episode's first and last step only, for speed
_CHUNK_STEP_COUNT, _CHUNK_VALUE_COUNT = 2**15, 2**18  # keeps the temporary arrays in the CPU cache
# Heuristic: a hand-written pattern has a short period or a few runs, and 20 to 30 random binary decisions with their
# rewards reach this count. A lower limit would reject more hand-written tables, a higher one miss more small copies.
_MIN_UNPREDICTABLE_COUNT = 12
_CONTINUOUS_ACTION_SURPRISAL = 10.0  # nats; below that of a float32 sample, which is about 24 ln 2 = 16.6
_MAX_PATTERN_PERIOD = 128  # heuristic: hand-written patterns repeat within 100 rows
_PATTERN_SAMPLE_SIZE = 1024  # bounds the time


def mix_bits(values: np.ndarray) -> np.ndarray:
    """A bijection of uint64 that spreads each input bit over the output."""
    values = (values ^ (values >> np.uint64(31))) * HASH_BASE
    values = (values ^ (values >> np.uint64(29))) * HASH_BASE
    return values ^ (values >> np.uint64(32))


def combine_hashes(*columns: np.ndarray) -> np.ndarray:
    """[n] uint64 from several [n] integer columns."""
    hashes = np.ones(len(columns[0]), np.uint64)
    for column in columns:
        hashes = mix_bits(hashes + column.astype(np.uint64, copy=False))
    return hashes


def hash_rows(batch: np.ndarray) -> np.ndarray:
    """[n] uint64. Floats are compared as float32, so a copy that was stored at another precision has the same hash."""
    if batch.ndim == 1 and batch.dtype.kind in "iub":
        return batch.astype(np.uint64)
    width = flatten_batch(batch[:1]).shape[1]
    multipliers = mix_bits(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)
    chunk_size = max(_CHUNK_VALUE_COUNT // width, 1)
    with np.errstate(over="ignore"):
        chunks = (flatten_batch(batch[start : start + chunk_size]) for start in range(0, len(batch), chunk_size))
        return np.concatenate([(chunk + np.float32(0)).view(np.uint32) @ multipliers for chunk in chunks])


def hash_episodes(data: Dataset) -> np.ndarray:
    """[M] uint64, equal for segments with equal observations, actions and rewards."""
    starts = np.flatnonzero(np.diff(data.first_steps // _CHUNK_STEP_COUNT, prepend=-1))
    return np.concatenate([_hash_chunk(data, *bounds) for bounds in pairwise([*starts, len(data.segments)])])


def _hash_chunk(data: Dataset, start: int, stop: int) -> np.ndarray:
    lengths, first_step = data.lengths[start:stop], data.first_steps[start]
    steps, offsets = slice(first_step, first_step + lengths.sum()), compute_offsets(lengths)
    times = concatenate_ranges(np.zeros_like(lengths), lengths)
    step_hashes = combine_hashes(times, hash_rows(data.actions[steps]), hash_rows(data.rewards[steps]))
    if not data.is_streamed:
        # Only observations that an action saw: a table often lacks the one after the last step.
        rows = concatenate_ranges(data.first_steps[start:stop] + np.arange(start, stop), lengths)
        is_narrow = data.observations[:1].nbytes <= _MAX_HASHED_STEP_BYTES
        hashed = slice(None) if is_narrow else np.r_[offsets, offsets + lengths - 1]
        step_hashes[hashed] = mix_bits(step_hashes[hashed] + hash_rows(data.observations[rows[hashed]]))
    return np.add.reduceat(step_hashes, offsets)


def find_rows(data: Dataset, steps: np.ndarray) -> np.ndarray:
    """``data.rows[steps]``, without an array as long as the dataset."""
    return steps + np.searchsorted(data.first_steps, steps, side="right") - 1


def compute_action_surprisals(data: Dataset) -> np.ndarray:
    """[N], a lower bound in nats on minus the log-probability of each action; 0 without exact probabilities."""
    if data.behavior is None or data.behavior.source != "exact":
        return np.zeros(data.n_steps)
    log_probs = data.behavior.log_probs
    if not isinstance(data.action_space, spaces.Box):
        return -np.nan_to_num(log_probs.astype(np.float64))
    # An action on a bound has positive probability, and a round one was typed by hand.
    is_interior = ((data.actions > data.action_space.low) & (data.actions < data.action_space.high)).reshape(
        data.n_steps, -1
    )
    is_sampled = is_interior.any(axis=1) & has_continuous_value(data.actions, decimals=2) & ~np.isnan(log_probs)
    return _CONTINUOUS_ACTION_SURPRISAL * is_sampled


def count_occurrences(keys: np.ndarray) -> np.ndarray:
    """[n], how many elements have each element's key."""
    distinct, counts = np.unique(keys, return_counts=True)
    return counts[np.searchsorted(distinct, keys)]


def find_previous_occurrences(keys: np.ndarray) -> np.ndarray:
    """[n], the index of the last earlier element with the same key, or -1."""
    order = np.argsort(keys, kind="stable")
    is_repeat = keys[order[1:]] == keys[order[:-1]]
    previous = np.full(len(keys), -1)
    previous[order[1:][is_repeat]] = order[:-1][is_repeat]
    return previous


def compute_occurrence_numbers(keys: np.ndarray) -> np.ndarray:
    """[n], how many earlier elements have the same key."""
    order = np.argsort(keys, kind="stable")
    sorted_keys, positions = keys[order], np.arange(len(keys))
    group_starts = np.maximum.accumulate(np.where(np.r_[True, sorted_keys[1:] != sorted_keys[:-1]], positions, 0))
    numbers = np.empty(len(keys), np.int64)
    numbers[order] = positions - group_starts
    return numbers


def is_irregular(*sequences: np.ndarray) -> bool:
    """Whether these sequences look sampled, as opposed to written by hand as cycles, runs or arithmetic progressions.

    Each value, or each difference of successive values, is predicted by the one a period earlier. The errors at the
    best period are summed over the sequences.
    """
    error_count = 0
    for sequence in sequences:
        values = sequence[:_PATTERN_SAMPLE_SIZE]
        periods = np.arange(1, min(len(values), _MAX_PATTERN_PERIOD) + 1)[:, None]
        earlier = np.arange(len(values)) - periods
        error_count += min(
            ((series != series[earlier]) | (earlier < 0)).sum(axis=1).min()
            for series in (values, np.diff(values, prepend=values[:1]))
        )
    return error_count >= _MIN_UNPREDICTABLE_COUNT


def looks_sampled(data: Dataset, segments: np.ndarray) -> bool:
    """Whether these segments' actions and rewards are irregular. A hand-written table repeats a regular pattern."""
    segments = segments[:_PATTERN_SAMPLE_SIZE]
    lengths = data.lengths[segments]
    steps = concatenate_ranges(data.first_steps[segments], lengths)
    returns = np.add.reduceat(data.rewards[steps], compute_offsets(lengths))
    return is_irregular(hash_rows(data.actions[steps[:_PATTERN_SAMPLE_SIZE]]), returns)


def has_continuous_value(batch: np.ndarray, decimals: int) -> np.ndarray:
    """[n], which rows hold a value with more than ``decimals`` decimal places."""
    values = flatten_batch(batch) * np.float32(10**decimals)
    return (np.abs(values - values.round()) > 3e-7 * np.abs(values)).any(axis=1)  # 3e-7 covers float32 rounding
