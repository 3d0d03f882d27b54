"""All assumption checks of one dataset."""

from functools import partial

import numpy as np

from sb3_ope.assumptions.confounding import check_confounding
from sb3_ope.assumptions.drift import check_drift
from sb3_ope.assumptions.duplicates import check_duplicates
from sb3_ope.assumptions.probabilities import check_probabilities
from sb3_ope.assumptions.seeds import check_replayed_actions, check_reset_seeds
from sb3_ope.assumptions.step_sample import sample_steps
from sb3_ope.assumptions.violation import Violation
from sb3_ope.common.segments import argsort_chronologically
from sb3_ope.data.dataset import Dataset


def find_violations(
    data: Dataset, gamma: float = 1.0, horizon: int | None = None, signal: str = "reward"
) -> tuple[Violation, ...]:
    """Test the assumptions that the dataset can contradict. The result is memoized on the dataset.

    Each check sees only the segments that the earlier ones left usable, so the ``usable_segments`` of successive
    violations are nested. A check for dependent episodes that leaves no usable subset ends the search.
    """
    return data.memoize(("violations", gamma, horizon, signal), partial(_run_checks, data, gamma, horizon, signal))


def _run_checks(data: Dataset, gamma: float, horizon: int | None, signal: str) -> tuple[Violation, ...]:
    violations, order = data.memoize("dependent episodes", partial(_check_independence, data))
    if not (sample := sample_steps(data, order, gamma, horizon, signal)):
        return tuple(violations)
    findings = check_probabilities(sample), check_confounding(sample, signal), check_drift(sample, order, signal)
    return (*violations, *filter(None, findings))


def _check_independence(data: Dataset) -> tuple[list[Violation], np.ndarray]:
    """The violations of independence, and the remaining segments in chronological order."""
    violations, order = [], argsort_chronologically(data.segments)
    for check in (check_replayed_actions, _check_duplicates_unless_seeded, check_reset_seeds):
        if violation := check(data, order):
            violations.append(violation)
            if violation.usable_segments is None:
                return violations, order[:0]
            order = order[np.isin(order, violation.usable_segments)]
    return violations, order


def _check_duplicates_unless_seeded(data: Dataset, order: np.ndarray) -> Violation | None:
    """A cycle of seeds also yields some duplicates. Removing those first would break the cycle and hide it."""
    violation = check_duplicates(data, order)
    if violation and (violation.usable_segments is None or len(violation.usable_segments) > len(order) * 2 / 3):
        seeds = check_reset_seeds(data, order)
        if seeds and seeds.usable_segments is not None and len(seeds.usable_segments) <= len(order) / 2:
            return None
    return violation
