"""Detection of copied episodes. Episodes that are equal by chance, or by determinism, are not copies."""

import numpy as np
from scipy import special

from sb3_ope.assumptions.sequences import (
    HASH_BASE,
    compute_action_surprisals,
    compute_occurrence_numbers,
    count_occurrences,
    find_previous_occurrences,
    has_continuous_value,
    hash_episodes,
    hash_rows,
    looks_sampled,
    mix_bits,
)
from sb3_ope.assumptions.violation import SIGNIFICANCE_LEVEL, Violation, ViolationKind
from sb3_ope.common.ragged import compute_offsets
from sb3_ope.common.spaces import flatten_batch
from sb3_ope.data.dataset import Dataset

_MIN_SURPRISAL = -np.log(SIGNIFICANCE_LEVEL / 10)  # nats; the level is divided among the rules, with a margin
_MAX_VERIFIED_RANGE_COUNT = 256  # limits the time on sorted tables, where short sequences repeat by chance
# Heuristic: with at most this share of episodes, copies inflate a variance by 4%, and a share of episodes whose copies
# cannot be identified shifts a mean by at most that share of its range.
_NEGLIGIBLE_SHARE = 0.02
_MAX_MEAN_SHIFT = 1.5  # standard errors; duplicating a random part shifts the mean by at most 0.3 of one on average
_MIN_EQUAL_MULTIPLICITY_COUNT = 4  # heuristic: a copied part gives many episodes the same multiplicity
_MIN_DISTINCT_COUNT = 10  # heuristic: fewer distinct values do not show that a quantity is continuous


def check_duplicates(data: Dataset, order: np.ndarray) -> Violation | None:
    """Find copied episodes. ``order`` lists the segments chronologically."""
    # Envs that share an exploration coin may repeat each other. The estimators treat them as one block.
    is_tested = (~data.segments["shared_coin"] | (data.segments["env"] == 0))[order]
    original_order, untested, order = order, order[~is_tested], order[is_tested]
    hashes, is_separable = hash_episodes(data)[order], True
    if np.diff(np.sort(hashes)).all():
        return None
    if not np.diff(np.sort(data.segment_ids)).all():  # as after data.take([0, 0])
        is_copy = find_previous_occurrences(data.segment_ids[order]) >= 0
        order, hashes = order[~is_copy], hashes[~is_copy]
    unverified_order = order
    for find_copies in (_find_repeated_neighbors, _find_repeated_sequences, _find_repeated_multiset):
        is_copy = find_copies(data, order, hashes)
        order, hashes = order[~is_copy], hashes[~is_copy]
    is_copy, is_identifiable = _find_improbable_repeats(data, order, hashes)
    if is_identifiable.mean() >= 1 - _NEGLIGIBLE_SHARE:
        order = order[~is_copy]
    elif is_copy.sum() > max(_NEGLIGIBLE_SHARE * is_identifiable.sum(), 1):
        # Removing only the identifiable copies would favor the short and probable episodes.
        order, is_separable = order[~is_copy], False
    # Copies have about the mean return of the other episodes. Otherwise they may be legitimate repeats of an outcome.
    returns = np.add.reduceat(data.rewards, data.first_steps, dtype=np.float64)
    shift = abs(returns[order].mean() - returns[unverified_order].mean())
    is_separable &= (
        shift <= _MAX_MEAN_SHIFT * returns[unverified_order].std() / np.sqrt(len(order)) + 1e-9 * np.abs(returns).max()
    )
    if not (copy_count := len(original_order) - len(untested) - len(order)):
        return None
    return Violation(
        ViolationKind.DUPLICATED_EPISODES,
        f"{'' if is_separable else 'At least '}{copy_count:,} of the {len(original_order):,} episodes are duplicates "
        "of other episodes, more than chance explains, and a copy is no new evidence. Load each dataset once, check "
        "joins for repeated rows, and give each recording its own seed.",
        usable_segments=np.sort(np.r_[order, untested]) if is_separable else None,
    )


def _compute_entropy(keys: np.ndarray) -> float:
    """Minus the log of the largest probability that any i.i.d. distribution gives to this sequence."""
    counts = np.unique(keys, return_counts=True)[1]
    return float(-counts @ np.log(counts / len(keys)))


def _find_repeated_sequences(data: Dataset, order: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """[n], the episodes in a sequence that repeats an earlier one.

    n episodes have n^2 / 2 pairs of positions, so a sequence with surprisal 2 ln n + c repeats by chance with
    probability below exp(-c). Candidates come from a rolling hash of the shortest such window at each position.
    """
    count = len(hashes)
    is_copy, threshold = np.zeros(count, bool), 2 * np.log(count) + _MIN_SURPRISAL
    # Integers, so that equal sequences have equal sums.
    surprisals = np.round(-1e6 * np.log(count_occurrences(hashes) / count)).astype(np.int64)
    cumulative = np.r_[0, surprisals.cumsum()]
    stops = np.searchsorted(cumulative, cumulative[:-1] + int(1e6 * threshold))
    stops = stops[stops <= count]
    powers = np.full(count, HASH_BASE).cumprod()
    inverse_powers = np.full(len(stops), np.uint64(pow(int(HASH_BASE), -1, 2**64))).cumprod()
    prefix_sums = np.r_[np.uint64(0), (hashes * powers).cumsum()]
    windows = mix_bits((prefix_sums[stops] - prefix_sums[: len(stops)]) * inverse_powers)
    if np.diff(np.sort(windows)).all():
        return is_copy

    previous = find_previous_occurrences(windows)
    offsets = np.where(previous >= 0, np.arange(len(windows)) - previous, 0)
    bounds = np.flatnonzero(np.diff(offsets, prepend=-1, append=-1))
    starts, stops = bounds[:-1], stops[bounds[1:] - 1]
    candidates = np.flatnonzero(offsets[starts] > 1)
    for index in candidates[np.argsort((starts - stops)[candidates])][:_MAX_VERIFIED_RANGE_COUNT]:
        start, stop, offset = starts[index], stops[index], offsets[starts[index]]
        source = order[start - offset : min(stop - offset, start)]
        # The range's own frequencies, because those of the dataset overstate the surprisal if it is sorted or learning.
        if _compute_entropy(hashes[start:stop]) >= threshold - _MIN_SURPRISAL / 4 and looks_sampled(data, source):
            is_copy[start:stop] = True
    return is_copy


def _find_repeated_neighbors(data: Dataset, order: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """[n], the copies if each episode occurs k times in a row, as after a join with repeated keys."""
    run_lengths = np.diff(np.flatnonzero(np.r_[True, hashes[1:] != hashes[:-1], True]))
    is_copy = np.arange(len(hashes)) % _find_improbable_divisor(run_lengths) > 0
    return is_copy & (is_copy.any() and looks_sampled(data, order[~is_copy]))


def _find_repeated_multiset(data: Dataset, order: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """[n], the copies if the count of every distinct episode is a multiple of k, as in k shuffled copies of a table."""
    divisor = _find_improbable_divisor(np.unique(hashes, return_counts=True)[1])
    if divisor == 1:
        return np.zeros(len(order), bool)
    is_copy = compute_occurrence_numbers(hashes) % divisor > 0
    return is_copy & looks_sampled(data, order[~is_copy])


def _find_improbable_divisor(counts: np.ndarray) -> int:
    """The greatest common divisor k of the counts, or 1 if it may be chance: k divides each with probability 1 / k."""
    divisor = int(np.gcd.reduce(counts))
    return divisor if (len(counts) - 1) * np.log(divisor) > _MIN_SURPRISAL else 1


def _find_improbable_repeats(data: Dataset, order: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[n] each: the later occurrences of episodes that cannot repeat by chance, and all such episodes."""
    counts, multiplicities = np.unique(hashes, return_counts=True)[1], count_occurrences(hashes)
    surprisals = np.add.reduceat(compute_action_surprisals(data), data.first_steps)[order]
    is_identifiable = surprisals > 2 * np.log(len(order)) + _MIN_SURPRISAL
    if len(counts) >= _MIN_DISTINCT_COUNT:
        is_identifiable |= _never_diverge(data, order, len(counts), surprisals @ (1 - 1 / multiplicities))
        excess = _find_excess_multiplicities(counts)
        if len(excess) and looks_sampled(data, order[find_previous_occurrences(hashes) < 0]):
            is_identifiable |= np.isin(multiplicities, (1, *excess))
        # Repeats are legitimate within one recording, from a finite set of start states (most episodes then repeat),
        # and from a point mass (one episode then repeats much more often than the others).
        runs = data.segments["run"][order]
        is_one_recording = runs[0] != 0 and runs[0] == runs[-1]
        has_point_mass = counts.max() > 2 and (counts == counts.max()).sum() < _MIN_EQUAL_MULTIPLICITY_COUNT
        if 0.5 <= (multiplicities == 1).mean() < 1 - _NEGLIGIBLE_SHARE and not (is_one_recording or has_point_mass):
            is_identifiable |= _has_unique_continuous_value(data, order, len(counts))
    is_copy = np.zeros(len(order), bool)
    is_copy[is_identifiable] = find_previous_occurrences(hashes[is_identifiable]) >= 0
    return is_copy, is_identifiable


def _never_diverge(data: Dataset, order: np.ndarray, distinct_count: int, repeat_surprisal: float) -> bool:
    """Whether all episodes with one start state are equal, although their actions were random.

    :param repeat_surprisal: the sum over the repeats' actions. Chance repeats them all with probability exp(-sum).
    """
    if data.is_streamed or repeat_surprisal < 2 * _MIN_SURPRISAL:
        return False
    starts = hash_rows(data.observations[compute_offsets(data.lengths + 1)[order]])
    firsts = np.sort(np.unique(starts, return_index=True)[1])
    return len(firsts) == distinct_count and looks_sampled(data, order[firsts])


def _find_excess_multiplicities(counts: np.ndarray) -> np.ndarray:
    """Each k >= 2 such that too many distinct episodes occur exactly k times.

    Under i.i.d. sampling the number f_k of such episodes is Poisson with a mixture of Poisson probabilities as its
    mean, so k E[f_k]^2 <= (k + 1) E[f_(k-1)] E[f_(k+1)] by the Cauchy-Schwarz inequality.
    """
    frequencies = np.bincount(counts, minlength=counts.max() + 2)
    k = np.flatnonzero(frequencies[2:] > 1) + 2
    # The three limits must fail together, so each needs only a fraction of the surprisal.
    level = np.exp(-_MIN_SURPRISAL / 2)
    lower = special.gammaincinv(frequencies[k], level)
    below, above = (special.gammainccinv(frequencies[k + shift] + 1, level) for shift in (-1, 1))
    return k[k * lower**2 > (k + 1) * below * above]


def _has_unique_continuous_value(data: Dataset, order: np.ndarray, distinct_count: int) -> np.ndarray:
    """[n], the episodes whose first observation or reward is continuous, if no two different episodes share it."""
    columns = [data.rewards[data.first_steps[order]]]
    if not data.is_streamed:
        columns.append(data.observations[compute_offsets(data.lengths + 1)[order]])
    is_unique = np.zeros(len(order), bool)
    for column in columns:
        if len(np.unique(hash_rows(column))) != distinct_count:
            continue
        # On a grid, such as float32 in a narrow range, chance gives two pairs of adjacent values for each tie.
        values = flatten_batch(column)
        gaps = np.diff(np.unique(values)) if values.shape[1] == 1 else np.empty(0)
        if len(order) - distinct_count > 5 * (gaps < 1.5 * gaps.min(initial=np.inf)).sum():
            is_unique |= has_continuous_value(column, decimals=4)
    return is_unique
