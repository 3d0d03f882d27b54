"""The episodes behind a guarantee. None is selected or omitted by its outcome."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sb3_ope.common.errors import NotApplicableError
from sb3_ope.data.dataset import Dataset
from sb3_ope.evaluation.episode_selection import select_episodes
from sb3_ope.policies.protocol import StatefulPolicy
from sb3_ope.safety.config import SafetyCheckConfig


@dataclass(frozen=True, eq=False)
class EpisodeSample:
    """n episodes of N steps, oldest first and truncated at the horizon.

    :param indices: [n], their segment indices in the full dataset.
    :param is_complete: [n], whether the return and the weight are known. The others count as the worst case.
    :param exponents: [n], 1 / k for an episode from one of k dependent envs.
    """

    data: Dataset
    indices: np.ndarray
    is_complete: np.ndarray
    exponents: np.ndarray
    independence_note: str

    @property
    def cache_key(self) -> bytes:
        """Equal for samples of the same episodes of one dataset."""
        return self.indices.tobytes()

    @property
    def stream_ids(self) -> np.ndarray:
        """[n], equal for the episodes that one env ran in sequence."""
        segments = self.data.segments
        return np.unique(segments["run"], return_inverse=True)[1] * (segments["env"].max() + 1) + segments["env"]

    @cached_property
    def cluster_ids(self) -> np.ndarray | None:
        """[n]; None unless some cluster has several episodes."""
        ids = self.data.cluster_ids
        return None if ids is None or len(np.unique(ids)) == len(ids) else ids

    @cached_property
    def has_probability(self) -> np.ndarray:
        """[N], whether the episode's behavior probabilities are known up to this step."""
        data = self.data
        assert data.behavior is not None
        missing_times = np.where(np.isnan(data.behavior.log_probs), data.times, np.inf)
        return data.times < np.repeat(np.minimum.reduceat(missing_times, data.first_steps), data.lengths)

    def get_behavior_probs(self, steps: slice = slice(None)) -> np.ndarray:
        """[steps, A]; 0 from an episode's first unknown probability on."""
        behavior, is_known = self.data.behavior, self.has_probability[steps]
        assert behavior is not None and behavior.probs is not None
        probs = behavior.probs[steps].astype(np.float64, copy=False)
        return probs if is_known.all() else np.where(is_known[:, None], probs, 0)

    def list_notes(self) -> list[str]:
        notes = [self.independence_note]
        if incomplete_count := int((~self.is_complete).sum()):
            notes.append(
                f"{incomplete_count:,} episodes stop before the horizon or lack a probability. Each counts as the "
                "worst case."
            )
        if self.exponents.min() < 1:
            env_count = round(1 / self.exponents.min())
            notes.append(f"The {env_count} parallel envs depend on each other, so they count as one.")
        if self.cluster_ids is not None:
            sizes = np.unique(self.cluster_ids, return_counts=True)[1]
            notes.append(
                f"Each of the {len(sizes):,} clusters counts as one unit. The bound assumes that no cluster exceeds "
                f"{sizes.max():,} episodes, and a repeated check may add only new clusters."
            )
        return notes


def select_sample(
    policies: Sequence[StatefulPolicy],
    data: Dataset,
    horizon: int | None,
    config: SafetyCheckConfig,
    own_episodes: np.ndarray | None = None,
) -> EpisodeSample:
    """Every episode that began after the policies were fixed. Raises ``NotApplicableError`` if there is none.

    :param own_episodes: [M], select only among these, whose weight is 1.
    """
    if own_episodes is None and data.behavior is None:
        raise NotApplicableError(
            "The dataset has neither behavior probabilities nor episodes of this policy, and a guarantee needs one "
            "or the other."
        )
    if own_episodes is None and data.behavior and data.behavior.source != "exact":
        raise NotApplicableError(
            f"The behavior probabilities were {data.behavior.source}, not logged as the actions were taken, "
            "so they support no guarantee."
        )
    if (data.segments["learning"] & (data.segments["began_at"] < 0)).any():
        raise NotApplicableError(
            "The dataset is from training and does not record when its episodes began, so the policy may have "
            "trained on any of them."
        )
    if data.provenance.dropped_nonfinite_episodes:
        raise NotApplicableError("The recorder dropped episodes that held NaN or infinity, which may be the worst.")
    selection = select_episodes(
        data,
        policies,
        horizon,
        incomplete="worst_case",
        own_episodes=own_episodes,
        exclude_possibly_resumed_runs=not config.independent,
    )
    exponents = _compute_exponents(data.segments, config)[selection.indices]
    sample = EpisodeSample(
        selection.data, selection.indices, selection.is_complete, exponents, selection.independence_note
    )
    is_dependent = sample.data.segments["learning"].any() or exponents.min() < 1 or sample.cluster_ids is not None
    if is_dependent and config.method != "betting":
        raise NotApplicableError(
            f"method={config.method!r} needs independent episodes, and these are from training, coupled envs or "
            "clusters. Use method='betting'."
        )
    return sample


def _compute_exponents(segments: np.ndarray, config: SafetyCheckConfig) -> np.ndarray:
    run_indices = np.unique(segments["run"], return_inverse=True)[1]
    env_counts = np.zeros(run_indices.max() + 1)
    np.maximum.at(env_counts, run_indices, segments["env"] + 1)
    # A learning behavior policy's return in one env depends on the other envs. A fixed policy's value does not.
    is_coupled = segments["shared_coin"] | (segments["learning"] & config.has_logged_baseline)
    return 1 / np.maximum(is_coupled * env_counts[run_indices], config.coupled_envs)
