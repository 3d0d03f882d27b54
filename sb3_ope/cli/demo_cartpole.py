"""The demo's first part: a real DQN run, estimated from its own data before any checkpoint is rolled out."""

from itertools import count
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ope.api.evaluation import compare
from sb3_ope.api.ranking import Ranking
from sb3_ope.callbacks import RecordCallback
from sb3_ope.common.formatting import create_table, format_number
from sb3_ope.common.progress import track_progress
from sb3_ope.report.plots import plot_ranking, save_figure
from sb3_ope.sb3_files.run_directory import find_checkpoints

ENV_ID = "CartPole-v1"
N_CHECKPOINTS = 8
TRUTH_EPISODES = 400
ESTIMATORS = ("auto", "step_is", "dr")


def run_demo(console: Console, output_directory: Path, steps: int, seed: int) -> None:
    run_directory = next(path for number in count(1) if not (path := output_directory / f"run-{number}").exists())
    console.print(Text(f"Part 1. A DQN learns {ENV_ID} for {steps:,} steps, in {run_directory}.", style="bold"))
    _train_agent(run_directory, steps, seed)
    checkpoints = find_checkpoints(run_directory)
    ranking = compare(checkpoints, run_directory / "episodes", ESTIMATORS, seed=seed, progress_bar=True)

    # Only now does any checkpoint touch the env.
    truth = np.array([_measure_value(path, seed) for path in track_progress(checkpoints, "Rolling out")])
    estimates = ranking[:: len(ESTIMATORS)]
    errors = [
        abs(estimate.value - value) for estimate, value in zip(estimates, truth, strict=True) if estimate.reliable
    ]
    error, spread = np.mean(errors or np.nan), np.ptp(truth)
    console.print(_build_table(ranking, truth))
    console.print(
        Text(f"\n{estimates[0].describe_quantity()} The truth is the mean of {TRUTH_EPISODES} real episodes.")
    )
    console.print(
        "IS and DR use only the episodes that began after a checkpoint, and ESS is their effective sample size. "
        "Over long episodes the importance weights collapse, so IS and DR give no number (-), and the estimate rests "
        "on a learned model."
    )
    share = f", {error / spread:.1%} of the spread of the true values" if spread else ""
    console.print(Text(f"Mean error of {len(errors)} estimates: {error:.1f}{share}.", style="bold"))
    ax = plot_ranking(estimates, truth=truth.tolist())
    ax.set_title(f"DQN on {ENV_ID}: checkpoints estimated from the training data")
    console.print(Text(f"Plot: {save_figure(ax, output_directory / 'cartpole.png')}"))


def _train_agent(run_directory: Path, steps: int, seed: int) -> None:
    model = DQN(
        "MlpPolicy",
        ENV_ID,
        learning_rate=2.3e-3,
        buffer_size=steps,
        batch_size=64,
        learning_starts=1000,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [128, 128]},
        seed=seed,
        device="cpu",
    )
    callbacks = [
        CheckpointCallback(steps // N_CHECKPOINTS, str(run_directory)),
        RecordCallback(run_directory / "episodes"),
    ]
    model.learn(steps, callback=callbacks, progress_bar=True)


def _measure_value(checkpoint: Path, seed: int) -> float:
    env = make_vec_env(ENV_ID, n_envs=100, seed=seed + 1000)
    returns, _ = evaluate_policy(DQN.load(checkpoint, device="cpu"), env, TRUTH_EPISODES, return_episode_rewards=True)
    return float(np.mean(returns))


def _build_table(ranking: Ranking, truth: np.ndarray) -> Table:
    table = create_table((), "step", "truth", "estimate", "95% interval", "step IS", "DR", "ESS")
    for index, value in enumerate(truth):
        default, *weighted = ranking[index * len(ESTIMATORS) : (index + 1) * len(ESTIMATORS)]
        values = [estimate.format_value() if estimate.reliable else "-" for estimate in weighted]
        cells = format_number(value), default.format_value(), default.format_interval()
        table.add_row(f"{default.step:,}", *cells, *values, weighted[0].format_effective_sample_size())
    return table
