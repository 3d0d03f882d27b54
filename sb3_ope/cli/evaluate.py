"""``sb3-ope evaluate``."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from sb3_ope.cli import decision_options, options
from sb3_ope.cli.output import print_json, print_status, save_plot
from sb3_ope.common.errors import EvaluationWarning


@options.add_dataset_options
def evaluate(
    checkpoints: Annotated[list[Path], typer.Argument(help="Checkpoint files, or directories of them.")],
    *,
    data: options.Data = None,
    dataset_options: options.DatasetOptions,
    baseline: Annotated[
        str | None, typer.Option(help="The checkpoint in service, or 'logged'. Shows each lead over it.")
    ] = None,
    constraints: decision_options.Constraints = None,
    signal: decision_options.Signal = "reward",
    estimator: Annotated[
        list[str] | None,
        typer.Option(help="auto (the default), model, fqe, dr, wdr, step_is... Repeat it for several."),
    ] = None,
    gamma: options.Gamma = 1.0,
    deterministic: options.Deterministic = True,
    confidence: Annotated[float, typer.Option(help="The level of the intervals.")] = 0.95,
    use_training_episodes: Annotated[
        bool, typer.Option("--use-training-episodes", help="Let IS and DR use episodes that a checkpoint trained on.")
    ] = False,
    vec_normalize: options.VecNormalize = None,
    check_statistics: options.CheckStatistics = True,
    trust: options.Trust = False,
    seed: options.Seed = 0,
    device: Annotated[str, typer.Option(help="Where the networks run: auto, cpu or cuda.")] = "auto",
    n_jobs: Annotated[int | None, typer.Option(help="How many workers share the checkpoints; -1 for all.")] = None,
    scheduler: Annotated[str | None, typer.Option(help="The address of a Dask scheduler to send them to.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Save the estimates to this image.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write a self-contained HTML report to this file.")] = None,
    as_json: options.Json = False,
) -> None:
    """Estimate each checkpoint's mean return from a dataset, with no env steps."""
    from rich.console import Console

    from sb3_ope.api.evaluation import compare
    from sb3_ope.common.parallel import connect_dask_cluster

    if report:
        from sb3_ope.report.page import check_destination

        check_destination(report)
    parsed_constraints = decision_options.parse_constraints(constraints)
    dataset = dataset_options.load(data, checkpoints)
    print_status(repr(dataset))
    with warnings.catch_warnings(), connect_dask_cluster(scheduler):
        warnings.simplefilter("ignore", EvaluationWarning)  # the output repeats them
        ranking = compare(
            checkpoints,
            dataset,
            estimator or "auto",
            baseline=baseline,
            constraints=parsed_constraints,
            signal=signal,
            device=device,
            n_jobs=n_jobs,
            progress_bar=True,
            gamma=gamma,
            deterministic=deterministic,
            confidence=confidence,
            use_training_episodes=use_training_episodes,
            vec_normalize=options.parse_vec_normalize(vec_normalize),
            check_statistics=check_statistics,
            trust=trust,
            seed=seed,
        )
    if as_json:
        best, baseline_estimate = ranking.best, ranking.baseline
        print_json(
            {
                "results": [estimate.to_dict() for estimate in ranking],
                "best": best and best.policy,
                "baseline": baseline_estimate and baseline_estimate.to_dict(),
            }
        )
    else:
        Console().print(ranking)
    if report:
        print_status(f"Wrote {ranking.report(report)}")
    if plot:
        save_plot(ranking.plot(), plot)
