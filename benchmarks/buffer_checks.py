"""False alarms and detections of the checks on replay buffers.

python -m benchmarks.buffer_checks

Each env has 16 clean runs: two seeds, VecNormalize or not (for a Box), one or two envs, two warm-up lengths. All save
to one directory, and every model is checked against every buffer, live and as a checkpoint. Runs that share a seed,
a warm-up and a directory are the hardest to tell apart. Further runs have a reward wrapper outside Monitor.
"""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_ope as ope
from sb3_ope.sb3_files.model_zip import SavedAttributes
from sb3_ope.sb3_files.monitor import MonitorHistory, check_monitor_returns

ENVS = {"CartPole-v1": DQN, "CliffWalking-v1": DQN, "Taxi-v4": DQN, "Pendulum-v1": SAC, "Hopper-v5": SAC}
TRANSFORMS = {"scale": lambda r: r / 10, "shift": lambda r: r - 0.5, "clip": lambda r: np.clip(r, -2, 0.9)}
STEPS, TIME_LIMIT = 1000, 25


def fill_buffer(
    env_id: str, seed: int, normalize: bool, n_envs: int, warm_up_steps: int, transform: Callable | None = None
) -> Any:
    wrapper = transform and partial(gym.wrappers.TransformReward, func=transform)
    env = make_vec_env(env_id, n_envs, seed, wrapper_class=wrapper, env_kwargs={"max_episode_steps": TIME_LIMIT})
    if normalize and isinstance(env.observation_space, gym.spaces.Box):  # SB3 fails on Discrete observations
        env = VecNormalize(env)
    options = {"gradient_steps": 0, "buffer_size": 2 * STEPS, "policy_kwargs": {"net_arch": [8]}}
    return ENVS[env_id]("MlpPolicy", env, learning_starts=warm_up_steps, seed=seed, **options).learn(STEPS)


def save_run(model: Any, path: Path) -> tuple[list[ope.Dataset], list[tuple[Any, Path | None]]]:
    """The run's dataset and its Monitor history, each from the live model and from its file."""
    model.save(checkpoint_path := path.with_suffix(".zip"))
    data = ope.from_replay_buffer(model.replay_buffer)
    live = MonitorHistory.from_attributes(lambda name: getattr(model, name, None))
    saved = MonitorHistory.from_attributes(SavedAttributes(checkpoint_path).get)
    return [data, data.attach_source(path.with_suffix(".pkl"))], [(live, None), (saved, checkpoint_path)]


def count_refusals(datasets: list[ope.Dataset], histories: list[tuple[Any, Path | None]]) -> int:
    count = 0
    for data, history in zip(datasets, histories, strict=True):
        try:
            check_monitor_returns(data, *history)
        except ope.InputError:
            count += 1
    return count


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(
        "| Env | Clean pairs refused | Wrapped runs refused | Final observations dropped, without VecNormalize | With |"
    )
    print("|---" * 5 + "|")
    for env_id in ENVS:
        with tempfile.TemporaryDirectory() as directory:
            configs = list(product((0, 1), (False, True), (1, 2), (STEPS // 2, STEPS)))
            runs = [save_run(fill_buffer(env_id, *config), Path(directory, str(i))) for i, config in enumerate(configs)]
            false_alarms = sum(count_refusals(first[0], second[1]) for first, second in product(runs, runs))
            wrapped = list(product(TRANSFORMS.values(), (False, True)))
            detections = sum(
                count_refusals(*save_run(fill_buffer(env_id, 2, normalize, 1, STEPS, transform), Path(directory, "w")))
                for transform, normalize in wrapped
            )
        is_dropped, is_normalized = np.array(
            [(not run[0][0].has_next.all(), c[1]) for run, c in zip(runs, configs, strict=True)]
        ).T
        print(
            f"| {env_id} | {false_alarms} of {2 * len(runs) ** 2} | {detections} of {2 * len(wrapped)} "
            f"| {is_dropped[~is_normalized].sum()} of 8 | {is_dropped[is_normalized].sum()} of 8 |",
            flush=True,
        )


if __name__ == "__main__":
    main()
