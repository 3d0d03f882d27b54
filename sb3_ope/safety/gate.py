"""``safety_check`` and ``safety_check_all``."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.common.parallel import count_workers, map_parallel
from sb3_ope.evaluation.config import EvaluationConfig
from sb3_ope.evaluation.evaluator import DataSource, Evaluator
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.safety.config import SafetyCheckConfig, SafetyCheckOptions, parse_options
from sb3_ope.safety.context import CheckContext
from sb3_ope.safety.criteria import Criterion, build_criteria
from sb3_ope.safety.dataset_checks import EpisodeSubset, check_signal_range
from sb3_ope.safety.decision import compute_verdict
from sb3_ope.safety.episode_keys import find_shared_episodes
from sb3_ope.safety.improvement.result import list_used_episodes
from sb3_ope.safety.verdict import Verdict


def safety_check(policy: Any, data: DataSource, **options: Unpack[SafetyCheckOptions]) -> Verdict:
    """Decide from a dataset whether a policy exceeds a threshold or a baseline, and satisfies its constraints.

    By default a pass is wrong with probability at most ``delta``, however often the check is repeated as the dataset
    grows.

    :param policy: as for ``evaluate``.
    :param options: one of ``threshold``, ``baseline``, ``baseline_data`` and ``max_risk``; ``return_range``; and the
        other fields of :class:`~sb3_ope.safety.config.SafetyCheckConfig`. The rest are as for ``evaluate``.
    """
    is_directory = isinstance(policy, str | os.PathLike) and Path(policy).expanduser().is_dir()
    if is_directory or isinstance(policy, list | tuple | Mapping):
        raise InputError("safety_check takes one policy. Give several to safety_check_all, where they share delta.")
    return safety_check_all([policy], data, **options)[0]


def safety_check_all(policies: Any, data: DataSource, **options: Unpack[SafetyCheckOptions]) -> list[Verdict]:
    """Check several candidates. The probability that any of them passes wrongly is at most ``delta``.

    :param policies: as for ``compare``.
    :param options: as for :func:`safety_check`.
    """
    config, evaluation_config = parse_options(options)
    evaluator, context = prepare_check(data, config, evaluation_config)
    evaluations = evaluator.prepare_policies(policies)
    context = replace(context, config=replace(config, n_candidates=max(config.n_candidates, len(evaluations))))
    return compute_verdicts(evaluations, context)


def prepare_check(
    data: DataSource, config: SafetyCheckConfig, evaluation_config: EvaluationConfig
) -> tuple[Evaluator, CheckContext]:
    """Load and validate the datasets and the baseline."""
    evaluator, criteria = Evaluator(data, evaluation_config), build_criteria(config, evaluation_config)
    baseline_episodes = None
    if config.baseline_data is not None:
        baseline_episodes, horizon = prepare_baseline_episodes(
            config.baseline_data, evaluation_config, criteria[0], evaluator.objective.horizon
        )
        if horizon != evaluator.objective.horizon:
            evaluator = Evaluator(evaluator.data, replace(evaluation_config, horizon=horizon))
    for criterion in criteria:
        check_signal_range(evaluator.data, criterion, evaluator.objective.horizon)
    is_policy = config.baseline is not None and not config.has_logged_baseline
    baseline = evaluator.prepare_baseline(config.baseline) if is_policy else None
    episodes = EpisodeSubset.from_independent_episodes(evaluator.data, evaluator.objective)
    return evaluator, CheckContext(config, criteria, episodes, baseline, baseline_episodes)


def prepare_baseline_episodes(
    baseline_data: DataSource, evaluation_config: EvaluationConfig, goal: Criterion, horizon: int | None
) -> tuple[EpisodeSubset, int | None]:
    """The usable episodes of ``baseline_data``, and the horizon of both samples. ``horizon`` is the policy's."""
    evaluator = Evaluator(baseline_data, evaluation_config)
    baseline_horizon = evaluator.objective.horizon
    if horizon and baseline_horizon and horizon != baseline_horizon:
        raise InputError(
            f"The policy's episodes have the time limit {horizon} and baseline_data has {baseline_horizon}, so their "
            f"returns are not comparable. Pass horizon={min(horizon, baseline_horizon)}."
        )
    horizon = horizon or baseline_horizon
    check_signal_range(evaluator.data, goal, horizon)
    return EpisodeSubset.from_independent_episodes(evaluator.data, evaluator.objective), horizon


def compute_verdicts(evaluations: Sequence[PolicyEvaluation], context: CheckContext) -> list[Verdict]:
    """One for each evaluation, on the episodes of ``context`` that no ``Improvement`` among them was trained on."""
    policies = [item.policy for item in (*evaluations, context.baseline) if item]
    episodes, config = context.episodes, context.config
    for used in list_used_episodes(policies):
        if (is_training := find_shared_episodes(used.training_keys, episodes.source)[episodes.indices]).all():
            raise InputError("improve trained this policy on every episode of the dataset. Check it on new episodes.")
        if is_training.any():
            cause = f"improve trained the policy on {is_training.sum():,} of these episodes, which are not used."
            episodes = episodes.select(~is_training, cause)
        if used.candidate_count > config.n_candidates and find_shared_episodes(used.test_keys, episodes.source).any():
            config = replace(config, n_candidates=used.candidate_count)

    def bind_episodes(evaluation: PolicyEvaluation) -> PolicyEvaluation:
        return evaluation if evaluation.data is episodes.data else evaluation.with_data(episodes.data)

    baseline = context.baseline and bind_episodes(context.baseline)
    context = replace(context, config=config, episodes=episodes, baseline=baseline)
    evaluations = list(map(bind_episodes, evaluations))
    worker_count = min(count_workers(evaluations[0].config.n_jobs), len(evaluations))
    jobs = [[evaluations[index] for index in part] for part in np.array_split(range(len(evaluations)), worker_count)]
    return [verdict for part in map_parallel(partial(_run_job, context), jobs, worker_count) for verdict in part]


def _run_job(context: CheckContext, evaluations: list[PolicyEvaluation]) -> list[Verdict]:
    return [compute_verdict(evaluation, context) for evaluation in evaluations]
