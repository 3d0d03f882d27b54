"""False alarms and misses of the VecNormalize checks: python -m benchmarks.normalization [SEED_COUNT]"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_ope as ope
from sb3_ope.sb3_files.run_directory import find_checkpoints, find_paired_statistics

STEP_COUNT = 1200
CHECKPOINT_COUNT = 5


class IndependentEnv(gym.Env):
    """One-step episodes with N(0.7, 1) observations: the hardest case, since no dynamics constrain the next one."""

    def __init__(self, size: int) -> None:
        self.observation_space, self.action_space = gym.spaces.Box(-np.inf, np.inf, (size,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.normal(0.7, 1, self.observation_space.shape).astype(np.float32), 0.0, True, False, {}


ENVS: dict[str, str | Callable[[], gym.Env]] = {
    **{name: name for name in ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1")},
    "independent, 4 dimensions": lambda: IndependentEnv(4),
    "independent, 1 dimension": lambda: IndependentEnv(1),
}


def train_model(name: str, seed: int, directory: Path, *, normalize: bool, on_policy: bool = False) -> BaseAlgorithm:
    """Only the saved observations and counters matter, so off-policy models stay in their warm-up."""
    env_count = 1 + seed % 2
    env = make_vec_env(ENVS[name], env_count, seed=10 * seed)
    algorithm = PPO if on_policy else DQN if isinstance(env.action_space, gym.spaces.Discrete) else SAC
    settings = {"n_steps": 60, "batch_size": 60, "n_epochs": 1} if on_policy else {"learning_starts": 10**6}
    model = algorithm("MlpPolicy", VecNormalize(env) if normalize else env, seed=10 * seed, device="cpu", **settings)
    save_frequency = (STEP_COUNT // CHECKPOINT_COUNT - 3) // env_count
    model.learn(STEP_COUNT, CheckpointCallback(save_frequency, directory, save_vecnormalize=True))
    model.save(directory / "final")
    if normalize:
        model.env.save(directory / "vecnormalize.pkl")
    return model


def is_rejected(checkpoint: Path, data: ope.Dataset | None = None, vec_normalize: Path | None = None) -> bool:
    try:
        policy = ope.load_policy(checkpoint, vec_normalize=vec_normalize)
        if data is not None:
            policy.bind_dataset(data)
    except ope.InputError:
        return True
    return False


def measure_rejections(name: str, seed_count: int, root: Path) -> dict[str, list[bool]]:
    rejections = defaultdict(list)
    other_data = ope.from_replay_buffer(train_model(name, 1000, root / "data", normalize=False).replay_buffer)
    for seed in range(seed_count):
        directory = root / f"raw_{seed}"
        own_data = ope.from_replay_buffer(train_model(name, seed, directory, normalize=False).replay_buffer)
        rejections["raw"] += [
            is_rejected(x, data) for x in find_checkpoints(directory) for data in (own_data, other_data)
        ]
        for on_policy in (True, False):
            directory, other_directory = (root / f"{on_policy}_{index}" for index in (seed, seed - 2))
            model = train_model(name, seed, directory, normalize=True, on_policy=on_policy)
            for checkpoint in find_checkpoints(directory):
                rejections["own file"].append(is_rejected(checkpoint))
                if seed >= 2:  # the same step and number of envs; copied, so that no checkpoint lies beside it
                    other = find_paired_statistics(other_directory / checkpoint.name)
                    (root / "copy.pkl").write_bytes((other or other_directory / "vecnormalize.pkl").read_bytes())
                    rejections["other run's file"].append(is_rejected(checkpoint, vec_normalize=root / "copy.pkl"))
        own_data = ope.from_replay_buffer(model.replay_buffer)
        for checkpoint in find_checkpoints(directory):
            (root / "alone").mkdir(exist_ok=True)
            (alone := root / "alone" / "model.zip").write_bytes(checkpoint.read_bytes())
            rejections["no file, own data"].append(is_rejected(alone, own_data))
            rejections["no file, other data"].append(is_rejected(alone, other_data))
    return rejections


def main(seed_count: int = 6) -> None:
    torch.set_num_threads(1)
    for name in ENVS:
        with tempfile.TemporaryDirectory() as root:
            rejections = measure_rejections(name, seed_count, Path(root))
        print(name, *(f"{key}: {sum(flags)}/{len(flags)}" for key, flags in rejections.items()), sep=" | ", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
