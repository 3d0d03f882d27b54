"""``sb3-ope demo``."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from sb3_ope.cli import options
from sb3_ope.common.errors import EvaluationWarning


def demo(
    out: Annotated[Path, typer.Option(help="The directory for the run and the plots.")] = Path("sb3-ope-demo"),
    steps: Annotated[int, typer.Option(min=2000, help="How long the DQN trains.")] = 40_000,
    seed: options.Seed = 0,
) -> None:
    """Train a DQN on CartPole, estimate its checkpoints from the run's data, then compare with the truth."""
    from rich.console import Console

    from sb3_ope.cli import demo_cartpole, demo_tabular
    from sb3_ope.models.neural.network import use_one_thread

    out.mkdir(parents=True, exist_ok=True)
    console = Console(highlight=False)
    with warnings.catch_warnings(), use_one_thread():
        warnings.simplefilter("ignore", EvaluationWarning)  # the tables show them
        demo_cartpole.run_demo(console, out, steps, seed)
        console.print()
        demo_tabular.run_demo(console, out, seed)
