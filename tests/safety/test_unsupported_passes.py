"""Datasets and options that must not give a pass."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import sb3_ope as ope
from tests.safety.envs import make_bandit_episodes

TARGET = ope.TabularPolicy([[0, 1.0]] * 6)
METHODS = ("betting", "hoeffding", "bernstein", "normal", "model")


def make_table(success_rates, seed=0):
    """One decision per row. Action 1 succeeds at the row's rate, and action 0 at 0.6."""
    rng, count = np.random.default_rng(seed), len(success_rates)
    actions = rng.integers(2, size=count)
    rewards = 1.0 * (rng.random(count) < np.where(actions, success_rates, 0.6))
    return pd.DataFrame(
        {"episode": range(count), "step": 0, "obs": 0, "action": actions, "reward": rewards, "prob": 0.5}
    )


def run_check(data, **options):
    return ope.safety_check(TARGET, data, **{"threshold": 0.6, "return_range": (0, 1)} | options)


def make_partial_dataset(finished_rewards, unfinished_rewards):
    def make_episode(rewards, is_finished):
        steps = {"observations": [0] * (len(rewards) + 1), "actions": [1] * len(rewards), "probs": [1] * len(rewards)}
        return steps | {"rewards": rewards, "terminated": is_finished, "truncated": False}

    return ope.from_episodes(
        [make_episode(finished_rewards, True)] * 100 + [make_episode(unfinished_rewards, False)], horizon=4
    )


@pytest.mark.parametrize("method", ["betting", "normal", "model"])
@pytest.mark.parametrize(
    ("finished", "unfinished"),
    [([1], [-100]), ([1], [-2]), ([1], [1, 0.5]), ([-3, 4], [-5]), ([-3, 2, 2], [-1, -1, -1])],
)
def test_an_unfinished_episode_that_cannot_end_in_the_range_is_refused(finished, unfinished, method):
    with pytest.raises(ope.InputError, match=r"unfinished episode already has .* return_range"):
        run_check(make_partial_dataset(finished, unfinished), method=method)


@pytest.mark.parametrize(
    ("finished", "unfinished", "return_range"),
    [([-3, 4], [-3], (0, 1)), ([5, -4], [5], (0, 1)), ([7, 7, 7], [7], (20, 21)), ([-1, -1, -1], [-1], (-4, -3))],
)
def test_a_partial_sum_may_leave_the_range_and_return(finished, unfinished, return_range):
    data = make_partial_dataset(finished, unfinished)
    assert run_check(data, threshold=np.mean(return_range), return_range=return_range).status == "pass"


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"confidence": 0.999}, "Pass delta"),
        ({"interval": "bootstrap", "method": "normal"}, "Pass method="),
        ({"folds": 5}, "method='normal'"),
        ({"q_hat": np.zeros((6, 2)), "method": "hoeffding"}, "method='betting'"),
        ({"q_hat": np.zeros((6, 2)), "threshold": None, "max_risk": 0.1, "bad_below": 1}, "no effect with max_risk"),
        ({"use_training_episodes": True, "method": "model"}, "method='normal'"),
        ({"independent": True, "method": "normal"}, "method='betting'"),
        ({"coupled_envs": 4, "method": "bernstein"}, "method='betting'"),
        ({"clip": 2}, "method='hoeffding'"),
        ({"max_backups": 5, "advise": False}, "method='model'"),
        ({"standard_errors": 2, "delta": 0.01, "method": "normal"}, "replaces delta"),
    ],
)
def test_an_option_without_effect_is_an_error(options, remedy):
    with pytest.raises(ope.InputError, match=remedy):
        run_check(ope.load(make_table(np.full(20, 0.5))), **options)


@pytest.mark.parametrize("noise", [0, 8e-4])
def test_a_normal_bound_allows_for_an_outcome_that_40_episodes_lack(noise):
    rewards = 1 - noise * np.random.default_rng(0).random(40)
    data = ope.load(make_table(np.ones(40)).assign(action=1, prob=1.0, reward=rewards))
    verdict = run_check(data, threshold=0.99, method="normal")
    assert verdict.status == "inconclusive" and verdict.lower_bound == pytest.approx(0.05 ** (1 / 40), abs=0.005)
    assert run_check(data, threshold=0.9, method="normal").status == "pass"
    verdict = run_check(data, threshold=0.99, method="normal", return_range=None)
    assert verdict.status == "inconclusive" and "Pass return_range" in verdict.reason


@pytest.mark.parametrize("method", ["betting", "normal", "model"])
@pytest.mark.parametrize("horizon_owner", ["load", "check"])
def test_short_episodes_without_ending_flags_are_ambiguous(horizon_owner, method):
    """Each step costs 0.5 on average, so five steps return -2.5, and the incomplete episodes return more."""
    rng = np.random.default_rng(0)
    lengths = np.where(rng.random(600) < 0.5, 5, rng.integers(1, 5, 600))
    steps = np.concatenate([np.arange(length) for length in lengths])
    table = pd.DataFrame({"episode": np.repeat(np.arange(600), lengths), "step": steps, "obs": steps, "action": 1})
    table = table.assign(reward=-1.0 * rng.integers(2, size=len(table)), prob=1.0)
    load_options, options = ({"horizon": 5}, {}) if horizon_owner == "load" else ({}, {"horizon": 5})
    options |= {"threshold": -2.4, "return_range": (-5, 0), "method": method}
    verdict = run_check(ope.load(table, **load_options), **options)
    assert verdict.status == "inconclusive" and 'ending="terminated"' in verdict.reason and verdict.estimate is None
    assert run_check(ope.load(table, ending="terminated", **load_options), **options).status == "pass"


def test_a_continuous_stream_is_never_guaranteed():
    table, columns = make_table(np.full(1000, 0.9)).drop(columns=["episode", "step"]), {"episode": None, "step": None}
    assert run_check(ope.load(table, columns=columns, episode_length=1)).evidence == "approximate"
    assert run_check(ope.load(table, columns=columns, episode_length=1, real_resets=True)).evidence == "guaranteed"


@pytest.mark.parametrize("method", METHODS)
def test_copies_of_a_dataset_add_no_evidence(method):
    episodes = make_bandit_episodes(np.random.default_rng(0), 200)
    data = ope.from_episodes(episodes)
    single, pooled = (run_check(x, threshold=0.75, method=method) for x in (data, ope.concatenate([data] * 5)))
    assert pooled.episodes == 200 and pooled.lower_bound == single.lower_bound
    copies = run_check(ope.from_episodes(episodes * 5), threshold=0.5, method=method)
    assert copies.status == "inconclusive" and "duplicate" in copies.reason


def test_a_constant_reset_seed_gives_no_verdict():
    data = ope.load(make_table(np.ones(200)))
    segments = data.segments.copy()
    segments["reset_seed"] = 42
    verdict = run_check(replace(data, segments=segments))
    assert run_check(data).status == "pass" and verdict.status == "inconclusive" and "seed" in verdict.reason


@pytest.mark.parametrize("method", METHODS)
def test_drift_gives_no_verdict_and_reports_the_recent_part(method):
    verdict = run_check(ope.load(make_table(np.linspace(0.95, 0.45, 5000))), method=method)
    assert (verdict.status, verdict.estimate, verdict.more_episodes) == ("inconclusive", None, None)
    recent_lower_bound = float(verdict.reason.split("most recent episodes")[-1].split(" is from ")[1].split()[0])
    assert 0.3 < recent_lower_bound < 0.62


def test_a_confounded_model_gives_no_pass_and_no_advice():
    """The behavior policy sees a hidden coin, which the action must match. The target's value is 10."""
    rng, episodes = np.random.default_rng(0), []
    for is_heads in rng.random((300, 20)) < 0.5:
        actions = (rng.random(20) < 0.2 + 0.6 * is_heads).astype(int)
        steps = {"actions": actions, "rewards": 1.0 * (actions == is_heads), "probs": 0.2 + 0.6 * (actions == is_heads)}
        episodes.append(steps | {"observations": rng.integers(3, size=21), "truncated": True})
    for method in ("betting", "model"):
        verdict = run_check(ope.from_episodes(episodes), threshold=14, return_range=(0, 20), method=method)
        assert (verdict.status, verdict.estimate, verdict.own_episodes) == ("inconclusive", None, None)
        assert "give a pass" not in verdict.reason and "collect_until_verdict" in verdict.next_step
