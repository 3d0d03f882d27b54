"""The ``sb3-ope`` command. Each subcommand imports what it needs when it runs, so that ``--help`` is instant."""

import atexit
import gc
import sys

import typer

from sb3_ope.cli.bound import bound
from sb3_ope.cli.check import check
from sb3_ope.cli.demo import demo
from sb3_ope.cli.evaluate import evaluate
from sb3_ope.cli.inspect import inspect_dataset
from sb3_ope.cli.output import print_status
from sb3_ope.common.errors import InputError

BAD_INPUT = 2
_OBJECTS_BETWEEN_COLLECTIONS = 20_000

app = typer.Typer(
    help="How good is a Stable-Baselines3 checkpoint, estimated from data that you already have?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, evaluate, check, bound):
    app.command()(command)
app.command("inspect")(inspect_dataset)


def _skip_final_collection() -> None:
    # Triton, which torch's optimizers import, reports every object that outlives the interpreter as a leak.
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    # Searching torch's objects for garbage, while it loads and again at exit, would be a third of a short command.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(_skip_final_collection)
    try:
        app(prog_name="sb3-ope")
    except (InputError, OSError) as error:
        print_status(f"Error: {error}")
        sys.exit(BAD_INPUT)
