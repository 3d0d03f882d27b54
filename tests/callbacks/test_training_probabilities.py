"""RecordCallback's probabilities against real draws, and against SB3's own numbers."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from scipy import stats
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ope.callbacks import RecordCallback
from sb3_ope.common.errors import EvaluationWarning
from sb3_ope.data.pooling import read_dataset
from tests.callbacks.envs import (
    BOX,
    DISCRETE,
    RandomWalkEnv,
    assert_matches_env_history,
    make_small_model,
    make_walk_envs,
    record_training,
)

# Wide, so that the corners of the Box get enough draws to be tested.
NOISE = {"action_noise": NormalActionNoise(np.array([0.1, 0.0]), np.array([1.0, 1.3]))}
EXPLORING = {"exploration_fraction": 0.5, "exploration_final_eps": 0.3}
EXACT = [
    (DQN, DISCRETE, EXPLORING),
    (QRDQN, DISCRETE, EXPLORING | {"policy_kwargs": {"net_arch": [8], "n_quantiles": 3}}),
    (PPO, DISCRETE, {}),
    (PPO, BOX, {}),
    (A2C, DISCRETE, {}),
    (A2C, BOX, {}),
    (TRPO, DISCRETE, {"n_critic_updates": 1}),
    (SAC, BOX, {}),
    (TQC, BOX, {}),
    (CrossQ, BOX, {}),
    (TD3, BOX, NOISE),
    (DDPG, BOX, NOISE),
]


def get_test_id(value):
    return getattr(value, "__name__", type(value).__name__)


def assert_mean(values, expected, variance):
    """Within four standard errors. The terms are martingale differences, so this holds while the policy learns."""
    assert abs((values - expected).sum()) <= 4 * np.sqrt(np.sum(variance))


def assert_frequency(events, probability):
    probability = np.broadcast_to(probability, events.shape)
    assert_mean(events, probability, probability * (1 - probability))


@pytest.mark.parametrize(("algorithm", "space", "options"), EXACT, ids=get_test_id)
def test_training_is_unchanged_and_the_dataset_matches_the_env_history(tmp_path, algorithm, space, options):
    plain = make_small_model(algorithm, VecNormalize(make_walk_envs(space)), **options).learn(96)
    model = make_small_model(algorithm, VecNormalize(make_walk_envs(space)), **options)
    data = record_training(model, 96, tmp_path)

    for actual, expected in zip(model.policy.state_dict().values(), plain.policy.state_dict().values(), strict=True):
        assert torch.equal(actual, expected)
    assert vars(model).keys() == vars(plain).keys()
    assert not any(module._forward_hooks for module in model.policy.modules())
    assert_matches_env_history(data, model.env.get_attr("episodes"))
    for env, returns in enumerate(model.env.env_method("get_episode_rewards")):
        np.testing.assert_allclose(data.returns()[data.segments["env"][data.is_whole] == env], returns, rtol=1e-6)
    assert np.isfinite(data.behavior.log_probs).all()
    assert (data.notes, data.horizon, data.provenance.normalized, data.behavior.source) == ((), 6, True, "exact")
    assert (data.segments["run"] == model.start_time).all() and data.segments["learning"].all()
    assert (data.segments["began_at"] == 2 * data.segments["clock"]).all()
    assert (data.segments["shared_coin"] == (algorithm in (DQN, QRDQN))).all()


@pytest.mark.parametrize("algorithm", [DQN, PPO, A2C], ids=get_test_id)
def test_discrete_probabilities_are_the_frequencies_of_real_draws(tmp_path, algorithm):
    options = EXPLORING | {"learning_starts": 500, "train_freq": 64} if algorithm is DQN else {"n_steps": 64}
    env = VecNormalize(make_walk_envs(n_envs=1 if algorithm is DQN else 8))  # DQN's envs would not be independent
    data = record_training(make_small_model(algorithm, env, learning_rate=0.02, **options), 4096, tmp_path)
    probs = data.behavior.probs
    assert probs.max(axis=1).mean() > 0.45
    for chosen in (0, 1, 2, probs.argmax(axis=1)):
        assert_frequency(data.actions == chosen, probs[np.arange(len(probs)), chosen])
    np.testing.assert_allclose(np.exp(data.behavior.log_probs), probs[np.arange(len(probs)), data.actions])


@pytest.mark.parametrize(("algorithm", "options"), [(PPO, {}), (A2C, {}), (SAC, {}), (TD3, NOISE)], ids=get_test_id)
def test_densities_are_those_of_real_draws(tmp_path, algorithm, options):
    """For any region, the mean of 1 / density over the draws that fall in it, per step, is the region's size."""
    options = options | ({"n_steps": 64} if algorithm in (PPO, A2C) else {"learning_starts": 4096})
    data = record_training(
        make_small_model(algorithm, VecNormalize(make_walk_envs(BOX, 16)), **options), 8192, tmp_path
    )
    weights, (first, second), behavior = np.exp(-data.behavior.log_probs), data.actions.T, data.behavior
    inside = (first > 0) & (first < (1 if algorithm in (PPO, A2C) else 8))
    width = 1 if algorithm in (PPO, A2C) else 8
    regions = [(inside & (second > -0.6) & (second < 0), width * 0.6)]
    if algorithm is not SAC:
        regions += [(inside & (second == BOX.high[1]), width), ((first == 0) & (second == BOX.low[1]), 1)]
    warm_up = np.isnan(behavior.mean[:, 0])
    assert warm_up.sum() == options.get("learning_starts", 0)
    for phase in filter(np.any, (warm_up, ~warm_up)):
        for region, size in regions:
            terms = (weights * region)[phase]
            assert abs(terms.mean() - size) < 4 * stats.sem(terms) < 0.6 * size
    if algorithm is SAC:
        residuals = ((behavior.latents - behavior.mean) / behavior.std)[~warm_up]
        assert stats.kstest(residuals.ravel(), "norm").pvalue > 1e-4


class QueryCallback(BaseCallback):
    """Queries the model directly at each step, before any update."""

    def __init__(self, query):
        super().__init__()
        self.query, self.results = query, []

    def _on_step(self):
        with torch.no_grad():
            self.results.append(self.query(self.model, self.model.policy.obs_to_tensor(self.model._last_obs)[0]))
        return True


def record_and_query(model, steps, directory, query):
    """The dataset and the query results. An earlier EvalCallback overwrites the policy's cached distribution."""
    query_callback, other_env = QueryCallback(query), VecNormalize(make_walk_envs(model.action_space, 1))
    model.learn(
        steps,
        callback=[EvalCallback(other_env, n_eval_episodes=1, eval_freq=5), RecordCallback(directory), query_callback],
    )
    return read_dataset(directory), np.concatenate(query_callback.results)


def test_dqn_is_epsilon_greedy_in_its_own_q_values_after_a_uniform_warm_up(tmp_path):
    def query(model, observation):
        epsilon = 1 if model.num_timesteps <= 20 else model.exploration_rate
        return epsilon / 3 + (1 - epsilon) * np.eye(3)[model.q_net(observation).argmax(dim=1).numpy()]

    model = make_small_model(DQN, VecNormalize(make_walk_envs(n_envs=1)), learning_rate=0.1, **EXPLORING)
    data, expected = record_and_query(model, 200, tmp_path, query)
    np.testing.assert_allclose(data.behavior.probs, expected)
    np.testing.assert_allclose(np.sort(data.behavior.probs[[19, -1]]), [[1 / 3] * 3, [0.1, 0.1, 0.8]])


def test_dqn_without_warm_up_starts_greedy(tmp_path):
    data = record_training(make_small_model(DQN, make_walk_envs(n_envs=1), learning_starts=0), 8, tmp_path)
    assert sorted(data.behavior.probs[0]) == [0, 0, 1]


def test_dqn_repeats_its_pass_only_when_it_explores(tmp_path):
    model = make_small_model(
        DQN, make_walk_envs(n_envs=1), learning_starts=0, train_freq=100, gradient_steps=0, **EXPLORING
    )
    passes = []
    model.q_net.register_forward_hook(lambda *_: passes.append(1))
    record_training(model, 100, tmp_path)
    assert len(passes) == 101  # one a step, by SB3 or by the recorder, and a trial at the start


def test_ppo_matches_its_own_distribution(tmp_path):
    model = make_small_model(PPO, VecNormalize(make_walk_envs(n_envs=1)), learning_rate=0.05)
    data, expected = record_and_query(
        model, 64, tmp_path, lambda m, observation: m.policy.get_distribution(observation).distribution.probs
    )
    np.testing.assert_allclose(data.behavior.probs, expected, atol=1e-6)


def test_sac_keeps_the_draw_that_tanh_loses(tmp_path):
    model = make_small_model(SAC, VecNormalize(make_walk_envs(BOX, 1)), learning_starts=0)
    model.actor.mu.bias.data += 12
    data, expected = record_and_query(
        model, 40, tmp_path, lambda m, observation: m.actor.get_action_dist_params(observation)[0]
    )
    behavior = data.behavior
    np.testing.assert_allclose(behavior.mean, expected)
    assert (data.actions == BOX.high).mean() > 0.8 and behavior.latents.max() > 12
    slope = (BOX.high - BOX.low) / 2 / np.cosh(behavior.latents) ** 2
    exact = stats.norm.logpdf(behavior.latents, behavior.mean, behavior.std) - np.log(slope)
    np.testing.assert_allclose(behavior.log_probs, exact.sum(axis=1), rtol=1e-6)


def test_a_vanishing_std_has_no_density(tmp_path):
    model = make_small_model(SAC, VecNormalize(make_walk_envs(BOX, 1)), learning_starts=8)
    model.actor.log_std.bias.data -= 18
    with pytest.warns(EvaluationWarning, match="standard deviation"):
        assert np.isnan(record_training(model, 16, tmp_path).behavior.log_probs).tolist() == [False] * 8 + [True] * 8


def test_masked_actions_have_probability_zero(tmp_path):
    class MaskedEnv(RandomWalkEnv):
        def action_masks(self):
            return np.arange(3) != self.t % 3

    data = record_training(make_small_model(MaskablePPO, MaskedEnv()), 32, tmp_path)
    np.testing.assert_array_equal(data.behavior.probs == 0, np.eye(3, dtype=bool)[data.times % 3])


def test_recurrent_probabilities_are_those_that_acted(tmp_path):
    model = make_small_model(
        RecurrentPPO, RandomWalkEnv(), "MlpLstmPolicy", policy_kwargs={"net_arch": [4], "lstm_hidden_size": 4}
    )
    data = record_training(model, 16, tmp_path)
    np.testing.assert_allclose(data.behavior.log_probs, model.rollout_buffer.log_probs.ravel(), atol=1e-6)


class CustomPredictDQN(DQN):
    def predict(self, observation, *_, **__):
        return np.zeros(len(observation), int), None


class NoisyFeatures(FlattenExtractor):
    def forward(self, observations):
        return observations + torch.randn_like(observations)


@pytest.mark.parametrize(
    ("algorithm", "space", "options", "cause"),
    [
        (PPO, BOX, {"use_sde": True}, "gSDE"),
        (PPO, BOX, {"use_sde": True, "policy_kwargs": {"squash_output": True}}, "gSDE"),
        (SAC, BOX, {"use_sde": True}, "gSDE"),
        (SAC, BOX, NOISE, "after tanh"),
        (TD3, BOX, {}, "without action_noise"),
        (TD3, BOX, {"action_noise": NormalActionNoise(np.zeros(1), np.ones(1))}, "the same draw"),
        (TD3, BOX, {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))}, "OrnsteinUhlenbeck"),
        (CustomPredictDQN, DISCRETE, {}, "its own predict"),
        (DQN, DISCRETE, {"policy_kwargs": {"features_extractor_class": NoisyFeatures}}, "random numbers"),
        (A2C, spaces.Box(-2, 2, (1,), np.int64), {}, "integer space"),
    ],
    ids=get_test_id,
)
def test_without_exact_probabilities_recording_continues_with_one_warning(tmp_path, algorithm, space, options, cause):
    plain = make_small_model(algorithm, make_walk_envs(space), **options).learn(32)
    model = make_small_model(algorithm, make_walk_envs(space), **options)
    with pytest.warns(EvaluationWarning, match=cause) as caught_warnings:
        data = record_training(model, 32, tmp_path)
    assert len(caught_warnings) == len(data.notes) == 1 and data.behavior is None
    assert_matches_env_history(data, model.env.get_attr("episodes"))
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), plain.policy.parameters_to_vector())


@pytest.mark.parametrize(("algorithm", "space"), [(PPO, DISCRETE), (PPO, BOX), (SAC, BOX)], ids=get_test_id)
def test_an_env_that_uses_the_policy_itself_invalidates_the_probabilities(tmp_path, algorithm, space):
    class SelfPlayEnv(RandomWalkEnv):
        def step(self, action):
            model.predict(np.float32([-300, 50]))
            return super().step(action)

    model = make_small_model(algorithm, SelfPlayEnv(space))
    with pytest.warns(EvaluationWarning, match="something else uses"):
        assert record_training(model, 32, tmp_path).behavior is None
