"""What ``compare`` returns."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_ope.evaluation.ranking import BaseRanking
from sb3_ope.safety.verdict import Verdict

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Ranking(BaseRanking):
    """Estimates in the order in which the policies were given. It prints as a table, and has a plot and a report."""

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Each value and its confidence interval, by training step if the policies are checkpoints."""
        from sb3_ope.report.plots import plot_ranking  # matplotlib is slow to import

        return plot_ranking(self, ax)

    def report(self, path: str | os.PathLike[str], *, verdict: Verdict | None = None) -> Path:
        """Write one self-contained HTML page: the decision, and the evidence for and against it.

        :param verdict: from ``safety_check``. It is shown, and decides.
        """
        from sb3_ope.report.page import write_report

        return write_report(self, path, verdict)
