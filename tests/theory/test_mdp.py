import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import sb3_ope as ope
from sb3_ope import theory
from tests.theory.cases import create_bandit, create_random_problem

VALID_ARGUMENTS = {"transition": np.full((2, 2, 2), 0.5), "reward": np.eye(2), "start": [1, 0], "horizon": 3}


def collect_returns(env, policy, n_episodes):
    rng, returns = np.random.default_rng(0), np.zeros(n_episodes)
    env.reset(seed=0)
    for episode in range(n_episodes):
        state, done = env.reset()[0], False
        while not done:
            action = int(np.searchsorted(policy[state].cumsum(), rng.random()))
            state, reward, terminated, truncated, _ = env.step(action)
            returns[episode] += reward
            done = terminated or truncated
    return returns


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("FrozenLake-v1", {}),
        ("Taxi-v4", {"is_rainy": True}),
        ("CliffWalking-v1", {}),
        ("CliffWalkingSlippery-v1", {}),  # a fall and a bump into the wall both lead to the start, at -100 and -1
    ],
)
def test_toy_text_envs_match_real_roll_outs(env_id, options):
    env = gym.make(env_id, max_episode_steps=25, **options)
    mdp = theory.TabularMDP.from_env(env)
    policy = theory.epsilon_greedy(theory.optimal_policy(mdp)[0], 0.15)
    value, variance = theory.value(mdp, policy), theory.step_is_variance(mdp, policy, policy)
    for returns in (collect_returns(env, policy, 1000), theory.sample(mdp, policy, 20_000).returns()):
        assert (returns % 1 == 0).all()
        for draws, expected in ((returns, value), ((returns - value) ** 2, variance)):
            assert draws.mean() == pytest.approx(expected, abs=4 * draws.std() / len(draws) ** 0.5)


def test_frozen_lake_has_its_registered_limit_optimum_and_holes():
    mdp = theory.TabularMDP.from_env("FrozenLake-v1")
    assert mdp.horizon == 100
    assert np.flatnonzero(mdp.terminal).tolist() == [5, 7, 11, 12, 15]
    assert theory.value(mdp, theory.optimal_policy(mdp)) == pytest.approx(0.74, abs=0.005)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "CliffWalking-v1", "horizon is unknown"),
        (lambda: "Blackjack-v1", "no table"),
        (lambda: "NoSuchLake-v1", "Cannot make"),
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle"),
        (lambda: gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), abs), "TransformReward"),
    ],
)
def test_envs_whose_table_is_not_the_whole_story_are_refused(make, message):
    with pytest.raises(ope.InputError, match=message):
        theory.TabularMDP.from_env(make())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transition": np.full((2, 2), 0.5)}, "`transition` has shape"),
        ({"transition": [[[1, 0], [1]]]}, "not an array"),
        ({"transition": np.full((2, 2, 2), 0.4)}, "state 0, action 0 sum to 0.8"),
        ({"transition": np.zeros((2, 2, 2))}, "sum to 0"),
        ({"transition": np.tile([1.5, -0.5], (2, 2, 1))}, "negative"),
        ({"transition": sparse.csr_array(np.full((4, 2), np.nan))}, "NaN"),
        ({"transition": sparse.coo_array((10**9, 10**9))}, "pairs"),
        ({"reward": np.ones(3)}, "`reward` has shape"),
        ({"reward": np.full((2, 2), np.inf)}, "infinity"),
        ({"reward_var": -1}, "variances from 0"),
        ({"start": [0.5, 0.1]}, "`start`"),
        ({"horizon": 0}, "horizon"),
        ({"horizon": None}, "horizon"),
        ({"gamma": 1.1}, "gamma"),
        ({"terminal": [2]}, "`terminal`"),
        ({"terminal": [0, 0, 1]}, "distinct"),
        ({"transition": sparse.eye_array(1000), "reward": 0, "horizon": 10**6}, "past the limit"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    with pytest.raises(ope.InputError, match=message):
        theory.TabularMDP(**VALID_ARGUMENTS | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mdp: theory.value(mdp, [[0.5, 0.6]]), "sum of 1"),
        (lambda mdp: theory.value(mdp, np.full((2, 1, 2), 0.5)), r"\(3, 1, 2\)"),
        (lambda mdp: theory.value(mdp, 7), "not a policy"),
        (lambda mdp: theory.value("FrozenLake-v1", [[1, 0]]), "not a TabularMDP"),
        (lambda mdp: theory.dr_variance(mdp, [[1, 0]], [[1, 0]], [[np.nan, 0]]), "NaN"),
        (lambda mdp: theory.cramer_rao_bound(mdp, [[1, 0]], [[1, 0]], "forest"), "tree, dag, stationary"),
        (lambda mdp: theory.sample(mdp, theory.ChangingBehavior([]), 1), "one or more"),
        (lambda mdp: theory.sample(mdp, [[1, 0]], 0), "n_episodes"),
        (lambda mdp: theory.sample(mdp, [[1, 0]], 10**12), "n_episodes"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ope.InputError, match=message):
        call(create_bandit(3))


def test_terminal_states_may_have_empty_rows_and_earn_nothing():
    mdp = theory.TabularMDP([[[0.5, 0.5]], [[0, 0]]], [[1], [99]], [1, 0], 3, terminal=[False, True])
    assert theory.value(mdp, [[1], [0]]) == 1 + 0.5 + 0.25
    assert theory.dr_variance(mdp, [[1], [0]], [[1], [0]], [[0], [50]]).q_error.sum() == 0


@given(st.integers(0, 10**6), st.booleans())
def test_samples_follow_the_occupancies_and_carry_their_probabilities(seed, by_step):
    mdp, behavior, _ = create_random_problem(seed, by_step=by_step, has_terminal=True)
    data, expected = theory.sample(mdp, behavior, 2000, seed=seed), theory.occupancies(mdp, behavior)
    index, counts = (data.times, data.observations[data.rows], data.actions), np.zeros_like(expected)
    np.add.at(counts, index, 1)
    assert len(data) == 2000
    assert (np.abs(counts - 2000 * expected) <= 5 * np.sqrt(2000 * expected) + 3 * (expected > 0)).all()
    assert np.exp(data.behavior.log_probs) == pytest.approx(np.broadcast_to(behavior, expected.shape)[index])


def create_episode(observations, actions, rewards, **more):
    return {"observations": np.array(observations), "actions": actions, "rewards": rewards, **more}


def test_a_fitted_mdp_by_hand():
    """From state 0, half the steps stay and pay 1 or 3. The timeout is not an ending."""
    log = [
        create_episode([0, 0, 0], [0, 0], [1, 3], truncated=True),
        *[create_episode([0, 1], [0], [0], terminated=True)] * 2,
    ]
    mdp, policy = theory.TabularMDP.from_dataset(ope.from_episodes(log)), [[1], [1]]
    assert (mdp.horizon, mdp.terminal.tolist()) == (2, [False, True])
    assert theory.value(mdp, policy) == 1.5
    assert theory.dr_variance(mdp, policy, policy, 0).reward.tolist() == [0.5, 0.25]


def test_a_fitted_mdp_says_how_often_the_policy_leaves_the_log():
    log = [create_episode([0, 1, 2], [0, 1], [1, 1]), create_episode([0, 2], [1], [0])]
    mdp = theory.TabularMDP.from_dataset(ope.from_episodes(log, horizon=5))
    with pytest.warns(ope.EvaluationWarning, match="In 25% .* action 0 in state 1"):
        assert theory.value(mdp, np.full((3, 2), 0.5)) == 0.75


class RightIfPositive:
    def action_distribution(self, observations):
        return ope.Categorical(np.eye(2)[(observations[:, 1] > 0).astype(int)])


def test_a_discretizer_pools_observations_and_averages_policies_over_them():
    """All steps fall in one cell, which both ends episodes and goes on."""
    log = [
        create_episode([[0.1, 1], [0.2, 1], [0.3, 1], [0.4, 1]], [0, 1, 1], [0, 4, 4]),
        create_episode([[0.5, -1], [0.6, 1]], [0], [2]),
    ]
    data = ope.from_episodes(log, horizon=2)
    mdp = theory.TabularMDP.from_dataset(data, discretizer=lambda rows: np.floor(rows[:, :1] - 5))
    assert theory.policy_table(mdp, RightIfPositive()).tolist() == [[0.25, 0.75]]
    assert theory.value(mdp, RightIfPositive()) == (0.25 * 1 + 0.75 * 4) * 1.5
    for discretizer, message in [(None, "Pass discretizer="), (lambda rows: rows, "whole number")]:
        with pytest.raises(ope.InputError, match=message):
            theory.TabularMDP.from_dataset(data, discretizer=discretizer)


def test_a_checkpoint_becomes_the_table_that_predict_follows(tmp_path):
    from stable_baselines3 import DQN

    model = DQN("MlpPolicy", "FrozenLake-v1", buffer_size=1, seed=0, device="cpu")
    model.exploration_rate = 0.2
    model.save(tmp_path / "dqn.zip")
    mdp = theory.TabularMDP.from_env(model.env.envs[0])
    greedy, live = np.eye(4)[model.predict(np.arange(16), deterministic=True)[0]], ~mdp.terminal
    assert theory.policy_table(mdp, tmp_path / "dqn.zip")[live] == pytest.approx(greedy[live])
    assert theory.policy_table(mdp, model, deterministic=False)[live] == pytest.approx(0.8 * greedy[live] + 0.05)
    with pytest.raises(ope.InputError):
        theory.policy_table(theory.TabularMDP.from_env("FrozenLake8x8-v1"), model)


def test_a_missing_final_observation_is_not_taken_for_a_real_one():
    table = pd.DataFrame({"episode": 0, "step": [0, 1], "obs": [0, 1], "action": 0, "reward": 1, "truncated": [0, 1]})
    with pytest.raises(ope.InputError, match=r"lacks the final observation.*next_obs"):
        theory.TabularMDP.from_dataset(ope.load(table))
