"""Write the files in this directory. Run it with the code of commit f17293f, which writes format 1.

three_shards/ is the exception: tests.data.test_format_1.write_three_shards shows its content.
"""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_ope as ope
from sb3_ope import callbacks, theory


class CountingEnv(gym.Env):
    """Episodes of five steps. Step t is observed as t, forbids action t % 3, and pays 10 t + action."""

    observation_space = spaces.Dict({"time": spaces.Discrete(6), "vector": spaces.Box(-9, 9, (2,))})
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.get_observation(), {}

    def step(self, action):
        self.time += 1
        return self.get_observation(), 10.0 * (self.time - 1) + int(action), False, self.time == 5, {}

    def get_observation(self):
        return {"time": self.time, "vector": np.float32([self.time, -self.time])}

    def action_masks(self):
        return np.arange(3) != self.time % 3


class NonfiniteEnv(gym.Env):
    """Episodes of one step. The third has a NaN reward."""

    observation_space = action_space = spaces.Discrete(2)
    episode_count = 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.episode_count += 1
        return 1, np.nan if self.episode_count == 3 else 1.0, True, False, {}


class FlushCallback(BaseCallback):
    """Flushes the recorder in mid-episode, and keeps SB3's own actions and log-probabilities."""

    def __init__(self, recorder):
        super().__init__()
        self.recorder, self.actions, self.log_probs = recorder, [], []

    def _on_step(self):
        self.actions.append(self.locals["actions"].tolist())
        self.log_probs.append(self.locals["log_probs"].tolist())
        if self.n_calls % 4 == 0:
            self.recorder.flush()
        return True


def write_files(directory):
    recorder = callbacks.RecordCallback(directory / "recorded")
    flusher = FlushCallback(recorder)
    options = {"n_steps": 12, "batch_size": 12, "seed": 0, "policy_kwargs": {"net_arch": [4]}}
    MaskablePPO("MultiInputPolicy", DummyVecEnv([CountingEnv] * 2), **options).learn(24, [recorder, flusher])
    expected = {"actions": flusher.actions, "log_probs": flusher.log_probs}

    callbacks.collect(ope.TabularPolicy(np.full((2, 2), 0.5)), NonfiniteEnv(), 5, seed=0).save(directory / "nonfinite")
    episodes = [
        {"observations": [0, 1, 2], "actions": [1, 0], "rewards": [1, index], "probs": [0.5, 0.25]}
        for index in range(3)
    ]
    ope.from_episodes(episodes, horizon=2).save(directory / "saved")

    env = gym.make("FrozenLake-v1", desc=["SG", "HH"], is_slippery=False, max_episode_steps=1)
    uniform = ope.TabularPolicy(np.full((4, 4), 0.25))
    data = theory.sample(theory.TabularMDP.from_env(env), uniform, 400, seed=0)
    improvement = ope.improve(None, data, baseline=uniform, return_range=(0, 1), mix=[0.5])
    improvement.save(directory / "tabular_improvement.npz")
    expected["lower_bound"] = improvement.verdict.lower_bound

    env = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    model = PPO("MlpPolicy", env, **options).learn(24)
    ope.Improvement(ope.load_policy(model), None, 1.0, (), env.observation_space, env.action_space).save(
        directory / "sb3_improvement.npz"
    )
    observations = np.float32([[1, 0, 0], [0, -1, 2], [-0.6, 0.8, -3]])
    expected["observations"] = observations.tolist()
    expected["predictions"] = model.predict(env.normalize_obs(observations), deterministic=True)[0].tolist()
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write_files(Path(sys.argv[1]))
