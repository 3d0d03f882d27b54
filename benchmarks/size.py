"""Memory and time to load and evaluate large datasets, at a tenth of the size and at the full one.

python -m benchmarks.size [vectors frames skewed]

Each dataset is measured in a process of its own, on Linux. Memory is the peak resident size. "Above" excludes what
the process held before it opened the dataset: the interpreter, the libraries and the policy.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import sb3_ope as ope
from sb3_ope.common.segments import Ending, make_segments
from sb3_ope.data.behavior import Behavior

LENGTH = 100
VECTOR = spaces.Box(-np.inf, np.inf, (4,), np.float32)  # as small as CartPole's, which makes the limit tight
FRAME = spaces.Box(0, 255, (4, 84, 84), np.uint8)
ACTIONS = spaces.Discrete(2)
STEPS_PER_SHARD = {"vectors": 200_000, "frames": 2000}
FULL_SIZE = {"vectors": 10_000_000, "frames": 200_000, "skewed": 1_000_000}


class PixelExtractor(BaseFeaturesExtractor):
    """Reads four pixels, because the time of a real CNN is not what this benchmark measures."""

    def __init__(self, observation_space: spaces.Box) -> None:
        super().__init__(observation_space, 4)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return observations[:, :, 0, 0]


def create_policy(kind: str) -> ActorCriticPolicy:
    """An untrained PPO policy. It is close to the uniform behavior policy, so DR runs in full."""
    torch.manual_seed(0)
    options = {"features_extractor_class": PixelExtractor} if kind == "frames" else {}
    return ActorCriticPolicy(FRAME if kind == "frames" else VECTOR, ACTIONS, lambda _: 0.0, **options)


def sample_dataset(episode_count: int, length: int, rng: np.random.Generator, as_frames: bool = False) -> ope.Dataset:
    """A noisy point that uniform random actions move. The reward is 1 minus its first coordinate squared."""
    actions = rng.integers(2, size=(episode_count, length))
    states = rng.normal(0, 0.1, (episode_count, length + 1, 4)).astype(np.float32)
    for t in range(length):
        states[:, t + 1] += 0.8 * states[:, t] + 0.2 * (actions[:, t, None] - 0.5)
    observations = states.reshape(-1, 4)
    if as_frames:
        intensities = np.clip(128 + 100 * observations, 0, 255).astype(np.uint8)
        observations = intensities[:, :, None, None] + np.arange(84, dtype=np.uint8)[:, None] * np.ones(84, np.uint8)
    return ope.Dataset(
        observations,
        actions.ravel(),
        1 - states[:, :-1, 0].ravel().astype(float) ** 2,
        make_segments(np.full(episode_count, length), Ending.TRUNCATED if length == LENGTH else Ending.TERMINATED),
        observation_space=FRAME if as_frames else VECTOR,
        action_space=ACTIONS,
        behavior=Behavior(np.full(actions.size, np.log(0.5)), probs=np.full((actions.size, 2), 0.5)),
    )


def sample_shards(kind: str, steps: int) -> Iterator[ope.Dataset]:
    rng = np.random.default_rng(0)
    if kind == "skewed":  # half of the steps in one episode, and half in episodes of ten
        yield from (sample_dataset(1, steps // 2, rng), sample_dataset(steps // 20, 10, rng))
        return
    for _ in range(steps // STEPS_PER_SHARD[kind]):
        yield sample_dataset(STEPS_PER_SHARD[kind] // LENGTH, LENGTH, rng, kind == "frames")


def write_dataset(kind: str, steps: int, directory: str) -> int:
    """Returns the raw size: the bytes of the dataset's arrays."""
    size = 0
    for data in sample_shards(kind, steps):
        assert data.behavior is not None
        data.save(directory)
        arrays = (data.observations, data.actions, data.rewards, data.segments, *data.behavior.get_columns().values())
        size += sum(array.nbytes for array in arrays)
    return size


def get_memory_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_tasks(kind: str, directory: str, estimators: list[str]) -> list[tuple[str, float, int, int, str]]:
    """For loading and then each estimator: CPU seconds, the peak so far, the size beforehand, and the result."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ope.EvaluationWarning)
    policy = create_policy(kind)
    for module in ("pandas", "sb3_ope.storage.directory", "sb3_ope.models.neural.model"):  # imported lazily
        import_module(module)

    baseline_bytes, start = get_memory_bytes("VmRSS"), time.process_time()
    data = ope.load(directory)
    rows = [("load", time.process_time() - start, get_memory_bytes("VmHWM"), baseline_bytes, "")]
    for name in estimators:
        start = time.process_time()
        estimator, _, mode = name.partition(" ")
        estimate = ope.evaluate(policy, data, estimator, deterministic=not mode, vec_normalize=False)
        result = f"{estimate.value:.2f} [{estimate.low:.2f}, {estimate.high:.2f}] by {estimate.estimator}"
        rows.append((name, time.process_time() - start, get_memory_bytes("VmHWM"), baseline_bytes, result))
    return rows


def run_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(FULL_SIZE))
    parser.add_argument("--estimator", action="append", help="such as 'wdr stochastic'; it replaces the defaults")
    parser.add_argument("--shares", nargs="+", type=float, default=[0.1, 1], help="of the full size")
    options = parser.parse_args()
    print("| Dataset | Steps | Raw, MB | Task | CPU, s | Peak, MB | Above, x raw | Result |\n" + "|---" * 8 + "|")
    for kind in options.kinds:
        default_estimators = ["step_wis stochastic", "auto"] + ["auto stochastic"] * (kind == "vectors")
        for steps in (round(share * FULL_SIZE[kind]) for share in options.shares):
            with tempfile.TemporaryDirectory() as directory:
                raw_bytes = write_dataset(kind, steps, directory)
                rows = run_in_new_process(measure_tasks, kind, directory, options.estimator or default_estimators)
            for task, seconds, peak, baseline_bytes, result in rows:
                figures = f"{seconds:.1f} | {peak / 1e6:,.0f} | {(peak - baseline_bytes) / raw_bytes:.2f}"
                print(f"| {kind} | {steps:,} | {raw_bytes / 1e6:,.0f} | {task} | {figures} | {result} |", flush=True)


if __name__ == "__main__":
    main()
