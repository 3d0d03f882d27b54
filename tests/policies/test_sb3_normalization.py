import shutil
from contextlib import nullcontext
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_ope as ope
from sb3_ope.callbacks import RecordCallback
from sb3_ope.data.provenance import Provenance
from sb3_ope.policies.normalization.likelihood import estimate_normalization_probability
from sb3_ope.sb3_files.run_directory import find_checkpoints
from tests.policies.test_sb3 import BOX, OBSERVATIONS, VECTOR
from tests.readers.buffer_envs import WanderingEnv, make_tiny_model

MISSING_STATISTICS = "VecNormalize.*vec_normalize=False"


def make_pendulum():
    return DummyVecEnv([lambda: gym.make("Pendulum-v1")])


def make_cartpole():
    return DummyVecEnv([lambda: gym.make("CartPole-v1")])


def train_with_checkpoints(algorithm, env, directory, steps=120, save_vecnormalize=True, callbacks=(), **settings):
    checkpoint_callback = CheckpointCallback(steps // 3, directory, save_vecnormalize=save_vecnormalize)
    model = make_tiny_model(algorithm, env, **settings).learn(steps, [checkpoint_callback, *callbacks])
    model.save(directory / "final")
    return model


def assert_acts_with(policy, model, statistics):
    inputs = statistics.normalize_obs(OBSERVATIONS) if statistics else OBSERVATIONS
    expected = model.predict(inputs, deterministic=True)[0]
    np.testing.assert_array_equal(policy.action_distribution(OBSERVATIONS).actions, expected)


def test_the_network_sees_each_observation_normalized_exactly_once(tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: WanderingEnv(spaces.Box(0, 200, (1,)), spaces.Box(-99, 99, (1,)))]))
    env.obs_rms.mean[:], env.obs_rms.var[:] = 100, 10**2
    model = PPO("MlpPolicy", env, policy_kwargs={"net_arch": []}, device="cpu")
    model.policy.action_net.weight.data.fill_(1)  # the action is the network's input
    model.save(tmp_path / "model")
    env.save(tmp_path / "numbers.pkl")
    for source, statistics in [(model, None), (model.policy, env), (tmp_path / "model", tmp_path / "numbers.pkl")]:
        policy = ope.load_policy(source, vec_normalize=statistics)
        np.testing.assert_allclose(policy.action_distribution(np.array([[110.0], [999.0]])).actions, [[1], [10]])
    assert (env.obs_rms.mean, env.obs_rms.var, env.obs_rms.count, env.training) == (100, 100, 1e-4, True)
    env.obs_rms.mean[:] = 0
    assert policy.action_distribution(np.array([[110.0]])).actions == pytest.approx(1)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_each_checkpoint_gets_its_own_statistics(algorithm, tmp_path):
    model = train_with_checkpoints(algorithm, VecNormalize(make_pendulum()), tmp_path)
    model.env.save(tmp_path / "vec_normalize.pkl")
    pairs = {f"rl_model_{n}_steps": f"rl_model_vecnormalize_{n}_steps.pkl" for n in (40, 80, 120)}
    for name, statistics in (pairs | {"final": "vec_normalize.pkl"}).items():
        policy = ope.load_policy(tmp_path / name)
        assert_acts_with(
            policy, algorithm.load(tmp_path / name), VecNormalize.load(tmp_path / statistics, make_pendulum())
        )
        assert policy.notes == ()
    with pytest.raises(ope.InputError, match=r"not those of rl_model_40_steps.zip.*check_statistics=False"):
        ope.load_policy(tmp_path / "rl_model_40_steps", vec_normalize=model.env)
    unchecked = ope.load_policy(tmp_path / "rl_model_40_steps", vec_normalize=model.env, check_statistics=False)
    assert_acts_with(unchecked, algorithm.load(tmp_path / "rl_model_40_steps"), model.env)
    assert ("step 120" if algorithm is PPO else "another run or step") in unchecked.notes[0]


def test_an_on_policy_model_without_its_statistics_is_rejected(tmp_path):
    model = train_with_checkpoints(PPO, VecNormalize(make_pendulum()), tmp_path, save_vecnormalize=False)
    path = tmp_path / "final"
    for source in (
        path,
        PPO.load(path),
        PPO.load(path, make_pendulum()),
        PPO.load(path, VecNormalize(make_pendulum())),
    ):
        with pytest.raises(ope.InputError, match=MISSING_STATISTICS):
            ope.load_policy(source)
    assert_acts_with(ope.load_policy(path, vec_normalize=False), model, None)


@pytest.mark.parametrize(("algorithm", "make_env"), [(SAC, make_pendulum), (DQN, make_cartpole)])
def test_the_dataset_reveals_an_off_policy_model_that_lacks_its_statistics(algorithm, make_env, tmp_path):
    model = train_with_checkpoints(algorithm, VecNormalize(make_env()), tmp_path, save_vecnormalize=False)
    data = ope.from_replay_buffer(model.replay_buffer)
    for path in find_checkpoints(tmp_path):
        with pytest.raises(ope.InputError, match=MISSING_STATISTICS):
            ope.load_policy(path).bind_dataset(data)
        ope.load_policy(path, vec_normalize=False).bind_dataset(data)


@pytest.mark.parametrize("normalized", [False, True])
def test_a_wrapped_buffer_or_another_runs_dataset_also_reveals_normalization(normalized, tmp_path):
    env = VecNormalize(make_cartpole()) if normalized else make_cartpole()
    model = make_tiny_model(DQN, env, buffer_size=250).learn(400, CheckpointCallback(50, tmp_path))
    for owner in (model, make_tiny_model(DQN, make_cartpole(), seed=9).learn(400)):
        data, alarms = ope.from_replay_buffer(owner.replay_buffer), []
        for path in find_checkpoints(tmp_path):
            try:
                policy = ope.load_policy(path).bind_dataset(data)
                alarms.append(bool(policy.notes))
            except ope.InputError:
                alarms.append(True)
        assert alarms == [normalized] * 8


@pytest.mark.parametrize(("algorithm", "make_env"), [(SAC, make_pendulum), (DQN, make_cartpole), (PPO, make_cartpole)])
def test_unnormalized_runs_raise_no_alarm_on_their_own_dataset_or_another(algorithm, make_env, tmp_path):
    model = train_with_checkpoints(
        algorithm, make_env(), tmp_path, steps=200
    )  # Pendulum's final model is saved right after a reset
    other = make_tiny_model(DQN if algorithm is PPO else algorithm, make_env(), seed=9).learn(800)
    for owner in (other,) if algorithm is PPO else (model, other):
        data = ope.from_replay_buffer(owner.replay_buffer)
        for source in (*find_checkpoints(tmp_path), model):
            policy = ope.load_policy(source).bind_dataset(data)
            assert policy.notes == ()


class CircleEnv(gym.Env):
    """Independent uniform points on a circle, which normalization hardly moves."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        angle = self.np_random.uniform(0, 2 * np.pi)
        return np.float32([1.3 * np.cos(angle), 1.3 * np.sin(angle)]), 0.0, False, False, {}


@pytest.mark.parametrize("normalized", [False, True])
def test_an_input_that_violates_an_invariant_reveals_normalization(normalized, tmp_path):
    env = DummyVecEnv([CircleEnv])
    train_with_checkpoints(DQN, VecNormalize(env) if normalized else env, tmp_path, steps=300, save_vecnormalize=False)
    data = ope.from_replay_buffer(make_tiny_model(DQN, CircleEnv(), seed=9).learn(300).replay_buffer)
    for path in find_checkpoints(tmp_path):
        with pytest.raises(ope.InputError, match=MISSING_STATISTICS) if normalized else nullcontext():
            policy = ope.load_policy(path).bind_dataset(data)
            assert policy.notes == ()


def test_an_invariant_of_the_dataset_alone_is_not_evidence():
    x = np.random.default_rng(0).normal(0, 0.1, (40, 21, 1)).cumsum(axis=1) + 5
    episodes = [{"observations": o, "actions": [0] * 20, "rewards": [0] * 20} for o in np.dstack([x, 2 * x])]
    raw, inputs = np.array([[5.0, 10.3]]), np.array([[5.05, 10.35]])  # the model's run left the line y = 2x
    assert estimate_normalization_probability(raw, inputs, ope.from_episodes(episodes), step_count=7) < 0.01


@pytest.mark.parametrize(("mean", "min_detections", "max_false_alarms"), [(0.7, 36, 6), (0.0, 0, 0)])
def test_normalization_is_detected_without_dynamics_unless_it_changes_nothing(mean, min_detections, max_false_alarms):
    rng = np.random.default_rng(0)
    episodes = [{"observations": [x, x], "actions": [0], "rewards": [0]} for x in rng.normal(mean, 1, (1000, 1))]
    data, detection_count, false_alarm_count = ope.from_episodes(episodes), 0, 0
    for history in rng.normal(mean, 1, (40, 500, 1)):
        raw, normalized = history[-1:], (history[-1:] - history.mean()) / history.std()
        detection_count += estimate_normalization_probability(raw, normalized, data, 500) > 2 / 3
        false_alarm_count += estimate_normalization_probability(raw, history[:1], data, 500) > 2 / 3
    assert detection_count >= min_detections and false_alarm_count <= max_false_alarms


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_normalizing_only_rewards_leaves_observations_raw(algorithm, tmp_path):
    model = train_with_checkpoints(algorithm, VecNormalize(make_pendulum(), norm_obs=False), tmp_path)
    for source in (model, tmp_path / "final"):
        assert_acts_with(ope.load_policy(source), model, None)


@pytest.mark.filterwarnings("ignore:Evaluation environment")
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_best_model_does_not_use_another_steps_statistics(algorithm, tmp_path):
    eval_callback = EvalCallback(VecNormalize(make_cartpole()), None, None, 1, 70, None, str(tmp_path), verbose=0)
    train_with_checkpoints(algorithm, VecNormalize(make_cartpole()), tmp_path, callbacks=[eval_callback])
    with pytest.raises(ope.InputError, match=MISSING_STATISTICS):
        ope.load_policy(tmp_path / "best_model")


def test_statistics_left_by_an_earlier_run_are_not_used(tmp_path):
    train_with_checkpoints(PPO, VecNormalize(make_pendulum()), tmp_path)
    model = train_with_checkpoints(PPO, make_pendulum(), tmp_path)
    assert_acts_with(ope.load_policy(tmp_path / "final"), model, None)
    train_with_checkpoints(SAC, make_pendulum(), tmp_path)
    with pytest.raises(ope.InputError, match="from another run"):
        ope.load_policy(tmp_path / "rl_model_80_steps")


def test_a_zoo_run_has_statistics_for_its_final_model_only(tmp_path):
    model = train_with_checkpoints(PPO, VecNormalize(make_pendulum()), tmp_path, save_vecnormalize=False)
    shutil.move(tmp_path / "final.zip", tmp_path / "Pendulum-v1.zip")
    (tmp_path / "Pendulum-v1").mkdir()
    (tmp_path / "Pendulum-v1" / "config.yml").touch()
    model.env.save(tmp_path / "Pendulum-v1" / "vecnormalize.pkl")
    final = ope.load_policy(tmp_path / "Pendulum-v1")
    assert_acts_with(final, model, model.env)
    assert final.notes == ()
    with pytest.raises(ope.InputError, match=r"step 120, and the model is from step 40. RL Zoo keeps one set"):
        ope.load_policy(tmp_path / "rl_model_40_steps")
    unchecked = ope.load_policy(tmp_path / "rl_model_40_steps", check_statistics=False)
    assert_acts_with(unchecked, PPO.load(tmp_path / "rl_model_40_steps"), model.env)
    assert "RL Zoo keeps one set" in unchecked.notes[0]


@pytest.mark.parametrize("normalized", [False, True])
def test_recorded_episodes_state_whether_their_run_was_normalized(normalized, tmp_path):
    env = VecNormalize(make_pendulum()) if normalized else make_pendulum()
    train_with_checkpoints(
        SAC, env, tmp_path, save_vecnormalize=False, callbacks=[RecordCallback(tmp_path / "episodes")]
    )
    data = ope.load(tmp_path)
    for path in find_checkpoints(tmp_path):
        with pytest.raises(ope.InputError, match=MISSING_STATISTICS) if normalized else nullcontext():
            policy = ope.load_policy(path).bind_dataset(data)
            assert policy.notes == ()
            assert policy.training_points[0].run == data.segments["run"][0]


def test_a_bare_policy_relies_on_the_provenance_of_the_dataset():
    model = make_tiny_model(SAC, make_pendulum()).learn(5)
    data, policy = ope.from_replay_buffer(model.replay_buffer), ope.load_policy(model.policy)
    policy = policy.bind_dataset(data)
    assert "may have been trained with VecNormalize" in policy.notes[0]
    policy = policy.bind_dataset(replace(data, provenance=Provenance(normalized=False)))
    assert policy.notes == ()
    with pytest.raises(ope.InputError, match=MISSING_STATISTICS):
        policy.bind_dataset(replace(data, provenance=Provenance(normalized=True)))


def test_only_the_chosen_keys_of_a_dict_are_normalized(tmp_path):
    space = spaces.Dict({"scaled": VECTOR, "plain": VECTOR})
    env = VecNormalize(DummyVecEnv([lambda: WanderingEnv(space, BOX)]), norm_obs_keys=["scaled"])
    model = make_tiny_model(SAC, env, "MultiInputPolicy", buffer_size=10).learn(3)
    model.save(tmp_path / "model")
    env.save(tmp_path / "vecnormalize.pkl")
    raw = {key: value[None] for key, value in space.sample().items()}
    expected = model.predict(env.normalize_obs(raw), deterministic=True)[0]
    for source in (model, tmp_path / "model"):
        np.testing.assert_allclose(ope.load_policy(source).action_distribution(raw).actions, expected, atol=1e-6)


def test_unusable_statistics_are_refused(tmp_path):
    model = make_tiny_model(PPO, make_pendulum())
    make_tiny_model(SAC, make_pendulum()).save_replay_buffer(tmp_path / "buffer.pkl")
    for argument, message in [
        (True, "is a bool"),
        (tmp_path / "absent.pkl", "does not exist"),
        (tmp_path / "buffer.pkl", "not a VecNormalize"),
        (VecNormalize(make_cartpole()), r"shape \(4,\)"),
        (VecNormalize(VecNormalize(make_pendulum())), "twice"),
    ]:
        with pytest.raises(ope.InputError, match=message):
            ope.load_policy(model, vec_normalize=argument)
