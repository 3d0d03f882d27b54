"""The proof in docs/methods/safety.md: exactly where every dataset can be listed, and by simulation elsewhere."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

import sb3_ope as ope
from benchmarks.gate_false_passes import find_gate_errors, run_normal_test
from benchmarks.gate_power import make_small_tasks
from benchmarks.gate_tasks import SCENARIOS, generate_dqn_without_distributions, make_random_mdp, simulate_training_run
from sb3_ope import theory
from sb3_ope.common.segments import Ending, make_segments
from sb3_ope.data.behavior import Behavior
from sb3_ope.safety.config import parse_options
from sb3_ope.safety.finite_sample.bounds import compute_finite_sample_bounds
from sb3_ope.safety.finite_sample.q_hat import predict_action_returns
from sb3_ope.safety.finite_sample.sample import select_sample
from sb3_ope.safety.gate import prepare_check

TARGET = [0.3, 0.7]
VALUE = 0.3  # action 0 pays 1/2 at each of two steps


def build_statistic(probs, data, **options):
    evaluator, context = prepare_check(data, *parse_options(options))
    evaluation = evaluator.prepare_policy(ope.TabularPolicy(probs))
    return compute_finite_sample_bounds(evaluation, context.criteria[0], context, []).statistic


def enumerate_two_env_datasets(shared_coin):
    """Every dataset of three vector steps in two envs, with its probability. The behavior reacts to both.

    Env 0 plays a whole episode and half of another. Env 1 begins one vector step later, and plays a whole one.
    """
    for a, b, c, d, e in itertools.product((0, 1), repeat=5):
        first = [0.5, 0.8 if a else 0.3, 0.6 if b == d else 0.1]  # the probability of action 0 at each clock
        probs = np.array([[first[clock], 1 - first[clock]] for clock in (0, 1, 2, 1, 2)])
        actions = np.array([a, b, c, d, e])
        taken = probs[np.arange(5), actions]
        probability = taken[:3].prod() * ((b, c) == (d, e)) if shared_coin else taken.prod()
        endings = [Ending.TRUNCATED, Ending.OPEN, Ending.TRUNCATED]
        columns = {"env": [0, 0, 1], "clock": [0, 2, 1], "began_at": [0, 4, 2], "shared_coin": shared_coin}
        data = ope.Dataset(
            np.zeros(8, int),
            actions,
            (actions == 0) / 2,
            make_segments([2, 1, 2], endings, run=1, learning=True, **columns),
            observation_space=spaces.Discrete(1),
            action_space=spaces.Discrete(2),
            behavior=Behavior(np.log(taken), probs=probs),
            horizon=2,
        )
        yield data, probability


@pytest.mark.parametrize("shared_coin", [False, True])
@pytest.mark.parametrize("q_hat", [[[0.9, 0.0]], [[0.0, 5.0]]])
@pytest.mark.parametrize("baseline", [None, ope.TabularPolicy([[0.6, 0.4]])])
def test_expected_wealth_at_the_truth_is_at_most_one(shared_coin, q_hat, baseline):
    goal, wealths = {"baseline": baseline} if baseline else {"threshold": VALUE}, np.zeros(2)
    truth, maximum = (1 + VALUE - 0.6, 2) if baseline else (VALUE, 1)
    for data, probability in enumerate_two_env_datasets(shared_coin):
        statistic = build_statistic([TARGET], data, return_range=(0, 1), q_hat=q_hat, **goal)
        lower, upper = statistic.martingale, statistic.build_complement().martingale
        wealths += probability * np.exp([lower.compute_log_wealth(truth), upper.compute_log_wealth(maximum - truth)])
    assert (wealths <= 1 + 1e-12).all() and (wealths > 0.2).all()  # the open episode costs the rest


def test_within_the_budget_the_corrected_score_is_dr():
    mdp = make_random_mdp(4, 2)
    mdp = theory.TabularMDP(np.full((6, 2, 6), 1 / 6), np.tile([0.1, 0.2], (6, 1)), mdp.start, 4, gamma=0.9)
    target = np.tile(TARGET, (6, 1))
    data = theory.sample(mdp, np.full((6, 2), 0.5), 30)
    statistic = build_statistic(
        target, data, threshold=0, return_range=(-1, 2), gamma=0.9, q_hat=theory.q_values(mdp, target)
    )
    # The rewards are certain and Q-hat is exact, so every episode's DR score is the value.
    np.testing.assert_allclose(3 * statistic.martingale.scores[-1] - 1, 0.17 * (1 + 0.9 + 0.81 + 0.729))


def test_predictions_use_only_the_past_and_do_not_change_as_the_dataset_grows():
    def predict_returns(data):
        evaluator, context = prepare_check(data, *parse_options({"threshold": 0, "return_range": (0, 1)}))
        evaluation = evaluator.prepare_policy(ope.TabularPolicy([TARGET]))
        sample = select_sample([evaluation.policy], data, 2, context.config)
        return predict_action_returns(evaluation, context.criteria[0], sample, 2), np.repeat(
            sample.data.segments["clock"], sample.data.lengths
        )

    data = simulate_training_run(np.random.default_rng(0), np.array([0.3, 0.6]), 120, envs=5, steps=2)
    whole, began = predict_returns(data)
    assert np.isfinite(whole[began >= 6]).all() and np.isnan(whole[began < 4]).all()
    early, _ = predict_returns(data.take(np.flatnonzero(data.segments["clock"] < 50)))
    np.testing.assert_allclose(early, whole[: len(early)])
    # The 109th episode, with which a new fit begins, starts at vector step 42 together with four others.
    later = np.repeat(data.segments["clock"] >= 42, data.lengths) & (data.times == 1)
    changed, _ = predict_returns(replace(data, rewards=np.where(later, 0.5 - data.rewards, data.rewards)))
    np.testing.assert_allclose(changed, whole)


@pytest.mark.parametrize("name", SCENARIOS)
def test_false_verdicts_are_rare(name):
    trials = list(
        itertools.islice(SCENARIOS[name](np.random.default_rng(1)), 20 if name == "8 repeated checks" else 50)
    )
    assert np.sum([find_gate_errors(trial) for trial in trials], axis=0).max() <= 3
    if name in ("heavy-tailed weights", "rare catastrophe", "best of 20"):
        assert sum(map(run_normal_test, trials)) >= 8  # so the scenario is a hard one


def test_ignoring_the_shared_coin_exceeds_delta():
    passes = np.zeros(2)
    for trial in itertools.islice(generate_dqn_without_distributions(np.random.default_rng(1)), 200):
        segments = trial.datasets[0].segments.copy()
        segments["shared_coin"] = False
        data = replace(trial.datasets[0], segments=segments).take(np.flatnonzero(trial.datasets[0].is_whole))
        options = {"threshold": trial.value, "return_range": (0, 1), "advise": False, "delta": 0.02}
        passes += [bool(ope.safety_check(trial.policy, data, coupled_envs=k, **options)) for k in (1, 8)]
    assert passes[0] > 0.02 * 200 >= passes[1]


def test_the_gate_passes_where_bernstein_with_three_times_the_episodes_does_not():
    task, rng = make_small_tasks()["5 steps"], np.random.default_rng(0)
    assert sum(bool(task.run_check(1100, rng, advise=False)) for _ in range(20)) >= 16
    assert sum(bool(task.run_check(3300, rng, advise=False, method="bernstein")) for _ in range(20)) < 12


def test_the_suggested_episodes_are_enough_and_half_of_them_are_not():
    task, rng = make_small_tasks()["5 steps"], np.random.default_rng(0)
    verdicts = [task.run_check(200, rng) for _ in range(9)]
    same = np.median([200 + (verdict.more_episodes or np.inf) for verdict in verdicts])
    own = np.median([verdict.own_episodes or 0 for verdict in verdicts])
    for n, behavior in ((same, task.behavior), (own, task.target)):
        rates = [
            np.mean([bool(task.run_check(k * n, rng, behavior, advise=False)) for _ in range(20)]) for k in (0.5, 2)
        ]
        assert rates[0] < 0.8 < rates[1]
