"""The episodes that an importance-weighted estimator or the safety check may use for a policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

import numpy as np

from sb3_ope.common.errors import NotApplicableError
from sb3_ope.common.segments import Ending, argsort_chronologically
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.selection import find_complete_episodes, find_training_episodes
from sb3_ope.policies.protocol import StatefulPolicy
from sb3_ope.policies.sb3.policy import SB3Policy


class Independence(Enum):
    """Why the policies are taken as independent of the selected episodes."""

    VERIFIED = auto()  # the episodes began after the checkpoint was saved
    ASSUMED = auto()  # the dataset does not record the policies' training
    WAIVED = auto()  # use_training_episodes=True


@dataclass(frozen=True, eq=False)
class EpisodeSelection:
    """n episodes, oldest first and truncated at the horizon.

    :param indices: [n], their segment indices in the full dataset.
    :param is_complete: [n], whether the return and every behavior probability are known.
    :param independence_note: ``independence`` as a sentence for the user.
    """

    data: Dataset
    indices: np.ndarray
    is_complete: np.ndarray
    independence: Independence
    independence_note: str
    notes: tuple[str, ...] = ()


def select_episodes(
    data: Dataset,
    policies: Sequence[StatefulPolicy],
    horizon: int | None,
    *,
    incomplete: Literal["drop", "worst_case"],
    own_episodes: np.ndarray | None = None,
    use_training_episodes: bool = False,
    exclude_possibly_resumed_runs: bool = False,
) -> EpisodeSelection:
    """Select episodes, or raise ``NotApplicableError`` if none remains.

    :param incomplete: ``"drop"`` omits episodes whose return or probabilities are unknown, without favoring short
        episodes. ``"worst_case"`` keeps them, so that no episode is selected by its outcome.
    :param own_episodes: [M], select only among these, in which the policy itself acted. They need no probabilities.
    :param exclude_possibly_resumed_runs: omit earlier training runs that a model may have continued.
    """
    is_eligible = data.segments["has_start"] if own_episodes is None else data.segments["has_start"] & own_episodes
    notes = []
    if incomplete == "drop":
        # Another policy's interrupted episodes say nothing about the selection of these.
        candidates = np.flatnonzero(is_eligible)
        indices = (
            find_complete_episodes(data, horizon)
            if own_episodes is None
            else candidates[find_complete_episodes(data.take(candidates), horizon)]
        )
        has_probabilities = _has_probabilities(data, own_episodes is not None)[indices]
        if missing_count := int((~has_probabilities).sum()):
            notes.append(f"{missing_count:,} episodes have steps with no exact probability, and were left out.")
        if not len(indices := indices[has_probabilities]):
            raise NotApplicableError(
                "The dataset has no finished episode with behavior probabilities. Record for longer, or use "
                "estimator='model'."
            )
    else:
        if own_episodes is None:
            is_eligible = is_eligible & _find_segments_after_first_probability(data)
        order = argsort_chronologically(data.segments)
        indices = order[is_eligible[order]]

    indices, independence, independence_note = _remove_training_episodes(
        data.segments, indices, policies, use_training_episodes, exclude_possibly_resumed_runs
    )
    if not len(indices):
        raise NotApplicableError(
            "The checkpoint trained on every finished episode of this run, so none is left for a weighted estimator. "
            "Use estimator='model', collect new episodes, or accept the bias with use_training_episodes=True."
            if incomplete == "drop"
            else f"No episode is left for a guarantee. {independence_note}"
        )
    selected = data.take(indices, horizon)
    is_complete = np.isin(selected.segments["ending"], (Ending.TERMINATED, Ending.UNKNOWN)) | (
        selected.lengths == horizon
    )
    is_complete &= _has_probabilities(selected, own_episodes is not None)
    if not is_complete.any():
        raise NotApplicableError(f"None of the {len(indices):,} usable episodes ran to its end or to the horizon.")
    return EpisodeSelection(selected, indices, is_complete, independence, independence_note, tuple(notes))


def _has_probabilities(data: Dataset, are_own_episodes: bool) -> np.ndarray:
    """[M], whether each episode's importance weight is known."""
    if are_own_episodes or data.behavior is None:
        return np.full(len(data.segments), are_own_episodes)
    return np.logical_and.reduceat(~np.isnan(data.behavior.log_probs), data.first_steps)


def _remove_training_episodes(
    segments: np.ndarray,
    indices: np.ndarray,
    policies: Sequence[StatefulPolicy],
    waived: bool,
    exclude_earlier_runs: bool,
) -> tuple[np.ndarray, Independence, str]:
    is_training, is_possibly_training = np.zeros((2, len(segments)), bool)
    is_recorded = False
    for component in (component for policy in policies for component in policy.list_components()):
        points = component.metadata.training_points
        if (training_episodes := find_training_episodes(segments, points)) is not None:
            is_training, is_recorded = is_training | training_episodes, True
        if exclude_earlier_runs and (points or isinstance(component, SB3Policy)):
            # A second learn() call restarts the step count, which hides that the weights come from the first.
            is_possibly_training |= segments["learning"] & (segments["run"] < max(points).run if points else True)

    remaining = indices[~(is_training | is_possibly_training)[indices]]
    if waived and is_recorded:
        note = (
            f"The checkpoint trained on {len(indices) - len(remaining):,} of these episodes, which may bias it upward."
        )
        return indices, Independence.WAIVED, note
    independence = Independence.VERIFIED if is_recorded else Independence.ASSUMED
    if excluded_count := int((is_possibly_training & ~is_training).sum()):
        note = (
            f"{excluded_count:,} episodes are from a training run that this model may continue, and are not used. "
            "If it does not, pass independent=True (--independent)."
        )
    elif is_recorded:
        note = f"Only the {len(remaining):,} of {len(indices):,} episodes that began after the checkpoint are used."
    else:
        note = "Independence is assumed: the policy must not have been trained or selected on these episodes."
    return remaining, independence, note


def _find_segments_after_first_probability(data: Dataset) -> np.ndarray:
    """[M], which segments began once their run recorded probabilities. Some runs never do, or not during warm-up."""
    assert data.behavior is not None
    segments = data.segments
    run_indices = np.unique(segments["run"], return_inverse=True)[1]
    clocks = np.where(
        np.isnan(data.behavior.log_probs), np.inf, np.repeat(segments["clock"], data.lengths) + data.times
    )
    first_clocks = np.full(run_indices.max() + 1, np.inf)
    np.minimum.at(first_clocks, run_indices, np.minimum.reduceat(clocks, data.first_steps))
    return segments["clock"] >= first_clocks[run_indices]
