"""``evaluate`` and ``compare``."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

from sb3_ope.api.ranking import Ranking
from sb3_ope.common.errors import EvaluationWarning, NotApplicableError
from sb3_ope.evaluation.comparison import compare_policies
from sb3_ope.evaluation.config import EvaluationConfig, EvaluationOptions
from sb3_ope.evaluation.constraint import Constraint, check_constraints
from sb3_ope.evaluation.evaluator import DataSource, Evaluator
from sb3_ope.evaluation.ranking import RankingInputs
from sb3_ope.evaluation.registry import check_estimator_names
from sb3_ope.results.estimate import Estimate


def evaluate(policy: Any, data: DataSource, estimator: str = "auto", **options: Unpack[EvaluationOptions]) -> Estimate:
    """Estimate what ``evaluate_policy`` would print for this policy, from a dataset alone.

    :param policy: an SB3 model, a checkpoint's path, a ``TabularPolicy``, a ``MixturePolicy`` or any ``Policy``.
    :param data: a Dataset, or a path that ``load`` opens.
    :param estimator: ``"auto"``, or the name of one estimator.
    :param options: ``deterministic=True``, ``gamma=1.0``, ``horizon``, ``confidence=0.95``, ``seed=0`` and the other
        fields of :class:`~sb3_ope.evaluation.config.EvaluationConfig`.
    """
    check_estimator_names(estimator)
    evaluator = Evaluator(data, EvaluationConfig.from_options(options))
    estimate = evaluator.estimate_value(evaluator.prepare_policy(policy), estimator)
    for message in estimate.warnings:
        warnings.warn(message, EvaluationWarning, stacklevel=2)
    return estimate


def compare(
    policies: Any,
    data: DataSource,
    estimator: str | Sequence[str] = "auto",
    *,
    baseline: Any = None,
    constraints: Iterable[Constraint] = (),
    progress_bar: bool = False,
    **options: Unpack[EvaluationOptions],
) -> Ranking:
    """Evaluate several policies, by one estimator or several. Each model is fitted once.

    :param policies: a directory of checkpoints; a list of policies or directories; or a dict from names to policies.
    :param baseline: the policy in service, or ``"logged"`` for whatever recorded the dataset. Each estimate then has
        a paired ``difference`` from it.
    :param constraints: limits on signals. ``best`` is then the highest policy that keeps them.
    :param options: as for :func:`evaluate`.
    """
    estimators = check_estimator_names(estimator)
    evaluator = Evaluator(data, EvaluationConfig.from_options(options))
    constraints = check_constraints(constraints, evaluator.data)
    evaluations = evaluator.prepare_policies(policies)
    estimates, baseline_estimate = compare_policies(
        evaluator, evaluations, estimators, baseline=baseline, constraints=constraints, progress_bar=progress_bar
    )
    if all(math.isnan(estimate.value) for estimate in estimates):
        raise NotApplicableError(estimates[0].trust)
    if unreliable_count := sum(not estimate.reliable for estimate in estimates):
        message = f"The dataset cannot support {unreliable_count} of {len(estimates)} estimates. See .trust."
        warnings.warn(message, EvaluationWarning, stacklevel=2)
    return Ranking(estimates, RankingInputs({item.name: item for item in evaluations}, evaluator), baseline_estimate)
