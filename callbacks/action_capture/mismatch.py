"""A sequential test of whether actions come from the distributions that the user declared."""

import numpy as np

from sb3_ope.policies.distributions import ActionDistribution, Categorical, Gaussian, Mixture, MultiCategorical

# Heuristic: a false alarm retracts a whole recording's probabilities. Detection time grows only as log(1 / alpha).
_FALSE_ALARM_PROBABILITY = 1e-6
# Each alternative is the declared distribution at another temperature; the first takes the most probable action.
# Heuristic: a roughly geometric grid around 1. More points cost time per step and barely add power.
_TEMPERATURES = np.array([1e-3, 0.5, 0.8, 1.25, 2.0, 5.0])


class MismatchTest:
    """Compares the declared distributions with alternatives, by likelihood ratios that may start at any step.

    Step t's start has prior weight 1 / (t (t + 1)). If the declaration is true, the weighted sum is at most a
    martingale of mean 1, so by Ville's inequality it ever reaches 1 / alpha with probability at most alpha.
    """

    def __init__(self) -> None:
        self.has_sampled = False  # some action was not the most probable one
        self._log_evidence = np.full(len(_TEMPERATURES), -np.inf)
        self._step_count = 0

    def find_mismatch(self, distribution: ActionDistribution, action: np.ndarray, log_prob: float) -> str | None:
        """Add one step, as a batch of one. Returns the mismatch once the test rejects."""
        if log_prob == -np.inf:
            return "an action was taken that the declared policy never takes there"
        self._step_count += 1
        log_ratios = _compute_alternative_log_probs(distribution, action) - log_prob
        self.has_sampled |= bool(log_ratios[0] < -1e-6)
        prior = -np.log(self._step_count * (self._step_count + 1.0))
        self._log_evidence = np.logaddexp(self._log_evidence, prior) + log_ratios
        if np.logaddexp.reduce(self._log_evidence) < np.log(len(_TEMPERATURES) / _FALSE_ALARM_PROBABILITY):
            return None
        direction = "less" if _TEMPERATURES[self._log_evidence.argmax()] < 1 else "more"
        return f"the actions taken are {direction} random than the declared policy's"


def _compute_alternative_log_probs(distribution: ActionDistribution, action: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        if isinstance(distribution, Categorical):
            probs = distribution.probs[0]
            logits = np.log(probs) / _TEMPERATURES[:, None]
            log_probs = logits[:, action[0]] - np.logaddexp.reduce(logits, axis=1)
            log_probs[0] = 0.0 if action[0] == probs.argmax() else -np.inf
            return log_probs
        if isinstance(distribution, MultiCategorical):
            return np.sum(list(map(_compute_alternative_log_probs, distribution.parts, action.T)), axis=0)
        if isinstance(distribution, Mixture):
            weights = distribution.weight ** (1 / _TEMPERATURES)
            first, second = (
                _compute_alternative_log_probs(part, action) for part in (distribution.first, distribution.second)
            )
            return np.logaddexp(np.log1p(-weights) + first, np.log(weights) + second)
    if isinstance(distribution, Gaussian):
        mean, std = distribution.mean.repeat(len(_TEMPERATURES), axis=0), distribution.std * _TEMPERATURES[:, None]
        scaled = Gaussian(mean, std, distribution.low, distribution.high, distribution.squashed)
        return scaled.log_prob(action.repeat(len(_TEMPERATURES), axis=0))
    return distribution.log_prob(action).repeat(len(_TEMPERATURES))
