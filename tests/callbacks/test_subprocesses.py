"""Envs in worker processes, and processes that end abruptly."""

import signal
import subprocess
import sys

import gymnasium as gym
import pytest

import sb3_ope as ope
from sb3_ope.callbacks import RecordEpisodes
from tests.callbacks.envs import RandomWalkEnv, make_worker_envs, record_with, requires_fork

pytestmark = requires_fork

# Forking each scenario from one interpreter avoids importing torch four times.
SCENARIOS = """
import multiprocessing, os, signal, sys
import gymnasium as gym
from stable_baselines3.common.vec_env import SubprocVecEnv
from sb3_ope.callbacks import RecordEpisodes

def run_scenario(name):
    make_env = lambda: RecordEpisodes(gym.make("CartPole-v1"), os.path.join(sys.argv[1], name), flush_seconds=1000)
    os.setpgid(0, 0)
    # Forked workers inherit each other's pipes, so several of them never notice that their parent was killed.
    env_count = 1 if name == "parent_sigterm" else 2
    envs = SubprocVecEnv([make_env] * env_count, start_method="fork")
    envs.reset()
    for _ in range(100 // env_count):
        envs.step([0] * env_count)
    if name == "close":
        envs.close()
    elif name == "exception":
        raise RuntimeError
    elif name == "parent_sigterm":
        os.kill(os.getpid(), signal.SIGTERM)
    else:
        os.killpg(os.getpid(), signal.SIGTERM)

for name in sys.argv[2:]:
    process = multiprocessing.get_context("fork").Process(target=run_scenario, args=(name,))
    process.start()
    process.join()
    print(process.exitcode, flush=True)
"""


def test_workers_write_every_step_however_their_parent_ends(tmp_path):
    names = ["close", "exception", "parent_sigterm", "group_sigterm"]
    # The output pipe closes when the last worker exits.
    result = subprocess.run([sys.executable, "-c", SCENARIOS, tmp_path, *names], capture_output=True, timeout=120)
    assert result.stdout.split() == [b"0", b"1", b"-15", b"-15"], result.stderr
    assert [ope.load(tmp_path / name).n_steps for name in names] == [100] * 4


def test_the_programs_own_signal_handler_is_kept(tmp_path):
    def handle_signal(*_):
        pass

    previous_handler = signal.signal(signal.SIGTERM, handle_signal)
    try:
        env = RecordEpisodes(RandomWalkEnv(), tmp_path)
        env.reset(), env.step(0)
        assert signal.getsignal(signal.SIGTERM) is handle_signal
        env.close()
        assert signal.getsignal(signal.SIGTERM) is handle_signal
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@pytest.mark.parametrize("recorder", ["callback", "collect"])
@pytest.mark.parametrize("horizon", [500, None])
def test_a_lambda_in_the_spec_does_not_reach_pickle(tmp_path, recorder, horizon):
    envs = make_worker_envs(
        lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1", max_episode_steps=horizon or -1), lambda r: r / 2)
    )
    data = record_with(recorder, envs, 4, tmp_path)
    assert data.horizon == horizon and (data.rewards == 0.5).all()
    envs.close()
