"""The conditions of a verdict that a dataset can contradict."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from sb3_ope.assumptions import Violation, ViolationKind, find_violations
from sb3_ope.assumptions.violation import SIGNIFICANCE_LEVEL
from sb3_ope.common.errors import InputError, NotApplicableError
from sb3_ope.common.ragged import iterate_blocks
from sb3_ope.common.segments import Ending
from sb3_ope.data.dataset import Dataset
from sb3_ope.models.protocols import Objective
from sb3_ope.safety.criteria import Criterion

# Duplicates are recognized by their content, so removing them could select episodes by their outcome.
_REMOVABLE_KINDS = (ViolationKind.REPEATED_SEEDS, ViolationKind.REPLAYED_ACTIONS)
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-6, 1e-9  # for sums of float32 rewards, as in Evaluator


@dataclass(frozen=True, eq=False)
class EpisodeSubset:
    """The segments of a dataset that a check may use. Assumptions are tested on the whole ``source``.

    :param indices: segment indices in ``source``.
    :param exclusions: why other segments are not used, as sentences for the user.
    """

    source: Dataset
    indices: np.ndarray
    exclusions: tuple[str, ...] = ()

    @classmethod
    def from_independent_episodes(cls, data: Dataset, objective: Objective) -> Self:
        """All of ``data``, except episodes that repeat another one's seed."""
        subset = cls(data, np.arange(len(data.segments)))
        for violation in find_violations(data, *objective):
            if violation.kind in _REMOVABLE_KINDS and violation.usable_segments is not None:
                subset = subset.select(np.isin(subset.indices, violation.usable_segments), violation.message)
        return subset

    @cached_property
    def data(self) -> Dataset:
        is_whole_source = np.array_equal(self.indices, np.arange(len(self.source.segments)))
        return self.source if is_whole_source else self.source.take(self.indices)

    def select(self, selection: np.ndarray, *causes: str) -> Self:
        """The subset of these segments that a mask or an index array selects."""
        return replace(self, indices=self.indices[selection], exclusions=(*self.exclusions, *causes))

    def find_violations(self, criterion: Criterion, horizon: int | None) -> list[Violation]:
        """Those that the subset does not remove."""
        return [
            violation
            for violation in find_violations(self.source, criterion.gamma, horizon, criterion.signal)
            if violation.kind not in _REMOVABLE_KINDS or violation.usable_segments is None
        ]


def check_endings(data: Dataset, horizon: int | None) -> None:
    """Raise ``NotApplicableError`` if episodes that were taken as terminated may be incomplete."""
    if not data.provenance.assumed_terminations or horizon is None:
        return
    is_ended = np.isin(data.segments["ending"], (Ending.TERMINATED, Ending.UNKNOWN))
    if short_count := int((is_ended & (data.lengths < horizon)).sum()):
        raise NotApplicableError(
            f"{short_count:,} episodes are shorter than horizon={horizon}, and the data does not mark terminations, "
            'so they may be incomplete. If they terminated, use load(..., ending="terminated") (--ending terminated); '
            'if not, ending="unfinished".'
        )


def check_baseline_episodes(episodes: EpisodeSubset, goal: Criterion, horizon: int | None) -> None:
    """Raise ``NotApplicableError`` unless their mean is that of one policy in one env."""
    check_endings(episodes.data, horizon)
    for violation in episodes.find_violations(goal, horizon):
        if violation.invalidates_weights and violation.invalidates_models:
            raise NotApplicableError(f"In baseline_data: {violation.message}")
    data = episodes.data
    fingerprints, returns = (
        data.segments["policy_fingerprint"][data.is_whole],
        data.returns(goal.gamma, horizon, goal.signal),
    )
    # A function or a custom Policy has a new fingerprint in each process, so several need not be several policies.
    if len(distinct := np.unique(fingerprints)) > 1 and np.ptp(returns) > 0:
        from scipy.stats import kruskal  # slow to import

        if kruskal(*(returns[fingerprints == fingerprint] for fingerprint in distinct)).pvalue < SIGNIFICANCE_LEVEL:
            raise NotApplicableError(
                f"baseline_data has episodes of {len(distinct)} policies whose returns differ. Pass only those of the "
                "deployed policy, as from collect(baseline, env)."
            )


def is_within_range(sums: np.ndarray, value_range: tuple[float, float]) -> np.ndarray:
    return np.abs(np.clip(sums, *value_range) - sums) <= _compute_tolerances(sums)


def check_signal_range(data: Dataset, criterion: Criterion, horizon: int | None) -> None:
    """Raise ``InputError`` if an episode's sum is outside the criterion's range, or cannot end inside it.

    A partial sum may leave the range and return, as a cost before a payoff does. It contradicts the range if it is
    farther outside than the remaining steps can recover, judging by the largest step and the largest run of
    consecutive steps in the dataset.
    """
    low, high = criterion.signal_range
    data.get_signal(criterion.signal)
    if not data.segments["has_start"].any() or not np.isfinite([low, high]).any():
        return
    episodes = data.take(np.flatnonzero(data.segments["has_start"]), horizon)
    sums, values = criterion.compute_sums(episodes), episodes.get_signal(criterion.signal)
    is_ended = np.isin(episodes.segments["ending"], (Ending.TERMINATED, Ending.UNKNOWN))
    remaining_steps = np.where(is_ended, 0, (horizon or np.inf) - episodes.lengths)
    for sign, limit in ((1, low), (-1, high)):
        deficits = sign * (limit - sums) - _compute_tolerances(sums)
        if not (deficits > 0).any():
            continue
        if (largest_step := (sign * values).max()) > 0:
            recoveries = np.minimum(remaining_steps * largest_step, _find_largest_run(sign * values, episodes.lengths))
            deficits -= criterion.gamma**episodes.lengths * recoveries
        if deficits[index := deficits.argmax()] > 0:
            raise InputError(describe_range_violation(criterion, sums[index], remaining_steps[index] > 0))


def describe_range_violation(criterion: Criterion, total: float, is_unfinished: bool) -> str:
    subject = "a return" if criterion.signal == "reward" else f"a sum of {criterion.signal!r}"
    parameter = "return_range" if criterion.signal == "reward" else "return_range or value_range"
    episode = "An unfinished episode already has" if is_unfinished else "An episode has"
    return (
        f"{episode} {subject} of {total:g}, outside {criterion.signal_range}"
        f"{', and no logged steps recover that much' if is_unfinished else ''}. "
        f"As {parameter}, pass a range that holds every possible value."
    )


def _compute_tolerances(sums: np.ndarray) -> np.ndarray:
    return _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * np.abs(sums)


def _find_largest_run(values: np.ndarray, lengths: np.ndarray) -> float:
    """The largest sum of consecutive values within one episode."""
    largest = 0.0
    for block in iterate_blocks(lengths):
        sums = block.cumsum(values)
        largest = max(largest, (sums - np.minimum.accumulate(np.minimum(sums, 0), axis=1)).max())
    return largest
