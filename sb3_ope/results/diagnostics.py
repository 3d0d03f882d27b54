"""Typed diagnostics of an estimate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any

from sb3_ope.estimators import WeightDiagnostics
from sb3_ope.results.model_diagnostics import ModelDiagnostics


class UnreliableReason(StrEnum):
    """Why an estimate has no bounded confidence interval. ``Estimate.trust`` gives the details and the remedy."""

    NOT_APPLICABLE = "not_applicable"
    IMPORTANCE_WEIGHTS = "importance_weights"
    MODEL = "model"
    VIOLATED_ASSUMPTION = "violated_assumption"


@dataclass(frozen=True)
class WeightingDiagnostics(WeightDiagnostics):
    """The importance weights, and the episodes that they were computed on.

    :param unsupported_share: the probability that the policy, in one episode, takes an action that the behavior policy
        could not take.
    :param probabilities: the source of the behavior probabilities: ``"exact"``, ``"declared"`` or ``"fitted"``.
    :param independence: why the policy is taken as independent of the episodes.
    """

    episodes_used: int
    unsupported_share: float
    probabilities: str
    independence: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Diagnostics(Mapping[str, Any]):
    """Also a flat mapping of every diagnostic that is present, such as ``diagnostics["effective_sample_size"]``.

    :param converged: for ``fqe``, whether it ran every Bellman backup that affects the value.
    :param weighted_value: for ``auto``, the importance-weighted estimate that it compared with the model's.
    :param weighted_share: for ``auto``, the weight of that estimate in the blend.
    """

    weights: WeightingDiagnostics | None = None
    model: ModelDiagnostics | None = None
    converged: bool | None = None
    weighted_value: float | None = None
    weighted_share: float | None = None
    unreliable_reason: UnreliableReason | None = None

    def _flatten(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for part, schema in ((self.weights, WeightingDiagnostics), (self.model, ModelDiagnostics)):
            if part is not None:
                values |= {field.name: getattr(part, field.name) for field in fields(schema)}
        if self.model is not None:
            values["model_value"] = values.pop("value")
        values |= {name: value for name, value in vars(self).items() if name not in ("weights", "model")}
        optional_names = vars(self).keys()
        values = {name: value for name, value in values.items() if value is not None or name not in optional_names}
        return values | {"unreliable": self.unreliable_reason is not None}

    def __getitem__(self, name: str) -> Any:
        return self._flatten()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._flatten())

    def __len__(self) -> int:
        return len(self._flatten())

    def __repr__(self) -> str:
        return f"Diagnostics({self._flatten()})"
