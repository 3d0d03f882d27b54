"""What RecordCallback costs: CPU time inside it, disk writes included, as a share of the rest of training.

python -m benchmarks.recording_overhead
"""

import argparse
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ope.callbacks import RecordCallback
from sb3_ope.callbacks.recording.recorder import Recorder

REPEATS = 3
HOOKS = (
    "init_callback",
    "on_training_start",
    "on_rollout_start",
    "update_locals",
    "on_step",
    "on_rollout_end",
    "on_training_end",
)
# Name: the model at SB3's default settings, its steps, and the most that recording may cost.
CASES: dict[str, tuple[Callable[[], Any], int, float]] = {
    "DQN CartPole": (lambda: DQN("MlpPolicy", "CartPole-v1", seed=0), 30_000, 0.06),
    "PPO CartPole": (lambda: PPO("MlpPolicy", "CartPole-v1", seed=0), 20_480, 0.03),
    "PPO Pendulum, 4 envs, VecNormalize": (
        lambda: PPO("MlpPolicy", VecNormalize(make_vec_env("Pendulum-v1", 4)), seed=0),
        16_384,
        0.03,
    ),
    "A2C CartPole": (lambda: A2C("MlpPolicy", "CartPole-v1", seed=0), 15_000, 0.03),
    "SAC Pendulum": (lambda: SAC("MlpPolicy", "Pendulum-v1", seed=0), 1_000, 0.03),
    "TD3 Pendulum, Gaussian noise": (
        lambda: TD3("MlpPolicy", "Pendulum-v1", action_noise=NormalActionNoise([0.0], [0.1]), seed=0),
        1_000,
        0.03,
    ),
}


def measure_overhead(model: Any, step_count: int) -> tuple[float, float]:
    """The CPU seconds spent in the recorder, and in the rest of ``learn``."""
    durations: list[float] = []

    def add_timer(function: Callable[..., Any], is_counted: Callable[[], bool] | None = None) -> Callable[..., Any]:
        def call_with_timer(*arguments: Any) -> Any:
            start = time.thread_time()
            result = function(*arguments)
            if is_counted is None or is_counted():
                durations.append(time.thread_time() - start)
            return result

        return call_with_timer

    flush = Recorder.flush
    # Flushes in the main thread happen inside a hook, and are counted there.
    Recorder.flush = add_timer(flush, lambda: threading.current_thread() is not threading.main_thread())
    with tempfile.TemporaryDirectory() as directory:
        callback = RecordCallback(directory)
        for name in HOOKS:
            setattr(callback, name, add_timer(getattr(callback, name)))
        start = time.process_time()
        model.learn(step_count, callback=callback)
        total = time.process_time() - start
    Recorder.flush = flush
    assert callback.error is None
    return sum(durations), total - sum(durations)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name_filter", nargs="?", default="", help="run the cases whose name contains this")
    name_filter = parser.parse_args().name_filter
    torch.set_num_threads(1)
    print("| Run | Steps | Recorder, µs per step | Share of training: median (range) | Limit |\n|---|---|---|---|---|")
    within_limits = True
    for name, (build_model, steps, limit) in CASES.items():
        if name_filter in name:
            runs = sorted(
                (measure_overhead(build_model(), steps) for _ in range(REPEATS)), key=lambda run: run[0] / run[1]
            )
            recorder, training = runs[REPEATS // 2]
            share_range = " to ".join(f"{run[0] / run[1]:.1%}" for run in (runs[0], runs[-1]))
            within_limits &= recorder / training <= limit
            cost = f"{recorder / steps * 1e6:.0f} | {recorder / training:.1%} ({share_range})"
            print(f"| {name} | {steps:,} | {cost} | {limit:.0%} |", flush=True)
    return 0 if within_limits else 1


if __name__ == "__main__":
    sys.exit(main())
