"""Residuals of outcomes given observations and actions, and nearest neighbors."""

import numpy as np

_RANDOM_FEATURE_COUNT = 32  # heuristic: this count and the next keep a fit near 10 ms
_MAX_INTERACTION_COUNT = 48
_STEPS_PER_FEATURE = 10  # heuristic: the fit then absorbs at most a tenth of a real effect's variance
_RESOLUTION = 1e-5  # relative; smaller residuals are float32 rounding
_AVERAGED_NEIGHBOR_COUNT = 10  # heuristic: averages the noise, and stays local
MAX_NEIGHBOR_COUNT = 1500  # the search takes time quadratic in this count


def center_within(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[n, J] residuals from the mean of each label. NaN values are ignored, and their residual is 0."""
    residuals = np.zeros(values.shape, np.float32)
    for index, column in enumerate(values.T):
        is_known = ~np.isnan(column)
        column = np.where(is_known, column, 0).astype(np.float64)
        means = np.bincount(labels, column) / np.maximum(np.bincount(labels, is_known), 1)
        residuals[:, index] = _remove_rounding((column - means[labels]) * is_known, column)
    return residuals


def compute_residuals(
    values: np.ndarray, observations: np.ndarray, actions: np.ndarray, extra_features: np.ndarray | None = None
) -> np.ndarray:
    """[n, J] residuals from least squares on linear, bilinear and random Fourier features.

    NaN values are ignored, and their residual is 0. Columns with equally many must have them in the same rows.
    """
    inputs = np.column_stack([observations, actions])
    features = [np.ones(len(inputs)), inputs] + ([] if extra_features is None else [extra_features])
    required_count = sum(1 if part.ndim == 1 else part.shape[1] for part in features)
    pairs = np.indices((actions.shape[1], observations.shape[1])).reshape(2, -1)[:, :_MAX_INTERACTION_COUNT]
    rng = np.random.default_rng(0)
    frequencies = rng.normal(size=(inputs.shape[1], _RANDOM_FEATURE_COUNT)) / np.sqrt(max(inputs.shape[1], 1))
    features += [
        actions[:, pairs[0]] * observations[:, pairs[1]],
        inputs**2,
        np.cos(
            inputs @ frequencies.astype(np.float32) + rng.uniform(0, np.pi, _RANDOM_FEATURE_COUNT).astype(np.float32)
        ),
    ]
    design = np.column_stack(features)[:, : max(required_count, len(inputs) // _STEPS_PER_FEATURE)]
    residuals = np.zeros(values.shape, np.float32)
    is_missing = np.isnan(values)
    missing_counts = is_missing.sum(axis=0)
    for missing_count in np.unique(missing_counts):
        columns = missing_counts == missing_count
        rows = np.flatnonzero(~is_missing[:, columns].any(axis=1))
        x, y = design[rows], values[rows][:, columns]
        if y.size:
            gram = x.T @ x
            gram[np.diag_indices_from(gram)] += 1e-9 * len(x)  # the indicators are collinear
            centered = y - y.mean(axis=0)
            fitted = x @ np.linalg.solve(gram, x.T @ centered)
            residuals[np.ix_(rows, columns)] = _remove_rounding(centered - fitted, y)
    return residuals


def _remove_rounding(residuals: np.ndarray, values: np.ndarray) -> np.ndarray:
    return residuals * (np.abs(residuals).max(axis=0) > _RESOLUTION * np.abs(values).max(axis=0))


def compute_distances(points: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[n, n] squared Euclidean distances; infinite within a group."""
    norms = (points**2).sum(axis=1)
    distances = points @ (-2 * points.T)
    distances += norms
    distances += norms[:, None]
    distances[groups[:, None] == groups] = np.inf
    return distances


def average_neighbors(values: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """[n, J], the mean of ``values`` over each point's nearest neighbors."""
    count = min(_AVERAGED_NEIGHBOR_COUNT, len(values) - 1)
    return values[np.argpartition(distances, count, axis=1)[:, :count]].mean(axis=1)


def subsample_indices(count: int, limit: int = MAX_NEIGHBOR_COUNT) -> np.ndarray:
    """At most ``limit`` ascending random indices below ``count``."""
    return np.sort(np.random.default_rng(0).permutation(count)[:limit])
