"""How often ``load`` detects next-step autoreset in a table: false alarms on clean tables, and misses on affected ones.

Run: python benchmarks/table_autoreset.py [--seeds N]
"""

import argparse
from collections import Counter
from itertools import product

import gymnasium as gym
import numpy as np
import pandas as pd

import sb3_ope as ope

ENV_IDS = ["FrozenLake-v1", "Blackjack-v1", "CliffWalking-v1", "CartPole-v1", "MountainCar-v0", "Pendulum-v1"]
TIME_LIMIT, ROW_COUNT = 20, 600


def log_table(env_id: str, env_count: int, mode: str, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """The table of a loop that logs every vector step of a random policy, and which rows are real steps."""
    envs = gym.make_vec(
        env_id,
        env_count,
        "sync",
        vector_kwargs={"autoreset_mode": mode},
        wrappers=[gym.wrappers.FlattenObservation] if env_id == "Blackjack-v1" else [],
        max_episode_steps=TIME_LIMIT,
    )
    envs.action_space.seed(seed)
    observations, rows, is_real = envs.reset(seed=seed * env_count)[0], [], []
    episodes, has_ended = np.arange(env_count), np.zeros(env_count, bool)
    for _ in range(ROW_COUNT // env_count):
        actions = envs.action_space.sample()
        next_observations, rewards, terminated, truncated, _ = envs.step(actions)
        rows += zip(episodes, observations, actions, rewards, next_observations, terminated, truncated, strict=True)
        is_real += list(~has_ended | (mode != "NextStep"))
        observations, has_ended, episodes = next_observations, terminated | truncated, episodes.copy()
        episodes[has_ended] = episodes.max() + 1 + np.arange(has_ended.sum())
    table = pd.DataFrame(rows, columns=["episode", "obs", "action", "reward", "next_obs", "terminated", "truncated"])
    return table, np.array(is_real)


def is_detected(table: pd.DataFrame, horizon: int | None) -> bool:
    try:
        return ope.load(table, columns={"step": None}, horizon=horizon).n_steps < len(table)
    except ope.InputError as error:
        if "autoreset" not in str(error):
            raise
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seed_count = parser.parse_args().seeds
    print("| Env | False alarms | Detected with `next_obs` | Detected without it |\n|---|---|---|---|")
    for env_id in ENV_IDS:
        totals, detections = Counter(), Counter()
        for seed, env_count in product(range(seed_count), (1, 4)):
            affected, is_real = log_table(env_id, env_count, "NextStep", seed)
            tables = [
                (affected, True),
                (affected[is_real], False),
                (log_table(env_id, env_count, "SameStep", seed)[0], False),
            ]
            for (table, is_affected), is_sparse, has_next, horizon in product(
                tables, (False, True), (False, True), (None, TIME_LIMIT)
            ):
                if is_sparse:
                    table = table.assign(reward=table["reward"] * (table["terminated"] | table["truncated"]))
                key = has_next if is_affected else "clean"
                totals[key] += 1
                detections[key] += is_detected(table if has_next else table.drop(columns="next_obs"), horizon)
        cells = [f"{detections[key]} of {totals[key]}" for key in ("clean", True, False)]
        print(f"| {env_id} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
