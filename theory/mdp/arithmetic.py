"""The operations in which floats differ from exact numbers. The symbolic checks replace only this class."""

from typing import Any

import numpy as np
from scipy import sparse

SMALLEST_NORMAL = np.finfo(np.float64).tiny
# float64 has 16 digits, so E[x^2] - E[x]^2 keeps nine of them down to this fraction of E[x^2].
_CANCELLATION_THRESHOLD = 1e-7
# Heuristic: about 500 float64 epsilons, the relative rounding error that a long series of backups accumulates.
_RELATIVE_ROUNDING_ERROR = 1e-13


class Arithmetic:
    """float64 arithmetic in which an importance weight may overflow to infinity."""

    def build_matrix(self, values: np.ndarray, columns: np.ndarray, row_starts: np.ndarray, column_count: int) -> Any:
        """A matrix from its CSR arrays. Zeros are dropped, so they are never multiplied by an infinite weight."""
        index_type = np.int32 if len(values) < 2**31 else np.int64
        arrays = (values.copy(), columns.astype(index_type), row_starts.astype(index_type))
        matrix = sparse.csr_array(arrays, shape=(len(row_starts) - 1, column_count))
        matrix.eliminate_zeros()
        return matrix

    def multiply(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """first * second, where only ``first`` may have overflowed, and infinity * 0 is 0."""
        with np.errstate(over="ignore", invalid="ignore"):
            result = first * second
        if not np.isfinite(first).all():
            np.copyto(result, 0, where=second == 0)
        return result

    def sum_products(self, first: np.ndarray, second: np.ndarray) -> Any:
        """The sum of :meth:`multiply`, for arrays of one shape."""
        first, second = first.ravel("F"), second.ravel("F")
        with np.errstate(over="ignore", invalid="ignore"):
            total = first @ second
            return self.multiply(first, second).sum() if np.isnan(total) else total

    def divide(self, numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
        """numerator / denominator for non-negative arrays. A subnormal number counts as 0, and 0 / 0 is 0."""
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            result = numerator / denominator
        if denominator.min() < SMALLEST_NORMAL:
            np.copyto(result, np.where(numerator < SMALLEST_NORMAL, 0.0, np.inf), where=denominator < SMALLEST_NORMAL)
        return result

    def detect_cancellation(self, variance: np.ndarray, second_moment: np.ndarray) -> np.ndarray:
        """Where a variance that was computed as a difference of moments has lost its precision."""
        return variance < _CANCELLATION_THRESHOLD * second_moment

    def remove_rounding_error(self, variance: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """The variance, or 0 where it is only rounding error, which a weight of 1e100 would amplify."""
        return np.where(variance <= (_RELATIVE_ROUNDING_ERROR * mean) ** 2, 0.0, variance)
