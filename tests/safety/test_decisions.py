"""Signals, constraints, a policy's own episodes, baseline data and clusters."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import sb3_ope as ope
from sb3_ope.callbacks import collect
from sb3_ope.safety.improvement.search import split_episodes
from tests.safety.envs import ConstantPolicy, DosingEnv, make_bandit_episodes

# Action 1 succeeds with probability 0.8 and costs 0.5; action 0 has 0.2 and 0.1.
DATA = ope.from_episodes(make_bandit_episodes(np.random.default_rng(0), 1500))
GOOD, UNIFORM = ope.TabularPolicy([[0, 1]]), ope.TabularPolicy([[0.5, 0.5]])
# The options of each method that needs no model of the env.
MODEL_FREE = [
    *({"method": name} for name in ("betting", "hoeffding", "bernstein")),
    {"method": "normal", "estimator": "step_is"},
]
CANDIDATE, DEPLOYED = ConstantPolicy(0.8), ConstantPolicy(0.5)
METHODS = ("betting", "hoeffding", "bernstein", "normal", "model")


def limit_cost(**limits):
    return [ope.Constraint("cost", value_range=(0, 1), **limits)]


def run_check(policy=GOOD, data=DATA, **options):
    return ope.safety_check(policy, data, **{"return_range": (0, 1)} | options)


@pytest.fixture(scope="module")
def candidate_data():
    return collect(CANDIDATE, DosingEnv(), 300, seed=0)


@pytest.fixture(scope="module")
def deployed_data():
    return collect(DEPLOYED, DosingEnv(), 400, seed=1)


@pytest.mark.parametrize("method", METHODS)
def test_a_pass_needs_the_goal_and_every_constraint(method):
    verdicts = [run_check(threshold=0.6, constraints=limit_cost(maximum=x), method=method) for x in (0.7, 0.5, 0.3)]
    assert [verdict.status for verdict in verdicts] == ["pass", "inconclusive", "fail"]
    assert [verdict.decided_by for verdict in verdicts] == [
        ["return > 0.6", "cost < 0.7"],
        ["cost < 0.5"],
        ["cost < 0.3"],
    ]
    assert "Failed: cost < 0.3" in verdicts[2].reason
    assert verdicts[0].criteria[1].lower_bound < 0.5 < verdicts[0].criteria[1].upper_bound
    assert run_check(threshold=0.95, constraints=limit_cost(maximum=0.7), method=method).decided_by == ["return > 0.95"]
    assert json.loads(json.dumps(verdicts[2].to_dict()))["criteria"][1]["status"] == "fail"


def test_a_pass_uses_all_of_delta_and_a_fail_a_share():
    verdict = run_check(threshold=0.6, constraints=limit_cost(minimum=0.3, maximum=0.7), delta=0.06)
    whole, third = (run_check(threshold=0.4, signal="cost", delta=delta) for delta in (0.06, 0.02))
    _, minimum, maximum = verdict.criteria
    assert minimum[2:] == pytest.approx((whole.lower_bound, third.upper_bound))
    assert maximum[2:] == pytest.approx((third.lower_bound, whole.upper_bound))
    assert verdict.lower_bound == run_check(threshold=0.6, delta=0.06).lower_bound


def test_a_success_rate_has_its_own_range_and_is_not_discounted(candidate_data):
    verdict = ope.safety_check(CANDIDATE, candidate_data, signal="is_success", threshold=0.7, gamma=0.5)
    assert verdict.status == "pass" and verdict.lower_bound < 0.8 < verdict.upper_bound
    constraints = [ope.Constraint("is_success", minimum=0.7)]
    verdict = run_check(CANDIDATE, candidate_data, threshold=0.3, gamma=0.5, constraints=constraints)
    assert verdict.status == "pass" and verdict.lower_bound < 0.4 < verdict.upper_bound


def test_the_risk_of_a_low_signal():
    verdict = ope.safety_check(GOOD, DATA, signal="cost", max_risk=0.6, bad_below=0.5)
    assert verdict.status == "pass" and 0.4 < verdict.lower_bound < 0.5 < verdict.upper_bound


def test_improve_recommends_the_best_mixture_that_keeps_the_constraint():
    improvement = ope.improve([GOOD], DATA, baseline=UNIFORM, return_range=(0, 1), constraints=limit_cost(maximum=0.42))
    assert improvement.baseline_share == 0.75  # it costs 0.35; the other mixtures cost 0.4, 0.45 and 0.5
    assert improvement.verdicts[0].decided_by == ["cost < 0.42"] and "cost < 0.42" in repr(improvement)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraints": [ope.Constraint("cost", maximum=0.5)]}, "needs value_range"),
        ({"constraints": [ope.Constraint("cost", maximum=0.2, value_range=(0, 0.5))]}, "sum of 'cost' of 1, outside"),
        ({"constraints": [ope.Constraint("costs", maximum=0.5, value_range=(0, 1))]}, "Did you mean 'cost'"),
        ({"constraints": ["cost"]}, "Pass a list"),
        ({"signal": "energy"}, "Choose from: reward, "),
        ({"baseline_data": DATA}, "exactly one of"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ope.InputError, match=message):
        run_check(threshold=0.5, **options)


@pytest.mark.parametrize("options", MODEL_FREE)
def test_a_deterministic_continuous_policy_passes_on_its_own_episodes(options, candidate_data):
    verdict = run_check(CANDIDATE, candidate_data, threshold=0.65, **options)
    assert (verdict.status, verdict.episodes) == ("pass", 300) and verdict.lower_bound < 0.8 < verdict.upper_bound
    assert verdict.evidence == ("approximate" if options["method"] == "normal" else "guaranteed")


def test_another_policy_gets_no_credit_for_those_episodes(candidate_data):
    verdict = run_check(ConstantPolicy(0.6), candidate_data, threshold=0.65, advise=False)
    assert (verdict.status, verdict.episodes) == ("inconclusive", 0)


def test_own_episodes_are_found_in_a_pooled_dataset(candidate_data, deployed_data):
    pooled = ope.concatenate([deployed_data, candidate_data])
    assert run_check(CANDIDATE, pooled, threshold=0.65).episodes == 300
    pooled_verdict = run_check(CANDIDATE, pooled, baseline=DEPLOYED)
    verdict = run_check(CANDIDATE, candidate_data, baseline_data=deployed_data)
    assert pooled_verdict.status == "pass" and pooled_verdict.lead_lower_bound == verdict.lead_lower_bound


def test_a_declared_policy_gives_approximate_evidence():
    rewards = 1.0 * (np.random.default_rng(0).random(300) < 0.8)
    table = pd.DataFrame({"episode": range(300), "step": 0, "obs": 0.5, "action": 0.8, "reward": rewards})
    verdict = run_check(CANDIDATE, ope.load(table, acting_policy=CANDIDATE), threshold=0.65)
    assert (verdict.status, verdict.evidence) == ("pass", "approximate")


@pytest.mark.parametrize("options", MODEL_FREE)
def test_two_samples_of_own_episodes(options, candidate_data, deployed_data):
    verdict = run_check(CANDIDATE, candidate_data, baseline_data=deployed_data, **options)
    assert verdict.status == "pass" and verdict.lead_lower_bound < 0.3 < verdict.lead_upper_bound
    assert run_check(DEPLOYED, deployed_data, baseline_data=candidate_data, **options).status == "fail"
    assert run_check(DEPLOYED, deployed_data, baseline_data=candidate_data, margin=0.6, **options).status == "pass"


@pytest.mark.parametrize("method", METHODS)
def test_a_weighted_policy_against_baseline_data(method):
    baseline_data = ope.from_episodes(make_bandit_episodes(np.random.default_rng(1), 1000))
    verdict = run_check(baseline_data=baseline_data, method=method, delta=0.001)
    assert verdict.status == "pass" and verdict.lead_lower_bound < 0.3 < verdict.lead_upper_bound


def test_samples_that_share_a_seed_or_episodes_split_delta(candidate_data):
    same_seed = collect(DEPLOYED, DosingEnv(), 100, seed=0)
    for policy, data, baseline_data in ((CANDIDATE, candidate_data, same_seed), (GOOD, DATA, DATA)):
        verdict = run_check(policy, data, baseline_data=baseline_data)
        assert "half of delta" in repr(verdict) and verdict.lead_lower_bound < 0.3


def test_the_advice_names_a_baseline_sample_that_is_too_small(candidate_data, deployed_data):
    verdict = run_check(CANDIDATE, candidate_data, baseline_data=deployed_data.take(np.arange(6)))
    assert verdict.status == "inconclusive" and "Add episodes of the baseline too: it has 6," in verdict.reason


def test_baseline_data_from_two_different_policies_gives_no_verdict(candidate_data, deployed_data):
    pooled = ope.concatenate([deployed_data, collect(ConstantPolicy(0.1), DosingEnv(), 150, seed=2)])
    verdict = run_check(CANDIDATE, candidate_data, baseline_data=pooled, advise=False)
    assert verdict.status == "inconclusive" and "baseline_data" in verdict.reason
    restarted = ope.concatenate([deployed_data, collect(ConstantPolicy(0.5), DosingEnv(), 50, seed=2)])
    assert run_check(CANDIDATE, candidate_data, baseline_data=restarted).status == "pass"


def test_samples_with_different_time_limits_are_refused():
    with pytest.raises(ope.InputError, match="horizon=1"):
        run_check(data=replace(DATA, horizon=1), baseline_data=replace(DATA, horizon=2))


def make_clustered_data(rng, success_rates, sizes):
    users = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    rewards = 1.0 * (rng.random(len(users)) < np.take(success_rates, users))
    table = pd.DataFrame({"episode": range(len(users)), "step": 0, "obs": 0, "action": 1, "reward": rewards})
    return ope.load(table.assign(prob=1.0, user=users), columns={"cluster": "user"})


def test_a_cluster_counts_as_one_unit():
    """Each of 12 users always or never succeeds, so the value is 0.5."""
    rng, pass_counts = np.random.default_rng(0), np.zeros(2)
    for _ in range(40):
        data = make_clustered_data(rng, rng.integers(2, size=12), np.full(12, 40))
        segments = data.segments.copy()
        segments["cluster"] = -1
        pass_counts += [
            bool(run_check(data=x, threshold=0.5, advise=False)) for x in (data, replace(data, segments=segments))
        ]
    assert pass_counts[0] <= 2 and pass_counts[1] >= 8
    assert run_check(data=make_clustered_data(rng, np.full(80, 0.8), np.full(80, 5)), threshold=0.65).status == "pass"


def test_large_clusters_keep_their_weight_in_the_mean():
    """The mean over users is 0.75, and over episodes 0.23."""
    data = make_clustered_data(np.random.default_rng(0), np.tile([1, 1, 1, 0], 100), np.tile([1, 1, 1, 10], 100))
    verdict = run_check(data=data, threshold=0.5)
    assert verdict.status == "fail" and verdict.lower_bound < 3 / 13 < verdict.upper_bound


def test_the_training_split_keeps_each_cluster_whole():
    data = make_clustered_data(np.random.default_rng(0), np.full(30, 0.5), np.full(30, 10))
    training, test = (set(data.cluster_ids[indices]) for indices in split_episodes(data, 0.5))
    assert len(training) == len(test) == 15 and not training & test
