"""One policy's estimated value."""

import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, NamedTuple

import numpy as np

from sb3_ope.common.formatting import format_number, format_objective, to_json_value
from sb3_ope.estimators import ReturnDistribution
from sb3_ope.results.diagnostics import Diagnostics
from sb3_ope.results.efficiency import EstimateEfficiency
from sb3_ope.results.html import render_notebook_html

Evidence = Literal["guaranteed", "approximate", "model"]


class EpisodeInfluence(NamedTuple):
    """Each episode's first-order influence on an estimate, [n] each. The estimation error is about their mean.

    :param episode_indices: segment indices in the dataset, on which two estimates are aligned for a paired difference.
    :param weights: the final importance weights, with a mean of 1.
    :param uncovered_share: the policy's probability of episodes about which these say nothing.
    """

    episode_indices: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    uncovered_share: float


@dataclass(frozen=True, repr=False)
class Difference:
    """A policy's value minus that of the policy named ``baseline``, with its confidence interval."""

    baseline: str
    value: float
    low: float
    high: float
    evidence: Evidence

    def __repr__(self) -> str:
        if not self.reliable:
            return "unknown"
        return f"{format_number(self.value)} ({format_number(self.low)} to {format_number(self.high)})"

    @property
    def reliable(self) -> bool:
        return math.isfinite(self.high - self.low)


@dataclass(frozen=True, repr=False)
class ConstraintEstimate:
    """One policy's estimate of a constrained signal.

    :param margin: how far the value is inside the nearest limit; negative if it is outside.
    :param status: ``"satisfied"`` or ``"violated"`` if the whole confidence interval is on one side of the limit;
        ``"likely ..."`` if only the value is; ``"unknown"`` if the estimate is unreliable.
    """

    description: str
    estimate: "Estimate"
    margin: float
    status: Literal["satisfied", "likely satisfied", "likely violated", "violated", "unknown"]

    def __repr__(self) -> str:
        if not self.estimate.reliable:
            return self.status
        return f"{self.status}: {self.estimate.format_value()} ({self.estimate.format_interval()})"


@dataclass(frozen=True, kw_only=True, repr=False)
class Estimate:
    """A policy's mean return for one episode.

    :param value: NaN only in a ranking, for an estimator that does not apply to this policy; ``warnings`` says why.
        Check ``reliable`` before using it.
    :param low: with ``high``, the confidence interval. An end is infinite if the dataset does not bound it.
    :param estimator: the one that gave the value; for ``auto``, the one that it selected.
    :param evidence: ``"approximate"`` rests on importance weights, ``"model"`` on a learned model.
    :param trust: a sentence on how far to trust the result, and why.
    :param distribution: the return's quantiles, CVaR and probability of falling below a level, where they are known.
    :param influence: for an importance-weighted estimate, each episode's influence on it.
    :param efficiency: for a small tabular task, how the variance compares with the Cramer-Rao bound.
    :param difference: in a ranking with a baseline, this policy minus the baseline, from paired estimates.
    :param constraints: in a ranking with constraints, one result for each.
    :param step: the checkpoint's ``num_timesteps``, if it has one.
    :param logged_value: the mean return of the logged episodes, under the same discount and horizon.
    """

    policy: str
    value: float
    low: float
    high: float
    estimator: str
    evidence: Evidence
    trust: str
    warnings: list[str]
    diagnostics: Diagnostics
    distribution: ReturnDistribution | None
    influence: EpisodeInfluence | None = field(default=None, compare=False)
    efficiency: EstimateEfficiency | None = None
    difference: Difference | None = None
    constraints: tuple[ConstraintEstimate, ...] = ()
    signal: str = "reward"
    return_range: tuple[float, float] = (-math.inf, math.inf)
    step: int | None
    confidence: float
    gamma: float
    horizon: int | None
    deterministic: bool
    logged_value: float

    def __repr__(self) -> str:
        headline = (
            f"{self.policy}: {self.format_value()} ({self.confidence * 100:g}% interval: {self.format_interval()}) "
            f"by {self.estimator}; evidence: {self.evidence}"
        )
        caveats = [f"Warning: {message}" for message in self.warnings if message not in self.trust]
        return "\n".join([headline, self.describe_quantity(), self.trust, *caveats])

    def _repr_html_(self) -> str:
        return render_notebook_html([self], self.trust)

    @property
    def reliable(self) -> bool:
        """Whether the dataset supports this number. If not, ``trust`` says why."""
        return self.diagnostics.unreliable_reason is None

    @property
    def quantity_name(self) -> str:
        return "return" if self.signal == "reward" else self.signal

    @property
    def width(self) -> float:
        """The width of the confidence interval."""
        return self.high - self.low

    def overlaps(self, other: "Estimate") -> bool:
        """Whether the two confidence intervals share a point, up to rounding."""
        low, high = max(self.low, other.low), min(self.high, other.high)
        return low <= high or math.isclose(low, high, rel_tol=1e-6)

    def format_value(self) -> str:
        """An unreliable value is never displayed, since it may be arbitrarily wrong."""
        return format_number(self.value) if self.reliable else "no estimate"

    def format_interval(self) -> str:
        if math.isinf(self.low) and math.isinf(self.high):
            return "-" if math.isnan(self.value) else "unbounded"
        return f"{format_number(self.low)} to {format_number(self.high)}"

    def format_effective_sample_size(self) -> str:
        weights = self.diagnostics.weights
        return f"{weights.effective_sample_size:,.{int(weights.effective_sample_size < 100)}f}" if weights else "-"

    def describe_quantity(self) -> str:
        """What the number means."""
        objective = format_objective(self.gamma, self.horizon, self.deterministic)
        logged = format_number(self.logged_value)
        return f"Mean {self.quantity_name} of one episode: {objective}. Logged episodes averaged {logged}."

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON. An infinite or missing number is None."""
        values = {item.name: getattr(self, item.name) for item in fields(self) if item.name != "influence"}
        values["distribution"] = self.distribution and self.distribution.to_dict()
        values["efficiency"] = self.efficiency and asdict(self.efficiency)
        values["difference"] = self.difference and vars(self.difference)
        values["constraints"] = [vars(item) | {"estimate": item.estimate.to_dict()} for item in self.constraints]
        return to_json_value(values)
