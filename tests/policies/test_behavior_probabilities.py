from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats
from scipy.special import expit
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.noise import NormalActionNoise

import sb3_ope as ope
from sb3_ope.common.segments import Ending, make_segments
from tests.readers.buffer_envs import CounterEnv, fill_buffer

UNIT_BOX = spaces.Box(-1, 1, (1,), np.float64)
WIDE_BOX = spaces.Box(0, 10, (1,), np.float32)


def make_one_step_dataset(states, actions, observation_space, action_space, learning=False):
    segments = make_segments(np.ones(len(states)), Ending.TERMINATED, learning=learning)
    return ope.Dataset(
        np.repeat(states, 2, axis=0),
        np.asarray(actions),
        np.zeros(len(states)),
        segments,
        observation_space=observation_space,
        action_space=action_space,
    )


def make_tabular_dataset(states, actions, **options):
    return make_one_step_dataset(np.array(states), actions, spaces.Discrete(2), spaces.Discrete(2), **options)


def test_a_declared_policy_gives_the_probabilities_of_the_logged_actions():
    data = ope.with_behavior(make_tabular_dataset([0, 1, 1], [1, 0, 1]), ope.TabularPolicy([[0.3, 0.7], [0.6, 0.4]]))
    np.testing.assert_allclose(np.exp(data.behavior.log_probs), [0.7, 0.6, 0.4])
    np.testing.assert_allclose(data.behavior.probs, [[0.3, 0.7], [0.6, 0.4], [0.6, 0.4]])
    assert (data.behavior.source, data.notes) == ("declared", ())


def test_an_action_that_the_declared_policy_cannot_take_is_an_error():
    with pytest.raises(ope.InputError, match="could not have taken the action at episode 1, step 0"):
        ope.with_behavior(make_tabular_dataset([0, 1], [1, 0]), ope.TabularPolicy([[0, 1], [0, 1]]))


@pytest.mark.parametrize(("epsilon", "is_wrong"), [(1.0, False), (0.3, True)])
def test_a_declared_dqn_explores_and_is_tested_against_the_dataset(epsilon, is_wrong):
    model = fill_buffer(CounterEnv(), 600)  # all of it warm-up, which is uniform
    model.exploration_rate = epsilon
    data = ope.from_replay_buffer(model.replay_buffer, behavior=model)
    greedy = data.actions == model.predict(data.observations[data.rows], deterministic=True)[0]
    np.testing.assert_allclose(np.exp(data.behavior.log_probs), np.where(greedy, 1 - epsilon / 2, epsilon / 2))
    assert not data.segments["learning"].any()
    assert any("not typical" in note for note in data.notes) == is_wrong


def test_a_declared_sac_has_densities_in_the_envs_units():
    model = fill_buffer(CounterEnv(action_space=WIDE_BOX), 6, SAC)
    data = ope.from_replay_buffer(model.replay_buffer, behavior=model)
    with torch.no_grad():
        mean, log_std, _ = model.actor.get_action_dist_params(torch.tensor(data.observations[data.rows]))
        scaled = torch.tensor(model.replay_buffer.actions[:6, 0])
        log_probs = model.actor.action_dist.proba_distribution(mean, log_std).log_prob(scaled)
    np.testing.assert_allclose(data.behavior.log_probs, log_probs.numpy() - np.log(5), atol=1e-3)
    np.testing.assert_allclose(data.behavior.latents, scaled.atanh(), atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (TD3, {}, "no density"),
        (SAC, {"action_noise": NormalActionNoise(np.zeros(1), np.ones(1))}, "action_noise"),
        (SAC, {"use_sde": True}, "gSDE"),
    ],
)
def test_behaviors_without_exact_probabilities_are_refused(algorithm, settings, message):
    model = fill_buffer(CounterEnv(action_space=WIDE_BOX), 3, algorithm, **settings)
    for behavior in (model, ope.MixturePolicy(model, model)):
        with pytest.raises(ope.InputError, match=message):
            ope.from_replay_buffer(model.replay_buffer, behavior=behavior)


def test_counts_are_fitted_for_discrete_observations():
    data = ope.with_behavior(make_tabular_dataset([0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 0, 1]), "fit")
    np.testing.assert_allclose(np.exp(data.behavior.log_probs), [0.75, 0.75, 0.75, 0.25, 0.5, 0.5])
    assert (data.behavior.source, data.notes) == ("fitted", ())
    assert "never seen" in ope.with_behavior(make_tabular_dataset([0, 0, 1], [0, 1, 1]), "fit").notes[0]


def test_counts_follow_a_policy_that_changed():
    truth = np.repeat([0.5, 0.9], 2000)
    actions = np.random.default_rng(0).random(4000) < truth
    data = ope.with_behavior(make_tabular_dataset(np.zeros(4000, int), actions, learning=True), "fit")
    np.testing.assert_allclose(data.behavior.probs[:, 1], truth, atol=0.03)


def test_the_network_fits_state_and_drift_and_preserves_the_torch_generator():
    rng = np.random.default_rng(0)
    states = rng.uniform(-1, 1, (4000, 1))
    truth = expit(np.linspace(-3, 3, 4000) * states[:, 0])
    dataset = make_one_step_dataset(states, rng.random(4000) < truth, UNIT_BOX, spaces.Discrete(2), learning=True)
    before = torch.get_rng_state()
    probs = ope.with_behavior(dataset, "fit").behavior.probs
    assert np.abs(probs[:, 1] - truth).mean() < 0.04  # a fit that ignores either is off by 0.15
    assert torch.equal(torch.get_rng_state(), before)


def test_the_network_does_not_memorize_noise():
    rng = np.random.default_rng(0)
    dataset = make_one_step_dataset(
        rng.normal(size=(300, 20)), rng.integers(2, size=300), spaces.Box(-9, 9, (20,)), spaces.Discrete(2)
    )
    assert np.abs(ope.with_behavior(dataset, "fit").behavior.probs - 0.5).mean() < 0.06


def test_clipped_gaussian_actions_get_densities_inside_and_masses_on_the_bounds():
    rng = np.random.default_rng(0)
    states = rng.uniform(-1, 1, (3000, 1))
    truth = stats.norm(5 + 4 * states[:, 0], 2)
    actions = np.clip(truth.rvs(random_state=rng), 0, 10)
    expected = np.select([actions == 0, actions == 10], [truth.logcdf(0), truth.logsf(10)], truth.logpdf(actions))
    data = ope.with_behavior(make_one_step_dataset(states, actions, UNIT_BOX, WIDE_BOX), "fit")
    errors = np.abs(data.behavior.log_probs - expected)
    assert errors.mean() < 0.08
    assert errors[np.isin(actions, (0, 10))].mean() < 0.15
    assert data.notes == ()


def test_a_fit_to_noiseless_actions_is_flagged():
    states = np.linspace(-1, 1, 300)[:, None]
    dataset = make_one_step_dataset(states, 3 * states, UNIT_BOX, spaces.Box(-np.inf, np.inf, (1,)))
    assert "no density" in ope.with_behavior(dataset, "fit").notes[0]


def test_what_cannot_be_fitted_is_refused():
    dataset = make_one_step_dataset(np.zeros((2, 1)), [0, 1], UNIT_BOX, spaces.Discrete(2))
    images = make_one_step_dataset(
        np.zeros((9, 64, 64), np.uint8), [0] * 9, spaces.Box(0, 255, (64, 64)), spaces.Discrete(2)
    )
    for data, message in [
        (dataset, "too few"),
        (images, "up to"),
        (replace(dataset, action_space=spaces.MultiBinary(1)), "Flatten"),
    ]:
        with pytest.raises(ope.InputError, match=message):
            ope.with_behavior(data, "fit")
