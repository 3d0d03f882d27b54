"""What the subcommands write. Standard output holds only results."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_status(message: str) -> None:
    print(message, file=sys.stderr)


def save_plot(ax: "Axes", path: Path) -> Path:
    from sb3_ope.report.plots import save_figure

    path.parent.mkdir(parents=True, exist_ok=True)
    return save_figure(ax, path)
