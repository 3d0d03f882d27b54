"""Progress bars. They go to standard error, which leaves standard output to results."""

from collections.abc import Iterable, Sequence

from rich import progress
from rich.console import Console


def track_progress[Item](items: Sequence[Item], description: str, *, enabled: bool = True) -> Iterable[Item]:
    return progress.track(items, description, console=Console(stderr=True)) if enabled else items
