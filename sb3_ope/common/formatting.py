"""Numbers and tables as text and as JSON values."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text


def format_number(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def format_objective(gamma: float, horizon: int | None, deterministic: bool) -> str:
    limit = "no horizon" if horizon is None else f"horizon {horizon}"
    return f"gamma {gamma:g}, {limit}, {'deterministic' if deterministic else 'stochastic'} actions"


def create_table(left: Sequence[str], *headers: str) -> Table:
    """A table in the package's style. Long cells wrap, so that nothing is cut off in a narrow terminal."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(Text(header), justify="left" if header in left else "right", overflow="fold")
    return table


def render_text(view: RenderableType) -> str:
    output = io.StringIO()
    Console(file=output, width=120, force_jupyter=False, color_system=None).print(view)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def to_json_value(value: Any) -> Any:
    if hasattr(value, "_asdict"):  # a named tuple
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value
