"""Select the statistics that a dataset supports for one criterion, and bound them."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sb3_ope.assumptions import Violation, ViolationKind
from sb3_ope.common.errors import NotApplicableError
from sb3_ope.data.dataset import Dataset
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.policies.fingerprint import find_own_episodes
from sb3_ope.safety.config import SafetyCheckConfig
from sb3_ope.safety.context import Bounds, CheckContext
from sb3_ope.safety.criteria import Criterion, Interval
from sb3_ope.safety.episode_keys import find_shared_episodes, get_episode_keys
from sb3_ope.safety.finite_sample.sample import EpisodeSample, select_sample
from sb3_ope.safety.finite_sample.statistics import (
    BoundStatistic,
    OneSampleStatistic,
    OnPolicyStatistic,
    TwoSampleStatistic,
)
from sb3_ope.safety.finite_sample.weighted_returns import build_logged_returns, compute_weighted_returns
from sb3_ope.safety.finite_sample.weighted_statistic import WeightedStatistic


class _Test(NamedTuple):
    """One way to bound a criterion. ``is_declared`` if it relies on the user's word for which policy acted."""

    value: OneSampleStatistic
    lead: BoundStatistic | None
    notes: list[str]
    is_declared: bool = False


def compute_finite_sample_bounds(
    evaluation: PolicyEvaluation, criterion: Criterion, context: CheckContext, violations: list[Violation]
) -> Bounds:
    """If the dataset has both the policy's own episodes and others with weights, each test gets half of delta."""
    config, tests = context.config, _select_tests(evaluation, criterion, context, violations)
    if criterion.has_baseline and context.baseline_episodes is not None:
        baseline_sample = select_baseline_sample(context.baseline_episodes.data, evaluation.objective.horizon, config)
        tests = [_add_baseline_sample(test, evaluation.data, baseline_sample, criterion) for test in tests]
    lower_delta, upper_delta = context.get_deltas(criterion)

    def intersect_bounds(statistics: list[BoundStatistic]) -> Interval:
        deltas = lower_delta / len(tests), upper_delta / len(tests)
        intervals = [statistic.compute_interval(criterion, deltas, config) for statistic in statistics]
        return max(low for low, _ in intervals), min(high for _, high in intervals)

    notes = [note for test in tests for note in test.notes]
    if config.method != "betting":
        notes.append("This bound holds for a single check, at a number of episodes that was fixed in advance.")
    elif evaluation.config.q_hat is not None:
        notes.append("q_hat may be wrong, but it must not have been fitted to these episodes.")
    leads = [test.lead for test in tests if test.lead]
    return Bounds(
        intersect_bounds([test.value for test in tests]),
        intersect_bounds(leads) if leads else None,
        "approximate" if any(test.is_declared for test in tests) else "guaranteed",
        max(len(test.value.scores) for test in tests),
        tuple(notes),
        tests[0].lead or tests[0].value,
    )


def select_baseline_sample(data: Dataset, horizon: int | None, config: SafetyCheckConfig) -> EpisodeSample:
    """All episodes of ``baseline_data``."""
    if data.segments["learning"].any():
        raise NotApplicableError(
            "baseline_data was recorded during training, so no single policy has its mean return. Pass episodes of "
            "the deployed policy, as from collect."
        )
    return select_sample([], data, horizon, config, np.ones(len(data.segments), bool))


def build_on_policy_statistic(sample: EpisodeSample, criterion: Criterion) -> OnPolicyStatistic:
    outcomes = criterion.compute_scaled_outcomes(criterion.compute_sums(sample.data))
    outcomes = np.where(sample.is_complete, outcomes, np.nan)
    return OnPolicyStatistic(outcomes, sample.stream_ids, sample.exponents, sample.cluster_ids)


def are_samples_independent(first: Dataset, second: Dataset) -> bool:
    """Whether two datasets share no episode, cluster or reset seed."""
    shares_label = any(
        (np.intersect1d(first.segments[column], second.segments[column]) >= 0).any()
        for column in ("reset_seed", "cluster")
    )
    return not shares_label and not find_shared_episodes(get_episode_keys(second), first).any()


def _select_tests(
    evaluation: PolicyEvaluation, criterion: Criterion, context: CheckContext, violations: list[Violation]
) -> list[_Test]:
    if context.trial_statistics is not None:
        if evaluation.data.provenance.dropped_nonfinite_episodes:
            raise NotApplicableError("The env returned NaN or infinity, so an episode's return is unknown.")
        statistic = context.trial_statistics[criterion]
        incomplete_count = int(np.isnan(statistic.outcomes).sum())
        note = f"{incomplete_count:,} episodes stop before the horizon. Each counts as the worst case."
        return [_Test(statistic, None, [note] if incomplete_count else [])]
    own_tests = []
    with suppress(NotApplicableError):
        own_tests = _build_own_tests(evaluation, criterion, context)
    own_count = sum(len(test.value.scores) for test in own_tests)
    if own_count == evaluation.data.segments["has_start"].sum() and own_tests and not own_tests[0].is_declared:
        return own_tests
    try:
        weighted_test = _build_weighted_test(evaluation, criterion, context)
        for violation in violations:
            if violation.kind is ViolationKind.WRONG_PROBABILITIES:
                raise NotApplicableError(violation.message)
    except NotApplicableError:
        if own_tests:
            return own_tests
        raise
    return [*(test for test in own_tests if not test.is_declared), weighted_test]


def _build_own_tests(evaluation: PolicyEvaluation, criterion: Criterion, context: CheckContext) -> list[_Test]:
    """The test on the policy's own episodes, and on the baseline's; none if the dataset lacks either."""
    if criterion.has_baseline and context.config.has_logged_baseline:
        return []
    data = evaluation.data
    policies = [evaluation.policy, *([context.baseline.policy] if criterion.has_baseline and context.baseline else [])]
    masks = [find_own_episodes(policy, data) for policy in policies]
    if not all(mask.any() for mask in masks):
        return []
    samples = [select_sample(policies, data, evaluation.objective.horizon, context.config, mask) for mask in masks]
    notes = [f"The policy itself acted in {len(samples[0].indices):,} episodes, which have the weight 1."]
    if is_declared := data.provenance.declared_policy:
        notes.append("No recorder observed which policy acted. It was declared, so the evidence is approximate.")
    test = _Test(build_on_policy_statistic(samples[0], criterion), None, notes + samples[0].list_notes(), is_declared)
    return [_add_baseline_sample(test, samples[0].data, samples[1], criterion) if len(samples) > 1 else test]


def _add_baseline_sample(test: _Test, data: Dataset, baseline_sample: EpisodeSample, criterion: Criterion) -> _Test:
    is_independent = are_samples_independent(data, baseline_sample.data)
    notes = [f"The baseline's mean is from {len(baseline_sample.indices):,} episodes."]
    if not baseline_sample.data.segments["policy_fingerprint"].all():
        notes.append("The baseline is whatever acted in those episodes, including any exploration.")
    notes += [f"Baseline: {note}" for note in baseline_sample.list_notes()[1:]]
    if not is_independent:
        notes.append(
            "The policy's and the baseline's episodes share a seed, a cluster or an episode, so each side is bounded "
            "with half of delta. Independent samples need fewer episodes."
        )
    baseline = build_on_policy_statistic(baseline_sample, criterion).build_complement()
    return test._replace(lead=TwoSampleStatistic(test.value, baseline, is_independent), notes=test.notes + notes)


def _build_weighted_test(evaluation: PolicyEvaluation, criterion: Criterion, context: CheckContext) -> _Test:
    config, cache = context.config, context.cache
    baseline = context.baseline if criterion.has_baseline else None
    policies = [item.policy for item in (evaluation, baseline) if item]
    sample = select_sample(policies, evaluation.data, evaluation.objective.horizon, config)
    # A cluster's Q-hat would depend on other clusters that overlap it in time.
    use_control = config.method == "betting" and sample.cluster_ids is None
    compute_term = partial(
        compute_weighted_returns, criterion=criterion, sample=sample, cache=cache, use_control=use_control
    )
    term = compute_term(evaluation)
    value, lead = WeightedStatistic(sample, (term,)), None
    if baseline:
        baseline_term = cache.get_or_compute("baseline", sample.cache_key, partial(compute_term, baseline))
        lead = replace(value, terms=(term, baseline_term.build_complement()))
    elif criterion.has_baseline and config.has_logged_baseline:
        lead = replace(value, terms=(term, build_logged_returns(term, sample).build_complement()))
    return _Test(value, lead, sample.list_notes())
