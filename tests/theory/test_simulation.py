import numpy as np
import pytest

import sb3_ope as ope
from benchmarks.theory_bounds import create_drifting_chain
from sb3_ope import theory
from tests.theory.cases import STRUCTURES, compute_bounds, create_bandit, create_random_problem

LEVEL = 0.999


@pytest.mark.parametrize(("estimator", "structure"), [("dr", "tree"), ("step_model", "dag"), ("model", "stationary")])
def test_each_estimator_reaches_its_own_bound_and_no_other(estimator, structure):
    """The DAG and stationary bounds are 13% apart here, and 4,000 logs measure an MSE to 2.2%."""
    mdp, behavior, target = create_drifting_chain()
    q_hat = theory.q_values(mdp, target) if estimator == "dr" else None
    run = theory.monte_carlo(mdp, behavior, target, estimator, q_hat=q_hat, repetitions=4000, confidence=LEVEL)
    assert run.bias.covers(0)
    assert [run.mse.covers(bound) for bound in compute_bounds(mdp, behavior, target)] == [
        s == structure for s in STRUCTURES
    ]


@pytest.mark.parametrize("changing", [False, True])
@pytest.mark.parametrize("estimator", ["trajectory_is", "step_is", "dr"])
def test_the_real_estimators_have_the_exact_variances(estimator, changing):
    mdp, behavior, target = create_random_problem(0, horizon=3, by_step=True, has_terminal=True)
    behavior = theory.ChangingBehavior([behavior, target], [3, 1]) if changing else behavior
    q_hat = np.random.default_rng(0).normal(size=target.shape)
    run = theory.monte_carlo(
        mdp, behavior, target, estimator, q_hat=q_hat if estimator == "dr" else None, confidence=LEVEL
    )
    assert not run.heavy_tailed and run.bias.covers(0)
    assert run.variance.covers(theory.efficiency(mdp, behavior, target, q_hat=q_hat)[estimator])


def test_the_intervals_cover_at_their_level():
    """On-policy, the return is a sum of two N(0, 1) rewards."""
    problem = create_bandit(2, reward=(0, 0), reward_var=1), [[0.5, 0.5]], [[0.5, 0.5]]
    runs = [theory.monte_carlo(*problem, "step_is", n_episodes=5, confidence=0.8, seed=seed) for seed in range(200)]
    assert np.mean([[run.bias.covers(0), run.variance.covers(2)] for run in runs], axis=0) == pytest.approx(
        0.8, abs=0.09
    )


def test_self_normalizing_trades_bias_for_variance():
    """With one episode WIS is the behavior's return, which is 0.5 on average and not 0.9."""
    run = theory.monte_carlo(create_bandit(1), [[0.5, 0.5]], [[0.9, 0.1]], "wis", n_episodes=1, confidence=LEVEL)
    assert run.bias.covers(-0.4) and not run.bias.covers(0)


def test_heavy_tails_are_declared():
    problem = create_bandit(30, reward_var=1), [[0.5, 0.5]], [[0.9, 0.1]]
    with pytest.warns(ope.EvaluationWarning, match="too heavy-tailed"):
        run = theory.monte_carlo(*problem, "step_is", repetitions=20)
    assert run.heavy_tailed and run.variance.high == np.inf and "heavy-tailed" in str(run)


def test_a_reward_too_rare_to_be_seen_is_declared():
    policy = [[1e-9, 1 - 1e-9]]
    assert theory.monte_carlo(create_bandit(1), policy, policy, "step_is", repetitions=10).heavy_tailed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": "magic8"}, "Choose from"),
        ({"estimator": "dr"}, "needs q_hat"),
        ({"estimator": "wis", "q_hat": 0}, "no Q-hat"),
        ({"estimator": "model"}, "step_model"),
        ({"q_hat": 0, "repetitions": 1}, "repetitions"),
        ({"q_hat": 0, "n_episodes": 10**9}, "n_episodes"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ope.InputError, match=message):
        theory.monte_carlo(*create_random_problem(0, by_step=True), **options)
