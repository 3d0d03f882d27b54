"""The inequalities that a pass requires: the goal, and each limit of each constraint."""

from dataclasses import dataclass, replace

import numpy as np

from sb3_ope.common.formatting import format_number
from sb3_ope.data.dataset import Dataset
from sb3_ope.evaluation.config import EvaluationConfig
from sb3_ope.evaluation.constraint import SUCCESS_SIGNAL
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.safety.config import SafetyCheckConfig
from sb3_ope.safety.verdict import CriterionResult, Status

type Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Criterion:
    """The mean of an episode's outcome, or its lead over the baseline's, must be above or below a limit.

    The outcome is the discounted sum of ``signal`` or, with ``bad_below``, 1 if that sum is below it and otherwise 0.

    :param signal_range: the sums that an episode can have.
    :param is_upper_limit: the mean must be below ``limit``.
    """

    signal: str
    signal_range: Interval
    gamma: float
    limit: float
    is_upper_limit: bool = False
    bad_below: float | None = None
    has_baseline: bool = False

    @property
    def name(self) -> str:
        subject = "risk" if self.bad_below is not None else f"lead in {self._noun}" if self.has_baseline else self._noun
        return f"{subject} {'<' if self.is_upper_limit else '>'} {self.limit + 0:g}"

    @property
    def quantity(self) -> str:
        if self.bad_below is not None:
            return f"probability of a {self._noun} below {self.bad_below:g}"
        mean = "success rate" if self.signal == SUCCESS_SIGNAL else f"mean {self._noun}"
        return f"lead in {mean} over the baseline" if self.has_baseline else mean

    @property
    def _noun(self) -> str:
        return "return" if self.signal == "reward" else self.signal

    @property
    def outcome_range(self) -> Interval:
        return self.signal_range if self.bad_below is None else (0.0, 1.0)

    @property
    def quantity_range(self) -> Interval:
        low, high = self.outcome_range
        return (low - high, high - low) if self.has_baseline else (low, high)

    @property
    def scaled_limit(self) -> float:
        """``limit`` in widths of the outcome's range, from the lowest value that the quantity can have."""
        low, high = self.outcome_range
        return (self.limit - self.quantity_range[0]) / (high - low)

    def compute_sums(self, data: Dataset) -> np.ndarray:
        """[M], each segment's discounted sum of the signal, finished or not."""
        discounts = self.gamma ** np.arange(data.lengths.max())
        return np.add.reduceat(data.get_signal(self.signal) * discounts[data.times], data.first_steps)

    def compute_scaled_outcomes(self, sums: np.ndarray) -> np.ndarray:
        """The outcomes of episodes with these sums, scaled to [0, 1]."""
        return self.scale_values(sums) if self.bad_below is None else (sums < self.bad_below).astype(float)

    def scale_values(self, outcomes: np.ndarray) -> np.ndarray:
        low, high = self.outcome_range
        return np.clip((outcomes - low) / (high - low), 0, 1)

    def split_delta(self, delta: float, criterion_count: int) -> Interval:
        """The error probabilities of the lower and of the upper bound.

        A wrong pass needs the violated criterion to pass, so each may use all of delta (an intersection-union test).
        Any criterion can cause a wrong fail, so they share delta.
        """
        return (delta / criterion_count, delta) if self.is_upper_limit else (delta, delta / criterion_count)

    def decide_status(self, is_above: bool, is_below: bool) -> Status:
        if is_above == is_below:
            return "inconclusive"
        return "pass" if is_below == self.is_upper_limit else "fail"

    def build_result(self, low: float, high: float) -> CriterionResult:
        status = "inconclusive" if low > high else self.decide_status(low > self.limit, high < self.limit)
        return CriterionResult(self.name, status, float(low), float(high))

    def describe_bounds(self, low: float, high: float) -> str:
        sentence = (
            f"The {self.quantity} is from {format_number(low)} to {format_number(high)}, and must be "
            f"{'below' if self.is_upper_limit else 'above'} {self.limit + 0:g}."
        )
        return sentence + " The bounds contradict each other, so check the logged probabilities." * bool(low > high)

    def select_signal(self, evaluation: PolicyEvaluation) -> PolicyEvaluation:
        """``evaluation`` for this criterion's signal. It shares the fitted models."""
        config = evaluation.config
        if (self.signal, self.signal_range) == (config.signal, config.return_range):
            return evaluation
        config = replace(config, signal=self.signal, return_range=self.signal_range, gamma=self.gamma, q_hat=None)
        objective = evaluation.objective._replace(gamma=self.gamma, signal=self.signal)
        return replace(evaluation, config=config, objective=objective, batch=None)

    def select_fit_target(self, evaluation: PolicyEvaluation) -> PolicyEvaluation:
        """``evaluation`` on a dataset whose return is the outcome or, with ``bad_below``, 1 minus the outcome."""
        evaluation = self.select_signal(evaluation)
        if self.bad_below is None:
            return evaluation
        source, horizon = evaluation.data, evaluation.objective.horizon

        def build_indicator_dataset() -> Dataset:
            data = source.take(np.arange(len(source.segments)), horizon)
            rewards = np.zeros(data.n_steps)
            rewards[data.first_steps + data.lengths - 1] = data.is_whole & (self.compute_sums(data) >= self.bad_below)
            return replace(data, rewards=rewards)

        return replace(
            evaluation.with_data(source.memoize((self, horizon), build_indicator_dataset)),
            config=replace(evaluation.config, signal="reward", gamma=1.0, return_range=(0.0, 1.0)),
            objective=evaluation.objective._replace(gamma=1.0, signal="reward"),
        )


def build_criteria(config: SafetyCheckConfig, evaluation_config: EvaluationConfig) -> tuple[Criterion, ...]:
    """The goal first, then the constraints."""

    def build(signal: str, signal_range: Interval, limit: float, is_upper_limit: bool) -> Criterion:
        return Criterion(
            signal=signal,
            signal_range=(signal_range[0], signal_range[1]),
            gamma=1.0 if signal == SUCCESS_SIGNAL else float(evaluation_config.gamma),
            limit=limit,
            is_upper_limit=is_upper_limit,
        )

    limit = next(limit for limit in (config.threshold, config.max_risk, -config.margin) if limit is not None)
    goal = build(evaluation_config.signal, evaluation_config.return_range, limit, config.max_risk is not None)
    constraints = [
        build(constraint.signal, constraint.get_value_range(), limit, is_upper_limit)
        for constraint in config.constraints
        for limit, is_upper_limit in ((constraint.minimum, False), (constraint.maximum, True))
        if limit is not None
    ]
    return replace(goal, bad_below=config.bad_below, has_baseline=config.has_baseline), *constraints
