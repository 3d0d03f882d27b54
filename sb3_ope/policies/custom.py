"""The adapter from a user's ``Policy`` to ``StatefulPolicy``."""

from typing import Self

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.data.dataset import Dataset
from sb3_ope.policies.distributions import ActionDistribution
from sb3_ope.policies.hashing import Fingerprint, get_object_fingerprint
from sb3_ope.policies.protocol import Policy, PolicyMetadata, StatefulPolicy


class PolicyAdapter(StatefulPolicy):
    """Validates what ``source`` returns, and supplies defaults for its optional members."""

    def __init__(self, source: Policy) -> None:
        self.source = source
        self._fingerprint = get_object_fingerprint(source)  # now, so that a worker's copy keeps it

    def __repr__(self) -> str:
        return repr(self.source)

    @property
    def metadata(self) -> PolicyMetadata:
        return PolicyMetadata.from_attributes(self.source)

    def action_distribution(self, observations: np.ndarray) -> ActionDistribution:
        distribution = self.source.action_distribution(observations)
        method_name = f"{type(self.source).__name__}.action_distribution"
        if not isinstance(distribution, ActionDistribution):
            raise InputError(
                f"{method_name} returned a {type(distribution).__name__}. "
                "Wrap it in sb3_ope.Categorical, MultiCategorical, Gaussian or Deterministic."
            )
        if distribution.row_count != len(observations):
            raise InputError(
                f"{method_name} returned {distribution.row_count:,} row(s) for a batch of {len(observations):,} "
                "observations. Return one row for each observation; np.tile repeats a constant row."
            )
        return distribution

    def extract_features(self, observations: np.ndarray) -> np.ndarray:
        extract = getattr(self.source, "features", None)
        return extract(observations) if callable(extract) else super().extract_features(observations)

    def bind_dataset(self, data: Dataset) -> Self:
        if hasattr(self.source, "check_data"):
            self.source.check_data(data)
        return self

    def compute_fingerprint(self) -> Fingerprint:
        return self._fingerprint


def wrap_policy(policy: Policy) -> StatefulPolicy:
    """``policy`` itself if it is a ``StatefulPolicy``, otherwise its adapter."""
    return policy if isinstance(policy, StatefulPolicy) else PolicyAdapter(policy)
