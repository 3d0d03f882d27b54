"""A user's own simulator as a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from sb3_ope.common.errors import NotApplicableError
from sb3_ope.data.dataset import Dataset
from sb3_ope.estimators import step_baseline
from sb3_ope.models.actors import PolicyActor
from sb3_ope.models.fitting import check_starts
from sb3_ope.models.protocols import (
    TRAJECTORY_COUNT,
    Influence,
    Objective,
    Prediction,
    QFunction,
    compute_start_influence,
)
from sb3_ope.policies.protocol import Policy


class SimulatedStep[State](NamedTuple):
    """One step of n episodes.

    :param signals: [n] for each name. It must hold ``"reward"``, or whichever signal is evaluated.
    :param masks: [n, K], the action masks at the next observations, if the env has any.
    """

    state: State
    observations: np.ndarray
    signals: dict[str, np.ndarray]
    terminated: np.ndarray
    masks: np.ndarray | None = None


class Simulator[State](Protocol):
    """A vectorized env. ``State`` is opaque: only these methods read it."""

    def create_state(self, observations: np.ndarray, rng: np.random.Generator) -> State:
        """Return the state of episodes that start with these logged observations."""
        ...

    def sample_transition(self, state: State, actions: np.ndarray, rng: np.random.Generator) -> SimulatedStep[State]:
        """Step every episode. The results for one that has already terminated are ignored."""
        ...


class SimulatorModel:
    """Simulates policies from the dataset's start observations. Its interval does not include the simulator's error."""

    def __init__(self, simulator: Simulator, data: Dataset, episode_count: int = 2000) -> None:
        check_starts(data)
        self.simulator, self.data, self.episode_count = simulator, data, episode_count

    def predict_values(self, policies: Sequence[Policy], objective: Objective, seed: int) -> list[Prediction]:
        return [self._predict_value(policy, objective, seed) for policy in policies]

    def fit_q_function(self, policy: Policy, objective: Objective, rng: np.random.Generator) -> QFunction:
        """Return a Q-hat that depends on the step index alone, since a logged observation may not fix the state."""
        rewards = self._simulate_episodes(policy, objective, int(rng.integers(2**32)))[1]
        baseline = step_baseline(rewards.ravel(), np.full(len(rewards), rewards.shape[1]), gamma=objective.gamma)
        return lambda times, _observations, _actions: np.append(baseline, 0)[np.minimum(times, len(baseline))]

    def _simulate_episodes(
        self, policy: Policy, objective: Objective, seed: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each episode's start segment, its signal [episode_count, steps], and whether it is still running."""
        data, rng = self.data, np.random.default_rng([seed, 0])
        segments = np.resize(rng.permutation(np.flatnonzero(data.segments["has_start"])), self.episode_count)
        rows = data.rows[data.first_steps[segments]]
        observations, masks = data.observations[rows], None if data.masks is None else data.masks[rows]
        actor = PolicyActor(policy, self.episode_count, np.random.default_rng([seed, 1]))
        state, is_running, rewards = self.simulator.create_state(observations, rng), np.ones(len(rows), bool), []
        for step in range(objective.count_modeled_steps(data)):
            actions = actor.sample_actions(observations, masks, step)
            state, observations, signals, terminated, masks = self.simulator.sample_transition(state, actions, rng)
            if objective.signal not in signals:
                raise NotApplicableError(
                    f"signal is {objective.signal!r}, but the simulator returns only {list(signals)}. "
                    "Add it to SimulatedStep.signals."
                )
            rewards.append(np.where(is_running, signals[objective.signal], 0.0))
            is_running &= ~np.asarray(terminated, bool)
            if not is_running.any():
                break
        return segments, np.column_stack(rewards), is_running

    def _predict_value(self, policy: Policy, objective: Objective, seed: int) -> Prediction:
        segments, rewards, is_running = self._simulate_episodes(policy, objective, seed)
        discounted = rewards * objective.gamma ** np.arange(rewards.shape[1])
        returns = discounted.sum(axis=1)
        start_terms, start_count = compute_start_influence(self.data, segments, returns)
        return Prediction(
            value=float(returns.mean()),
            starts=start_count,
            start_error=float(np.linalg.norm(start_terms)),
            transition_error=0.0,
            running=float(is_running.mean()),
            beyond_log=float(discounted[:, self.data.lengths.max() :].sum(axis=1).mean()),
            returns=returns,
            reward_trajectories=tuple(rewards[:TRAJECTORY_COUNT]),
            influence=Influence(start_terms, np.zeros(1), np.empty(0)),
        )
