"""Fitted Q evaluation with a nearest-neighbor regressor, for observations that no dynamics model can simulate."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from scipy import sparse

from sb3_ope.common.ragged import compute_offsets
from sb3_ope.common.spaces import compute_row_keys, encode_one_hot, find_levels, flatten_batch
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.horizon import classify_step_endings
from sb3_ope.estimators.intervals import compute_standard_error
from sb3_ope.models.fitting import check_starts, is_vector_space, sample_training_data
from sb3_ope.models.missing_transitions import classify_missing_transitions
from sb3_ope.models.neighbors import DISCRETE_ACTION_SCALE, NeighborIndex
from sb3_ope.models.protocols import Objective, Prediction
from sb3_ope.models.splitting import assign_step_folds
from sb3_ope.policies.custom import wrap_policy
from sb3_ope.policies.distributions import Categorical
from sb3_ope.policies.protocol import Policy, StatefulPolicy

_NEIGHBOR_COUNT = 5  # heuristic: more neighbors lower the noise and increase the smoothing bias
_ACTION_DRAWS = 4  # heuristic: Monte Carlo draws of a stochastic continuous action in each observation
_MAX_COMPONENTS = 16  # heuristic: about the most dimensions in which a k-d tree is fast
_FOLD_COUNT = 4  # the interval's t quantile assumes four fits, as the neural ensemble has
_FEATURE_CHUNK_ROWS = 4096  # bounds the memory of a feature extractor's batch


def run_fitted_q_evaluation(
    data: Dataset, policy: Policy, objective: Objective, rng: np.random.Generator
) -> Prediction:
    """Q_t = regression of r + gamma V_{t+1}(s') on (s, a), for t = H - 1 down to 0 (Le, Voloshin and Yue 2019).

    The regression is a local mean, so the backups cannot diverge, but it smooths the state. The same fit on each
    quarter of the dataset measures that: the quarters' spread is the sampling error, and their offset from the full
    fit is extrapolated to the remaining smoothing bias. The extrapolation fails once the smoothing, accumulated like a
    random walk over an episode, approaches the standard deviation of the states.
    """
    policy = wrap_policy(policy)
    policy.reject_required_inputs("history")
    data = sample_training_data(data, rng)
    check_starts(data)
    solver = _NeighborSolver(data, policy, objective, rng)
    full_fit = solver.fit_steps(np.arange(data.n_steps), rng)
    fold_values = [solver.fit_steps(np.flatnonzero(solver.folds == k), rng).value for k in np.unique(solver.folds)]
    bias = abs(np.mean(fold_values) - full_fit.value) / (_FOLD_COUNT ** (1 / solver.features.shape[1]) - 1)
    return replace(full_fit, transition_error=compute_standard_error(fold_values), fit_error=float(bias))


class _AveragingOperators(NamedTuple):
    """The linear maps of one fit. P is the number of distinct logged state-action points."""

    point_to_observation: sparse.csr_array  # [observations, P]: from Q at the points to V
    step_to_point: sparse.csr_array  # [P, steps]: the mean over a point's steps
    off_data_probabilities: np.ndarray  # [observations]: of an action with no logged step within the radius
    point_offsets: np.ndarray  # [P]: the mean distance from the queries that a point answers


class _NeighborSolver:
    def __init__(self, data: Dataset, policy: StatefulPolicy, objective: Objective, rng: np.random.Generator) -> None:
        self.data, self.gamma, self.step_count = data, objective.gamma, objective.count_modeled_steps(data)
        self.features, self.folds = _extract_features(data, policy, rng), assign_step_folds(data, _FOLD_COUNT, rng)
        is_terminal, is_ending_known = classify_step_endings(data)
        has_next = data.has_next
        if data.masks is not None and "masks" in policy.metadata.required_inputs:
            has_next &= data.masks[data.rows + 1].any(axis=1)
        self.is_nonterminal = ~is_terminal
        self.missing_kinds = classify_missing_transitions(has_next, is_terminal, is_ending_known)
        self.levels = None if isinstance(data.action_space, spaces.Box) else find_levels(data.actions)
        self.start_rows = compute_offsets(data.lengths + 1)[data.segments["has_start"]]
        self.logged_points = self._encode_points(data.rows, data.actions)
        # The queries are the policy's actions in every logged observation, each with its probability.
        row_count = len(data.observations)
        distribution = policy.compute_logged_distribution(data, np.arange(row_count))
        if isinstance(distribution, Categorical):
            self.query_rows, actions = np.nonzero(distribution.probs)
            self.query_probabilities = distribution.probs[self.query_rows, actions]
        else:
            draws = _ACTION_DRAWS if distribution.has_density else 1
            self.query_rows = np.tile(np.arange(row_count), draws)
            self.query_probabilities = np.full(row_count * draws, 1 / draws)
            actions = np.concatenate([distribution.sample(rng) for _ in range(draws)])
        self.query_points = self._encode_points(self.query_rows, actions)

    def _encode_points(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        if self.levels is not None:
            encoded = DISCRETE_ACTION_SCALE * encode_one_hot(actions, self.levels)
        else:
            std = flatten_batch(self.data.actions).std(axis=0)
            encoded = flatten_batch(actions) / np.where(std > 0, std, 1)
        return np.hstack([self.features[rows], encoded])

    def _index_points(
        self, steps: np.ndarray, rng: np.random.Generator
    ) -> tuple[NeighborIndex, np.ndarray, np.ndarray]:
        """Return an index of these steps' distinct points, each step's point, and each point's step count."""
        _, firsts, points, counts = np.unique(compute_row_keys(self.logged_points[steps]), True, True, True)
        return NeighborIndex(self.logged_points[steps[firsts]], self.folds[steps[firsts]], rng), points, counts

    def _build_operators(self, steps: np.ndarray, rng: np.random.Generator) -> _AveragingOperators:
        index, step_points, counts = self._index_points(steps, rng)
        is_needed = np.isin(self.query_rows, np.append(self.data.rows[steps] + 1, self.start_rows))
        rows, probabilities = self.query_rows[is_needed], self.query_probabilities[is_needed]
        distances, matches = index.find_nearest(self.query_points[is_needed], _NEIGHBOR_COUNT)
        # The nearest points, until they hold _NEIGHBOR_COUNT steps. After the first, they must be within the radius.
        weights = counts[matches] * (np.cumsum(counts[matches], axis=1) - counts[matches] < _NEIGHBOR_COUNT)
        weights[:, 1:] *= distances[:, 1:] <= np.maximum(distances[:, :1], index.radius)
        shares = probabilities[:, None] * weights / weights.sum(axis=1, keepdims=True)
        row_count, near_shares = len(self.features), shares * (distances <= index.radius)
        totals, total_distances = (
            np.bincount(matches.ravel(), x.ravel(), len(counts)) for x in (near_shares, near_shares * distances)
        )
        coordinates = np.repeat(rows, matches.shape[1]), matches.ravel()
        return _AveragingOperators(
            sparse.csr_array((shares.ravel(), coordinates), (row_count, len(counts))),
            sparse.csr_array((1 / counts[step_points], (step_points, np.arange(len(steps))))),
            np.bincount(rows, probabilities * (distances[:, 0] > index.radius), row_count),
            total_distances / np.where(totals > 0, totals, 1),
        )

    def _sample_donors(self, steps: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the step whose outcome each step takes (a neighbor, if its own is missing), and 1 if none is near."""
        donors, is_unmatched = steps.copy(), np.zeros(len(steps))
        for is_donor, is_missing in self.missing_kinds:
            candidates, missing = np.flatnonzero(is_donor[steps]), is_missing[steps]
            if not len(candidates) or not missing.any():
                is_unmatched[missing] = 1
                continue
            index, points, counts = self._index_points(steps[candidates], rng)
            distances, matches = index.find_nearest(self.logged_points[steps[missing]], 1)
            offsets = compute_offsets(counts)[matches[:, 0]] + rng.integers(counts[matches[:, 0]])
            chosen = candidates[np.argsort(points, kind="stable")[offsets]]
            donors[missing] = donors[chosen]
            is_unmatched[missing] = np.maximum(is_unmatched[chosen], distances[:, 0] > index.radius)
        return donors, is_unmatched

    def fit_steps(self, steps: np.ndarray, rng: np.random.Generator) -> Prediction:
        """Return the fit to these steps, without the errors that need several fits."""
        to_observation, to_point, off_data_probabilities, offsets = self._build_operators(steps, rng)
        donors, is_unmatched = self._sample_donors(steps, rng)
        next_rows, continuation = self.data.rows[donors] + 1, to_point * self.is_nonterminal[donors]
        backup, rewards = (continuation @ to_observation[next_rows]).tocsr(), to_point @ self.data.rewards[steps]
        exits = continuation @ np.where(is_unmatched, 0, off_data_probabilities[next_rows]) + to_point @ is_unmatched
        (q, exit_probabilities, squared_blur), running = np.zeros((3, len(rewards))), np.ones(len(rewards))
        q_at_longest = None
        for backup_index in range(self.step_count):
            squared_blur = offsets**2 + self.gamma * (backup @ squared_blur)
            if backup_index == self.data.lengths.max():
                q_at_longest = q
            if backup_index:
                exit_probabilities = self.gamma * (exits + (1 - exits) * (backup @ exit_probabilities))
            q, running = rewards + self.gamma * (backup @ q), backup @ running
            if running.max() < 1e-12:
                break
        start, start_exits = to_observation[self.start_rows], off_data_probabilities[self.start_rows]
        return Prediction(
            value=float((start @ q).mean()),
            starts=start.shape[0],
            start_error=compute_standard_error(start @ q),
            transition_error=0.0,
            off_data_share=float((start_exits + (1 - start_exits) * (start @ exit_probabilities)).mean()),
            blur=float(np.sqrt((start @ squared_blur).mean())),
            running=float((start @ running).mean()),
            beyond_log=0.0 if q_at_longest is None else float((start @ (q - q_at_longest)).mean()),
        )


def _extract_features(data: Dataset, policy: StatefulPolicy, rng: np.random.Generator) -> np.ndarray:
    """Return [observations, F]: standardized vectors, or principal components of the policy's features or of pixels."""
    if is_vector_space(data.observation_space):
        features = flatten_batch(data.observations)
        std = features.std(axis=0)
        return (features - features.mean(axis=0)) / np.where(std > 0, std, 1)
    extract, observations = policy.extract_features, data.observations
    sample = extract(observations[rng.permutation(len(observations))[: _FEATURE_CHUNK_ROWS // 4]])
    _, singular_values, directions = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False)
    projection = directions[:_MAX_COMPONENTS].T * np.sqrt(len(sample)) / (singular_values[0] or 1)
    chunk_rows = min(_FEATURE_CHUNK_ROWS, data.chunk_rows)
    starts = range(0, len(observations), chunk_rows)
    return np.concatenate([extract(observations[start : start + chunk_rows]) @ projection for start in starts])
