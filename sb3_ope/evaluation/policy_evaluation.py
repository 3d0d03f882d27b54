"""One policy on one dataset: the intermediate results that its estimators share, each computed once."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn, Self

import numpy as np

from sb3_ope.common.errors import NotApplicableError
from sb3_ope.data.dataset import Dataset
from sb3_ope.estimators.distribution import ReturnDistribution
from sb3_ope.evaluation.config import EvaluationConfig
from sb3_ope.evaluation.importance_weights import WeightedEpisodes, compute_importance_weights, weight_own_episodes
from sb3_ope.evaluation.q_values import QValues, compute_q_values, cross_fit_q_functions, to_q_function
from sb3_ope.models.fitted_models import FittedModels
from sb3_ope.models.protocols import Objective, Prediction
from sb3_ope.policies.fingerprint import find_own_episodes
from sb3_ope.policies.protocol import StatefulPolicy
from sb3_ope.results.diagnostics import Diagnostics, UnreliableReason
from sb3_ope.results.estimate import EpisodeInfluence, Estimate, Evidence


class LoggedPolicy(StatefulPolicy):
    """Stands for ``baseline="logged"``: whatever recorded the dataset. Its value is the mean of the episodes."""

    def action_distribution(self, observations: np.ndarray) -> NoReturn:
        raise NotApplicableError("The policy that recorded the dataset cannot be simulated. Pass the policy itself.")


def check_return_variance(returns: np.ndarray) -> str | None:
    """Why no confidence interval can be given, if these returns are all equal."""
    if not np.allclose(returns, returns[0], rtol=1e-6, atol=0):
        return None
    return (
        f"Every episode returned {returns[0]:.4g}, so the dataset cannot show how different a rare outcome might be. "
        "Pass return_range=(lowest, highest), or a constraint's value_range, or record more varied episodes."
    )


@dataclass(frozen=True, eq=False)
class PolicyEvaluation:
    """What an estimator receives. :class:`~sb3_ope.evaluation.evaluator.Evaluator` creates it."""

    name: str
    policy: StatefulPolicy
    data: Dataset
    config: EvaluationConfig
    objective: Objective
    models: FittedModels
    batch: "PredictionBatch | None" = None
    known_prediction: Prediction | None = None

    def with_data(self, data: Dataset) -> Self:
        """The same policy, options and objective on another dataset of the same env."""
        return replace(self, data=data, models=self.models.with_data(data), batch=None, known_prediction=None)

    def create_rng(self) -> np.random.Generator:
        """A new generator, so that a result does not depend on which estimators ran before it."""
        return np.random.default_rng([self.config.seed, 1])

    def get_possible_returns(self, observed_returns: np.ndarray) -> np.ndarray:
        """The returns allowed to an unobserved outcome: the observed ones, and the finite ends of ``return_range``."""
        return np.append(observed_returns, [limit for limit in self.config.return_range if np.isfinite(limit)])

    @cached_property
    def logged_returns(self) -> np.ndarray:
        return self.data.returns(*self.objective)

    @cached_property
    def weighted_episodes(self) -> WeightedEpisodes:
        """The policy's own episodes, or all episodes with importance weights if that sample is effectively larger."""
        data, horizon = self.data.select_signal(self.objective.signal), self.objective.horizon
        if isinstance(self.policy, LoggedPolicy):
            return weight_own_episodes(data, np.ones(len(data.segments), bool), horizon)
        is_own, candidates = find_own_episodes(self.policy, data), []
        if is_own.any():
            with suppress(NotApplicableError):
                candidates.append(weight_own_episodes(data, is_own, horizon))
        if not (candidates and is_own.all()):
            with suppress(*[NotApplicableError] * bool(candidates)):
                candidates.append(
                    compute_importance_weights(self.policy, data, horizon, self.config.use_training_episodes)
                )
        return max(candidates, key=lambda episodes: (not episodes.problem, episodes.weights.effective_sample_size))

    def compute_q_values(self, *, step_only: bool = False) -> QValues:
        episodes, config = self.weighted_episodes, self.config
        if config.q_hat is None:
            parts = cross_fit_q_functions(self.models, episodes, self.policy, self.objective, config, step_only)
        else:
            parts = iter([(episodes.indices, to_q_function(config.q_hat, self.data, step_only))])
        return compute_q_values(parts, self.policy, episodes, self.create_rng())

    @cached_property
    def model_q_values(self) -> QValues:
        return self.compute_q_values()

    @cached_property
    def prediction(self) -> Prediction:
        if self.known_prediction is not None:
            return self.known_prediction
        return self.batch.get_prediction(self) if self.batch else self.predict_values([self.policy])[0]

    def predict_values(self, policies: Sequence[StatefulPolicy]) -> list[Prediction]:
        return self.models.get_model().predict_values(policies, self.objective, self.config.seed)

    def build_estimate(
        self,
        estimator: str,
        value: float,
        interval: tuple[float, float],
        *,
        evidence: Evidence,
        trust: str,
        diagnostics: Diagnostics,
        warnings: Sequence[str] = (),
        distribution: ReturnDistribution | None = None,
        influence: EpisodeInfluence | None = None,
    ) -> Estimate:
        metadata = self.policy.metadata
        return Estimate(
            policy=self.name,
            value=float(value),
            low=float(interval[0]),
            high=float(interval[1]),
            estimator=estimator,
            evidence=evidence,
            trust=trust,
            warnings=list(warnings),
            diagnostics=diagnostics,
            distribution=distribution,
            influence=influence,
            signal=self.objective.signal,
            return_range=self.config.return_range,
            step=metadata.step,
            confidence=self.config.confidence,
            gamma=self.objective.gamma,
            horizon=self.objective.horizon,
            deterministic=self.config.deterministic if metadata.deterministic is None else metadata.deterministic,
            logged_value=float(self.logged_returns.mean()) if len(self.logged_returns) else math.nan,
        )

    def build_unreliable_estimate(
        self, estimator: str, value: float, cause: str, *, evidence: Evidence, diagnostics: Diagnostics
    ) -> Estimate:
        """An estimate with an unbounded interval. ``cause`` says why, and gives the remedy."""
        trust = f"Do not rely on this estimate. {cause}"
        return self.build_estimate(
            estimator,
            value,
            (-np.inf, np.inf),
            evidence=evidence,
            trust=trust,
            diagnostics=diagnostics,
            warnings=[cause],
        )

    def finalize_estimate(self, estimate: Estimate) -> Estimate:
        """Mark an unbounded estimate as unreliable, clip it to ``return_range``, and add the inputs' notes."""
        diagnostics = estimate.diagnostics
        if not math.isfinite(estimate.width) and diagnostics.unreliable_reason is None:
            reason = UnreliableReason.MODEL if diagnostics.model else UnreliableReason.IMPORTANCE_WEIGHTS
            diagnostics = replace(diagnostics, unreliable_reason=reason)
        value, low, high = np.clip([estimate.value, estimate.low, estimate.high], *self.config.return_range).tolist()
        warnings = [*estimate.warnings, *self.policy.metadata.notes, *self.data.notes]
        return replace(estimate, value=value, low=low, high=high, diagnostics=diagnostics, warnings=warnings)


class PredictionBatch:
    """Policies whose evaluations differ in nothing else. The model simulates all of them on the first request."""

    def __init__(self, policies: Sequence[StatefulPolicy]) -> None:
        self.policies = policies
        self.predictions: dict[int, Prediction] | None = None

    def get_prediction(self, evaluation: PolicyEvaluation) -> Prediction:
        if self.predictions is None:
            self.predictions = {}
            # If batch prediction raises NotApplicableError, predict each policy separately.
            with suppress(NotApplicableError):
                predictions = evaluation.predict_values(self.policies)
                self.predictions = dict(zip(map(id, self.policies), predictions, strict=True))
        return self.predictions.get(id(evaluation.policy)) or evaluation.predict_values([evaluation.policy])[0]
