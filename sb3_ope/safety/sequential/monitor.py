"""The running test of a sequential trial, which works on each episode's sums and needs no Dataset."""

from collections.abc import Mapping, Sequence

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.safety.config import SafetyCheckConfig
from sb3_ope.safety.criteria import Criterion, Interval
from sb3_ope.safety.dataset_checks import describe_range_violation, is_within_range
from sb3_ope.safety.finite_sample.statistics import BoundStatistic, OnPolicyStatistic, TwoSampleStatistic
from sb3_ope.safety.sequential.assisted_statistic import AssistedStatistic
from sb3_ope.safety.sequential.offline_model import OfflinePrediction
from sb3_ope.safety.verdict import Status, combine_statuses


class TrialMonitor:
    """Add the policy's own episodes in an order that does not depend on their outcomes.

    :param baseline: the statistic of the baseline's own episodes, for the goal.
    """

    def __init__(
        self, config: SafetyCheckConfig, criteria: Sequence[Criterion], baseline: OnPolicyStatistic | None = None
    ) -> None:
        self.config, self.criteria = config, criteria
        self.predictions: Mapping[Criterion, OfflinePrediction] = {}  # set before the first episode
        self._baseline_complement = baseline and baseline.build_complement()
        self._stream_ids = np.empty(0, int)
        self._outcomes = {criterion: np.empty(0) for criterion in criteria}
        self._start_values = dict(self._outcomes)

    @property
    def episode_count(self) -> int:
        return len(self._stream_ids)

    def add_episodes(self, sums: Sequence[np.ndarray], stream_ids: np.ndarray, start_observations: np.ndarray) -> None:
        """``sums`` has an array [n] for each criterion, in which NaN marks an incomplete episode."""
        for criterion, values in zip(self.criteria, sums, strict=True):
            if len(outliers := values[~np.isnan(values) & ~is_within_range(values, criterion.signal_range)]):
                raise InputError(describe_range_violation(criterion, outliers[0], is_unfinished=False))
        for criterion, values in dict(zip(self.criteria, sums, strict=True)).items():
            outcomes = np.where(np.isnan(values), np.nan, criterion.compute_scaled_outcomes(values))
            self._outcomes[criterion] = np.concatenate([self._outcomes[criterion][: self.episode_count], outcomes])
            if (prediction := self.predictions.get(criterion)) and prediction.compute_start_values:
                start_values = prediction.compute_start_values(start_observations)
                self._start_values[criterion] = np.concatenate(
                    [self._start_values[criterion][: self.episode_count], start_values]
                )
        # Last, so that an interruption above leaves the earlier episodes consistent.
        self._stream_ids = np.concatenate([self._stream_ids, stream_ids])

    def build_statistic(self, criterion: Criterion) -> OnPolicyStatistic:
        outcomes = self._outcomes[criterion][: self.episode_count]
        if (prediction := self.predictions.get(criterion)) is None:
            return OnPolicyStatistic(outcomes, self._stream_ids)
        return AssistedStatistic(
            outcomes,
            self._stream_ids,
            predicted_fractions=prediction.fractions,
            control=prediction.control,
            start_values=self._start_values[criterion][: self.episode_count],
        )

    def decide_status(self) -> Status:
        return combine_statuses(map(self._decide_criterion, self.criteria))

    def compute_interval(self, criterion: Criterion) -> Interval:
        return self._build_deciding_statistic(criterion).compute_interval(
            criterion, self._get_deltas(criterion), self.config
        )

    def _decide_criterion(self, criterion: Criterion) -> Status:
        statistic, (lower_delta, upper_delta) = self._build_deciding_statistic(criterion), self._get_deltas(criterion)
        return criterion.decide_status(
            statistic.rejects_mean(criterion.scaled_limit, lower_delta),
            statistic.build_complement().rejects_mean(statistic.maximum - criterion.scaled_limit, upper_delta),
        )

    def _build_deciding_statistic(self, criterion: Criterion) -> BoundStatistic:
        statistic = self.build_statistic(criterion)
        if not criterion.has_baseline or self._baseline_complement is None:
            return statistic
        return TwoSampleStatistic(statistic, self._baseline_complement, is_independent=True)

    def _get_deltas(self, criterion: Criterion) -> Interval:
        return criterion.split_delta(self.config.candidate_delta, len(self.criteria))
