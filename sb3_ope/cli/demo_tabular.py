"""The demo's second part: a task short enough for importance weights, with the exact variances beside them."""

from pathlib import Path

import gymnasium as gym
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from stable_baselines3 import DQN

import sb3_ope as ope
from sb3_ope import theory
from sb3_ope.report.plots import save_figure
from sb3_ope.theory.variance.efficiency_table import LABELS

HORIZON = 12
EPSILON = 0.3
TRAINING_STEPS = 5_000
LOGGED_STEPS = 12_000
HALF_WIDTH = 0.02


def run_demo(console: Console, output_directory: Path, seed: int) -> None:
    console.print(f"Training DQN on a slippery 4x4 FrozenLake with a limit of {HORIZON} steps...")
    env = gym.make("FrozenLake-v1", success_rate=0.8, reward_schedule=(1, -0.1, 0), max_episode_steps=HORIZON)
    model, training, logged = _train_then_record(env, seed)
    mdp = theory.TabularMDP.from_env(env)
    q_hat = theory.q_values(theory.TabularMDP.from_dataset(training), model)
    view = theory.efficiency(mdp, model, model, q_hat=q_hat, half_width=HALF_WIDTH)
    estimates = {
        name: ope.evaluate(model, logged, name, q_hat=q_hat, seed=seed) for name in ("trajectory_is", "step_is", "dr")
    }

    console.print(
        f"The frozen agent then filled its buffer with {len(logged):,} episodes, taking a random action {EPSILON:.0%} "
        f"of the time. They average {logged.returns().mean():.3f}; the greedy policy's true value is "
        f"[bold]{view.value:.3f}[/bold]. Q-hat is fitted on the training steps alone."
    )
    table = Table(Column(no_wrap=True), box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("estimate", "95% interval", "exact\nvariance", f"episodes\nfor ±{HALF_WIDTH}"):
        table.add_column(heading, justify="right")
    for record in view.to_records():
        estimate = estimates.get(record["name"])
        cells = (f"{estimate.value:.3f}", f"{estimate.low:.3f} to {estimate.high:.3f}") if estimate else ("", "")
        table.add_row(LABELS[record["name"]][0], *cells, f"{record['variance']:.3g}", f"{record['episodes']:,}")
    console.print(table)
    for note in dict.fromkeys(note for estimate in estimates.values() for note in estimate.warnings):
        console.print(Text(note, "dim"))
    console.print("The two kinds of IS agree here because only an episode's last step has a reward.")
    path = save_figure(view.plot(), output_directory / "variance_terms.png")
    console.print(Text(f"No Q-hat takes DR below the tree bound. Its variance by step: {path}"))


def _train_then_record(env: gym.Env, seed: int) -> tuple[DQN, ope.Dataset, ope.Dataset]:
    """The agent, its buffer after training, and a fresh buffer that it filled with its weights frozen."""
    model = DQN(
        "MlpPolicy",
        env,
        learning_rate=1e-2,
        gamma=0.9,
        buffer_size=LOGGED_STEPS + 1,
        batch_size=128,
        learning_starts=2_000,
        target_update_interval=100,
        exploration_fraction=0.8,
        exploration_final_eps=EPSILON,
        policy_kwargs={"net_arch": []},
        seed=seed,
        device="cpu",
    ).learn(TRAINING_STEPS)
    assert model.replay_buffer is not None
    training = ope.from_replay_buffer(model.replay_buffer, horizon=HORIZON)

    model.replay_buffer.reset()
    model.gradient_steps, model.learning_starts = 0, 0
    model.exploration_schedule = lambda _: EPSILON
    model.learn(LOGGED_STEPS)
    return model, training, ope.from_replay_buffer(model.replay_buffer, horizon=HORIZON, behavior=model)
