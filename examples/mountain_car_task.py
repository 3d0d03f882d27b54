"""Mountain Car as in Jiang and Li (2016), for the two experiments. docs/mountain-car.md lists the assumptions."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from gymnasium import spaces
from matplotlib.axes import Axes

import sb3_ope as ope
from sb3_ope.common.segments import Ending, make_segments
from sb3_ope.models.protocols import Objective
from sb3_ope.models.tabular.model import TabularModel

OBJECTIVE = Objective(gamma=0.99, horizon=100)
MIN_RETURN_BY_STEP = -(1 - OBJECTIVE.gamma ** np.arange(OBJECTIVE.horizon, 0, -1)) / (1 - OBJECTIVE.gamma)
ACTION_REPEATS = 4
LOW, HIGH, GOAL_POSITION = np.array([-1.2, -0.07]), np.array([0.6, 0.07]), 0.5
CELLS_PER_UNIT = np.array([2**6, 2**8])
FIRST_CELL = np.rint(LOW * CELLS_PER_UNIT).astype(int)
GRID_SHAPE = np.rint(HIGH * CELLS_PER_UNIT).astype(int) - FIRST_CELL + 1
UNIFORM_POLICY = ope.TabularPolicy(np.full((GRID_SHAPE.prod(), 3), 1 / 3))
OUTPUT_DIRECTORY = Path(__file__).parent / "output"


def step_dynamics(position: np.ndarray, velocity: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One step of Gymnasium's MountainCar-v0, vectorized over episodes."""
    velocity = np.clip(velocity + 0.001 * (actions - 1) - 0.0025 * np.cos(3 * position), LOW[1], HIGH[1])
    position = np.clip(position + velocity, LOW[0], HIGH[0])
    return position, np.where((position == LOW[0]) & (velocity < 0), 0, velocity)


def discretize_states(position: np.ndarray, velocity: np.ndarray) -> np.ndarray:
    indices = np.rint(np.column_stack([position, velocity]) * CELLS_PER_UNIT).astype(int) - FIRST_CELL
    return np.ravel_multi_index(tuple(indices.T), GRID_SHAPE)


def roll_out_policy(
    policy: ope.TabularPolicy, episode_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """States [episodes, H + 1], actions [episodes, H] and lengths; a length of H + 1 marks a timeout."""
    horizon, cumulative = OBJECTIVE.horizon, policy.probs.cumsum(axis=1)[:, :-1]
    states, actions = np.zeros((episode_count, horizon + 1), int), np.zeros((episode_count, horizon), int)
    position, velocity = rng.uniform(LOW, [GOAL_POSITION, HIGH[1]], (episode_count, 2)).T
    states[:, 0], lengths, active_episodes = (
        discretize_states(position, velocity),
        np.full(episode_count, horizon + 1),
        np.arange(episode_count),
    )
    for step in range(horizon):
        step_actions = (
            rng.random(episode_count)[active_episodes, None] > cumulative[states[active_episodes, step]]
        ).sum(axis=1)
        has_reached_goal = np.zeros(len(active_episodes), bool)
        for _ in range(ACTION_REPEATS):
            position, velocity = step_dynamics(position, velocity, step_actions)
            has_reached_goal |= position >= GOAL_POSITION
        actions[active_episodes, step], states[active_episodes, step + 1] = (
            step_actions,
            discretize_states(position, velocity),
        )
        lengths[active_episodes[has_reached_goal]] = step + 1
        position, velocity, active_episodes = (
            position[~has_reached_goal],
            velocity[~has_reached_goal],
            active_episodes[~has_reached_goal],
        )
    return states, actions, lengths


def compute_true_value(policy: ope.TabularPolicy, episode_count: int) -> float:
    """The mean return of real roll-outs. All policies use the same seed, which reduces the variance of differences."""
    lengths = np.minimum(roll_out_policy(policy, episode_count, np.random.default_rng(12345))[2], OBJECTIVE.horizon)
    return float(-np.mean(1 - OBJECTIVE.gamma**lengths) / (1 - OBJECTIVE.gamma))


def sample_uniform_dataset(episode_count: int, rng: np.random.Generator) -> ope.Dataset:
    states, actions, lengths = roll_out_policy(UNIFORM_POLICY, episode_count, rng)
    endings = np.where(lengths > OBJECTIVE.horizon, Ending.TRUNCATED, Ending.TERMINATED)
    lengths = np.minimum(lengths, OBJECTIVE.horizon)
    return ope.Dataset(
        states[np.arange(OBJECTIVE.horizon + 1) <= lengths[:, None]],
        actions[np.arange(OBJECTIVE.horizon) < lengths[:, None]],
        np.full(lengths.sum(), -1.0),
        make_segments(lengths, endings),
        observation_space=spaces.Discrete(GRID_SHAPE.prod()),
        action_space=spaces.Discrete(3),
        horizon=OBJECTIVE.horizon,
    )


def mix_with_uniform(trained_policy: ope.TabularPolicy, alpha: float) -> ope.TabularPolicy:
    return ope.TabularPolicy((1 - alpha) * trained_policy.probs + alpha * UNIFORM_POLICY.probs)


def compute_weighted_arrays(policy: ope.TabularPolicy, data: ope.Dataset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rewards, log-ratios and lengths that every weighted estimator takes."""
    with np.errstate(divide="ignore"):
        return data.rewards, np.log(3 * policy.probs[data.observations[data.rows], data.actions]), data.lengths


def compute_q_values(
    model: TabularModel, policy: ope.TabularPolicy, data: ope.Dataset
) -> tuple[np.ndarray, np.ndarray]:
    q_function, states = model.fit_q_function(policy, OBJECTIVE, np.random.default_rng(0)), data.observations[data.rows]
    q_values = np.column_stack([q_function(data.times, states, np.full(data.n_steps, action)) for action in range(3)])
    return q_values[np.arange(data.n_steps), data.actions], (q_values * policy.probs[states]).sum(axis=1)


def parse_options(description: str | None, full_help: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--full", action="store_true", help=full_help)
    parser.add_argument("--runs", type=int, help="the number of datasets")
    return parser.parse_args()


def save_plot(ax: Axes, file_name: str, legend_columns: int) -> None:
    """Save the figure, with this panel's legend below all the panels."""
    ax.figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=legend_columns, frameon=False)
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    plt.savefig(OUTPUT_DIRECTORY / file_name, dpi=110)
    print(f"The plot is in {OUTPUT_DIRECTORY / file_name}")
