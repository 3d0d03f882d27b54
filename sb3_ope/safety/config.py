"""The options of the safety check."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Literal, TypedDict, get_args

from sb3_ope.common.errors import InputError
from sb3_ope.common.validation import check_integer, check_name
from sb3_ope.estimators.bounds.fixed_sample import check_delta
from sb3_ope.evaluation.config import EvaluationConfig
from sb3_ope.evaluation.constraint import SUCCESS_SIGNAL, Constraint, check_constraints
from sb3_ope.evaluation.evaluator import DataSource
from sb3_ope.evaluation.weighted_estimates import WEIGHTED_ESTIMATORS
from sb3_ope.models.protocols import Model

Method = Literal["betting", "hoeffding", "bernstein", "normal", "model"]
FINITE_SAMPLE_METHODS = ("betting", "hoeffding", "bernstein")

# The options that only some methods read. Passing one to another method is an error.
_METHODS_BY_OPTION = {
    "coupled_envs": ("betting",),
    "clip": ("hoeffding", "bernstein"),
    "independent": FINITE_SAMPLE_METHODS,
    "q_hat": ("betting", "normal"),
    "estimator": ("normal",),
    "standard_errors": ("normal",),
    "folds": ("normal",),
    "use_training_episodes": ("normal",),
}
# The model is also fitted for the advice after an inconclusive check.
_METHODS_BY_MODEL_OPTION = {"model": ("model", "normal"), "max_backups": ("model",)}


class DecisionOptions(TypedDict, total=False):
    """What to decide, and for which policy. :class:`SafetyCheckConfig` and ``EvaluationConfig`` document them."""

    threshold: float | None
    margin: float
    max_risk: float | None
    bad_below: float | None
    constraints: Sequence[Constraint] | None
    delta: float
    n_candidates: int
    signal: str
    return_range: tuple[float, float] | None
    deterministic: bool
    gamma: float
    horizon: float | None
    vec_normalize: Any
    check_statistics: bool
    trust: bool
    device: str


class MethodOptions(DecisionOptions, total=False):
    """The keyword arguments of ``improve``."""

    method: Method
    clip: float | None
    estimator: str
    standard_errors: float | None
    independent: bool
    coupled_envs: int
    advise: bool
    q_hat: Any
    model: Model | None
    folds: int
    use_training_episodes: bool
    max_backups: int | None
    seed: int
    n_jobs: int | None


class SafetyCheckOptions(MethodOptions, total=False):
    """The keyword arguments of ``safety_check``."""

    baseline: Any
    baseline_data: DataSource | None


@dataclass(frozen=True, kw_only=True, eq=False)
class SafetyCheckConfig:
    """The goal is exactly one of ``threshold``, ``baseline``, ``baseline_data`` and ``max_risk``.

    :param threshold: the mean return that the policy must exceed.
    :param baseline: the policy that it must exceed, or ``"logged"`` for the behavior policy.
    :param baseline_data: the baseline's own episodes, whose mean return it must exceed.
    :param margin: how far below the baseline still passes.
    :param max_risk: the highest acceptable probability that an episode's return is below ``bad_below``.
    :param constraints: limits on other signals, all of which a pass requires.
    :param delta: the highest acceptable probability of a wrong pass, and of a wrong fail.
    :param n_candidates: how many policies this one was selected from, on this dataset. They share delta.
    :param method: ``"betting"``, ``"hoeffding"``, ``"bernstein"``, ``"normal"`` or ``"model"``.
    :param clip: for Hoeffding and Bernstein, an upper limit on the scores in widths of the range, fixed in advance.
    :param estimator: the weighted estimator of ``"normal"``.
    :param standard_errors: C in that method's mean - C x standard error. By default delta determines it.
    :param independent: declares that a model trained after a recorded training run does not continue that run.
    :param coupled_envs: how many envs shared their random draws, if the dataset does not record it. DQN's
        ``predict`` makes one exploration draw for a whole batch.
    :param advise: fit the model after an inconclusive check, to estimate the episodes that a verdict needs.
    """

    threshold: float | None = None
    baseline: Any = None
    baseline_data: DataSource | None = None
    margin: float = 0.0
    max_risk: float | None = None
    bad_below: float | None = None
    constraints: tuple[Constraint, ...] = ()
    delta: float = 0.05
    n_candidates: int = 1
    method: Method = "betting"
    clip: float | None = None
    estimator: str = "dr"
    standard_errors: float | None = None
    independent: bool = False
    coupled_envs: int = 1
    advise: bool = True

    @property
    def candidate_delta(self) -> float:
        """One candidate's share of delta."""
        return self.delta / self.n_candidates

    @property
    def has_baseline(self) -> bool:
        return self.baseline is not None or self.baseline_data is not None

    @property
    def has_logged_baseline(self) -> bool:
        return isinstance(self.baseline, str) and self.baseline == "logged"

    def __post_init__(self) -> None:
        if sum(goal is not None for goal in (self.threshold, self.baseline, self.baseline_data, self.max_risk)) != 1:
            raise InputError(
                "State the goal with exactly one of threshold=, baseline= (a policy, or 'logged'), baseline_data= and "
                "max_risk=. There is no default, because a behavior policy that explores is easy to exceed."
            )
        for name in ("threshold", "margin", "max_risk", "bad_below", "delta", "clip", "standard_errors"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
                raise InputError(f"{name} is {value!r}. Pass a finite number.")
        object.__setattr__(self, "constraints", check_constraints(self.constraints))
        check_delta(self.delta)
        check_name(self.method, get_args(Method), "method")
        check_name(self.estimator, WEIGHTED_ESTIMATORS, "weighted estimator")
        check_integer("n_candidates", self.n_candidates, 1)
        check_integer("coupled_envs", self.coupled_envs, 1)
        if (self.max_risk is None) != (self.bad_below is None) or not (self.max_risk is None or 0 < self.max_risk < 1):
            raise InputError(
                f"max_risk is {self.max_risk} and bad_below is {self.bad_below}. Pass both: a probability between 0 "
                "and 1, and the lowest acceptable return."
            )
        if self.max_risk is not None and self.method == "model":
            raise InputError("method='model' gives no bound for max_risk. Use method='betting' or 'normal'.")
        if self.margin and not self.has_baseline:
            raise InputError(f"margin={self.margin:g} applies only to a baseline. Change the threshold instead.")
        if self.clip is not None and self.clip <= 0:
            raise InputError(f"clip is {self.clip}. Pass a number above 0.")
        if (self.standard_errors or 0) < 0:
            raise InputError(f"standard_errors is {self.standard_errors}. Pass 0 or more.")


def parse_options(options: Mapping[str, Any]) -> tuple[SafetyCheckConfig, EvaluationConfig]:
    """Validate the keyword arguments of ``safety_check``. One that would have no effect is an error."""
    options = {name: value for name, value in options.items() if value is not None}
    if "confidence" in options:
        raise InputError(
            f"The safety check has no confidence option (got {options['confidence']!r}). Pass delta, the probability "
            "of a wrong verdict: delta=0.01 gives one-sided bounds at 99%."
        )
    if "interval" in options:
        raise InputError(f"The safety check has no interval option (got {options['interval']!r}). Pass method=.")
    for name in options:
        check_name(name, SafetyCheckOptions.__annotations__, "option")
    if options.get("signal") == SUCCESS_SIGNAL:
        options.setdefault("return_range", (0.0, 1.0))
    own_names = {field.name for field in fields(SafetyCheckConfig)}
    config = SafetyCheckConfig(**{name: value for name, value in options.items() if name in own_names})
    evaluation_config = EvaluationConfig(**{name: value for name, value in options.items() if name not in own_names})
    _reject_unused_options(config, evaluation_config)
    _check_ranges(config, evaluation_config.return_range)
    return config, evaluation_config


def _reject_unused_options(config: SafetyCheckConfig, evaluation_config: EvaluationConfig) -> None:
    changed = {
        field.name
        for source in (config, evaluation_config)
        for field in fields(source)
        if (value := getattr(source, field.name)) is not None and (field.default is None or value != field.default)
    }
    if "use_training_episodes" in changed and config.method in FINITE_SAMPLE_METHODS:
        raise InputError(
            f"use_training_episodes=True would void the guarantee of method={config.method!r}. Set it to False, or "
            "pass method='normal'."
        )
    for name, methods in (_METHODS_BY_OPTION | ({} if config.advise else _METHODS_BY_MODEL_OPTION)).items():
        if name in changed and config.method not in methods:
            raise InputError(
                f"{name} has no effect with method={config.method!r}. Omit it, or pass "
                f"{' or '.join(f'method={method!r}' for method in methods)}."
            )
    if "q_hat" in changed and config.max_risk is not None:
        raise InputError("q_hat predicts the return, so it has no effect with max_risk. Omit it.")
    if "standard_errors" in changed and (names := sorted(changed & {"delta", "n_candidates"})):
        raise InputError(f"standard_errors replaces {' and '.join(names)}. Omit one or the other.")


def _check_ranges(config: SafetyCheckConfig, return_range: tuple[float, float]) -> None:
    low, high = return_range
    if config.threshold is not None and not low <= config.threshold <= high:
        raise InputError(
            f"threshold={config.threshold:g} is outside the return range {return_range}. Give both in raw returns."
        )
    if config.method not in FINITE_SAMPLE_METHODS:
        return
    if config.max_risk is None and not math.isfinite(high - low):
        raise InputError(
            "A guarantee needs return_range=(lowest, highest), the returns that an episode can have "
            "(--return-range LOW HIGH). The dataset cannot supply it: the worst episode may not have occurred yet."
        )
    for constraint in config.constraints:
        if not all(map(math.isfinite, constraint.get_value_range())):
            raise InputError(
                f"A guarantee for {constraint.describe()} needs value_range=(lowest, highest), the sums of "
                f"{constraint.signal!r} that an episode can have (--constraint '{constraint.describe()} [LOW,HIGH]')."
            )
