"""Kernel DR for a deterministic policy with continuous actions (Kallus and Zhou 2018)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ope import estimators
from sb3_ope.common.errors import NotApplicableError
from sb3_ope.common.spaces import flatten_batch
from sb3_ope.data.dataset import Dataset
from sb3_ope.estimators import Scores
from sb3_ope.evaluation.importance_weights import WeightedEpisodes, compute_importance_weights
from sb3_ope.evaluation.linear.mrdr import fit_mrdr_q_values
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation, check_return_variance
from sb3_ope.evaluation.weighted_estimates import compute_interval
from sb3_ope.policies.distributions import ActionDistribution, Deterministic, Gaussian
from sb3_ope.policies.protocol import PolicyMetadata, StatefulPolicy
from sb3_ope.results.diagnostics import Diagnostics
from sb3_ope.results.estimate import Estimate

# In standard deviations of (logged action - target action). Heuristic: a kernel as wide as the exploration itself
# would estimate the behavior policy's value.
_BANDWIDTHS = 0.7 * 0.7 ** np.arange(12)
_DIFFERENCE_STEP = 0.05  # of log(bandwidth), for the numerical derivative


class _Candidate(NamedTuple):
    bandwidth: float
    episodes: WeightedEpisodes
    value: float
    low: float
    high: float


class _SmoothedPolicy(StatefulPolicy):
    """A deterministic policy plus Gaussian noise. It serves to select episodes and to check their support."""

    def __init__(self, policy: StatefulPolicy, space: spaces.Box) -> None:
        self.policy, self.space = policy, space

    @property
    def metadata(self) -> PolicyMetadata:
        return self.policy.metadata

    def compute_logged_distribution(self, data: Dataset, rows: np.ndarray) -> ActionDistribution:
        return Gaussian(_compute_actions(self.policy, data, rows), 1.0, self.space.low, self.space.high)


def estimate_with_kernel(evaluation: PolicyEvaluation) -> Estimate:
    """WDR with kernel weights of bandwidth h, and V-hat(s) = Q-hat(s, pi(s)).

    The smoothing bias of the estimate v(h) is c h^2 for a smooth value and c h at a kink or an action bound. The
    estimate is v - v' / 2 with v' = dv / d log h, which removes the former, and the interval also allows for the
    latter. The bandwidth gives the narrowest interval that agrees with those of all smaller bandwidths.
    """
    data, config = evaluation.data.select_signal(evaluation.objective.signal), evaluation.config
    if not isinstance(data.action_space, spaces.Box):
        raise NotApplicableError(f"kernel_dr needs continuous actions, not {data.action_space}. Use estimator='dr'.")
    smoothed = _SmoothedPolicy(evaluation.policy, data.action_space)
    episodes = compute_importance_weights(smoothed, data, evaluation.objective.horizon, config.use_training_episodes)
    data, gamma = episodes.data, evaluation.objective.gamma
    target_actions = _compute_actions(evaluation.policy, data, data.rows)
    scale = np.maximum((flatten_batch(data.actions, np.float64) - target_actions).std(axis=0), 1e-9)
    widest = _apply_kernel(episodes, target_actions, _BANDWIDTHS[0] * scale)
    q_values = fit_mrdr_q_values(evaluation, widest, Deterministic(target_actions))
    possible_returns = evaluation.get_possible_returns(data.returns(gamma))

    candidates, problem = [], check_return_variance(possible_returns)
    for bandwidth in _BANDWIDTHS if problem is None else ():
        weighted = _apply_kernel(episodes, target_actions, bandwidth * scale)
        if weighted.problem:
            continue
        wider = _apply_kernel(episodes, target_actions, bandwidth * scale * np.exp(_DIFFERENCE_STEP))
        scores, wider_scores = (estimators.wdr(*part.arrays, *q_values, gamma=gamma) for part in (weighted, wider))
        slopes = (wider_scores.episodes - scores.episodes) / _DIFFERENCE_STEP
        corrected = Scores(scores.episodes - slopes / 2)
        low, high = compute_interval(corrected, possible_returns, weighted, config)
        kink_bias = slopes.mean() / 2
        candidates.append(
            _Candidate(bandwidth, weighted, corrected.value, low - max(kink_bias, 0), high - min(kink_bias, 0))
        )
    if not candidates:
        problem = problem or f"No kernel bandwidth supports an interval. At the largest: {widest.problem}"
        value = estimators.wdr(*widest.arrays, *q_values, gamma=gamma).value
        diagnostics = Diagnostics(weights=widest.diagnostics)
        return evaluation.build_unreliable_estimate(
            "kernel_dr", value, problem, evidence="approximate", diagnostics=diagnostics
        )
    best = _select_candidate(candidates[::-1])
    return evaluation.build_estimate(
        "kernel_dr",
        best.value,
        (best.low, best.high),
        evidence="approximate",
        trust=(
            f"The interval rests on kernel weights with a bandwidth of {best.bandwidth * scale.mean():.2g} and an "
            f"effective sample size of {best.episodes.weights.effective_sample_size:,.0f} episodes. It assumes that "
            f"the return is smooth in the actions at that scale. {episodes.independence}"
        ),
        diagnostics=Diagnostics(weights=best.episodes.diagnostics),
        warnings=episodes.notes,
    )


def _compute_actions(policy: StatefulPolicy, data: Dataset, rows: np.ndarray) -> np.ndarray:
    distribution = policy.compute_logged_distribution(data, rows)
    if not isinstance(distribution, Deterministic):
        raise NotApplicableError(
            "kernel_dr is for deterministic policies, and this one is stochastic. Use estimator='dr'."
        )
    return distribution.actions


def _apply_kernel(episodes: WeightedEpisodes, target_actions: np.ndarray, bandwidths: np.ndarray) -> WeightedEpisodes:
    """The kernel is clipped to the action bounds if the behavior policy's actions were, and truncated otherwise."""
    data, space = episodes.data, episodes.data.action_space
    assert data.behavior is not None and isinstance(space, spaces.Box)
    kernel = Gaussian(target_actions, np.broadcast_to(bandwidths, target_actions.shape), space.low, space.high)
    log_ratios = kernel.log_prob(data.actions) - data.behavior.log_probs
    is_on_bound = ((data.actions <= space.low) | (data.actions >= space.high)).reshape(data.n_steps, -1).any(axis=1)
    if episodes.unsupported.any() or not is_on_bound.any():
        log_ratios = np.where(
            is_on_bound, -np.inf, log_ratios - np.log1p(-np.minimum(kernel.compute_mass_on_bounds(), 1 - 1e-12))
        )
    return replace(episodes, log_ratios=log_ratios, unsupported=np.zeros(data.n_steps))


def _select_candidate(candidates: list[_Candidate]) -> _Candidate:
    """Lepski's rule on ascending bandwidths: stop at the first value that a smaller bandwidth's interval excludes."""
    accepted = candidates[:1]
    for candidate in candidates[1:]:
        if not all(other.low <= candidate.value <= other.high for other in accepted):
            break
        accepted.append(candidate)
    return min(accepted, key=lambda candidate: candidate.high - candidate.low)
