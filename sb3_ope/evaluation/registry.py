"""The estimators by name. A new one is one more entry in ``ESTIMATORS``."""

from collections.abc import Callable, Sequence
from functools import partial

from sb3_ope.common.validation import check_name
from sb3_ope.evaluation.auto import estimate_automatically
from sb3_ope.evaluation.linear.dice import estimate_with_dice
from sb3_ope.evaluation.linear.kernel_dr import estimate_with_kernel
from sb3_ope.evaluation.model_estimates import MODEL_ESTIMATORS, estimate_with_model
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.evaluation.weighted_estimates import WEIGHTED_ESTIMATORS, estimate_with_weights
from sb3_ope.results.estimate import Estimate

ESTIMATORS: dict[str, Callable[[PolicyEvaluation], Estimate]] = {
    "auto": estimate_automatically,
    **{name: partial(estimate_with_model, name) for name in MODEL_ESTIMATORS},
    **{name: partial(estimate_with_weights, name) for name in WEIGHTED_ESTIMATORS},
    "kernel_dr": estimate_with_kernel,
    "dice": estimate_with_dice,
}


def check_estimator_names(estimator: str | Sequence[str]) -> list[str]:
    names = list(estimator) if isinstance(estimator, Sequence) and not isinstance(estimator, str) else [estimator]
    for name in names or [""]:
        check_name(name, ESTIMATORS, "estimator")
    return names
