"""Computes each estimator's variance together with the lower bounds."""

from typing import Any

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.data.dataset import Dataset
from sb3_ope.theory.mdp import support
from sb3_ope.theory.mdp.policy_tables import BehaviorMixture, prepare_behavior, prepare_q_hats, prepare_targets
from sb3_ope.theory.mdp.tabular_mdp import TabularMDP
from sb3_ope.theory.mdp.validation import check_count
from sb3_ope.theory.variance.bounds import analyze_tables, compute_markov_bounds, describe_visitation
from sb3_ope.theory.variance.decomposition import DRVariance, compute_trajectory_is_variance
from sb3_ope.theory.variance.efficiency_table import Efficiency, VarianceRow, check_precision
from sb3_ope.theory.variance.plug_in import bootstrap_intervals, read_logged_behavior
from sb3_ope.theory.variance.visitation import count_logged_visitation

_PLUG_IN = (
    "These are plug-in estimates from the MDP fitted to the dataset. They assume Markov states, and they tend to be "
    "too low where the dataset is sparse."
)
_NO_BEHAVIOR_TABLE = (
    "The dataset has no single behavior policy over these states, so only the bounds that its visit counts give are "
    "shown. For IS, DR and the tree bound, pass the behavior policy, or a ChangingBehavior if it changed."
)


def efficiency(
    source: TabularMDP | Dataset,
    behavior: Any,
    target: Any,
    *,
    baseline: Any = None,
    q_hat: Any = None,
    half_width: float | None = None,
    confidence: float = 0.95,
    deterministic: bool = True,
    n_resamples: int = 30,
    seed: int = 0,
) -> Efficiency:
    """How far IS and DR are from the lower bounds, in an MDP or in the one fitted to a dataset.

    :param source: for a discretizer, a horizon, a gamma or a signal, pass ``TabularMDP.from_dataset(data, ...)``.
    :param behavior: None reads it from the dataset.
    :param baseline: analyzes the paired difference, the target's value minus this policy's.
    :param half_width: adds the episodes needed for a confidence interval of plus or minus this much.
    :param n_resamples: bootstrap replicates for the intervals of plug-in estimates, or 0 for no intervals. Each costs
        as much as the estimates. With 30, the standard error is known to 13%, which the t quantile allows for.
    """
    check_precision(1 if half_width is None else half_width, confidence)
    n_resamples = n_resamples and check_count("n_resamples", n_resamples, 2, 10_000)
    mdp = TabularMDP.from_dataset(source) if isinstance(source, Dataset) else source
    targets = prepare_targets(mdp, target, baseline, deterministic)
    q_hat_sets = [prepare_q_hats(mdp, choice, len(targets)) for choice in (0, q_hat) if choice is not None]
    if behavior is None:
        if mdp.sample is None:
            raise InputError("behavior is None, and only a dataset can supply it. Pass a policy (--behavior).")
        # Logged episodes have a time limit, so under an infinite horizon only their visit counts describe them.
        behavior = None if mdp.is_infinite else read_logged_behavior(mdp)
    mixture = None if behavior is None else prepare_behavior(mdp, behavior)
    value, rows, terms, messages = _compute_rows(mdp, mixture, targets, q_hat_sets)
    intervals = {}
    if mdp.sample and n_resamples:
        limits = bootstrap_intervals(
            mdp,
            targets,
            np.array([row.variance for row in rows]),
            lambda replicate: [row.variance for row in _compute_rows(replicate, mixture, targets, q_hat_sets)[1]],
            resample_count=n_resamples,
            confidence=confidence,
            seed=seed,
        )
        intervals = {row.name: (low, high) for row, (low, high) in zip(rows, limits.tolist(), strict=True)}
    return Efficiency(
        value=value,
        rows=tuple(rows),
        terms=terms,
        horizon=mdp.horizon,
        gamma=mdp.gamma,
        plug_in=mdp.sample is not None,
        intervals=intervals,
        is_difference=baseline is not None,
        half_width=half_width,
        confidence=confidence,
        warnings=support.emit_warnings([_PLUG_IN, *mdp.sample.data.notes, *messages] if mdp.sample else messages),
    )


def _compute_rows(
    mdp: TabularMDP, behavior: BehaviorMixture | None, targets: list[np.ndarray], q_hat_sets: list[list[np.ndarray]]
) -> tuple[float, list[VarianceRow], DRVariance | None, list[str]]:
    """The value, the rows, the terms of the last Q-hat, and the warnings."""
    if behavior is None:
        visitation = count_logged_visitation(mdp, targets)
        value, bounds = compute_markov_bounds(mdp, visitation, targets)
        messages = describe_visitation(visitation, list(bounds)) + support.describe_unobserved_pairs(mdp, targets)
        rows = [VarianceRow(name, "bound", bound) for name, bound in bounds.items()]
        return value, rows, None, [_NO_BEHAVIOR_TABLE, *messages]
    analyses = analyze_tables(mdp, behavior, targets, q_hat_sets)
    last, violation = analyses[-1], support.find_weight_violation(mdp, behavior.tables, targets)
    variances = {"trajectory_is": np.inf if violation else compute_trajectory_is_variance(mdp, behavior, targets)}
    variances |= {name: analysis.dr.total for name, analysis in zip(("step_is", "dr"), analyses, strict=False)}
    rows = [
        *(VarianceRow(name, "estimator", variance) for name, variance in variances.items()),
        VarianceRow("dr_floor", "floor", last.dr.intrinsic)
        if last.tree is None
        else VarianceRow("tree", "bound", last.tree),
        VarianceRow("dag", "bound", last.dag),
        VarianceRow("stationary", "bound", last.stationary),
    ]
    return last.value, rows, last.dr, list(last.warnings)
