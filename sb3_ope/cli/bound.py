"""``sb3-ope bound``: the variances beside their lower bounds, or the behavior policy that minimizes a bound."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sb3_ope.cli import options
from sb3_ope.cli.output import print_json, save_plot
from sb3_ope.common.errors import EvaluationWarning, InputError

if TYPE_CHECKING:
    import numpy as np
    from rich.console import RenderableType

    from sb3_ope.theory import BehaviorDesign, Efficiency, TabularMDP

_POLICY_FORMS = "a checkpoint, a .npy table, 'uniform' or 'optimal'."


def bound(
    env_id: Annotated[str | None, typer.Argument(help="A toy-text env, such as FrozenLake-v1.")] = None,
    *,
    target: Annotated[
        list[str], typer.Option(help=f"The policy to evaluate: {_POLICY_FORMS} --optimize takes several.")
    ],
    behavior: Annotated[str | None, typer.Option(help=f"The behavior policy: {_POLICY_FORMS}")] = None,
    baseline: Annotated[str | None, typer.Option(help="Bound the target's value minus this policy's.")] = None,
    data: Annotated[Path | None, typer.Option(help="Fit the MDP to this dataset, in place of an env.")] = None,
    signal: Annotated[str, typer.Option(help="With --data, the signal to use as the reward.")] = "reward",
    behavior_epsilon: Annotated[
        float | None, typer.Option(help="Make --behavior greedy with this probability of a random action.")
    ] = None,
    target_epsilon: Annotated[float, typer.Option(help="The target's probability of a random action.")] = 0.0,
    deterministic: Annotated[bool, typer.Option("--deterministic/--stochastic", help="How the targets act.")] = True,
    q_hat: Annotated[Path | None, typer.Option(help="A .npy Q-hat for DR, by step or not.")] = None,
    horizon: Annotated[float | None, typer.Option(help="By default the time limit; 'inf' needs --gamma.")] = None,
    gamma: options.Gamma = 1.0,
    half_width: Annotated[float | None, typer.Option(help="Show the episodes needed for this half-width.")] = None,
    confidence: Annotated[float, typer.Option(help="The level of the confidence intervals.")] = 0.95,
    plot: Annotated[Path | None, typer.Option(help="Save the terms by step to this image.")] = None,
    optimize: Annotated[
        bool, typer.Option("--optimize", help="Find the behavior policy that minimizes the targets' largest bound.")
    ] = False,
    structure: Annotated[
        str | None, typer.Option(help="The bound to optimize: stationary (the default), dag or tree.")
    ] = None,
    min_value: Annotated[float | None, typer.Option(help="The least mean return of the optimized policy.")] = None,
    output: Annotated[Path | None, typer.Option(help="Save the optimized policy to this new .npy file.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show the variance of IS and DR beside the lower bounds, for an env or a dataset with discrete states."""
    from rich.console import Console

    from sb3_ope import theory

    if behavior is None and behavior_epsilon is not None:
        raise InputError("--behavior-epsilon has no policy to apply to. Pass --behavior as well.")
    if optimize and (q_hat or plot):
        raise InputError("--q-hat and --plot do not apply to --optimize. Save --output, and pass it as --behavior.")
    if not optimize and (len(target) > 1 or structure or min_value is not None or output):
        raise InputError("--structure, --min-value, --output and a repeated --target need --optimize.")
    if output is not None and (output.exists() or output.suffix != ".npy"):
        raise InputError(f"--output {output} exists or does not end in .npy. Pass the name of a new .npy file.")
    mdp = _load_mdp(env_id, data, horizon, gamma, signal)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", EvaluationWarning)
        targets = [_load_table(mdp, name, target_epsilon, deterministic) for name in target]
        baseline_table = _load_table(mdp, baseline, 0, deterministic)
        behavior_table = _load_table(mdp, behavior, behavior_epsilon or 0, behavior_epsilon is not None)
        precision: dict[str, Any] = {"half_width": half_width, "confidence": confidence}
        if optimize:
            theory.episodes_needed(0, 1 if half_width is None else half_width, confidence=confidence)  # validates both
            arguments: list[Any] = [mdp, targets, structure or "stationary", min_value]
            design = theory.optimize_behavior(*arguments, baseline=baseline_table)
            records = _compare_behaviors(mdp, design, behavior_table, targets, baseline_table, **precision)
        else:
            q_table = None if q_hat is None else _read_array(q_hat)
            view = theory.efficiency(
                mdp, behavior_table, targets[0], baseline=baseline_table, q_hat=q_table, **precision
            )
    messages = tuple(dict.fromkeys(str(item.message) for item in caught if item.category is EvaluationWarning))
    if optimize:
        document, text = _describe_design(design, records, target, messages)
    else:
        document, text = _describe_efficiency(view), replace(view, warnings=messages)
    if as_json:
        print_json(document | {"warnings": list(messages)})
    else:
        Console().print(text)
    if plot is not None:
        save_plot(view.plot(), plot)
    if output is not None:
        _write_array(output, design.behavior)


def _load_mdp(env_id: str | None, data: Path | None, horizon: float | None, gamma: float, signal: str) -> "TabularMDP":
    import math

    import sb3_ope as ope
    from sb3_ope.theory import TabularMDP

    if (env_id is None) == (data is None):
        raise InputError("The MDP comes from an env or from a dataset. Pass either ENV_ID or --data.")
    if data is None and signal != "reward":
        raise InputError(f"--signal {signal} needs --data, because an env's table holds only the reward.")
    if data is None:
        return TabularMDP.from_env(env_id, horizon=horizon, gamma=gamma)
    time_limit: Any = None if horizon == math.inf else horizon
    return TabularMDP.from_dataset(ope.load(data, horizon=time_limit), horizon=horizon, gamma=gamma, signal=signal)


def _load_table(mdp: "TabularMDP", name: str | None, epsilon: float, deterministic: bool) -> "np.ndarray | None":
    import numpy as np

    from sb3_ope import theory

    policy: Any = name
    if name is None:
        return None
    if name == "uniform":
        policy = np.full((mdp.n_states, mdp.n_actions), 1 / mdp.n_actions)
    elif name == "optimal":
        policy = theory.optimal_policy(mdp)
    elif name.endswith(".npy"):
        policy = _read_array(Path(name))
    elif not (Path(name).exists() or Path(f"{name}.zip").exists()):
        raise InputError(f"There is no policy or file called {name!r}. Pass {_POLICY_FORMS}")
    return theory.epsilon_greedy(theory.policy_table(mdp, policy, deterministic=deterministic), epsilon)


def _read_array(path: Path) -> "np.ndarray":
    import numpy as np

    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, EOFError, MemoryError) as error:
        raise InputError(f"Cannot read {path}: {error}. Pass one array of numbers, written by numpy.save.") from error


def _write_array(path: Path, array: "np.ndarray") -> None:
    import numpy as np

    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)


def _compare_behaviors(
    mdp: "TabularMDP",
    design: "BehaviorDesign",
    behavior: Any,
    targets: list[Any],
    baseline: Any,
    half_width: float | None,
    confidence: float,
) -> list[dict[str, Any]]:
    """One record for the optimized behavior policy, and one for ``--behavior`` if it was given."""
    from sb3_ope import theory

    records: list[dict[str, Any]] = []
    for name, policy in {"optimized": design, "given": behavior}.items():
        if policy is not None:
            bounds = [theory.cramer_rao_bound(mdp, policy, e, design.structure, baseline=baseline) for e in targets]
            records.append({"behavior": name, "value": theory.value(mdp, policy), "variances": bounds})
            if half_width is not None:
                records[-1]["episodes"] = theory.episodes_needed(max(bounds), half_width, confidence=confidence)
    return records


def _describe_design(
    design: "BehaviorDesign", records: list[dict[str, Any]], names: list[str], messages: tuple[str, ...]
) -> tuple[dict[str, Any], "RenderableType"]:
    from rich.console import Group
    from rich.markup import escape
    from rich.text import Text

    from sb3_ope.common.formatting import create_table, format_number, to_json_value

    headers = ["behavior policy", "own value", *(f"bound for\n{escape(name)}" for name in names)]
    table = create_table(headers[:1], *headers, *["episodes\nneeded"] * ("episodes" in records[0]))
    for record in records:
        numbers = [record["value"], *record["variances"], *([record["episodes"]] if "episodes" in record else [])]
        table.add_row(record["behavior"], *map(format_number, numbers))
    heading = f"Largest {design.structure} bound {design.variance:.6g} per episode; duality gap {design.gap:.2%}\n"
    document = {name: getattr(design, name) for name in ("structure", "variance", "lower_bound", "gap", "value")}
    results = [
        to_json_value(record) | {"variances": list(map(to_json_value, record["variances"]))} for record in records
    ]
    text = Group(Text(heading, "bold"), table, *(Text(message, "yellow") for message in messages))
    return document | {"targets": names, "results": results}, text


def _describe_efficiency(view: "Efficiency") -> dict[str, Any]:
    from sb3_ope.common.formatting import to_json_value

    terms: dict[str, Any] | None = None
    if view.terms is not None:
        by_step = {name: getattr(view.terms, name).tolist() for name in ("transition", "reward", "q_error")}
        terms = {"start": view.terms.start} | {name: list(map(to_json_value, steps)) for name, steps in by_step.items()}
    return {
        "value": view.value,
        "horizon": to_json_value(view.horizon),
        "gamma": view.gamma,
        "plug_in": view.plug_in,
        "results": list(map(to_json_value, view.to_records())),
        "terms": terms,
    }
