"""The result of ``improve``: a policy that is ready to deploy, and the verdicts behind it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from rich.text import Text

from sb3_ope.common.formatting import create_table, format_number, render_text
from sb3_ope.common.spaces import get_subspaces, to_batch
from sb3_ope.data.dataset import Dataset
from sb3_ope.policies.custom import wrap_policy
from sb3_ope.policies.distributions import ActionDistribution
from sb3_ope.policies.hashing import Fingerprint
from sb3_ope.policies.mixture import MixturePolicy
from sb3_ope.policies.protocol import Policy, PolicyMetadata, StatefulPolicy
from sb3_ope.safety.improvement.storage import UsedEpisodes, read_improvement, write_improvement
from sb3_ope.safety.verdict import Verdict


@dataclass(frozen=True, eq=False, repr=False)
class Improvement(StatefulPolicy):
    """The recommended policy. It is a ``Policy``, and has SB3's ``predict``.

    :param verdict: that of the recommended mixture; None if the baseline is kept.
    :param baseline_share: the probability, at each step, that the baseline acts; 1 if it is kept.
    :param verdicts: one for each mixture that was tested.
    :param rng: draws the actions of ``predict``.
    :param used_episodes: identifies the episodes on which the policy was trained and selected, for later checks.
    """

    policy: Policy
    verdict: Verdict | None
    baseline_share: float
    verdicts: tuple[Verdict, ...]
    observation_space: spaces.Space
    action_space: spaces.Space
    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    used_episodes: tuple[UsedEpisodes, ...] = ()

    def __repr__(self) -> str:
        has_lead = self.verdicts[0].lead_lower_bound is not None
        constraint_names = [result.name for result in self.verdicts[0].criteria[1:]]
        headers = ["policy", "status", "bounds", *["lead over the baseline"] * has_lead, *constraint_names]
        table = create_table(("policy", "status"), *headers)
        for verdict in self.verdicts:
            intervals = [
                (verdict.lower_bound, verdict.upper_bound),
                (verdict.lead_lower_bound, verdict.lead_upper_bound),
            ]
            intervals += [(result.lower_bound, result.upper_bound) for result in verdict.criteria[1:]]
            cells = [
                f"{format_number(low)} to {format_number(high)}"
                for low, high in intervals
                if low is not None and high is not None
            ]
            table.add_row(*map(Text, (verdict.policy, verdict.status, *cells)))
        if self.verdict is not None:
            return f"{render_text(table)}\n\nRecommended: {self.verdict!r}"
        advised = max(self.verdicts, key=lambda verdict: len(verdict.reason))
        return f"{render_text(table)}\n\nNo mixture passed: keep the baseline.\n{advised!r}"

    @property
    def improved(self) -> bool:
        return self.verdict is not None

    @cached_property
    def _adapted(self) -> StatefulPolicy:
        return wrap_policy(self.policy)

    @property
    def metadata(self) -> PolicyMetadata:
        return replace(self._adapted.metadata, name=self.verdict.policy if self.verdict is not None else None)

    def action_distribution(self, observations: np.ndarray) -> ActionDistribution:
        return self._adapted.action_distribution(observations)

    def pad_frame_stack(self, observations: np.ndarray, step: int) -> np.ndarray:
        return self._adapted.pad_frame_stack(observations, step)

    def bind_dataset(self, data: Dataset) -> Self:
        return replace(self, policy=self._adapted.bind_dataset(data))

    def list_components(self) -> list[StatefulPolicy]:
        return [self, *self._adapted.list_components()]

    def compute_fingerprint(self) -> Fingerprint:
        return self._adapted.compute_fingerprint()

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """Actions for one raw observation, or for a batch.

        ``deterministic`` is ignored: the verdict is about this mixture, and its mode is another policy.
        """
        key, subspace = next(iter(get_subspaces(self.observation_space).items()))
        is_single = np.ndim(observation[key] if key else observation) == len(subspace.shape or ())
        batch = to_batch([observation] if is_single else observation)
        actions = self.action_distribution(batch).sample(self.rng).astype(self.action_space.dtype)
        actions = actions.reshape(len(batch), *(self.action_space.shape or ()))
        return actions[0] if is_single else actions, state

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one ``.npz`` file of plain arrays and JSON, with no pickle. A failure leaves an earlier file intact."""
        values = {"policy": _remove_wrappers(self), "used_episodes": list_used_episodes([self])}
        write_improvement(vars(self) | values, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, seed: int | None = None) -> Self:
        """Read a file that :meth:`save` wrote. No code in the file is run."""
        return cls(**read_improvement(path), rng=np.random.default_rng(seed))


def list_used_episodes(policies: Iterable[StatefulPolicy]) -> list[UsedEpisodes]:
    """Those of every ``Improvement`` among the policies and their components."""
    components = (component for policy in policies for component in policy.list_components())
    return list(
        dict.fromkeys(used for item in components if isinstance(item, Improvement) for used in item.used_episodes)
    )


def _remove_wrappers(policy: Policy) -> Policy:
    """Replace each nested ``Improvement`` by its policy."""
    if isinstance(policy, MixturePolicy):
        return MixturePolicy(_remove_wrappers(policy.first), _remove_wrappers(policy.second), policy.weight)
    return _remove_wrappers(policy.policy) if isinstance(policy, Improvement) else policy
