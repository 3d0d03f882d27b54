"""The ordinary bootstrap, drawn with 16 random bits for each draw.

Most of a bootstrap's time goes on random indices. So the n groups are cut into pools whose sizes are powers of two,
where masked bits are exactly uniform. Each resample's n draws are shared among the pools by a multinomial draw, which
leaves them independent and uniform over all n groups.
"""

import numpy as np

from sb3_ope.common.ragged import compute_offsets

RESAMPLES = 10_000  # about scipy.stats.bootstrap's default of 9,999
# Both are small enough to stay in the CPU's cache, and 16 bits can index a pool.
_LARGEST_POOL = 1 << 14
_DRAWS_PER_BATCH = 1 << 16


def resample_means(totals: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[RESAMPLES]: sum(totals) / sum(counts), over n groups drawn with replacement from these n."""
    if np.ptp(counts) == 0:
        return _resample_sums(totals, rng) / counts.sum()
    sums = _resample_sums(totals + 1j * counts, rng)  # one look-up fetches both
    return sums.real / sums.imag


def _resample_sums(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    sums, remaining_draws = np.zeros(RESAMPLES, values.dtype), np.full(RESAMPLES, len(values))
    while len(values):
        size = min(1 << (len(values).bit_length() - 1), _LARGEST_POOL)
        draws = rng.binomial(remaining_draws, size / len(values))
        sums[draws > 0] += _sum_draws(values[:size], draws[draws > 0], rng)
        values, remaining_draws = values[size:], remaining_draws - draws
    return sums


def _sum_draws(pool: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each count in ``draws``, all above 0, the sum of that many values drawn from the pool."""
    sums, batch = np.empty(len(draws), pool.dtype), _DRAWS_PER_BATCH // len(pool)
    # Asking the system for fresh arrays in each batch can take five times as long as the work itself.
    indices, drawn = (np.empty(batch * draws.max(initial=0), dtype) for dtype in (np.intp, pool.dtype))
    for first in range(0, len(draws), batch):
        counts = draws[first : first + batch]
        n = counts.sum()
        bits = rng.bit_generator.random_raw(n // 4 + 1).view(np.uint16)[:n]
        np.bitwise_and(bits, len(pool) - 1, out=indices[:n])
        pool.take(indices[:n], out=drawn[:n], mode="wrap")  # nothing wraps, but the default mode copies `out`
        sums[first : first + batch] = np.add.reduceat(drawn[:n], compute_offsets(counts))
    return sums
