"""Steps whose next observation is missing, and their reweighting by other steps of the same state and action."""

import numpy as np

from sb3_ope.common.ragged import compute_offsets


class _Stratum:
    """Within each group, the ``is_donor`` steps also represent the ``is_missing`` ones."""

    def __init__(self, groups: np.ndarray, is_donor: np.ndarray, is_missing: np.ndarray) -> None:
        self.groups, self.is_donor = groups, is_donor
        self.donor_counts = np.bincount(groups, is_donor).astype(np.int64)
        self.has_donor = is_missing & (self.donor_counts[groups] > 0)
        missing_per_donor = np.bincount(groups, is_missing) / np.maximum(self.donor_counts, 1)
        self.weights = np.where(self.has_donor, 0, 1 + is_donor * missing_per_donor[groups])

    def augment_values(self, values: np.ndarray) -> np.ndarray:
        means = (np.bincount(self.groups, values * self.is_donor) / np.maximum(self.donor_counts, 1))[self.groups]
        return means + self.weights * (values - means)

    def sample_donors(self, rng: np.random.Generator) -> np.ndarray:
        donors, groups = np.arange(len(self.groups)), self.groups[self.has_donor]
        by_group = np.flatnonzero(self.is_donor)[np.argsort(self.groups[self.is_donor], kind="stable")]
        offsets = compute_offsets(self.donor_counts)[groups] + rng.integers(self.donor_counts[groups])
        donors[self.has_donor] = by_group[offsets]
        return donors


def classify_missing_transitions(
    has_next: np.ndarray, is_terminal: np.ndarray, is_ending_known: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return a pair of [N] masks for each kind of missing transition: its possible donors, and the steps of that kind.

    A step that is known to be nonterminal takes nonterminal donors: dropping it would overstate the probability of
    termination. A step that may be terminal takes any donor. A terminal step needs no next observation.
    """
    is_unknown = ~has_next & ~is_ending_known
    kinds = [(has_next & ~is_terminal, ~has_next & is_ending_known & ~is_terminal), (~is_unknown, is_unknown)]
    return [(is_donor, is_missing) for is_donor, is_missing in kinds if is_missing.any()]


class MissingTransitionWeights:
    """Inverse-probability weighting within each state-action pair, [N]. It is the identity if nothing is missing."""

    def __init__(
        self, pairs: np.ndarray, has_next: np.ndarray, is_terminal: np.ndarray, is_ending_known: np.ndarray
    ) -> None:
        kinds = classify_missing_transitions(has_next, is_terminal, is_ending_known)
        self._strata = [_Stratum(pairs, *kind) for kind in kinds]

    @property
    def weights(self) -> np.ndarray | float:
        """[N], how many steps each outcome represents. A missing transition without a donor keeps a weight of 1."""
        return np.prod([stratum.weights for stratum in self._strata], axis=0)

    def augment_values(self, values: np.ndarray) -> np.ndarray:
        """Map a function of each outcome to terms with the weighted mean's value and variance (augmented IPW)."""
        for stratum in self._strata:
            values = stratum.augment_values(values)
        return values

    def impute_values(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Impute each missing transition from a random observed transition with the same state and action."""
        for stratum in self._strata:
            values = values[stratum.sample_donors(rng)]
        return values
