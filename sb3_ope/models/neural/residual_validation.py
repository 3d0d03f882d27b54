"""Bellman residuals of a simulated value function on logged steps, each under the member that is tested on it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from sb3_ope.common.ragged import concatenate_ranges
from sb3_ope.data.dataset import Dataset
from sb3_ope.estimators.intervals import compute_standard_error
from sb3_ope.models.markov_test import estimate_history_error, sample_test_episodes
from sb3_ope.models.neighbors import NeighborIndex, add_jitter
from sb3_ope.models.neural.signal_model import Lookahead, SignalModel, State
from sb3_ope.models.neural.values import ValueFunction

# Up to each spacing of the logged steps: how many simulated steps are matched, and with how many neighbors at most.
# Heuristic: where steps are dense, more neighbors cut the noise; where they are sparse, matches are slow and weak.
_MATCH_SIZES = {0.15: (3000, 128), 0.75: (12_000, 8), np.inf: (6000, 8)}
# After the first _MIN_NEIGHBORS, a neighbor must be within a multiple of their distance and within a fixed distance.
# Otherwise the many steps around a small, rarely logged region would hide how little is known of it. Heuristic.
_MIN_NEIGHBORS, _MAX_DISTANCE_RATIO, _MAX_DISTANCE = 8, 2.5, 0.5


class Matches(NamedTuple):
    """The logged steps that represent a policy's simulated steps, [n] each, and their median distance from those."""

    steps: np.ndarray
    visits: np.ndarray
    residuals: np.ndarray
    members: np.ndarray  # the member that each step tests
    distance: float

    def compute_scatter(self, member_values: np.ndarray) -> float:
        """Return the standard error of the corrected value, from the members' own corrected values.

        A sound correction takes each member to the true value. One that uses a poor V scatters them instead.
        """
        count, total = len(member_values), self.visits.sum()
        shares = np.bincount(self.members, self.visits, count) / (total or 1)
        parts = np.bincount(self.members, self.visits * self.residuals, count) + shares * member_values
        return compute_standard_error(count * (parts - shares * parts.sum()))


class ResidualValidator:
    """:param support: the index of the logged states and actions, which also serves matching if there is no memory."""

    def __init__(self, model: SignalModel, support: NeighborIndex, seed: int) -> None:
        self.model, self.data, self.seed, self.index = model, model.data, seed, support
        self.folds, self.is_terminal = model.dynamics.folds, model.dynamics.is_terminal
        self.lacks_next = ~self.data.has_next & ~self.is_terminal
        if model.memory.recurrences:
            rng, points = np.random.default_rng(seed), self._encode_points(*self._get_logged(slice(None)))
            self.index = NeighborIndex(add_jitter(points, rng), self.folds, rng)

    def _get_logged(self, steps: np.ndarray | slice) -> tuple[State, np.ndarray]:
        model = self.model
        state = State(model.encoder.states[model.encoder.rows[steps]], model.memory.logged_states[steps])
        return state, model.encoder.history.actions[steps]

    def _encode_points(self, state: State, actions: np.ndarray) -> np.ndarray:
        """The memory is scaled to at most the total variance of the state."""
        memory = self.model.memory.compute_inputs(state.memory, actions)
        scale = np.float32(min(state.columns.shape[1] / max(memory.shape[1], 1), 1) ** 0.5)
        return np.hstack([self.model.encoder.encode_points(state.columns, actions), scale * memory])

    @cached_property
    def lookahead(self) -> Lookahead:
        """The model's prediction of every logged step, which all policies share."""
        data = self.data
        return self.model.look_ahead(*self._get_logged(slice(None)), data.times, data.rows + 1, self.folds, self.seed)

    def match_residuals(self, values: ValueFunction, rng: np.random.Generator) -> Matches:
        """Return the factors of the marginal doubly robust correction, sum_i w_i (r_i + gamma V(s'_i) - Q(s_i, a_i)).

        w_i estimates the policy's discounted visits to logged step i (Kallus and Uehara 2020). Each simulated step
        divides its visit among its nearest logged steps, and a logged step takes their mean step index.
        """
        rollouts = values.rollouts
        supported_lengths = rollouts.supported_lengths
        supported = np.flatnonzero(rollouts.times < supported_lengths.ravel()[rollouts.episodes])
        if not len(supported):
            return Matches(np.zeros(1, int), np.zeros(1), np.zeros(1), np.zeros(1, int), 0.0)
        query_count, neighbor_count = next(x for spacing, x in _MATCH_SIZES.items() if self.index.spacing <= spacing)
        queries = rng.permutation(supported)[:query_count]
        points = self._encode_points(rollouts.states.select_rows(queries), rollouts.actions[queries])
        distances, matches = self.index.find_nearest(add_jitter(points, rng), neighbor_count)
        core_distances = distances[:, _MIN_NEIGHBORS - 1, None]
        is_near = distances <= np.maximum(
            core_distances, np.minimum(_MAX_DISTANCE_RATIO * core_distances, _MAX_DISTANCE)
        )
        query_times = rollouts.times[queries, None]
        shares = is_near / is_near.sum(axis=1, keepdims=True) * values.gamma**query_times
        visits = np.bincount(matches.ravel(), shares.ravel())
        steps = np.flatnonzero(visits)
        times = (np.bincount(matches.ravel(), (shares * query_times).ravel())[steps] / visits[steps]).round()
        visits = visits[steps] * supported_lengths.mean() / len(queries)
        # Nonterminal steps with a next observation also represent those without one.
        is_missing = self._flag_missing(values, steps, times)
        is_donor = ~is_missing & ~self.is_terminal[steps] & (times + 1 < values.step_count)
        if is_donor.any() and is_missing.any():
            visits[is_donor] *= 1 + visits[is_missing].sum() / visits[is_donor].sum()
        residuals, _ = self._compute_residuals(values, steps, times)
        return Matches(steps, visits, residuals, self.folds[steps], float(np.median(distances[:, 0])))

    def compute_episode_residuals(
        self, values: ValueFunction, segments: np.ndarray
    ) -> tuple[Dataset, np.ndarray, np.ndarray]:
        """Return these segments, cut at the horizon, with the residual and the Q-value of each of their steps."""
        episodes = self.data.take(segments, values.step_count)
        steps = concatenate_ranges(self.data.first_steps[segments], episodes.lengths)
        return episodes, *self._compute_residuals(values, steps, episodes.times)

    def estimate_history_error(self, values: ValueFunction, rng: np.random.Generator) -> float:
        return estimate_history_error(*self.compute_episode_residuals(values, sample_test_episodes(self.data, rng)))

    def _flag_missing(self, values: ValueFunction, steps: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return which steps have no residual, because it needs a next observation that the dataset lacks."""
        return self.lacks_next[steps] & (times + 1 < values.step_count)

    def _compute_residuals(
        self, values: ValueFunction, steps: np.ndarray, times: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return r + gamma V(t + 1, s') - Q(t, s, a), and Q."""
        state, actions = self._get_logged(steps)
        q_values = values.compute_q_values(times, state, actions, Lookahead(*(part[steps] for part in self.lookahead)))
        next_state = self.model.advance_state(state, actions, self.model.encoder.states[self.data.rows[steps] + 1])
        targets = self.data.rewards[steps] + values.gamma * ~self.is_terminal[steps] * values(times + 1, next_state)
        return np.where(self._flag_missing(values, steps, times), 0, targets - q_values), q_values
