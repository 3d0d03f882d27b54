"""The importance-sampling and doubly robust estimators.

Every function takes n episodes laid end to end, N steps in all:

- ``rewards`` [N]: r_t
- ``log_ratios`` [N]: log rho_t = log target(a_t | s_t) - log behavior(a_t | s_t); -inf is a ratio of 0
- ``lengths`` [n]
- ``q_hat`` [N]: Q-hat(t, s_t, a_t), and ``v_hat`` [N]: its mean over the target's actions at (t, s_t)

Below, w_t = rho_0 ... rho_t, and W_t is the mean of w_t over episodes, where a finished episode keeps its last weight.
"""

from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from sb3_ope.common.errors import InputError
from sb3_ope.common.ragged import Block, check_flat_arrays, compute_offsets, concatenate_ranges, iterate_blocks
from sb3_ope.estimators.weights import compute_totals_and_means

_MAX_LOG_WEIGHT = 690.0  # float64 ends at exp(709)


@dataclass(frozen=True, eq=False)
class Scores:
    """One number for each episode: their mean is the estimate, and their spread gives its standard error.

    For a self-normalized estimator they are the estimate plus each episode's first-order influence on it.
    """

    episodes: np.ndarray

    @property
    def value(self) -> float:
        return float(self.episodes.mean())


def check_gamma(gamma: object) -> float:
    if not isinstance(gamma, Real) or not 0 <= float(gamma) <= 1:
        raise InputError(f"gamma is {gamma!r}. Pass a discount from 0 to 1; 1 leaves the return undiscounted.")
    return float(gamma)


def trajectory_is(rewards: ArrayLike, log_ratios: ArrayLike, lengths: ArrayLike, *, gamma: float = 1.0) -> Scores:
    """The mean of w_last * sum_t gamma^t r_t (Precup, Sutton and Singh 2000)."""
    return step_is(*_collapse_episodes(rewards, log_ratios, lengths, gamma))


def wis(rewards: ArrayLike, log_ratios: ArrayLike, lengths: ArrayLike, *, gamma: float = 1.0) -> Scores:
    """The mean of (w_last / W_last) * sum_t gamma^t r_t, or 0 if every weight is 0 (Precup, Sutton and Singh 2000)."""
    return step_wis(*_collapse_episodes(rewards, log_ratios, lengths, gamma))


def step_is(rewards: ArrayLike, log_ratios: ArrayLike, lengths: ArrayLike, *, gamma: float = 1.0) -> Scores:
    """The mean of sum_t gamma^t w_t r_t (Precup, Sutton and Singh 2000)."""
    return _WeightedSum(rewards, log_ratios, lengths, gamma).compute_unnormalized()


def step_wis(rewards: ArrayLike, log_ratios: ArrayLike, lengths: ArrayLike, *, gamma: float = 1.0) -> Scores:
    """The mean of sum_t gamma^t (w_t / W_t) r_t. A step at which every weight is 0 adds nothing."""
    return _WeightedSum(rewards, log_ratios, lengths, gamma).compute_self_normalized()


def dr(
    rewards: ArrayLike,
    log_ratios: ArrayLike,
    lengths: ArrayLike,
    q_hat: ArrayLike,
    v_hat: ArrayLike,
    *,
    gamma: float = 1.0,
) -> Scores:
    """The mean of X_0, where X_t = V_t + rho_t (r_t + gamma X_{t+1} - Q_t) and X is 0 after the last step.

    Unrolled, X_0 = V_0 + sum_t gamma^t w_t (r_t + gamma V_{t+1} - Q_t). It is unbiased for any Q-hat that is
    independent of the episode (Jiang and Li 2016). With out-of-fold values of Q-hat this is their k-fold DR.
    """
    return _WeightedSum(rewards, log_ratios, lengths, gamma, q_hat=q_hat, v_hat=v_hat).compute_unnormalized()


def wdr(
    rewards: ArrayLike,
    log_ratios: ArrayLike,
    lengths: ArrayLike,
    q_hat: ArrayLike,
    v_hat: ArrayLike,
    *,
    gamma: float = 1.0,
) -> Scores:
    """:func:`dr` with w_t / W_t in place of w_t (Thomas and Brunskill 2016)."""
    return _WeightedSum(rewards, log_ratios, lengths, gamma, q_hat=q_hat, v_hat=v_hat).compute_self_normalized()


def dr_baseline(
    rewards: ArrayLike, log_ratios: ArrayLike, lengths: ArrayLike, baseline: ArrayLike, *, gamma: float = 1.0
) -> Scores:
    """:func:`dr` with Q-hat(t, s, a) = ``baseline[t]``, which covers the longest episode (Jiang and Li's DR-bsl)."""
    (lengths,) = check_flat_arrays(lengths)
    baseline = np.asarray(baseline, dtype=np.float64)
    if baseline.ndim != 1 or len(baseline) < lengths.max():
        raise InputError(f"`baseline` has shape {baseline.shape}. Give one value for each of {lengths.max()} steps.")
    q_hat = baseline[concatenate_ranges(np.zeros_like(lengths), lengths)]
    return dr(rewards, log_ratios, lengths, q_hat, q_hat, gamma=gamma)


def step_baseline(rewards: ArrayLike, lengths: ArrayLike, *, gamma: float = 1.0) -> np.ndarray:
    """[longest], the mean return from step t on, among the episodes that reach t."""
    check_gamma(gamma)
    lengths, rewards = check_flat_arrays(lengths, rewards=rewards)
    times = concatenate_ranges(np.zeros_like(lengths), lengths)
    totals = np.bincount(times, rewards)
    for t in range(len(totals) - 2, -1, -1):
        totals[t] += gamma * totals[t + 1]
    return totals / np.bincount(times)


def _collapse_episodes(
    rewards: ArrayLike, log_ratios: ArrayLike, lengths: ArrayLike, gamma: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each episode as one step that pays its return: trajectory-wise estimators are step-wise ones on these."""
    lengths, rewards, log_ratios = check_flat_arrays(lengths, rewards=rewards, log_ratios=log_ratios)
    returns = step_is(rewards, np.zeros_like(rewards), lengths, gamma=gamma).episodes
    return returns, np.add.reduceat(log_ratios, compute_offsets(lengths)), np.ones_like(lengths)


class _WeightedSum:
    """V_0 + sum_t w_t x_t, with x_t = gamma^t (r_t + gamma V_{t+1} - Q_t). Without a Q-hat, Q and V are 0."""

    def __init__(
        self, rewards: ArrayLike, log_ratios: ArrayLike, lengths: ArrayLike, gamma: float, **model: ArrayLike
    ) -> None:
        check_gamma(gamma)
        self.lengths, self.rewards, self.log_ratios, *self.model = check_flat_arrays(
            lengths, rewards=rewards, log_ratios=log_ratios, **model
        )
        self.gamma = gamma
        self.discounts = float(gamma) ** np.arange(self.lengths.max())
        self.start_values = self.model[1][compute_offsets(self.lengths)] if model else np.zeros(len(self.lengths))

    def _compute_residuals(self, block: Block) -> np.ndarray:
        """r_t + gamma V_{t+1} - Q_t."""
        if not self.model:
            return block(self.rewards)
        q_hat, v_hat = (block(values) for values in self.model)
        residuals = np.empty(v_hat.shape)
        # Shifting the flat array is faster than shifting each row. It spills only into the last steps.
        np.multiply(v_hat.ravel()[1:], self.gamma, out=residuals.ravel()[:-1])
        residuals[:, -1] = 0
        residuals += block(self.rewards)
        residuals -= q_hat
        return residuals

    def _sum_discounted(self, weights: np.ndarray, block: Block) -> np.ndarray:
        """sum_t weights_t x_t for each episode."""
        return np.einsum("et,et,t->e", weights, self._compute_residuals(block), self.discounts[: block.length])

    def compute_unnormalized(self) -> Scores:
        scores = self.start_values.copy()
        for block in iterate_blocks(self.lengths):
            log_w = block.cumsum(self.log_ratios)
            if log_w.max() > _MAX_LOG_WEIGHT:
                raise InputError(
                    f"An importance weight is exp({log_w.max():.0f}), which the true behavior policy could not have "
                    "produced. Check the logged probabilities, or use a self-normalized or model estimator."
                )
            scores[block.episodes] += self._sum_discounted(np.exp(log_w, out=log_w), block)
        return Scores(scores)

    def compute_self_normalized(self) -> Scores:
        """With m_t the weighted mean of x_t, an episode's influence is sum_t (w_t / W_t) (x_t - m_t)."""
        log_totals, means = compute_totals_and_means(self.log_ratios, self.lengths, self._compute_residuals)
        log_totals[log_totals == -np.inf] = 0.0  # no weight is left, so every share there is 0
        means *= self.discounts
        influences = np.zeros(len(self.lengths))
        for block in iterate_blocks(self.lengths):
            log_w, end = block.cumsum(self.log_ratios), block.length
            largest = log_w[:, -1].max()
            if largest > -np.inf:  # finished episodes go on counting in W_t, with x_t = 0
                later = np.exp(largest - log_totals[end:]) @ means[end:]
                influences[block.episodes] = -np.exp(log_w[:, -1] - largest) * later
            log_w -= log_totals[:end]
            shares = np.exp(log_w, out=log_w)
            influences[block.episodes] += self._sum_discounted(shares, block) - shares @ means[:end]
        return Scores(self.start_values + means.sum() + len(self.lengths) * influences)
