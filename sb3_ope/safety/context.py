"""The inputs that the candidates of one safety check share, and the bounds that a method returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.results.estimate import Evidence
from sb3_ope.safety.config import SafetyCheckConfig
from sb3_ope.safety.criteria import Criterion, Interval
from sb3_ope.safety.dataset_checks import EpisodeSubset
from sb3_ope.safety.finite_sample.cache import LatestValueCache
from sb3_ope.safety.finite_sample.statistics import BoundStatistic, OnPolicyStatistic


@dataclass(frozen=True, eq=False)
class CheckContext:
    """
    :param episodes: the candidates are evaluated on ``episodes.data``.
    :param baseline: the baseline policy's evaluation, if ``baseline`` is a policy.
    :param baseline_episodes: from ``baseline_data``.
    :param trial_statistics: those of a sequential trial, which replace the ones that the dataset would give.
    """

    config: SafetyCheckConfig
    criteria: tuple[Criterion, ...]
    episodes: EpisodeSubset
    baseline: PolicyEvaluation | None = None
    baseline_episodes: EpisodeSubset | None = None
    trial_statistics: Mapping[Criterion, OnPolicyStatistic] | None = None
    cache: LatestValueCache = field(init=False, default_factory=LatestValueCache)

    def get_deltas(self, criterion: Criterion) -> Interval:
        """The error probabilities of the lower and of the upper bound."""
        return criterion.split_delta(self.config.candidate_delta, len(self.criteria))


@dataclass(frozen=True, eq=False)
class Bounds:
    """For one criterion. Each end holds by itself, on this grade of evidence.

    :param value: on the mean outcome.
    :param lead: on the mean outcome minus the baseline's, if the criterion has a baseline.
    :param statistic: the one that decides a finite-sample verdict.
    """

    value: Interval
    lead: Interval | None
    evidence: Evidence
    episode_count: int
    notes: tuple[str, ...]
    statistic: BoundStatistic | None = None
