"""Shows which long phase is running, on a terminal's standard error."""

import sys
from contextlib import AbstractContextManager, nullcontext

from rich.console import Console

_MIN_STEPS = 5000  # a phase on fewer logged steps takes about two seconds or less


def show_phase(description: str, step_count: int) -> AbstractContextManager[object]:
    """Return a context that shows a spinner. It writes nothing to a file, a pipe or a notebook."""
    is_shown = step_count >= _MIN_STEPS and sys.stderr.isatty()
    return Console(stderr=True).status(description) if is_shown else nullcontext()
