"""RecordCallback with wrappers, interruptions and faults."""

import errno
import gc
import os
import signal
import subprocess
import sys
import time
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, TimeLimit, TransformReward
from sb3_contrib import ARS
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.callbacks import (
    CheckpointCallback,
    ConvertCallback,
    EvalCallback,
    EveryNTimesteps,
    StopTrainingOnMaxEpisodes,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_ope.callbacks import RecordCallback
from sb3_ope.callbacks.recording import recorder, step_buffer
from sb3_ope.common.errors import EvaluationWarning, InputError
from sb3_ope.data.pooling import read_dataset
from sb3_ope.storage.directory import add_shard
from tests.callbacks.envs import (
    BOX,
    LivesWrapper,
    RandomWalkEnv,
    assert_matches_env_history,
    assert_whole_episodes_are_real,
    make_small_model,
    make_stepping_model,
    make_walk_envs,
    make_worker_envs,
    record_training,
    requires_fork,
    split_episodes,
)


@pytest.mark.parametrize("capacity", [1, 5])
def test_the_dataset_does_not_depend_on_the_flush_interval(tmp_path, monkeypatch, capacity):
    expected = record_training(make_small_model(DQN, make_walk_envs()), 64, tmp_path / "once")
    monkeypatch.setattr(step_buffer, "_MAX_STEPS", capacity)
    model = make_small_model(DQN, make_walk_envs())
    data = record_training(model, 64, tmp_path / "often")
    assert len(list((tmp_path / "often").iterdir())) > 5 and data.notes == ()
    assert_matches_env_history(data, model.env.get_attr("episodes"))
    np.testing.assert_array_equal(data.behavior.probs, expected.behavior.probs)


def test_memory_stays_flat_in_an_episode_that_never_ends(tmp_path, monkeypatch):
    class EndlessEnv(gym.Env):
        observation_space, action_space = spaces.Box(0, 1, (250,)), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.zeros(250, np.float32), {}

        def step(self, action):
            return np.zeros(250, np.float32), 0.0, False, False, {}

    def sample_memory(*_):
        if model.num_timesteps in (500, 2000):
            gc.collect()
            allocated_bytes.append(tracemalloc.get_traced_memory()[0])
        return True

    monkeypatch.setattr(step_buffer, "_MAX_STEPS", 250)
    model, allocated_bytes = make_stepping_model(EndlessEnv()), []
    tracemalloc.start()
    try:
        model.learn(2000, callback=[RecordCallback(tmp_path), ConvertCallback(sample_memory)])
    finally:
        tracemalloc.stop()
    assert allocated_bytes[1] - allocated_bytes[0] < 75_000  # the observations in between take 1,500,000 bytes
    assert read_dataset(tmp_path).lengths.tolist() == [2000]


def test_nothing_of_the_recorder_is_saved_with_the_model(tmp_path):
    def list_saved_keys(model):
        model.save(tmp_path / "model.zip")
        return [line.split(b":")[0] for line in zipfile.ZipFile(tmp_path / "model.zip").read("data").splitlines()]

    model = make_small_model(SAC, make_walk_envs(BOX))
    record_training(model, 32, tmp_path / "log")
    assert list_saved_keys(model) == list_saved_keys(make_small_model(SAC, make_walk_envs(BOX)).learn(32))


class ImageEnv(RandomWalkEnv):
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (36, 37, 1), np.uint8), vector=RandomWalkEnv.observation_space
    )

    def get_observation(self):
        return {"image": self.np_random.integers(0, 256, (36, 37, 1), np.uint8), "vector": super().get_observation()}


def test_dict_and_image_observations_are_raw_and_channel_first(tmp_path):
    env = VecNormalize(make_vec_env(ImageEnv, seed=0), norm_obs_keys=["vector"])
    data = record_training(make_small_model(A2C, env, "MultiInputPolicy"), 16, tmp_path)
    expected = [
        observation
        for episode in env.get_attr("episodes")[0]
        if episode["rewards"]
        for observation in episode["observations"]
    ]
    np.testing.assert_array_equal(
        data.observations["image"], [observation["image"].transpose(2, 0, 1) for observation in expected]
    )
    np.testing.assert_array_equal(data.observations["vector"], [observation["vector"] for observation in expected])


def test_stacked_frames_are_recorded_stacked(tmp_path):
    model = make_small_model(PPO, VecNormalize(VecFrameStack(make_walk_envs(n_envs=1), 2), clip_obs=1e6))
    data = record_training(model, 32, tmp_path)
    for actual, expected in zip(split_episodes(data), model.env.get_attr("episodes")[0], strict=False):
        frames = np.array([[0, 0], *expected["observations"]])
        np.testing.assert_allclose(actual.observations, np.c_[frames[:-1], frames[1:]], atol=1e-4)


def test_final_observations_are_not_clipped(tmp_path):
    model = make_small_model(PPO, VecNormalize(make_walk_envs(), clip_obs=0.1))
    assert_matches_env_history(record_training(model, 32, tmp_path), model.env.get_attr("episodes"))


@requires_fork
@pytest.mark.parametrize("clip_obs", [10, 0.1])
def test_envs_in_other_processes(tmp_path, clip_obs):
    envs = make_worker_envs(lambda: TimeLimit(RandomWalkEnv(), 6))
    data = record_training(make_small_model(PPO, VecNormalize(envs, clip_obs=clip_obs)), 32, tmp_path)
    assert_matches_env_history(data, envs.get_attr("episodes"))
    assert (data.horizon, data.notes) == (6, ())
    envs.close()


@pytest.mark.parametrize(
    ("wrapper", "expected_note"),
    [
        (lambda env: TransformReward(env, lambda reward: reward / 10), "rewards are not Monitor's"),
        (LivesWrapper, "episodes are not Monitor's"),
        (NormalizeObservation, "NormalizeObservation"),
    ],
)
def test_wrappers_that_change_what_is_estimated_are_noted(tmp_path, wrapper, expected_note):
    with pytest.warns(EvaluationWarning, match=expected_note):
        (note,) = record_training(make_stepping_model(wrapper(Monitor(RandomWalkEnv()))), 40, tmp_path).notes
    assert expected_note in note


def test_a_horizon_that_the_episodes_contradict_is_retracted(tmp_path, monkeypatch):
    monkeypatch.setattr(step_buffer, "_MAX_STEPS", 2)
    data = record_training(make_stepping_model(TimeLimit(RandomWalkEnv(end_probability=0), 50)), 12, tmp_path)
    assert data.horizon is None and "limit of 50" in data.notes[0]


def test_an_env_that_modifies_its_action_does_not_modify_the_dataset(tmp_path):
    class ActionModifyingEnv(RandomWalkEnv):
        def step(self, action):
            result = super().step(action)
            action *= 0
            return result

    for algorithm in (PPO, SAC):
        env = ActionModifyingEnv(BOX)
        assert_matches_env_history(
            record_training(make_small_model(algorithm, env), 32, tmp_path / algorithm.__name__), [env.episodes]
        )


@pytest.mark.parametrize("algorithm", [DQN, PPO])
@pytest.mark.parametrize("reset", [False, True])
def test_further_learn_calls_lose_nothing(tmp_path, algorithm, reset):
    env, callback = RandomWalkEnv(end_probability=0), RecordCallback(tmp_path)
    model = make_small_model(algorithm, env)
    runs = [model.learn(16, callback=callback, reset_num_timesteps=reset).start_time for _ in range(3)]
    data = read_dataset(tmp_path)
    assert_matches_env_history(data, [env.episodes])
    assert np.unique(data.segments["run"]).tolist() == runs
    assert data.segments["began_at"].tolist() == ([0, 6, 12] * 3 if reset else list(range(0, 48, 6)))


@pytest.mark.parametrize("algorithm", [DQN, PPO])
@pytest.mark.parametrize("intermediate_event", ["stop", "evaluate", "new callback"])
def test_resuming_never_joins_steps_that_do_not_belong_together(tmp_path, algorithm, intermediate_event):
    env, callback = RandomWalkEnv(end_probability=0), RecordCallback(tmp_path)
    model = make_small_model(algorithm, env)
    model.learn(16, callback=[callback, StopTrainingOnMaxEpisodes(2 if intermediate_event == "stop" else 99)])
    if intermediate_event == "evaluate":
        evaluate_policy(model, model.get_env(), 1)
    model.learn(
        16,
        callback=RecordCallback(tmp_path) if intermediate_event == "new callback" else callback,
        reset_num_timesteps=False,
    )
    data = read_dataset(tmp_path)
    assert_whole_episodes_are_real(data, env.episodes)
    assert (data.observations[data.rows + 1, 0] - data.observations[data.rows, 0] == 1).all()
    assert data.n_steps == model.num_timesteps - 1 and data.notes == ()


def test_a_loaded_model_in_a_new_env_is_recorded_from_its_first_step(tmp_path):
    make_small_model(DQN, RandomWalkEnv()).learn(16).save(tmp_path / "model")
    env = RandomWalkEnv()
    DQN.load(tmp_path / "model", env).learn(16, callback=RecordCallback(tmp_path / "log"), reset_num_timesteps=False)
    assert_matches_env_history(read_dataset(tmp_path / "log"), [env.episodes])
    assert read_dataset(tmp_path / "log").segments["began_at"][0] == 16


def test_evaluating_on_the_training_env_is_detected(tmp_path):
    env = RandomWalkEnv()
    model = make_small_model(DQN, env)
    with pytest.warns(EvaluationWarning, match="EvalCallback"):
        model.learn(80, callback=[EvalCallback(model.env, n_eval_episodes=1, eval_freq=15), RecordCallback(tmp_path)])
    assert_whole_episodes_are_real(read_dataset(tmp_path), env.episodes)
    assert read_dataset(tmp_path).n_steps == 75


def test_the_default_path_is_in_the_checkpoint_directory(tmp_path):
    evaluation = EvalCallback(make_walk_envs(n_envs=1), best_model_save_path=str(tmp_path / "a"))
    for name, saving_callback in {"a": evaluation, "b": CheckpointCallback(100, str(tmp_path / "b"))}.items():
        make_stepping_model(RandomWalkEnv()).learn(8, callback=[RecordCallback(), saving_callback])
        assert read_dataset(tmp_path / name / "episodes").n_steps == 8


def test_set_ups_that_cannot_be_recorded_are_refused_before_the_first_step(tmp_path):
    record_training(make_stepping_model(RandomWalkEnv()), 4, tmp_path / "taken")
    (tmp_path / "file").touch()
    callback = RecordCallback(tmp_path / "log")
    for model, callbacks, message in [
        (
            make_small_model(PPO, VecFrameStack(VecFrameStack(VecNormalize(make_walk_envs()), 2), 2)),
            callback,
            "outermost",
        ),
        (make_small_model(PPO, VecNormalize(VecNormalize(make_walk_envs()))), callback, "two VecNormalize"),
        (make_stepping_model(RandomWalkEnv(spaces.Discrete(2, start=1))), callback, "start at 0"),
        (make_stepping_model(RandomWalkEnv()), EveryNTimesteps(2, RecordCallback(tmp_path / "log")), "every step"),
        (ARS("LinearPolicy", RandomWalkEnv(BOX)), callback, "RecordEpisodes"),
        (make_small_model(PPO, RandomWalkEnv(BOX)), RecordCallback(tmp_path / "taken"), "action space"),
        (make_stepping_model(RandomWalkEnv()), RecordCallback(tmp_path / "file" / "log"), "cannot be made"),
        (make_stepping_model(RandomWalkEnv()), RecordCallback(), "has no path"),
        (make_stepping_model(RandomWalkEnv()), RecordCallback(tmp_path / "log", flush_seconds=0), "flush_seconds"),
    ]:
        with pytest.raises(InputError, match=message):
            model.learn(4, callback=callbacks)
        assert model.num_timesteps == 0


def test_a_failure_is_logged_and_training_continues_even_if_warnings_are_errors(tmp_path, caplog):
    class DoubledObservations(VecEnvWrapper):
        def reset(self):
            return 2 * self.venv.reset()

        def step_wait(self):
            observations, *rest = self.venv.step_wait()
            return 2 * observations, *rest

    model, callback = (
        make_small_model(PPO, DoubledObservations(VecNormalize(make_walk_envs()))),
        RecordCallback(tmp_path),
    )
    with warnings.catch_warnings(action="error", category=EvaluationWarning):
        model.learn(32, callback=callback)
    assert model.num_timesteps == 32 and "after VecNormalize" in str(callback.error)
    assert "has stopped" in caplog.text and "is incomplete" in caplog.text


@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_recording_resumes_after_a_full_disk(tmp_path, monkeypatch, fits_in_memory):
    def fail_temporarily(*arguments):
        if 10 < model.num_timesteps < 40:
            raise OSError(errno.ENOSPC, "No space left on device")
        add_shard(*arguments)

    monkeypatch.setattr(step_buffer, "_MAX_STEPS", 4)
    monkeypatch.setattr(recorder, "add_shard", fail_temporarily)
    monkeypatch.setattr(recorder, "_MAX_UNSAVED_BYTES", 10**6 if fits_in_memory else 0)
    env = RandomWalkEnv()
    model = make_stepping_model(env)
    with pytest.warns(EvaluationWarning, match="No space left"):
        model.learn(60, callback=RecordCallback(tmp_path))
    data = read_dataset(tmp_path)
    assert_whole_episodes_are_real(data, env.episodes)
    assert (data.n_steps, ["gaps" in note for note in data.notes]) == ((60, []) if fits_in_memory else (32, [True]))


def test_episodes_with_nan_are_left_out(tmp_path):
    env = RandomWalkEnv(end_probability=0)
    nan_env = TransformReward(env, lambda reward: np.nan if len(env.episodes) == 2 else reward)
    data = record_training(make_stepping_model(nan_env), 18, tmp_path)
    assert data.segments["clock"].tolist() == [0, 12] and "NaN" in data.notes[0]


def test_steps_reach_the_disk_after_ctrl_c_though_no_hook_runs(tmp_path):
    class InterruptedEnv(RandomWalkEnv):
        def step(self, action):
            if len(self.episodes) == 4:
                raise KeyboardInterrupt
            return super().step(action)

    env = InterruptedEnv()
    with pytest.raises(KeyboardInterrupt):
        make_stepping_model(env).learn(100, callback=RecordCallback(tmp_path, flush_seconds=0.2))
    deadline = time.monotonic() + 20
    while not (any(tmp_path.glob("*.parquet")) and len(read_dataset(tmp_path)) == 3) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert_matches_env_history(read_dataset(tmp_path), [env.episodes])


TRAINING_SCRIPT = """
import signal, sys
from stable_baselines3 import DQN
from sb3_ope.callbacks import RecordCallback
from tests.callbacks.envs import RandomWalkEnv, make_small_model

class PrintingEnv(RandomWalkEnv):
    def reset(self, **options):
        print(len(self.episodes), flush=True)
        return super().reset(**options)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
model = make_small_model(DQN, PrintingEnv())
model.learn(10**9, callback=RecordCallback(sys.argv[1], flush_seconds=float(sys.argv[2])))
"""


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize(("signal_name", "flush_seconds"), [("SIGKILL", 0.02), ("SIGINT", 1000)])
def test_a_real_run_that_is_killed_opens_whole_and_can_be_appended_to(tmp_path, signal_name, flush_seconds):
    command = [sys.executable, "-c", TRAINING_SCRIPT, str(tmp_path), str(flush_seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as child:
        try:
            while int(child.stdout.readline()) < 50 or (signal_name == "SIGKILL" and len(list(tmp_path.iterdir())) < 4):
                pass
            child.send_signal(getattr(signal, signal_name))
            episode_count = int([50, *child.communicate(timeout=60)[0].split()][-1])
        finally:
            child.kill()
    data = read_dataset(tmp_path)
    assert len(data) >= (episode_count - 1 if signal_name == "SIGINT" else 1)
    np.testing.assert_array_equal(data.rewards, data.actions + data.times + 1)
    assert record_training(make_stepping_model(RandomWalkEnv()), 10, tmp_path).n_steps == data.n_steps + 10
