"""The ``collect_until_verdict`` call that continues an inconclusive check, as source code."""

import math

from sb3_ope.evaluation.constraint import SUCCESS_SIGNAL, Constraint
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.safety.context import CheckContext
from sb3_ope.safety.verdict import Verdict

DEFAULT_MAX_EPISODES = 1000  # heuristic: enough for a success rate 0.05 from its threshold
_BUDGET_FACTOR = 3  # heuristic: an estimated sample size is often wrong by a factor of 2


def format_trial_call(
    verdict: Verdict, evaluation: PolicyEvaluation, context: CheckContext, episode_count: int | None, is_resumable: bool
) -> str:
    """It refers to the user's ``policy``, ``env`` and, where they apply, ``baseline``, ``baseline_data`` and ``data``.

    :param episode_count: the estimated number of new episodes that a verdict needs.
    :param is_resumable: the verdict is from a trial, which the call continues.
    """
    config, goal = context.config, context.criteria[0]
    max_episodes = _BUDGET_FACTOR * episode_count if episode_count else DEFAULT_MAX_EPISODES
    arguments = {
        name: repr(float(value)).removesuffix(".0")
        for name in ("threshold", "max_risk", "bad_below")
        if (value := getattr(config, name)) is not None
    }
    if config.baseline_data is not None:
        arguments["baseline_data"] = "baseline_data"
    elif config.has_logged_baseline and not evaluation.data.segments["learning"].any():
        arguments["baseline_data"] = "data"
    elif config.has_baseline:
        arguments["baseline_data"] = (
            f"ope.callbacks.collect(baseline, env, {max_episodes}{format_sampling_argument(verdict)})"
        )
    if config.max_risk is None and goal.signal != SUCCESS_SIGNAL:
        arguments["return_range"] = _format_range(goal.signal_range)
    if config.constraints:
        arguments["constraints"] = f"[{', '.join(map(_format_constraint, config.constraints))}]"
    values_and_defaults = {
        "signal": (goal.signal, "reward"),
        "margin": (float(config.margin), 0),
        "delta": (float(config.delta), 0.05),
        "gamma": (min(criterion.gamma for criterion in context.criteria), 1),
        "horizon": (evaluation.config.horizon and evaluation.objective.horizon, None),
        "deterministic": (verdict.deterministic, True),
    }
    arguments |= {name: repr(value) for name, (value, default) in values_and_defaults.items() if value != default}
    if is_resumable:
        max_episodes += verdict.episodes
        arguments |= {"resume": "data"} | (
            {"n_candidates": str(config.n_candidates)} if config.n_candidates > 1 else {}
        )
    arguments["max_episodes"] = str(max_episodes)
    keywords = ", ".join(f"{name}={value}" for name, value in arguments.items())
    result = "data" if is_resumable else "trial_data"
    return f"verdict, {result} = ope.callbacks.collect_until_verdict(policy, env, {keywords})"


def format_sampling_argument(verdict: Verdict) -> str:
    return "" if verdict.deterministic else ", deterministic=False"


def _format_range(value_range: tuple[float, float]) -> str:
    low, high = (
        repr(float(limit)).removesuffix(".0") if math.isfinite(limit) else placeholder
        for limit, placeholder in zip(value_range, ("lowest", "highest"), strict=True)
    )
    return f"({low}, {high})"


def _format_constraint(constraint: Constraint) -> str:
    arguments = [repr(constraint.signal)]
    arguments += [
        f"{name}={float(limit)!r}"
        for name in ("minimum", "maximum")
        if (limit := getattr(constraint, name)) is not None
    ]
    if constraint.signal != SUCCESS_SIGNAL:
        arguments.append(f"value_range={_format_range(constraint.get_value_range())}")
    return f"ope.Constraint({', '.join(arguments)})"
