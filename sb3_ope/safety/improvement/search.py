"""Safe policy improvement (Jiang and Li 2016): train on one part of a dataset, and test mixtures on the other."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import argsort_chronologically
from sb3_ope.data.dataset import Dataset
from sb3_ope.evaluation.evaluator import DataSource
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.models.splitting import flag_ended_segments
from sb3_ope.policies.mixture import MixturePolicy
from sb3_ope.policies.protocol import Policy, StatefulPolicy
from sb3_ope.safety.config import MethodOptions, parse_options
from sb3_ope.safety.criteria import Criterion
from sb3_ope.safety.episode_keys import get_episode_keys
from sb3_ope.safety.gate import compute_verdicts, prepare_check
from sb3_ope.safety.improvement.optimum import compute_tabular_optimum
from sb3_ope.safety.improvement.result import Improvement
from sb3_ope.safety.improvement.storage import UsedEpisodes
from sb3_ope.safety.verdict import STATUSES, Verdict

_DEFAULT_TRAIN_SHARE = 0.5  # as on Jiang and Li's poster


def improve(
    candidates: Any,
    data: DataSource,
    *,
    baseline: Any,
    mix: Sequence[float] = (0.0, 0.25, 0.5, 0.75),
    train_share: float | None = None,
    **options: Unpack[MethodOptions],
) -> Improvement:
    """Recommend the mixture of a candidate and the baseline with the highest lower bound, or keep the baseline.

    All mixtures share ``delta``: by default, it bounds the probability of recommending one that is no better, or that
    violates a constraint.

    :param candidates: policies, as for ``compare``, that were not trained on this dataset; or a function that trains
        one or several on a Dataset, which receives the first part; or None for that part's tabular optimum.
    :param baseline: the deployed policy.
    :param mix: the baseline's shares in the mixtures.
    :param train_share: the share of the episodes, oldest first, that goes to training; 0.5 by default.
    :param options: as for ``safety_check``. A ``threshold`` or ``max_risk`` replaces the comparison with the baseline.
    """
    if baseline is None or (isinstance(baseline, str) and baseline == "logged") or "baseline_data" in options:
        raise InputError("improve mixes candidates with the baseline, and may keep it. Pass the policy itself.")
    if np.ndim(mix) != 1 or not len(mix) or not all(0 <= share < 1 for share in mix):
        raise InputError(f"mix is {mix!r}. Give the baseline's shares, each at least 0 and below 1, such as (0, 0.5).")
    is_trained = candidates is None or (
        callable(candidates) and not isinstance(candidates, Policy) and not hasattr(candidates, "predict")
    )
    if train_share is not None and not is_trained:
        raise InputError(f"train_share={train_share} has no effect on policies that are already trained. Omit it.")
    has_own_goal = options.get("threshold") is not None or options.get("max_risk") is not None
    config, evaluation_config = parse_options(options if has_own_goal else {**options, "baseline": baseline})
    evaluator, context = prepare_check(data, config, evaluation_config)
    deployed = (context.baseline or evaluator.prepare_baseline(baseline)).policy
    episodes, training_keys = context.episodes, get_episode_keys(evaluator.data)[:0]
    if is_trained:
        training, test = split_episodes(episodes.data, _DEFAULT_TRAIN_SHARE if train_share is None else train_share)
        training_data, episodes = episodes.data.take(training), episodes.select(test)
        training_keys = get_episode_keys(training_data)
        if candidates is None:
            candidates = {"optimum": compute_tabular_optimum(training_data, evaluator.objective, deployed)}
        else:
            candidates = candidates(training_data)

    evaluations = evaluator.prepare_policies(candidates)
    if any(policy.metadata.required_inputs for policy in (deployed, *(item.policy for item in evaluations))):
        raise InputError("improve cannot mix recurrent or masked policies. Check them with safety_check_all.")
    mixtures = [_mix_with_baseline(evaluation, deployed, share) for evaluation in evaluations for share in mix]
    config = replace(config, n_candidates=config.n_candidates * len(mixtures))
    context = replace(context, config=config, episodes=episodes)
    verdicts = compute_verdicts(mixtures, replace(context, config=replace(config, advise=False)))
    best = max(range(len(mixtures)), key=lambda index: _get_sort_key(verdicts[index], context.criteria[0]))
    spaces = evaluator.data.observation_space, evaluator.data.action_space
    if verdicts[best]:
        used = UsedEpisodes(training_keys, get_episode_keys(episodes.data), config.n_candidates)
        share = float(mix[best % len(mix)])
        return Improvement(
            mixtures[best].policy, verdicts[best], share, tuple(verdicts), *spaces, used_episodes=(used,)
        )
    if config.advise and verdicts[best].status == "inconclusive":
        (verdicts[best],) = compute_verdicts([mixtures[best]], context)
    return Improvement(deployed, None, 1.0, tuple(verdicts), *spaces)


def split_episodes(data: Dataset, train_share: float) -> tuple[np.ndarray, np.ndarray]:
    """The segment indices of a training part and a later test part, of which the training part has no information.

    Each cluster goes whole to the part in which it begins. Without clusters, or if the behavior policy was learning,
    the training part keeps only the episodes that had ended before the first test episode began.
    """
    order = argsort_chronologically(data.segments)
    segments, positions = data.segments[order], np.arange(len(order))
    if data.cluster_ids is not None:
        _, first_positions, labels = np.unique(data.cluster_ids[order], return_index=True, return_inverse=True)
        positions = first_positions[labels]
    split = round(train_share * len(order)) if 0 < train_share < 1 else 0
    if 0 < split < len(order):
        is_training = positions < np.sort(positions)[split]
        test, first = order[~is_training], segments[~is_training][0]
        if data.cluster_ids is None or segments["learning"].any():
            is_training &= flag_ended_segments(segments, first)
        if is_training.any():
            return order[is_training], test
    raise InputError(
        f"train_share={train_share} leaves one part of these {len(order):,} episodes empty. "
        "Pass a share between 0 and 1, or record more episodes."
    )


def _mix_with_baseline(evaluation: PolicyEvaluation, baseline: StatefulPolicy, share: float) -> PolicyEvaluation:
    if not share:
        return evaluation
    name = f"{evaluation.name} + {share:.0%} baseline"
    return replace(evaluation, name=name, policy=MixturePolicy(evaluation.policy, baseline, share))


def _get_sort_key(verdict: Verdict, goal: Criterion) -> tuple[int, float]:
    result = verdict.criteria[0]
    return STATUSES.index(verdict.status), -result.upper_bound if goal.is_upper_limit else result.lower_bound
