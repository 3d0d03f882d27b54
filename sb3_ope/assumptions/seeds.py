"""Detection of episodes that share random numbers: repeated reset seeds, and recordings that replay each other."""

from functools import cache

import numpy as np
from gymnasium import spaces
from gymnasium.utils import seeding
from scipy import special

from sb3_ope.assumptions.sequences import (
    combine_hashes,
    compute_action_surprisals,
    count_occurrences,
    find_previous_occurrences,
    has_continuous_value,
    hash_rows,
    is_irregular,
)
from sb3_ope.assumptions.violation import SIGNIFICANCE_LEVEL, Violation, ViolationKind
from sb3_ope.common.ragged import compute_offsets, concatenate_ranges
from sb3_ope.common.spaces import flatten_batch
from sb3_ope.data.dataset import Dataset

_REMEDY = "Pass a seed to the env's first reset() only, and give each env and each recording its own seed."
_REPLAY_SURPRISAL = 30.0  # nats; a million pairs of recordings match by chance with probability 1e-7
_MIN_SUCCESSOR_MATCH_RATE = 0.75  # heuristic: seeded sequences match everywhere except where they restart
_WINDOW_LENGTH = 4  # heuristic: four discrete start states in a row usually identify a position in a cycle
_COMMON_SEEDS = (*range(256), 1000, 1234, 1337, *range(2015, 2035), 12345)  # heuristic: seeds that people type
_DRAW_COUNT = 12  # bounds the time; an env draws its start state first
_MAX_SEED_CYCLE_LENGTH = 20  # heuristic: each length costs one pass over the sampled steps
_MAX_TIME_PERIOD = 8  # heuristic: deterministic envs with moving obstacles have short periods
_MAX_STEP_COUNT = 4000  # bounds the time; repeated seeds show from the first episodes on
# Heuristic: fewer distinct deviations, or deviations of fewer (observation, action) pairs, occur in deterministic envs
# with a few aliased observations.
_MIN_DEVIATION_COUNT, _MIN_STOCHASTIC_PAIR_COUNT = 5, 3
_MIN_AGREEMENT_COUNT = 30  # repeated deviations, each with probability at most 1 / 2 in a stochastic env


def check_reset_seeds(data: Dataset, order: np.ndarray) -> Violation | None:
    """Find episodes that began from the same state of the env's random generator."""
    started = order[data.segments["has_start"][order]]
    for find_groups in (
        _group_by_recorded_seed,
        _group_by_repeated_start,
        _group_by_seeded_start,
        _group_by_repeated_noise,
    ):
        if len(started) > 1 and (result := find_groups(data, started)):
            groups, evidence = result
            by_priority = _sort_by_priority(data.segments[started], groups)
            repeats = started[by_priority][find_previous_occurrences(groups[by_priority]) >= 0]
            # Recordings that merely began with the same seed have diverging transitions, which a model can use.
            is_within_run = count_occurrences(combine_hashes(groups, data.segments["run"][started])).max() > 1
            return Violation(
                ViolationKind.REPEATED_SEEDS,
                f"{len(repeats):,} of the {len(started):,} episodes {evidence}, so they are not independent samples "
                f"of the env. {_REMEDY}",
                invalidates_models=bool(is_within_run or len(repeats) > 2 / 3 * len(started)),
                usable_segments=np.setdiff1d(order, repeats),
            )
    return None


def _sort_by_priority(segments: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The first episode of each group is kept. Recordings take turns, so that each policy keeps some of its episodes.

    Training episodes come last, and the later ones of them first, because a checkpoint may have trained on them.
    """
    runs, run_indices = np.unique(segments["run"], return_inverse=True)
    turns = (run_indices + np.unique(groups, return_inverse=True)[1]) % len(runs)
    return np.lexsort((np.where(segments["learning"], -run_indices, turns), segments["learning"]))


def _group_by_recorded_seed(data: Dataset, started: np.ndarray) -> tuple[np.ndarray, str] | None:
    seeds = data.segments["reset_seed"][started]
    distinct, counts = np.unique(seeds[seeds >= 0], return_counts=True)
    if not (counts > 1).any():
        return None
    # A seed also determines the random numbers of the unseeded episodes that follow it in its env.
    segments, positions = data.segments[started], np.arange(len(started))
    by_env = np.lexsort((segments["env"], segments["run"]))
    streams, seeds = segments[["run", "env"]][by_env], seeds[by_env]
    is_origin = (seeds >= 0) | np.r_[True, streams[1:] != streams[:-1]]
    origins = np.maximum.accumulate(np.where(is_origin, positions, 0))
    groups = np.empty(len(started), np.uint64)
    groups[by_env] = combine_hashes(np.where(seeds[origins] >= 0, seeds[origins], -1 - origins), positions - origins)
    seed = distinct[counts.argmax()]
    return groups, f"repeat the reset seed of another episode, or follow one that does (most often seed={seed})"


def _group_by_repeated_start(data: Dataset, started: np.ndarray) -> tuple[np.ndarray, str] | None:
    """Start states that repeat in a fixed order. Independent draws from a finite set repeat in no order."""
    if data.is_streamed or data.cluster_ids is not None or data.provenance.continuous_stream:
        return None
    observations = data.observations[compute_offsets(data.lengths + 1)[started]]
    hashes = hash_rows(observations)
    if (distinct_count := np.count_nonzero(np.diff(np.sort(hashes))) + 1) in (1, len(hashes)):
        return None
    segments = data.segments[started[:_MAX_STEP_COUNT]]
    by_env = np.lexsort((segments["env"], segments["run"]))
    starts = hashes[by_env]
    if not (_is_predictable(starts, starts) or _is_predictable(starts, _hash_windows(starts, -1))):
        return None
    is_continuous = has_continuous_value(observations[:_MAX_STEP_COUNT], decimals=2).mean() > 0.5
    if not is_continuous and not (is_irregular(starts) and (starts[1:] != starts[:-1]).mean() > 0.5):
        return None  # a hand-written cycle, or a table that is sorted by a discrete observation
    # Different seeds may give the same discrete start state, so its successors identify the seed.
    groups = hashes if is_continuous else _hash_windows(hashes, 1)
    return groups, f"repeat one of {distinct_count:,} start states in a fixed order, as repeated reset seeds cause"


def _group_by_seeded_start(data: Dataset, started: np.ndarray) -> tuple[np.ndarray, str] | None:
    """A few start states that are the first draws of Gymnasium's generator for common seeds, unlike a fixed start."""
    if data.is_streamed or not isinstance(data.observation_space, spaces.Box):
        return None
    if (data.segments["reset_seed"] >= 0).any():  # a recorder saw the seeds, and they were distinct
        return None
    rows = compute_offsets(data.lengths + 1)[started]
    sampled_rows = rows[:_MAX_STEP_COUNT]
    _, firsts, counts = np.unique(hash_rows(data.observations[sampled_rows]), return_index=True, return_counts=True)
    if len(counts) * 2 > len(sampled_rows) or data.observations[:1].size > _MAX_STEP_COUNT:
        return None
    frequent = flatten_batch(data.observations[sampled_rows[firsts[np.argsort(-counts)[:3]]]], np.float64)
    seeds = [_find_seed(values[:_DRAW_COUNT]) for values in frequent]
    if None in seeds or len(set(seeds)) < len(seeds):
        return None
    return hash_rows(
        data.observations[rows]
    ), f"repeat a start state that reset(seed={seeds[0]}) or another seed produces"


def _find_seed(values: np.ndarray) -> int | None:
    """A seed for which two adjacent values are adjacent uniform or normal draws, times one factor with 2 digits."""
    if has_continuous_value(values[:, None], decimals=3).sum() < 2:
        return None
    factors = values[:, None, None, None] / _draw_from_common_seeds()
    indices = np.nonzero(np.abs(factors[1:, ..., 1:] - factors[:-1, ..., :-1]) < 1e-6 * factors[:-1, ..., :-1])
    candidates = factors[indices]
    digits = candidates / 10 ** np.floor(np.log10(candidates) - 1)
    seed_indices = indices[1][np.abs(digits - digits.round()) < 1e-6 * digits]
    return _COMMON_SEEDS[seed_indices[0]] if len(seed_indices) else None


@cache
def _draw_from_common_seeds() -> np.ndarray:
    """[seeds, 3, draws]: uniform on (0, 1), uniform on (-1, 1), and standard normal."""
    uniform = np.array([seeding.np_random(seed)[0].random(_DRAW_COUNT) for seed in _COMMON_SEEDS])
    normal = np.array([seeding.np_random(seed)[0].normal(size=_DRAW_COUNT) for seed in _COMMON_SEEDS])
    return np.stack([uniform, 2 * uniform - 1, normal], axis=1)


def _hash_windows(hashes: np.ndarray, direction: int) -> np.ndarray:
    """[n], each element with its next (``direction=1``) or previous (``-1``) neighbors, cyclically."""
    return combine_hashes(*(np.roll(hashes, -direction * shift) for shift in range(_WINDOW_LENGTH)))


def _is_predictable(starts: np.ndarray, contexts: np.ndarray) -> bool:
    """Whether a context that occurred before is followed by the same start state as then, far beyond chance."""
    previous = find_previous_occurrences(contexts)[:-1]
    repeats = np.flatnonzero(previous >= 0)
    match_count = int((starts[previous[repeats] + 1] == starts[repeats + 1]).sum())
    if not match_count:
        return False
    chance_rate = count_occurrences(starts)[previous[repeats] + 1].mean() / len(starts)
    if match_count / len(repeats) < max(_MIN_SUCCESSOR_MATCH_RATE, (1 + chance_rate) / 2):
        return False
    # Successive matches overlap, so the binomial tail is only approximate; squaring the level leaves a margin.
    return special.bdtrc(match_count - 1, len(repeats), chance_rate) < SIGNIFICANCE_LEVEL**2


def _group_by_repeated_noise(data: Dataset, started: np.ndarray) -> tuple[np.ndarray, str] | None:
    """Transitions that vary for one observation and action, yet are equal in all episodes at the same step index."""
    if not isinstance(data.observation_space, spaces.Discrete | spaces.MultiDiscrete) or data.lengths.max() < 3:
        return None
    segments = data.segments[started]
    lengths = np.minimum(segments["length"][:_MAX_STEP_COUNT] - 1, _MAX_STEP_COUNT // 40)
    lengths = lengths[: np.searchsorted(lengths.cumsum(), _MAX_STEP_COUNT) + 1]
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    if not len(episodes):
        return None
    steps = concatenate_ranges(data.first_steps[started[: len(lengths)]], lengths)
    rows, times = steps + started[episodes], concatenate_ranges(np.zeros_like(lengths), lengths)
    pairs = combine_hashes(hash_rows(data.observations[rows]), hash_rows(data.actions[steps]))
    outcomes = hash_rows(data.observations[rows + 1])

    def is_deterministic(*conditions: np.ndarray) -> bool:
        keys = combine_hashes(pairs, *conditions)
        return np.count_nonzero(np.diff(np.sort(keys))) == np.count_nonzero(
            np.diff(np.sort(keys ^ outcomes * np.uint64(3)))
        )

    if is_deterministic():
        return None
    positions = np.arange(len(started))
    candidates = [positions % length for length in range(1, _MAX_SEED_CYCLE_LENGTH + 1)] + [segments["env"]]
    groups = next((groups for groups in candidates if is_deterministic(times, groups[episodes])), None)
    if groups is None:
        return None
    # Many small groups agree by chance in a deterministic env. Different seeds also make equal histories diverge.
    sums = np.r_[np.uint64(0), combine_hashes(pairs, times).cumsum()]
    if groups.any() and is_deterministic(sums[1:] - sums[compute_offsets(lengths)[episodes]]):
        return None
    # A deviation is an outcome that at most half of the distinct visits of its pair have.
    is_first = find_previous_occurrences(combine_hashes(pairs, times, groups[episodes])) < 0
    transitions = combine_hashes(pairs, outcomes)
    is_deviation = 2 * count_occurrences(transitions[is_first]) <= count_occurrences(pairs[is_first])
    if (
        is_deviation.sum() < _MIN_DEVIATION_COUNT
        or len(np.unique(pairs[is_first][is_deviation])) < _MIN_STOCHASTIC_PAIR_COUNT
        or np.isin(transitions[~is_first], transitions[is_first][is_deviation]).sum() < _MIN_AGREEMENT_COUNT
    ):
        return None
    for period in range(2, _MAX_TIME_PERIOD + 1):
        # A period explains the deviations only if they recur at different steps of the same phase.
        recurrences = find_previous_occurrences(combine_hashes(pairs, times % period)[is_first][is_deviation]) >= 0
        if recurrences.sum() >= _MIN_DEVIATION_COUNT and is_deterministic(times % period):
            return None
    return groups, "repeat the random transitions of another episode step by step, as repeated reset seeds cause"


def check_replayed_actions(data: Dataset, order: np.ndarray) -> Violation | None:
    """Find recordings that open with the same actions for longer than chance allows."""
    runs = data.segments["run"][order]
    if runs[0] == runs[-1]:
        return None
    surprisals = compute_action_surprisals(data)
    recordings = np.split(order, np.flatnonzero(np.diff(runs)) + 1)
    openings, replayed = set(), []
    for segments in sorted(recordings, key=lambda segments: data.lengths[segments].sum())[::-1]:
        steps = concatenate_ranges(data.first_steps[segments], data.lengths[segments])
        step_count = np.searchsorted(surprisals[steps].cumsum(), _REPLAY_SURPRISAL) + 1
        if step_count <= len(steps):
            opening = data.actions[steps[:step_count]].tobytes()
            replayed += [segments] * (opening in openings)
            openings.add(opening)
    if not replayed:
        return None
    return Violation(
        ViolationKind.REPLAYED_ACTIONS,
        "Two recordings in the dataset make the same random choices, so they are not independent. "
        "They probably share a seed: keep one, and give each new recording its own.",
        invalidates_models=False,
        usable_segments=np.setdiff1d(order, np.concatenate(replayed)),
    )
