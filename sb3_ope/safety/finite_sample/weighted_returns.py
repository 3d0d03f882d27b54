"""From a policy and a sample to the weights, outcomes and predictions of its scores."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from sb3_ope.common.errors import NotApplicableError
from sb3_ope.common.ragged import shift_by_episode
from sb3_ope.estimators import log_weights
from sb3_ope.estimators.bounds.betting import BettingMartingale
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.policies.distributions import ActionDistribution, Categorical
from sb3_ope.policies.mixture import MixturePolicy
from sb3_ope.policies.protocol import StatefulPolicy
from sb3_ope.safety.criteria import Criterion
from sb3_ope.safety.finite_sample.cache import LatestValueCache
from sb3_ope.safety.finite_sample.q_hat import predict_action_returns
from sb3_ope.safety.finite_sample.sample import EpisodeSample
from sb3_ope.safety.finite_sample.weighted_statistic import ControlVariate, WeightedReturns

# Lowering a weight never invalidates a bound, and these two limits keep every product below float64's 1e308.
_MAX_LOG_WEIGHT = 100.0
_MIN_PROBABILITY = 1e-100
_WEIGHT_TEST_LEVEL = 1e-6  # heuristic: true probabilities are rejected at most this often, however often it is tested


def compute_weighted_returns(
    evaluation: PolicyEvaluation,
    criterion: Criterion,
    sample: EpisodeSample,
    cache: LatestValueCache,
    *,
    use_control: bool,
) -> WeightedReturns:
    data, behavior = sample.data, sample.data.behavior
    assert behavior is not None
    target = _compute_distribution(evaluation.policy, sample, cache)
    if not target.has_density:
        raise NotApplicableError(
            "A deterministic policy with continuous actions has no importance weights. A guarantee needs its own "
            "episodes, or its stochastic form (deterministic=False)."
        )
    log_ratios = target.log_prob(data.actions, behavior.latents) - behavior.log_probs
    log_ratios = np.where(sample.has_probability, log_ratios, -np.inf)
    weights = np.exp(np.minimum(log_weights(log_ratios, data.lengths), _MAX_LOG_WEIGHT))
    final_weights = weights[data.first_steps + data.lengths - 1] * sample.is_complete
    if BettingMartingale.from_scores(final_weights, exponents=sample.exponents).rejects_mean(1.0, _WEIGHT_TEST_LEVEL):
        raise NotApplicableError(
            f"The importance weights average {final_weights.mean():.3g}, and true probabilities cannot give more "
            "than 1. The logged ones are wrong, or episodes were removed by their outcome."
        )
    outcomes = criterion.compute_scaled_outcomes(criterion.compute_sums(data))
    if not use_control or behavior.probs is None or not isinstance(target, Categorical):
        return WeightedReturns(final_weights, outcomes)

    probs = sample.get_behavior_probs()
    action_count = probs.shape[1]
    control = ControlVariate(
        shift_by_episode(weights, data.lengths, 1),
        np.divide(target.probs[:, :action_count], probs, np.zeros(probs.shape), where=probs > _MIN_PROBABILITY),
        criterion.scale_values(predict_action_returns(evaluation, criterion, sample, action_count)),
    )
    return WeightedReturns(final_weights, outcomes, control)


def build_logged_returns(candidate: WeightedReturns, sample: EpisodeSample) -> WeightedReturns:
    """The behavior policy's term. It uses the candidate's predictions, so the two cancel where the policies agree."""
    control = candidate.control
    if control:
        ones = np.broadcast_to(1.0, control.ratios.shape)
        control = ControlVariate(ones[:, 0], ones, control.predictions)
    return WeightedReturns(sample.is_complete.astype(float), candidate.outcomes, control)


@dataclass(frozen=True, eq=False)
class _PrecomputedPolicy:
    distribution: ActionDistribution

    def action_distribution(self, observations: np.ndarray) -> ActionDistribution:
        return self.distribution


def _compute_distribution(policy: StatefulPolicy, sample: EpisodeSample, cache: LatestValueCache) -> ActionDistribution:
    """At each step of the sample. Consecutive mixtures of the same two policies run their networks only once."""

    def compute_component(component: StatefulPolicy, slot: str) -> ActionDistribution:
        compute = partial(component.compute_logged_distribution, sample.data, sample.data.rows)
        return cache.get_or_compute(slot, (id(component), sample.cache_key), compute)

    if type(policy) is not MixturePolicy:
        return compute_component(policy, "first policy")
    first = _PrecomputedPolicy(compute_component(policy.first, "first policy"))
    second = _PrecomputedPolicy(compute_component(policy.second, "second policy"))
    return MixturePolicy(first, second, policy.weight).action_distribution(sample.data.rows)
