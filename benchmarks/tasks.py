"""The training runs that the accuracy benchmark evaluates."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm

from benchmarks import envs  # noqa: F401  (registers the small environments)


@dataclass(frozen=True)
class Run:
    env_id: str
    algorithm: type[BaseAlgorithm]
    steps: int
    settings: dict[str, Any]

    @property
    def horizon(self) -> int | None:
        return gym.spec(self.env_id).max_episode_steps


class CollectionConfig(NamedTuple):
    """A dataset of one frozen checkpoint with exploration."""

    checkpoint: int
    n_episodes: int
    epsilon: float


class Task(NamedTuple):
    """A run's checkpoints, evaluated on its replay buffer, its recording or a collected dataset."""

    group: str
    run: str
    log: CollectionConfig | None = None


def _make_dqn_settings(**changes: Any) -> dict[str, Any]:
    base = {
        "learning_rate": 1e-3,
        "batch_size": 64,
        "learning_starts": 1000,
        "target_update_interval": 250,
        "train_freq": 4,
        "exploration_fraction": 0.3,
        "exploration_final_eps": 0.1,
        "policy_kwargs": {"net_arch": [64, 64]},
    }
    return base | changes


def _make_sac_settings(**changes: Any) -> dict[str, Any]:
    return {"learning_rate": 1e-3, "batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]}} | changes


_CARTPOLE_DQN = _make_dqn_settings(learning_rate=2.3e-3, target_update_interval=10, train_freq=256, gradient_steps=128)

RUNS = {
    "cartpole-dqn": Run("CartPole-v1", DQN, 50_000, _CARTPOLE_DQN),
    "cartpole-ppo": Run("CartPole-v1", PPO, 30_000, {"n_steps": 1000, "batch_size": 200}),
    "acrobot-dqn": Run("Acrobot-v1", DQN, 60_000, _make_dqn_settings(gradient_steps=4, exploration_fraction=0.12)),
    "pendulum-sac": Run("Pendulum-v1", SAC, 12_000, _make_sac_settings(learning_starts=1000)),
    "frozenlake-dqn": Run("FrozenLake8x8-v1", DQN, 150_000, _make_dqn_settings(exploration_fraction=0.5)),
    "pricing-dqn": Run("Pricing-v0", DQN, 40_000, _make_dqn_settings(learning_rate=2e-4, learning_starts=4000)),
    "lunarlander-dqn": Run("LunarLander-v3", DQN, 100_000, _make_dqn_settings(gradient_steps=2, batch_size=128)),
    "halfcheetah-sac": Run("HalfCheetah-v5", SAC, 60_000, _make_sac_settings(learning_starts=5000, train_freq=2)),
    "hidden-trust-dqn": Run("HiddenTrust-v0", DQN, 10_000, _make_dqn_settings(learning_starts=500)),
    "jackpot-ppo": Run("Jackpot-v0", PPO, 20_000, {"n_steps": 500, "batch_size": 250}),
}

_CORE = ("cartpole-dqn", "cartpole-ppo", "acrobot-dqn", "pendulum-sac", "frozenlake-dqn", "pricing-dqn")

TASKS = {
    **{name: Task("core", name) for name in _CORE},
    **{name: Task("hard", name) for name in ("lunarlander-dqn", "halfcheetah-sac")},
    "hidden-state": Task("traps", "hidden-trust-dqn", CollectionConfig(-1, 3000, 0.8)),
    "never-visited": Task("traps", "acrobot-dqn", CollectionConfig(0, 30, 0.8)),
    "30-episodes": Task("traps", "cartpole-dqn", CollectionConfig(-1, 30, 0.3)),
    "rare-reward": Task("traps", "jackpot-ppo"),
}
