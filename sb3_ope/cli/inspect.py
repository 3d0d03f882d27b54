"""``sb3-ope inspect``."""

from pathlib import Path
from typing import Annotated

import typer

from sb3_ope.cli import options
from sb3_ope.cli.output import print_json


@options.add_dataset_options
def inspect_dataset(
    path: Annotated[Path, typer.Argument(help="Recorded episodes, a replay buffer, a table or a Minari dataset.")],
    *,
    dataset_options: options.DatasetOptions,
    vec_normalize: options.VecNormalize = None,
    check_statistics: options.CheckStatistics = True,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Show how a dataset is read, and which questions it can answer."""
    from rich.console import Console

    from sb3_ope.cli.dataset_summary import create_summary_view, summarize_dataset
    from sb3_ope.common.formatting import to_json_value

    summary = summarize_dataset(dataset_options.load(path))
    if as_json:
        print_json(to_json_value(summary))
    else:
        Console().print(create_summary_view(summary))
