"""VecNormalize statistics are accepted for their own checkpoint, and rejected for any other."""

import shutil

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import ARS
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import sb3_ope as ope
from sb3_ope.callbacks import OffPolicyEvalCallback
from sb3_ope.policies.normalization.normalizer import Normalizer
from tests.policies.test_sb3 import BOX, DISCRETE, IMAGE, VECTOR
from tests.policies.test_sb3_normalization import assert_acts_with, make_pendulum, train_with_checkpoints
from tests.readers.buffer_envs import WanderingEnv, make_tiny_model

MISMATCH = "not those of .*check_statistics=False"


def make_normalized_env(observation_space=VECTOR, action_space=BOX, env_count=1, **options):
    return VecNormalize(DummyVecEnv([lambda: WanderingEnv(observation_space, action_space)] * env_count), **options)


def test_reverting_an_update_gives_the_previous_statistics():
    env = VecNormalize(make_vec_env("Pendulum-v1", 3, seed=0))
    env.reset()
    env.step(np.zeros((3, 1)))
    expected = Normalizer.from_env(env).moments[""]
    env.step(np.ones((3, 1)))
    np.testing.assert_allclose(Normalizer.from_env(env).revert_last_update().moments[""], expected, rtol=1e-6)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
@pytest.mark.parametrize("seeds", [(0, 1), (None, None)])
def test_the_final_statistics_of_another_run_are_rejected(algorithm, seeds, tmp_path):
    own, other = (make_tiny_model(algorithm, VecNormalize(make_pendulum()), seed=seed).learn(40) for seed in seeds)
    own.save(tmp_path / "model")
    other.env.save(tmp_path / "vecnormalize.pkl")
    data = ope.from_replay_buffer(own.replay_buffer) if algorithm is SAC else None
    for source in (own, tmp_path / "model"):
        for argument in (other.env, tmp_path / "vecnormalize.pkl"):
            with pytest.raises(ope.InputError, match=MISMATCH):
                ope.load_policy(source, vec_normalize=argument)
    with pytest.raises(ope.InputError, match="VecNormalize"):
        ope.load_policy(tmp_path / "model").bind_dataset(data)
    own.env.save(tmp_path / "own_stats")  # VecNormalize.save appends no suffix
    assert_acts_with(ope.load_policy(tmp_path / "model"), own, own.env)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_the_same_steps_statistics_of_another_run_are_rejected(algorithm, tmp_path):
    checkpoint, name = tmp_path / "own" / "rl_model_80_steps.zip", "rl_model_vecnormalize_80_steps.pkl"
    for directory, seed in (("own", 0), ("seeded", 1), ("unseeded", None)):
        train_with_checkpoints(algorithm, VecNormalize(make_pendulum()), tmp_path / directory, seed=seed)
    assert ope.load_policy(checkpoint, vec_normalize=checkpoint.with_name(name)).notes == ()
    with pytest.raises(ope.InputError, match=MISMATCH):
        ope.load_policy(checkpoint, vec_normalize=tmp_path / "unseeded" / name)
    shutil.copy(tmp_path / "seeded" / name, checkpoint.with_name(name))
    with pytest.raises(ope.InputError, match=MISMATCH):
        ope.load_policy(checkpoint)


def test_statistics_that_an_earlier_run_left_under_the_paired_name_are_rejected(tmp_path):
    train_with_checkpoints(PPO, VecNormalize(make_pendulum()), tmp_path, seed=None)
    train_with_checkpoints(PPO, VecNormalize(make_pendulum()), tmp_path, save_vecnormalize=False, seed=None)
    with pytest.raises(ope.InputError, match="from another run"):
        ope.load_policy(tmp_path / "rl_model_80_steps")


def test_statistics_are_rejected_for_a_model_that_had_none():
    normalized = make_tiny_model(PPO, VecNormalize(make_pendulum())).learn(40)
    with pytest.raises(ope.InputError, match="trained without VecNormalize"):
        ope.load_policy(make_tiny_model(PPO, make_pendulum()).learn(40), vec_normalize=normalized.env)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
@pytest.mark.parametrize("reset_num_timesteps", [True, False])
@pytest.mark.parametrize("reload", [True, False])
def test_a_continued_run_keeps_its_own_statistics(algorithm, reset_num_timesteps, reload, tmp_path):
    model = make_tiny_model(algorithm, VecNormalize(make_vec_env("Pendulum-v1", 2, seed=0))).learn(160)
    if reload:
        model.save(tmp_path / "first")
        model = algorithm.load(tmp_path / "first", VecNormalize(make_vec_env("Pendulum-v1", 2, seed=5)))
    callback = CheckpointCallback(20, tmp_path / "run", save_vecnormalize=True)
    model.learn(80, callback, reset_num_timesteps=reset_num_timesteps).save(tmp_path / "run" / "final")
    model.env.save(tmp_path / "run" / "vecnormalize.pkl")
    policies = [ope.load_policy(path) for path in (tmp_path / "run").glob("*.zip")]
    assert [(policy.metadata.normalized, policy.notes) for policy in policies] == [(True, ())] * 3


@pytest.mark.parametrize("algorithm", [PPO, SAC])
@pytest.mark.parametrize("is_training", [True, False])
def test_statistics_saved_after_an_evaluation_are_accepted(algorithm, is_training, tmp_path):
    model = make_tiny_model(algorithm, make_normalized_env()).learn(200)
    model.save(tmp_path / "model")
    model.env.training = is_training
    evaluate_policy(model, model.env, 2, warn=False)
    model.env.save(tmp_path / "vec_normalize.pkl")
    assert_acts_with(ope.load_policy(tmp_path / "model"), model, model.env)


def test_outer_wrappers_do_not_hide_a_models_own_statistics(tmp_path):
    dict_space = spaces.Dict({"vector": VECTOR, "image": IMAGE})
    for index, (env, policy) in enumerate(
        [
            (VecFrameStack(make_normalized_env(env_count=2), 3), "MlpPolicy"),
            (make_normalized_env(dict_space, DISCRETE, norm_obs_keys=["vector"]), "MultiInputPolicy"),
        ]
    ):
        model = A2C(policy, env, n_steps=2, seed=0).learn(4)
        model.save(tmp_path / f"{index}" / "model")
        model.get_vec_normalize_env().save(tmp_path / f"{index}" / "vecnormalize.pkl")
        assert ope.load_policy(tmp_path / f"{index}" / "model").metadata.normalized


def test_ars_needs_and_finds_its_statistics(tmp_path):
    model = ARS("LinearPolicy", make_normalized_env(), n_delta=2, zero_policy=False, seed=0).learn(30)
    model.save(tmp_path / "model")
    with pytest.raises(ope.InputError, match="statistics were not found"):
        ope.load_policy(tmp_path / "model")
    model.env.save(tmp_path / "vecnormalize.pkl")
    assert_acts_with(ope.load_policy(tmp_path / "model"), model, model.env)


@pytest.mark.filterwarnings("ignore::sb3_ope.EvaluationWarning")
@pytest.mark.parametrize("algorithm", [A2C, DQN])
def test_the_callbacks_best_model_loads_after_a_second_learn(algorithm, tmp_path):
    model = make_tiny_model(algorithm, VecNormalize(make_vec_env("CartPole-v1", seed=0))).learn(20)
    callback = OffPolicyEvalCallback(eval_freq=300, best_model_save_path=tmp_path, estimator="model", verbose=0)
    model.learn(300, callback)
    policy = ope.load_policy(tmp_path / "best_model.zip")
    assert (policy.metadata.normalized, policy.notes) == (True, ())
