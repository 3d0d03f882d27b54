"""The result of ``efficiency``: variances and bounds, with the episodes that each implies."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from rich.console import Group
from rich.text import Text
from scipy.special import ndtri

from sb3_ope.common.errors import InputError
from sb3_ope.common.formatting import create_table, render_text
from sb3_ope.estimators.intervals import check_interval_options
from sb3_ope.theory.variance.decomposition import DRVariance
from sb3_ope.theory.variance.plots import get_labeled_terms, plot_terms

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

LABELS = {
    "trajectory_is": ("Trajectory IS", ""),
    "step_is": ("Step-wise IS", ""),
    "dr": ("DR, this Q-hat", ""),
    "dr_floor": ("DR, true Q", "a floor for DR, not a bound"),
    "tree": ("Tree bound", "limits IS and DR"),
    "dag": ("DAG bound", "limits per-step models"),
    "stationary": ("Stationary bound", "limits pooled models"),
}


class VarianceRow(NamedTuple):
    name: str
    kind: Literal["estimator", "floor", "bound"]
    variance: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Efficiency:
    """Variances per episode, by name: ``view["step_is"]``. It prints as a table.

    :param rows: ``trajectory_is``, ``step_is``, ``dr`` (given a Q-hat), ``tree``, ``dag`` and ``stationary``. Under a
        ``ChangingBehavior``, ``dr_floor``, DR's variance with the true Q, replaces ``tree``.
    :param terms: the decomposition of ``dr``, or of ``step_is`` if there is no Q-hat.
    :param plug_in: the MDP was fitted to a dataset, so every number is an estimate.
    :param intervals: for plug-in estimates, each row's confidence interval, by name.
    :param is_difference: ``value`` and the variances are those of the target's value minus a baseline's.
    """

    value: float
    rows: tuple[VarianceRow, ...]
    terms: DRVariance | None
    horizon: float
    gamma: float
    plug_in: bool
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    is_difference: bool
    half_width: float | None
    confidence: float
    warnings: tuple[str, ...]

    def __getitem__(self, name: str) -> float:
        return {row.name: row.variance for row in self.rows}[name]

    def __repr__(self) -> str:
        return render_text(self).rstrip()

    def __rich__(self) -> Group:
        level = f"{100 * self.confidence:g}%"
        headers = ["", "variance\nper episode"] + [f"{level}\ninterval"] * bool(self.intervals)
        headers += [f"episodes for\n±{self.half_width:g} ({level})"] if self.half_width else []
        table = create_table([""], *headers, "")
        for record in self.to_records():
            label, remark = LABELS[record["name"]]
            interval = [f"{record['low']:.3g} to {record['high']:.3g}"] if self.intervals else []
            episodes = [format_episode_count(record["episodes"])] if self.half_width else []
            table.add_row(label, f"{record['variance']:.4g}", *interval, *episodes, remark)
        heading = (
            f"{'Plug-in estimates from a dataset' if self.plug_in else 'Exact variances'}: "
            f"{'difference' if self.is_difference else 'value'} {self.value:.5g}, "
            f"horizon {self.horizon:,}, gamma {self.gamma:g}\n"
        )
        footer = [*map(Text, self._describe_shares()), *(Text(message, "yellow") for message in self.warnings)]
        return Group(Text(heading, "bold"), table, "", *footer)

    def to_records(self) -> list[dict[str, Any]]:
        """One dict a row: ``name``, ``kind`` and ``variance``; where known, ``low``, ``high`` and ``episodes``."""
        records = [row._asdict() for row in self.rows]
        for record in records:
            record.update(zip(("low", "high"), self.intervals.get(record["name"], ()), strict=False))
            if self.half_width is not None:
                record["episodes"] = episodes_needed(record["variance"], self.half_width, confidence=self.confidence)
        return records

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.to_records()).set_index("name")

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The terms of the variance, stacked by step."""
        if self.terms is None or not np.isfinite(self.terms.total):
            raise InputError(
                "There are no finite variance terms to plot. "
                + (" ".join(self.warnings) or "The weights overflow: use a shorter horizon or closer policies.")
            )
        title = f"{self._describe_terms()}: {self.terms.total:.3g}" + " (plug-in estimate)" * self.plug_in
        return plot_terms(self.terms, self.horizon, title, ax)

    def _describe_terms(self) -> str:
        has_q_hat = any(row.name == "dr" for row in self.rows)
        return f"Variance of {'DR' if has_q_hat else 'step-wise IS (DR with Q-hat = 0)'}"

    def _describe_shares(self) -> list[str]:
        if self.terms is None or not 0 < (total := self.terms.total) < np.inf:
            return []
        shares = (f"{label} {layer.sum() / total:.1%}" for label, layer in get_labeled_terms(self.terms).items())
        return [f"{self._describe_terms()}: {', '.join(shares)}"]


def episodes_needed(variance: float, half_width: float, *, confidence: float = 0.95) -> float:
    """ceil(z^2 variance / half_width^2), at least 1: the n at which a normal interval has this half-width."""
    check_precision(half_width, confidence)
    if not variance >= 0:
        raise InputError(f"variance is {variance}. Pass one episode's variance, from 0 up.")
    with np.errstate(over="ignore"):
        episodes = (ndtri((1 + confidence) / 2) * np.sqrt(variance) / half_width) ** 2
    return max(math.ceil(episodes), 1) if episodes < 2**53 else float(episodes)


def check_precision(half_width: float, confidence: float) -> None:
    check_interval_options(confidence, "normal")
    if not isinstance(half_width, Real) or not 0 < half_width < math.inf:
        raise InputError(f"half_width is {half_width!r}. Pass half the interval's width in units of return, above 0.")


def format_episode_count(episode_count: float) -> str:
    return f"{episode_count:,}" if episode_count < 1e9 else f"{episode_count:.3g}"
