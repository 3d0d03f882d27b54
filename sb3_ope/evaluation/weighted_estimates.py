"""The importance-weighted estimators, with a confidence interval only where the weights support one."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sb3_ope import estimators
from sb3_ope.estimators import ReturnDistribution, Scores, confidence_interval
from sb3_ope.estimators.distribution import DistributionUncertainty
from sb3_ope.estimators.intervals import bound_unseen_probability, compute_skew_correction, widen_for_rare_events
from sb3_ope.evaluation.config import EvaluationConfig
from sb3_ope.evaluation.importance_weights import WeightedEpisodes
from sb3_ope.evaluation.linear.mrdr import fit_mrdr_q_values
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation, check_return_variance
from sb3_ope.results.diagnostics import Diagnostics
from sb3_ope.results.estimate import EpisodeInfluence, Estimate

_WITHOUT_Q_HAT: dict[str, Callable[..., Scores]] = {
    "trajectory_is": estimators.trajectory_is,
    "step_is": estimators.step_is,
    "wis": estimators.wis,
    "step_wis": estimators.step_wis,
}
_WITH_Q_HAT: dict[str, Callable[..., Scores]] = {"dr": estimators.dr, "wdr": estimators.wdr, "magic": estimators.magic}
WEIGHTED_ESTIMATORS = (*_WITHOUT_Q_HAT, *_WITH_Q_HAT, "dr_baseline", "mrdr")

# An unnormalized estimate errs by about (mean weight - 1) * return, which its own interval covers up to this many
# standard errors of the mean weight.
_COVERED_STANDARD_ERRORS = 2


def estimate_with_weights(name: str, evaluation: PolicyEvaluation) -> Estimate:
    episodes, scores = evaluation.weighted_episodes, compute_weighted_scores(name, evaluation)
    returns, diagnostics = episodes.data.returns(evaluation.objective.gamma), Diagnostics(weights=episodes.diagnostics)
    possible_returns = evaluation.get_possible_returns(returns)
    if problem := episodes.problem or check_return_variance(possible_returns):
        # With all weights 0, DR equals its model, and its standard error is small whether or not that is right.
        is_model_only = name in _WITH_Q_HAT and episodes.weights.surviving_episodes == 0
        estimate = evaluation.build_unreliable_estimate(
            name, scores.value, problem, evidence="model" if is_model_only else "approximate", diagnostics=diagnostics
        )
        return replace(estimate, warnings=[problem, *episodes.notes])

    # MAGIC accepts an unknown bias, so its interval is that of WDR, on which its blend is anchored.
    interval_scores = compute_weighted_scores("wdr", evaluation) if name == "magic" else scores
    ends = [scores.value, *compute_interval(interval_scores, possible_returns, episodes, evaluation.config)]
    weights = episodes.weights
    is_mean_weight_off = abs(weights.mean_weight - 1) > _COVERED_STANDARD_ERRORS * weights.mean_weight_error + 1e-6
    if name != "wis" and (is_mean_weight_off or episodes.unobserved_share):
        # These estimators give the uncovered mass a return of 0 or Q-hat. WIS gives it the mean, and allows for that.
        ends += compute_interval(
            compute_weighted_scores("wis", evaluation), possible_returns, episodes, evaluation.config
        )

    config, final_weights = evaluation.config, episodes.normalized_weights
    uncertainty = DistributionUncertainty(
        confidence=config.confidence,
        effective_sample_size=episodes.independent_sample_size,
        groups=episodes.groups,
        uncovered_share=episodes.uncovered_share,
        return_range=config.return_range,
    )
    influence = scores.episodes - scores.value
    return evaluation.build_estimate(
        name,
        scores.value,
        (min(ends), max(ends)),
        evidence="approximate",
        trust=(
            f"The interval rests on importance weights with an effective sample size of "
            f"{weights.effective_sample_size:,.0f} episodes, and holds even if the observations hide part of the "
            f"state. {episodes.independence}"
        ),
        diagnostics=diagnostics,
        influence=EpisodeInfluence(episodes.indices, influence, final_weights, episodes.uncovered_share),
        warnings=episodes.notes,
        distribution=ReturnDistribution(returns, final_weights, uncertainty),
    )


def compute_weighted_scores(name: str, evaluation: PolicyEvaluation) -> Scores:
    arrays, gamma = evaluation.weighted_episodes.arrays, evaluation.objective.gamma
    if name in _WITHOUT_Q_HAT:
        return _WITHOUT_Q_HAT[name](*arrays, gamma=gamma)
    if name in _WITH_Q_HAT:
        return _WITH_Q_HAT[name](*arrays, *evaluation.model_q_values, gamma=gamma)
    if name == "mrdr":
        return estimators.dr(*arrays, *fit_mrdr_q_values(evaluation, evaluation.weighted_episodes), gamma=gamma)
    return estimators.dr(*arrays, *evaluation.compute_q_values(step_only=True), gamma=gamma)


def compute_interval(
    scores: Scores, possible_returns: np.ndarray, episodes: WeightedEpisodes, config: EvaluationConfig
) -> tuple[float, float]:
    interval = confidence_interval(
        scores.episodes, confidence=config.confidence, method=config.interval, groups=episodes.groups, seed=config.seed
    )
    skew = compute_skew_correction((scores.episodes - scores.value) / len(scores.episodes))
    unseen_probability = bound_unseen_probability(episodes.independent_sample_size, config.confidence)
    return widen_for_rare_events(
        scores.value, interval, skew, unseen_probability + episodes.uncovered_share, possible_returns
    )
