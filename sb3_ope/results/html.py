"""Estimates as HTML, for notebooks and the report. Every value is escaped."""

import math
from functools import cache
from typing import TYPE_CHECKING

from sb3_ope.common.formatting import format_number

if TYPE_CHECKING:
    from jinja2 import Environment


@cache
def get_templates(*packages: str) -> "Environment":
    """The templates of this package and of ``packages``."""
    from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=ChoiceLoader([PackageLoader(package) for package in (*packages, "sb3_ope.results")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "number": format_number,
        "thousands": "{:,}".format,
        "percent": lambda share: f"{100 * share:.3g}%" if share >= 1e-3 or not share else "under 0.1%",
    }
    templates.tests |= {"nan": math.isnan, "finite": math.isfinite}
    return templates


def render_notebook_html(estimates: object, conclusion: str) -> str:
    return get_templates().get_template("notebook.html").render(estimates=estimates, conclusion=conclusion)
