"""Nearest-neighbor search over the logged state-action points, at a cost that is linear in their width."""

import numpy as np
from scipy.spatial import KDTree

# Standardized states lie a few units apart, so a step with another discrete action is never the nearest by chance.
DISCRETE_ACTION_SCALE = 20.0
_CALIBRATION_ROWS = 2000  # for each fold: resolves the 99.9% quantile of the distances
_MIN_RADIUS = 0.25  # standard deviations. Heuristic: the networks interpolate over this distance
_JITTER = 0.01  # standard deviations: far below _MIN_RADIUS
# A search with tolerance e may return a point 1 + e times as far as the nearest. Heuristic: in many dimensions it is
# far faster, and the point that it returns is usually much closer than that bound.
_TOLERANCE, _SCREENING_TOLERANCE = 2.0, 20.0
# A k-d tree's cost grows exponentially with the width. Past _MAX_TREE_WIDTH it searches principal components, and the
# candidates are ranked by their full distance. Heuristic widths.
_MAX_TREE_WIDTH, _COMPONENT_COUNT, _MIN_CANDIDATES = 14, 10, 8
_CHUNK_VALUES = 2**22  # bounds the memory of that ranking


def add_jitter(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Break ties. Otherwise every search among equal points, as at a boundary, returns the same few."""
    return points + _JITTER * rng.standard_normal(points.shape, dtype=np.float32)


class _SearchTree:
    def __init__(self, points: np.ndarray) -> None:
        self.points, self.components = points, None
        if points.shape[1] > _MAX_TREE_WIDTH:
            sample = points[:: len(points) // (4 * _CALIBRATION_ROWS) + 1]
            centered = sample - sample.mean(axis=0)
            self.components = np.linalg.eigh(centered.T @ centered)[1][:, -_COMPONENT_COUNT:]
        self.tree = KDTree(points if self.components is None else points @ self.components, balanced_tree=False)

    def find_nearest(self, queries: np.ndarray, count: int, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        if self.components is None:
            return self.tree.query(queries, np.arange(min(count, self.tree.n)) + 1, eps=tolerance)
        ranks = np.arange(min(max(count, _MIN_CANDIDATES), self.tree.n)) + 1
        candidates = self.tree.query(queries @ self.components, ranks, eps=tolerance)[1]
        chunks = np.array_split(np.arange(len(queries)), len(ranks) * queries.size // _CHUNK_VALUES + 1)
        offsets = (self.points[candidates[rows]] - queries[rows, None] for rows in chunks)
        distances = np.sqrt(np.concatenate([np.einsum("nkd,nkd->nk", offset, offset) for offset in offsets]))
        order = np.argsort(distances, axis=1)[:, :count]
        return np.take_along_axis(distances, order, axis=1), np.take_along_axis(candidates, order, axis=1)


class NeighborIndex:
    """An index of standardized points, [N, D].

    ``spacing`` is the median distance from a point to the other folds. ``radius`` is about the largest such distance;
    a query farther than that from every point is outside the dataset's support.
    """

    def __init__(self, points: np.ndarray, folds: np.ndarray, rng: np.random.Generator) -> None:
        self.tree = _SearchTree(points)
        self.radius, self.spacing = _MIN_RADIUS, np.inf
        if folds.min() < folds.max():
            distances = [
                _SearchTree(points[~mask]).find_nearest(rng.choice(points[mask], _CALIBRATION_ROWS), 1, _TOLERANCE)[0]
                for mask in (folds == fold for fold in np.unique(folds))
            ]
            self.spacing, quantile_99, quantile_999 = np.quantile(distances, [0.5, 0.99, 0.999])
            # The cap keeps the steps of a rare action, which are far from all others, from setting the radius.
            cap = max(DISCRETE_ACTION_SCALE / 2, 1.5 * self.spacing)
            self.radius = min(max(self.radius, 2 * quantile_99, quantile_999), cap)

    def find_nearest(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return distances and indices, [n, count], with fewer columns if there are fewer points."""
        return self.tree.find_nearest(queries, count, _TOLERANCE)

    def find_off_data(self, queries: np.ndarray, is_known_off: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the queries beyond the radius or in ``is_known_off``, and the point nearest to each."""
        rough_distances = self.tree.find_nearest(queries, 1, _SCREENING_TOLERANCE)[0][:, 0]
        suspects = np.flatnonzero(is_known_off | (rough_distances > self.radius))
        if not len(suspects):
            return suspects, suspects
        distances, points = self.tree.find_nearest(queries[suspects], 1, _TOLERANCE / 4)
        is_off = is_known_off[suspects] | (distances[:, 0] > self.radius)
        return suspects[is_off], points[is_off, 0]
