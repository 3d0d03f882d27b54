"""Estimates of several policies, and what follows from comparing them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.console import Group, RenderableType
from rich.text import Text
from scipy.special import ndtri

from sb3_ope.common.formatting import create_table, render_text
from sb3_ope.data.dataset import Dataset
from sb3_ope.evaluation.difference import estimate_difference
from sb3_ope.evaluation.evaluator import Evaluator
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.policies.protocol import Policy
from sb3_ope.results.estimate import Difference, Estimate
from sb3_ope.results.html import render_notebook_html

if TYPE_CHECKING:
    import pandas as pd

# Heuristic: a policy within this many half-widths of the highest could have been selected on another sample.
_CONTENDER_RADIUS = 2
_ROUNDING = 1e-9


class RankingInputs(NamedTuple):
    """What a ranking was computed from. ``evaluations`` is keyed by the policies' names in the ranking."""

    evaluations: Mapping[str, PolicyEvaluation]
    evaluator: Evaluator

    @property
    def policies(self) -> dict[str, Policy]:
        return {name: evaluation.policy for name, evaluation in self.evaluations.items()}

    @property
    def data(self) -> Dataset:
        return self.evaluator.data


class BaseRanking(Sequence[Estimate]):
    """Estimates in the order in which the policies were given. It prints as a table.

    :param inputs: lets a report compute what the estimates lack. A pickle or a copy omits them.
    :param baseline: the estimate of the policy that each ``difference`` refers to.
    """

    def __init__(
        self, estimates: Sequence[Estimate], inputs: RankingInputs | None = None, baseline: Estimate | None = None
    ) -> None:
        self.estimates, self.inputs, self.baseline = tuple(estimates), inputs, baseline

    def __reduce__(self) -> tuple[Any, ...]:
        # A dataset can take gigabytes, and a custom policy may not be picklable.
        return type(self), (self.estimates, None, self.baseline), {"_leads": self._leads}

    def __len__(self) -> int:
        return len(self.estimates)

    def __getitem__(self, index: Any) -> Any:
        return self.estimates[index]

    def __repr__(self) -> str:
        return render_text(self.__rich__())

    def _repr_html_(self) -> str:
        return render_notebook_html(self.rows, self.describe_conclusion())

    def __rich__(self) -> RenderableType:
        """Names and messages are passed as ``Text``, so they are never parsed as markup."""
        notes: dict[str, int] = defaultdict(lambda: len(notes) + 1)
        rows = self.rows
        columns = {
            "policy": [row.policy for row in rows],
            "value": [row.format_value() for row in rows],
            f"{self[0].confidence * 100:g}% interval": [row.format_interval() for row in rows],
            "lead over baseline": [str(row.difference or "") for row in rows],
            **{
                constraint.description: [str(row.constraints[index]) for row in rows]
                for index, constraint in enumerate(self[0].constraints)
            },
            "estimator": [row.estimator for row in rows],
            "evidence": [row.evidence if row.reliable else "-" for row in rows],
            "ESS": [row.format_effective_sample_size() for row in rows],
            "notes": [",".join(str(notes[message]) for message in row.warnings) for row in rows],
        }
        columns = {header: cells for header, cells in columns.items() if header == "policy" or set(cells) - {"", "-"}}
        table = create_table(("policy", "estimator", "evidence", "notes"), *columns)
        for cells in zip(*columns.values(), strict=True):
            table.add_row(*map(Text, cells))
        footnotes = (f"{number}. {message}" for message, number in notes.items())
        return Group(table, Text(), *map(Text, [self[0].describe_quantity(), self.describe_conclusion(), *footnotes]))

    @property
    def rows(self) -> list[Estimate]:
        """The estimates to display: the candidates, then the baseline."""
        if self.baseline is None:
            return list(self)
        name = self.baseline.policy if self.baseline.policy == "baseline" else f"{self.baseline.policy} (baseline)"
        return [*self, replace(self.baseline, policy=name)]

    @cached_property
    def best(self) -> Estimate | None:
        """The highest reliable estimate among the policies that keep the constraints; None if there is none.

        The highest of several close estimates is biased upward. So its lower limits are those of a Bonferroni
        correction over the policies that could have been selected (after Zrnic and Fithian 2024).
        """
        if (highest := self._highest) is None:
            return None
        contender_count = 1 + sum(
            lead.value <= _CONTENDER_RADIUS * (lead.value - lead.low) for lead in self._leads.values()
        )
        if contender_count == 1:
            return highest
        tail_probability = (1 - highest.confidence) / 2
        factor = float(ndtri(tail_probability / contender_count) / ndtri(tail_probability))
        difference = highest.difference
        if difference is not None and difference.reliable:
            difference = replace(difference, low=difference.value - factor * (difference.value - difference.low))
        low = highest.value - factor * (highest.value - highest.low)
        return replace(highest, low=max(low, highest.return_range[0]), difference=difference)

    @property
    def _reliable_estimates(self) -> dict[str, Estimate]:
        """The first for each policy, since the maximum of several would be biased upward."""
        estimates: dict[str, Estimate] = {}
        for estimate in self:
            if estimate.reliable:
                estimates.setdefault(estimate.policy, estimate)
        return estimates

    @property
    def _eligible_estimates(self) -> list[Estimate]:
        """Those whose intervals keep every constraint or, if there are none, those whose values do."""
        estimates = self._reliable_estimates.values()
        satisfied, likely_satisfied = (
            [estimate for estimate in estimates if all(item.status in statuses for item in estimate.constraints)]
            for statuses in ({"satisfied"}, {"satisfied", "likely satisfied"})
        )
        return satisfied or likely_satisfied

    @property
    def _highest(self) -> Estimate | None:
        return max(self._eligible_estimates, key=lambda estimate: estimate.value, default=None)

    @cached_property
    def _leads(self) -> dict[str, Difference]:
        """The highest estimate minus each other eligible one. Without the inputs, they cannot be paired."""
        if (highest := self._highest) is None:
            return {}
        return {
            other.policy: estimate_difference(self.inputs.evaluations[highest.policy], highest, other)
            if self.inputs
            else Difference(
                other.policy, highest.value - other.value, highest.low - other.high, highest.high - other.low, "model"
            )
            for other in self._eligible_estimates
            if other is not highest
        }

    @property
    def rivals(self) -> list[str]:
        """The other eligible policies over which the paired lead of ``best`` is not clearly above 0."""
        return [name for name, lead in self._leads.items() if not lead.low > _ROUNDING]

    @property
    def unjudged(self) -> list[str]:
        """The policies that have no reliable estimate. Any of them may be better than ``best``."""
        reliable = self._reliable_estimates
        return list(dict.fromkeys(estimate.policy for estimate in self if estimate.policy not in reliable))

    def describe_conclusion(self) -> str:
        if (best := self.best) is None:
            if self._reliable_estimates:
                return "No policy is estimated to keep every constraint."
            return "The dataset supports no estimate."
        if len({estimate.policy for estimate in self}) == 1:
            return best.trust
        sentences = [f"Highest estimate{' that keeps the constraints' * bool(best.constraints)}: {best.policy}."]
        if rival_count := len(self.rivals):
            sentences.append(
                f"It is not clearly ahead of {rival_count} other{'s' * (rival_count > 1)}; allowing for its selection, "
                f"its interval is {best.format_interval()}."
            )
        if unconfirmed := [item.description for item in best.constraints if item.status != "satisfied"]:
            sentences.append(f"Its interval does not confirm {', '.join(unconfirmed)}.")
        if self.unjudged:
            sentences.append(f"The dataset cannot evaluate {len(self.unjudged)}, which may be better.")
        return " ".join([*sentences, best.trust])

    def to_frame(self) -> "pd.DataFrame":
        """One row for each estimate, with a column for each diagnostic."""
        import pandas as pd

        return pd.DataFrame(map(_flatten_estimate, self))


def _flatten_estimate(estimate: Estimate) -> dict[str, Any]:
    nested_fields = (
        "diagnostics",
        "distribution",
        "influence",
        "efficiency",
        "difference",
        "constraints",
        "return_range",
    )
    row = {name: value for name, value in vars(estimate).items() if name not in nested_fields}
    if difference := estimate.difference:
        row |= {"difference": difference.value, "difference_low": difference.low, "difference_high": difference.high}
    for constraint in estimate.constraints:
        result = constraint.estimate
        row |= {result.signal: result.value, f"{result.signal}_low": result.low, f"{result.signal}_high": result.high}
        row[constraint.description] = constraint.status
    return row | dict(estimate.diagnostics)
