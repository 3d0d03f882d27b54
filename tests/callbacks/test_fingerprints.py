"""Which episodes count as a policy's own."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.vec_env import VecNormalize

import sb3_ope as ope
from sb3_ope.callbacks import RecordEpisodes, collect
from sb3_ope.callbacks.recording import step_buffer
from sb3_ope.policies.fingerprint import find_own_episodes, get_policy_fingerprint
from tests.callbacks.envs import (
    BOX,
    DISCRETE,
    RandomWalkEnv,
    make_small_model,
    make_unsaturated_model,
    make_walk_envs,
    record_training,
    run_loop,
)


class ProportionalController:
    def action_distribution(self, observations):
        return ope.Deterministic(np.c_[np.abs(observations[:, 1]), np.zeros(len(observations))])


@pytest.mark.filterwarnings("error::sb3_ope.common.errors.EvaluationWarning")
@pytest.mark.parametrize(("algorithm", "space"), [(DQN, DISCRETE), (PPO, BOX), (SAC, BOX)], ids=str)
@pytest.mark.parametrize("deterministic", [True, False])
def test_collect_stores_the_fingerprint_of_the_mode_that_acted(algorithm, space, deterministic):
    model = make_unsaturated_model(algorithm, space)
    data = collect(model, make_walk_envs(space), 3, deterministic=deterministic, seed=0)
    assert find_own_episodes(ope.load_policy(model, deterministic=deterministic), data).all() and data.notes == ()
    assert not find_own_episodes(ope.load_policy(model, deterministic=not deterministic), data).any()


def test_collect_with_exploration_or_other_statistics_is_another_policy():
    env = VecNormalize(make_walk_envs())
    model = make_small_model(PPO, env).learn(32)
    policy = ope.load_policy(model)
    assert find_own_episodes(policy, collect(model, env, 2)).all()
    assert not collect(model, env, 2, epsilon=1e-9).segments["policy_fingerprint"].any()
    env.obs_rms.mean += 1e-3
    assert not find_own_episodes(policy, collect(model, env, 2)).any()


def test_collect_stores_the_fingerprint_of_a_custom_policy():
    policy = ProportionalController()
    data = collect(policy, RandomWalkEnv(BOX), 3, seed=0)
    assert set(data.segments["policy_fingerprint"].tolist()) == {get_policy_fingerprint(policy)} != {0}
    assert find_own_episodes(policy, data).all() and not find_own_episodes(ProportionalController(), data).any()


def test_collect_follows_a_time_dependent_table():
    table = np.zeros((3, 16, 4))
    table[0, :, 2] = table[1, :, 0] = table[2, :, 3] = 1
    data = collect(table, gym.make("FrozenLake-v1", is_slippery=False, max_episode_steps=3), 2)
    assert data.actions.tolist() == [2, 0, 3] * 2 and find_own_episodes(ope.TabularPolicy(table), data).all()


@pytest.mark.parametrize(("algorithm", "space"), [(PPO, DISCRETE), (SAC, BOX)], ids=str)
@pytest.mark.parametrize("is_overridden", [False, True])
def test_one_other_action_retracts_the_fingerprint_of_the_whole_recording(
    tmp_path, monkeypatch, algorithm, space, is_overridden
):
    def choose_action(observation):
        action = model.predict(observation, deterministic=True)[0]
        if next(steps) == 25 and is_overridden:
            return action + np.float32([0, 1e-4]) if space is BOX else (action + 1) % 3
        return action

    monkeypatch.setattr(step_buffer, "_MAX_STEPS", 10)
    model, steps = make_unsaturated_model(algorithm, space), iter(range(40))
    run_loop(RecordEpisodes(RandomWalkEnv(space), tmp_path, model, deterministic=True), choose_action, 40)
    data = ope.load(tmp_path)
    expected = 0 if is_overridden else get_policy_fingerprint(ope.load_policy(model))
    assert set(data.segments["policy_fingerprint"].tolist()) == {expected} and data.n_steps == 40
    assert any("declared policy" in note for note in data.notes) == is_overridden


def test_sampled_actions_in_the_users_loop_cannot_be_attributed(tmp_path):
    declared, acting = make_unsaturated_model(PPO, DISCRETE), make_unsaturated_model(A2C, DISCRETE)
    env = RecordEpisodes(RandomWalkEnv(), tmp_path, declared, deterministic=False)
    run_loop(env, lambda observation: acting.predict(observation)[0], 20)
    assert not ope.load(tmp_path).segments["policy_fingerprint"].any()


def test_training_episodes_have_no_fingerprint(tmp_path):
    data = record_training(make_small_model(PPO, make_walk_envs()), 32, tmp_path)
    assert not data.segments["policy_fingerprint"].any()


@pytest.mark.parametrize("change", ["fused Adam", "statistics"])
def test_changes_that_leave_the_tensor_versions_unchanged_are_detected(tmp_path, change):
    optimizer = {"optimizer_class": torch.optim.Adam, "optimizer_kwargs": {"fused": True}, "net_arch": [8]}
    normalizer = VecNormalize(make_walk_envs(), norm_obs=change == "statistics")
    model = make_small_model(A2C, normalizer, policy_kwargs=optimizer)
    env = RecordEpisodes(RandomWalkEnv(), tmp_path, model, deterministic=False)
    normalizer.reset() if change == "statistics" else model.learn(32)
    run_loop(env, lambda _: 0, 1)
    data = ope.load(tmp_path)
    assert (
        data.behavior is None and ("statistics" if change == "statistics" else "weights") + " changed" in data.notes[0]
    )
