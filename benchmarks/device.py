"""The same ranking on each device: its time on the clock, and its error.

python -m benchmarks.device [RUN_DIRECTORY...]
"""

import json
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch

import sb3_ope as ope

RUNS = [Path(__file__).parent / "cache" / f"{name}-100" for name in ("acrobot-dqn", "halfcheetah-sac")]


def main() -> None:
    warnings.simplefilter("ignore", ope.EvaluationWarning)
    torch.linalg.qr(torch.ones(2, 2, device="cuda"))  # CUDA's start-up is paid once, and left out
    print(torch.cuda.get_device_name(), "| Run | Device | Seconds | Mean error | Covered |", "|---" * 5 + "|", sep="\n")
    for directory in list(map(Path, sys.argv[1:])) or RUNS:
        truths = json.loads((directory / "truth.json").read_text())
        for device in ("cpu", "cuda"):
            data, start_time = ope.load(directory / "replay_buffer.pkl"), time.perf_counter()
            rows = ope.compare(directory, data, device=device).to_frame()
            seconds, truth = time.perf_counter() - start_time, np.array([truths[name]["value"] for name in rows.policy])
            error, covered = (
                (rows.value - truth).abs().mean() / np.ptp(truth),
                (rows.low <= truth) & (truth <= rows.high),
            )
            print(f"| {directory.name} | {device} | {seconds:.1f} | {error:.3f} | {covered.sum()} |", flush=True)


if __name__ == "__main__":
    main()
