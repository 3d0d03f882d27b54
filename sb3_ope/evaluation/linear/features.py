"""Features phi(s, a) = psi(s) x chi(a): indicators in a tabular dataset, random Fourier features otherwise."""

import numpy as np
from gymnasium import spaces
from scipy import sparse

from sb3_ope.common.errors import NotApplicableError
from sb3_ope.common.spaces import compute_row_keys, encode_one_hot, find_levels, flatten_batch
from sb3_ope.common.validation import check_fits_in_memory
from sb3_ope.data.dataset import Dataset
from sb3_ope.models.fitting import is_tabular, is_vector_space
from sb3_ope.policies.distributions import ActionDistribution

type Matrix = np.ndarray | sparse.csr_array

_MAX_DENSE_FEATURE_COUNT = 300  # heuristic: a Gram matrix of 30,000 steps then takes 0.1 s
_MAX_STANDARD_SCORE = 4.0  # heuristic: keeps outliers from dominating a least-squares fit


class FeatureMap:
    """Maps rows of ``data.observations``, with actions or distributions over them, to [n, feature_count] matrices.

    :param max_feature_count: the limit for continuous observations. Linear terms are always included.
    :param max_table_size: a tabular dataset with more (observation, action) pairs is encoded by its most frequent
        observations, and all others share one indicator.
    """

    def __init__(self, data: Dataset, max_feature_count: int, max_table_size: float = np.inf) -> None:
        self.is_tabular = is_tabular(data)
        if not self.is_tabular and (data.is_streamed or not is_vector_space(data.observation_space)):
            raise NotApplicableError(
                f"Linear features cannot represent {data.observation_space}. Use estimator='fqe' or 'wdr'."
            )
        self._is_continuous = isinstance(data.action_space, spaces.Box)
        actions = flatten_batch(data.actions, np.float64)
        self._action_mean, self._action_scale = actions.mean(axis=0), _compute_scale(actions)
        self._action_levels = [] if self._is_continuous else find_levels(data.actions)
        self._action_keys = np.unique(compute_row_keys(data.actions)) if self.is_tabular else np.empty(0)
        action_count = self.encode_actions(data.actions[:1]).shape[1]
        if self.is_tabular:
            self._states, state_count = _label_states(data, max(max_table_size // action_count, 2))
        else:
            limit = min(max_feature_count, _MAX_DENSE_FEATURE_COUNT) // action_count
            self._states = _encode_observations(data, limit, np.random.default_rng(0))
            state_count = self._states.shape[1]
            # An estimator holds up to eight float64 matrices of this size.
            check_fits_in_memory(64 * data.n_steps * state_count * action_count, "The feature matrix")
        self.feature_count = state_count * action_count

    def encode_actions(self, actions: np.ndarray) -> np.ndarray:
        """[n, K], chi(a): indicators of the logged discrete actions, or 1, a and a^2."""
        if self.is_tabular:
            return compute_row_keys(actions.astype(np.int64))[:, None] == self._action_keys
        if not self._is_continuous:
            return encode_one_hot(actions, self._action_levels)
        scores = (flatten_batch(actions, np.float64) - self._action_mean) / self._action_scale
        return np.column_stack([np.ones(len(scores)), scores, (scores**2 - 1) / 2])

    def encode(self, rows: np.ndarray, actions: np.ndarray) -> Matrix:
        """phi(s, a)."""
        return self._combine(rows, self.encode_actions(actions))

    def encode_expectation(
        self, rows: np.ndarray, distribution: ActionDistribution, rng: np.random.Generator
    ) -> Matrix:
        """E[phi(s, A)] for A from ``distribution``, or an unbiased estimate. An action that was never logged adds 0."""
        column_count = self.encode_actions(distribution.sample(rng)[:1]).shape[1]
        columns = [
            distribution.compute_expectation(lambda actions, index=index: self.encode_actions(actions)[:, index], rng)  # type: ignore[misc]
            for index in range(column_count)
        ]
        return self._combine(rows, np.column_stack(columns))

    def _combine(self, rows: np.ndarray, action_features: np.ndarray) -> Matrix:
        states, width = self._states[rows], action_features.shape[1]
        if not self.is_tabular:
            return (states[:, :, None] * action_features[:, None, :]).reshape(len(rows), -1)
        indices, columns = np.nonzero(action_features)
        values = action_features[indices, columns].astype(np.float64)
        return sparse.csr_array((values, (indices, states[indices] * width + columns)), (len(rows), self.feature_count))


def scale_rows(matrix: Matrix, factors: np.ndarray) -> Matrix:
    return sparse.diags_array(factors, dtype=np.float64) @ matrix


def to_dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _compute_scale(values: np.ndarray) -> np.ndarray:
    scale = values.std(axis=0)
    return np.where(scale > 0, scale, 1)


def _label_states(data: Dataset, max_count: float) -> tuple[np.ndarray, int]:
    """[N + M] labels by descending frequency, and their number."""
    _, labels, counts = np.unique(compute_row_keys(data.observations), return_inverse=True, return_counts=True)
    count = int(min(len(counts), max_count))
    return np.minimum(np.argsort(np.argsort(-counts, kind="stable"))[labels], count - 1), count


def _encode_observations(data: Dataset, feature_count: int, rng: np.random.Generator) -> np.ndarray:
    """[N + M, F]: 1, the standardized observation, its square, and random Fourier features."""
    if isinstance(data.observation_space, spaces.Discrete):  # with continuous actions
        labels, count = _label_states(data, max(feature_count, 2))
        return np.eye(count)[labels]
    values = flatten_batch(data.observations, np.float64)
    scores = ((values - values.mean(axis=0)) / _compute_scale(values)).clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
    width = scores.shape[1]
    frequencies = rng.normal(size=(width, max(feature_count - 1 - 2 * width, 0))) * 1.5 / np.sqrt(width)
    waves = np.cos(scores @ frequencies + rng.uniform(0, 2 * np.pi, frequencies.shape[1]))
    return np.column_stack([np.ones(len(scores)), scores, (scores**2 - 1) / 2, waves])[
        :, : max(feature_count, 1 + width)
    ]
