"""Joint actions, masks, recurrence and RL Zoo's frame stacks, against SB3's own predict and known values."""

import itertools
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

import sb3_ope as ope
from sb3_ope.callbacks import FinalMask, RecordCallback, RecordEpisodes, collect
from sb3_ope.common.errors import NotApplicableError
from sb3_ope.data import dataset
from sb3_ope.evaluation.importance_weights import compute_importance_weights
from tests.callbacks.envs import (
    BOX,
    DISCRETE,
    RandomWalkEnv,
    make_small_model,
    make_walk_envs,
    record_training,
    split_episodes,
)

JOINT_SPACES = [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)]
LSTM_SETTINGS = {
    "policy": "MlpLstmPolicy",
    "policy_kwargs": {"net_arch": [8], "lstm_hidden_size": 4, "n_lstm_layers": 2},
}


def get_choice_counts(space):
    return np.ravel(space.nvec if hasattr(space, "nvec") else [2] * space.n if space.shape else space.n)


class RingEnv(gym.Env):
    """Three steps on three states. The actions' sum moves the agent; the state forbids one choice of each kind."""

    observation_space = spaces.Discrete(3)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.state = 0, 0
        return 0, {}

    def step(self, action):
        reward, self.state = self.compute_transition(self.state, action)
        self.t += 1
        return self.state, reward, False, self.t == 3, {}

    @staticmethod
    def compute_transition(state, action):
        return float(state + np.ravel(action)[-1]), int(state + np.sum(action)) % 3

    def action_masks(self):
        return self.compute_mask(self.state)

    def compute_mask(self, state):
        return np.concatenate(
            [np.arange(n) != (state + d) % 3 for d, n in enumerate(get_choice_counts(self.action_space))]
        )


def randomize_weights(model, seed=0):
    """A new policy is nearly uniform, which would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.policy.parameters():
        weight.data = 0.4 * torch.randn(weight.shape, generator=generator)
    return model


def compute_true_value(model, env, deterministic, state=0, t=0):
    """By enumeration, with SB3's own probabilities."""
    if t == 3:
        return 0.0
    masks = {"action_masks": env.compute_mask(state)[None]} if isinstance(model, MaskablePPO) else {}
    if deterministic:
        actions, probabilities = [model.predict(state, deterministic=True, **masks)[0]], [1.0]
    else:
        actions = np.array(list(itertools.product(*map(range, get_choice_counts(env.action_space)))), np.float32)
        distribution = model.policy.get_distribution(torch.tensor([state]), **masks)
        probabilities = [
            distribution.log_prob(torch.tensor(a).reshape(1, *env.action_space.shape)).exp().item() for a in actions
        ]
    outcomes = [env.compute_transition(state, action) for action in actions]
    rewards, next_states = zip(*outcomes, strict=True)
    values = {item: compute_true_value(model, env, deterministic, item, t + 1) for item in set(next_states)}
    return float(np.dot(probabilities, np.add(rewards, [values[item] for item in next_states])))


@pytest.mark.parametrize(
    ("algorithm", "space"),
    [*((PPO, x) for x in JOINT_SPACES), *((MaskablePPO, x) for x in [DISCRETE, *JOINT_SPACES])],
    ids=str,
)
def test_joint_and_masked_actions_give_the_enumerated_value(algorithm, space):
    env = RingEnv(space)
    behavior_model, target = (randomize_weights(make_small_model(algorithm, env).learn(16), seed) for seed in (0, 1))
    data = collect(
        behavior_model, make_vec_env(lambda: RingEnv(space), 20), 600, deterministic=False, epsilon=0.8, seed=0
    )
    for deterministic in (True, False):
        true_value = compute_true_value(target, env, deterministic)
        for estimator in ("model", "fqe"):  # the env is deterministic, and every pair was tried
            assert ope.evaluate(target, data, estimator, deterministic=deterministic).value == pytest.approx(true_value)
    for estimator in ("step_is", "dr"):
        estimate = ope.evaluate(target, data, estimator, deterministic=False, confidence=0.999)
        assert estimate.low < true_value < estimate.high < estimate.low + 0.7 * true_value


def test_the_neural_models_distinguish_joint_actions():
    class ConstantJointPolicy:
        def action_distribution(self, observations):
            return ope.MultiCategorical([np.tile(row, (len(observations), 1)) for row in ([0, 1], [0.2, 0, 0.8])])

    rng = np.random.default_rng(0)
    episodes = []
    for actions in rng.integers([2, 3], size=(400, 3, 2)):
        positions = rng.normal() + np.r_[0, np.cumsum(actions @ [1, -0.25])]
        episodes.append(
            {"observations": positions, "actions": actions, "rewards": np.diff(positions), "truncated": True}
        )
    ranking = ope.compare(ConstantJointPolicy(), ope.from_episodes(episodes), ["model", "fqe"])
    assert [estimate.value for estimate in ranking] == pytest.approx([3 * (1 - 0.25 * 1.6)] * 2, abs=0.05)


@pytest.mark.parametrize("space", JOINT_SPACES, ids=str)
def test_joint_actions_that_the_behavior_policy_never_takes_fail_support(space):
    behavior_model, target = (randomize_weights(make_small_model(PPO, RingEnv(space)), seed) for seed in (0, 1))
    data = collect(behavior_model, RingEnv(space), 3, seed=0)
    weights = compute_importance_weights(ope.load_policy(target, deterministic=False), data, 3)
    states, actions = torch.tensor(data.observations[data.rows]), torch.tensor(data.actions).float()
    probability = target.policy.evaluate_actions(states, actions)[1].exp().detach().numpy()
    np.testing.assert_allclose(weights.unsupported, 1 - probability, atol=1e-6)
    assert "Support fails" in weights.problem


def run_episodes(model, env, episodes, **options):
    for seed in range(episodes):
        (observation, _), state, done = env.reset(seed=seed), None, False
        while not done:
            masks = {"action_masks": env.unwrapped.action_masks()} if isinstance(model, MaskablePPO) else {}
            action, state = model.predict(observation, state, **masks, **options)
            observation, _, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
    env.close()


@pytest.mark.parametrize("space", [DISCRETE, *JOINT_SPACES], ids=str)
def test_every_recorder_stores_the_mask_of_each_observation(space, tmp_path):
    env = RingEnv(space)
    model = make_small_model(MaskablePPO, make_vec_env(lambda: FinalMask(RingEnv(space)), 2))
    callback = RecordCallback(tmp_path / "learn")
    model.learn(32, callback).learn(32, callback, reset_num_timesteps=False)  # a flush cuts an episode in between
    run_episodes(model, RecordEpisodes(RingEnv(space), tmp_path / "loop", model, deterministic=False), 5)
    for data in (ope.load(tmp_path / "learn"), ope.load(tmp_path / "loop"), collect(model, env, 5, epsilon=0.1)):
        whole = data.take(np.flatnonzero(data.is_whole))
        assert whole.masks.tolist() == [env.compute_mask(state).tolist() for state in whole.observations]
        assert ((whole.behavior.probs > 0) == whole.masks[whole.rows]).all()


def test_masks_that_are_missing_are_never_guessed(tmp_path):
    model = make_small_model(MaskablePPO, RingEnv(DISCRETE))
    data = record_training(model, 16, tmp_path)
    assert not np.delete(data.masks, data.rows, axis=0).any()
    with pytest.raises(ope.InputError, match="needs action masks, and the dataset has none"):
        ope.evaluate(model, ope.concatenate([data, replace(data, masks=None)]))
    with pytest.raises(NotApplicableError, match="needs action masks"):
        ope.load_policy(model).action_distribution(np.arange(3))


def test_a_mask_that_the_observation_does_not_fix_is_averaged_over():
    class RandomMaskEnv(RingEnv):
        def action_masks(self):
            return np.arange(3) == self.np_random.choice([0, 2], p=[0.25, 0.75])

        @staticmethod
        def compute_transition(state, action):
            return float(action), 0

    model = make_small_model(MaskablePPO, RandomMaskEnv(DISCRETE))
    data = collect(model, make_vec_env(lambda: RandomMaskEnv(DISCRETE), 20), 400, seed=0)
    assert ope.evaluate(model, data, "fqe").value == pytest.approx(3 * 2 * 0.75, abs=0.3)


@pytest.mark.parametrize("space", [DISCRETE, BOX, JOINT_SPACES[0]], ids=str)
def test_a_recurrent_policy_replays_each_episode(space, tmp_path, monkeypatch):
    model = randomize_weights(
        make_small_model(
            RecurrentPPO, VecNormalize(make_walk_envs(space), training=False), learning_rate=0, **LSTM_SETTINGS
        )
    )
    model.env.obs_rms.mean[0] = 102
    data = record_training(model, 64, tmp_path / "learn")
    monkeypatch.setattr(dataset, "_MAX_UNCHUNKED_STEPS", 0)
    monkeypatch.setattr(dataset, "_CHUNK_ROWS", 20)
    policy = ope.load_policy(model, deterministic=False)
    policy.network.chunk_rows = 5
    assert np.abs(compute_importance_weights(policy, data, 6, use_training_episodes=True).log_ratios).max() < 1e-4

    expected = []
    for episode in np.split(data.observations[data.rows], data.first_steps[1:]):
        state = None
        for observation in episode:
            action, state = model.predict(model.env.normalize_obs(observation), state, deterministic=True)
            expected.append(action)
    actual = ope.load_policy(model).compute_logged_distribution(data, data.rows).sample(np.random.default_rng(0))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_recurrent_behavior_policy_keeps_its_state_and_fqe_rejects_it(tmp_path):
    model = randomize_weights(make_small_model(RecurrentPPO, RingEnv(DISCRETE), **LSTM_SETTINGS))
    run_episodes(model, RecordEpisodes(RingEnv(DISCRETE), tmp_path, model, deterministic=False), 5)
    collected = collect(model, make_vec_env(lambda: RingEnv(DISCRETE), 4), 40, deterministic=False, seed=0)
    for data in (ope.load(tmp_path), collected):
        assert (
            np.abs(compute_importance_weights(ope.load_policy(model, deterministic=False), data, 3).log_ratios).max()
            < 1e-5
        )
    with pytest.raises(NotApplicableError, match=r"recurrent.*weighted estimator"):
        ope.evaluate(model, collected, "fqe")
    assert ope.evaluate(model, collected, "wis", deterministic=False).value == pytest.approx(collected.returns().mean())
    assert np.isfinite(ope.evaluate(model, collected, "wdr", deterministic=False).high)
    segments = collected.segments.copy()
    segments["has_start"][1] = False
    with pytest.raises(ope.InputError, match="lacks the first steps"):
        ope.with_behavior(replace(collected, segments=segments), model)


def stack_frames(env_history, frame_count=3):
    for episode in env_history:
        frames = np.vstack([np.zeros((frame_count - 1, 2)), episode["observations"]])
        yield episode | {
            "observations": [frames[t : t + frame_count].ravel() for t in range(len(frames) - frame_count + 1)]
        }


@pytest.mark.parametrize("options", [{}, {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}])
def test_frames_stacked_outside_the_normalizer_are_logged_raw(options, tmp_path):
    env = VecFrameStack(VecNormalize(make_vec_env(RandomWalkEnv, 2, seed=0, **options), clip_obs=1e3), 3)
    data = record_training(make_small_model(PPO, env), 64, tmp_path)
    env_histories = [list(stack_frames(env_history)) for env_history in env.get_attr("episodes")]
    env.close()
    for index, env_history in enumerate(env_histories):
        for actual, expected in zip(split_episodes(data, index), env_history, strict=False):
            np.testing.assert_allclose(actual.observations, expected["observations"], atol=1e-4)
    assert data.n_steps == 64


def test_a_recording_that_starts_mid_episode_waits_for_a_full_stack(tmp_path):
    model = make_small_model(PPO, VecFrameStack(VecNormalize(make_walk_envs(n_envs=1, end_probability=0)), 3)).learn(16)
    model.learn(16, RecordCallback(tmp_path), reset_num_timesteps=False)
    true_stacks = np.vstack([episode["observations"] for episode in stack_frames(model.env.get_attr("episodes")[0])])
    assert all((row == true_stacks).all(axis=1).any() for row in ope.load(tmp_path).observations)


def test_a_policy_with_frames_stacked_outside_the_normalizer_acts_as_in_its_env():
    model = randomize_weights(make_small_model(PPO, VecFrameStack(VecNormalize(make_walk_envs(BOX)), 3)).learn(32))
    evaluation_env = VecNormalize(make_walk_envs(BOX), training=False)
    evaluation_env.obs_rms = model.get_vec_normalize_env().obs_rms
    data = collect(model, VecFrameStack(evaluation_env, 3), 4, seed=0)
    frames = data.observations[data.rows].reshape(-1, 3, 2)
    inputs = evaluation_env.normalize_obs(frames) * (np.arange(3) >= 2 - data.times[:, None])[..., None]
    np.testing.assert_allclose(data.actions, model.predict(inputs.reshape(-1, 6), deterministic=True)[0], atol=1e-5)

    policy = ope.load_policy(model)
    assert policy.pad_frame_stack(np.ones((1, 6)), 1).tolist() == [[0, 0, 1, 1, 1, 1]]
    for observations, cause in ((data.observations[::-1], "not stacked"), (0 * data.observations, "all zeros")):
        with pytest.raises(ope.InputError, match=cause):
            ope.evaluate(policy, replace(data, observations=observations), "fqe")
