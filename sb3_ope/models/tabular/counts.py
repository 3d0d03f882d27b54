"""The maximum-likelihood MDP of a dataset with discrete observations and actions."""

import numpy as np
from scipy import sparse

from sb3_ope.common.spaces import compute_row_keys
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.horizon import classify_step_endings
from sb3_ope.models.missing_transitions import MissingTransitionWeights
from sb3_ope.models.tabular.contexts import HistoryContext
from sb3_ope.policies.distributions import ActionDistribution, Categorical


def _search_keys(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each value's index among the sorted ``keys``, or len(keys) if it is absent."""
    queries = compute_row_keys(values)
    indices = np.minimum(np.searchsorted(keys, queries), len(keys) - 1)
    return np.where(keys[indices] == queries, indices, len(keys))


class CountedMDP:
    """A state is an observation and, if ``context`` is given, a summary of the history. Steps are pooled.

    The S = ``state_count`` states are those in which the dataset acts. Index S is any other state, and S + 1 is
    terminal. An action that a state lacks is valued like that state's logged actions, and state S like the mean logged
    step. A joint action of several dimensions is one action, and the last action index stands for all that were never
    taken.
    """

    def __init__(self, data: Dataset, context: HistoryContext | None = None) -> None:
        self.data, self.context = data, context
        self._observation_keys = np.unique(compute_row_keys(data.observations[data.rows]))
        row_states = observation_ids = _search_keys(self._observation_keys, data.observations)
        if context is not None:
            keys = observation_ids * (context.labels.max() + 1) + context.labels
            row_states = _search_keys(np.unique(keys[data.rows]), keys)
        self.states = row_states[data.rows]
        self.rows = data.rows[np.unique(self.states, return_index=True)[1]]
        self.observations, self.state_count = data.observations[self.rows], len(self.rows)
        # Q-hat gets an observation and a step index, but no history. It takes the first logged state that matches.
        self._time_stride = int(data.lengths.max()) + 1 if context is not None and context.is_timed else 1
        lookup_keys = observation_ids[data.rows] * self._time_stride + data.times % self._time_stride
        self._lookup_keys, firsts = np.unique(lookup_keys, return_index=True)
        self._lookup_states = np.append(self.states[firsts], self.state_count)

        if data.actions.ndim == 1:
            self.actions = np.arange(data.actions.max() + 1)
        else:
            self.actions = data.actions[np.unique(compute_row_keys(data.actions), return_index=True)[1]]
        self.action_count = len(self.actions) + 1
        self.pairs = self.states * self.action_count + self.find_action_indices(data.actions)
        self.counts = np.bincount(self.pairs, minlength=self.state_count * self.action_count)
        self.reward = self.compute_pair_means(data.rewards)

        is_terminal, is_ending_known = classify_step_endings(data)
        next_states = row_states[data.rows + 1]
        next_states[is_terminal | (~is_ending_known & (next_states == self.state_count))] = self.state_count + 1
        next_states[~data.has_next & ~is_terminal] = self.state_count
        self.missing_transitions = MissingTransitionWeights(self.pairs, data.has_next, is_terminal, is_ending_known)
        weights = self.missing_transitions.weights / self.counts[self.pairs]
        self.transition = sparse.csr_array(
            (weights, (self.pairs, next_states)), (len(self.counts), self.state_count + 2)
        )
        self.next_states = self.missing_transitions.impute_values(next_states, np.random.default_rng(0))
        self.start_segments = np.flatnonzero(data.segments["has_start"])
        self.start_states = self.states[data.first_steps[self.start_segments]]
        self.start = np.bincount(self.start_states, minlength=self.state_count + 2)

        state_counts = self.counts.reshape(self.state_count, -1)
        self.logged_policy = state_counts / state_counts.sum(axis=1, keepdims=True)
        self.logged_state_shares = state_counts.sum(axis=1) / data.n_steps

    def compute_pair_means(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of ``values``, [N], for each state-action pair; 0 for a pair that the dataset lacks."""
        return np.bincount(self.pairs, values / self.counts[self.pairs], len(self.counts))

    def find_state_indices(self, times: np.ndarray, observations: np.ndarray) -> np.ndarray:
        keys = _search_keys(self._observation_keys, observations) * self._time_stride + times % self._time_stride
        return self._lookup_states[_search_keys(self._lookup_keys, keys)]

    def find_action_indices(self, actions: np.ndarray) -> np.ndarray:
        return _search_keys(compute_row_keys(self.actions), actions.astype(np.int64, copy=False))

    def compute_action_probs(self, distribution: ActionDistribution) -> np.ndarray:
        """Return [S, action_count], from a distribution with one row for each state."""
        if isinstance(distribution, Categorical):
            probs = np.zeros((self.state_count, self.action_count))
            probs[:, :-1] = distribution.probs[:, : self.action_count - 1]
            probs[:, -1] = distribution.probs[:, self.action_count - 1 :].sum(axis=1)
            return probs
        logged = np.exp([distribution.log_prob(np.tile(action, (self.state_count, 1))) for action in self.actions]).T
        remainder = 1 - logged.sum(axis=1)
        return np.column_stack([logged, np.where(remainder > 1e-12, remainder, 0)])
