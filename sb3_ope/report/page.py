"""The report: one HTML file with its plots inside it."""

import base64
import io
import os
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata
from numbers import Real
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_ope.common.errors import InputError
from sb3_ope.common.files import write_atomically
from sb3_ope.evaluation.config import EvaluationConfig
from sb3_ope.evaluation.dossier import ReportData, compile_dossier
from sb3_ope.evaluation.ranking import BaseRanking
from sb3_ope.report import plots
from sb3_ope.report.decision import make_decision
from sb3_ope.results.html import get_templates
from sb3_ope.safety.verdict import Verdict
from sb3_ope.theory import Efficiency
from sb3_ope.theory.variance.efficiency_table import LABELS

_PACKAGES = ("sb3-ope", "stable-baselines3", "gymnasium", "torch", "numpy", "scipy")
_PLOT_STYLE = {
    "axes.prop_cycle": "cycler(color=['#0072B2', '#E69F00', '#009E73', '#D55E00', '#CC79A7', '#56B4E9'])",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "font.size": 9.5,
    "svg.fonttype": "none",  # the browser draws the text, and has fonts for names in any script
}


def check_destination(path: str | os.PathLike[str]) -> Path:
    """Refuse a path that a report cannot go to, before any work is done for it."""
    file = Path(path).expanduser()
    if file.suffix.lower() not in (".html", ".htm") or os.path.isdir(file):
        # The suffix also keeps a typo on the command line from overwriting a checkpoint.
        raise InputError(f"The report cannot go to {file}. Name a file that ends in .html, such as report.html.")
    if not os.path.isdir(file.parent):
        raise InputError(f"The report cannot go to {file}: there is no directory {file.parent}. Create it first.")
    with _translate_write_errors(file), suppress(InterruptedError), write_atomically(file):
        raise InterruptedError  # opens the temporary file, and leaves an existing report intact
    return file


def write_report(ranking: BaseRanking, path: str | os.PathLike[str], verdict: Verdict | None = None) -> Path:
    if not ranking:
        raise InputError("The ranking holds no estimates, so there is nothing to report. Get one from compare.")
    file = check_destination(path)
    page = render_report(compile_dossier(ranking), verdict)
    with _translate_write_errors(file), write_atomically(file) as output:
        output.write(page.encode(errors="replace"))
    return file


def render_report(report: ReportData, verdict: Verdict | None) -> str:
    inputs = report.ranking.inputs
    return (
        get_templates("sb3_ope.report")
        .get_template("report.html")
        .render(
            report=report,
            verdict=verdict,
            decision=make_decision(report, verdict),
            ranking=report.ranking,
            data=inputs and inputs.data,
            config=_describe_config(inputs.evaluator.config) if inputs else {},
            versions=_get_versions(),
            written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
            draw=_draw_plot,
            plots=plots,
            labels=LABELS,
            plot_terms=Efficiency.plot,
        )
    )


def _draw_plot(plot: Callable[[Any, Axes], Axes], subject: Any, width: float, height: float) -> str:
    """A plot as an SVG data URL. The user's own figures and style are left alone."""
    output = io.BytesIO()
    with matplotlib.style.context(["default", _PLOT_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, height), layout="constrained")
        plot(subject, figure.subplots())
        figure.savefig(output, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(output.getvalue()).decode()}"


def _describe_config(config: EvaluationConfig) -> dict[str, str]:
    """The options that are set. A Q-hat or a wrapper would fill the page, so it is only said to be given."""
    plain_types = str | os.PathLike | Real | tuple
    return {
        name: str(value) if isinstance(value, plain_types) else "given"
        for name, value in vars(config).items()
        if value is not None
    }


def _get_versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:  # run from a source tree
            versions[package] = "unknown"
    return versions


@contextmanager
def _translate_write_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"The report cannot be written to {file}: {error.strerror}. Choose another path.") from error
