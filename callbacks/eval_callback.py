"""``EvalCallback``'s counterpart for training that has no evaluation env."""

import math
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Unpack

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EventCallback

from sb3_ope.callbacks.record_callback import RecordCallback
from sb3_ope.callbacks.recording.signals import DEFAULT_INFO_KEYWORDS
from sb3_ope.callbacks.reporting import emit_warning, report_failure
from sb3_ope.common.errors import InputError, NotApplicableError
from sb3_ope.common.validation import check_name
from sb3_ope.data.dataset import Dataset
from sb3_ope.evaluation.comparison import compare_policies
from sb3_ope.evaluation.config import EvaluationConfig, EvaluationOptions
from sb3_ope.evaluation.constraint import MAXIMIZED_SIGNALS, Constraint, check_constraints
from sb3_ope.evaluation.evaluator import DataSource, Evaluator
from sb3_ope.evaluation.registry import ESTIMATORS
from sb3_ope.policies.sb3.policy import load_policy
from sb3_ope.readers.load import load
from sb3_ope.results.diagnostics import UnreliableReason
from sb3_ope.results.estimate import Estimate


class OffPolicyEvalCallback(EventCallback):
    """Estimates the current policy's return from logged episodes, with no env steps. Training is not affected.

    An unreliable estimate never counts as a new best, or as an evaluation without improvement.

    :param data: a fixed dataset to evaluate on. By default the callback records the run itself.
    :param eval_freq: in vector steps, as for ``EvalCallback``.
    :param record_path: where that recording is kept. By default it is a temporary directory.
    :param best_model_save_path: a directory for ``best_model.zip`` and ``best_model_vecnormalize.pkl``.
    :param pessimistic: rank policies by the interval's lower end instead of the estimate.
    :param baseline: the policy in service, or ``"logged"``. The paired lead over it is logged.
    :param constraints: a new best must keep these by its estimates or, with ``pessimistic``, by its intervals.
    :param options: ``deterministic``, ``gamma``, ``horizon`` and the other options of ``evaluate``.
    """

    def __init__(
        self,
        data: DataSource | None = None,
        *,
        eval_freq: int = 10_000,
        record_path: str | os.PathLike[str] | None = None,
        best_model_save_path: str | os.PathLike[str] | None = None,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        estimator: str = "auto",
        pessimistic: bool = False,
        baseline: Any = None,
        constraints: Iterable[Constraint] = (),
        verbose: int = 1,
        **options: Unpack[EvaluationOptions],
    ) -> None:
        super().__init__(callback_after_eval, verbose=verbose)
        check_name(estimator, ESTIMATORS, "estimator")
        self._config = EvaluationConfig.from_options(options)  # a bad value is refused now, not at the first evaluation
        if data is not None and not isinstance(data, Dataset | str | os.PathLike):
            raise InputError(f"A {type(data).__name__} is not a dataset. This callback needs no env: leave it out.")
        if self._config.signal not in MAXIMIZED_SIGNALS and (best_model_save_path or callback_on_new_best):
            raise InputError(
                f"signal={self._config.signal!r} would save the policy with its highest value as the best. "
                "Leave signal out, and pass constraints=[Constraint(...)] to limit it."
            )
        if data is not None and record_path is not None:
            raise InputError("With a fixed dataset nothing is recorded. Leave out data or record_path.")
        self.eval_freq, self.estimator, self.pessimistic = eval_freq, estimator, pessimistic
        self.baseline, self.constraints = baseline, check_constraints(constraints)
        self._evaluator: Evaluator | None = None
        self.best_model_save_path = None if best_model_save_path is None else Path(best_model_save_path).expanduser()
        self.callback_on_new_best = callback_on_new_best
        if callback_on_new_best is not None:
            callback_on_new_best.parent = self
        self.best_mean_reward = self.last_mean_reward = -math.inf
        self.estimates: list[Estimate] = []

        self._data = load(data) if isinstance(data, str | os.PathLike) else data
        self._recorder: RecordCallback | None = None
        if data is None:
            if record_path is None:
                self._temporary_directory = tempfile.TemporaryDirectory(prefix="sb3-ope-")
            signals = [self._config.signal, *(constraint.signal for constraint in self.constraints)]
            extra_keywords = [name for name in dict.fromkeys(signals) if name not in ("reward", *DEFAULT_INFO_KEYWORDS)]
            keywords = (*DEFAULT_INFO_KEYWORDS, *extra_keywords) if extra_keywords else DEFAULT_INFO_KEYWORDS
            self._recorder = RecordCallback(record_path or self._temporary_directory.name, info_keywords=keywords)

    def _init_callback(self) -> None:
        if self.parent is not None:
            raise InputError("OffPolicyEvalCallback has to see every step. Pass it to learn() itself, with eval_freq.")
        if self.best_model_save_path is not None:
            self.best_model_save_path.mkdir(parents=True, exist_ok=True)
        for child in filter(None, (self._recorder, self.callback_on_new_best)):
            child.init_callback(self.model)

    def _on_training_start(self) -> None:
        super()._on_training_start()
        if isinstance(self.baseline, BaseAlgorithm):  # frozen now, since it may be the model that trains
            self.baseline = load_policy(self.baseline, deterministic=self._config.deterministic)
        # A policy that can never be evaluated is refused now, not hours into the run.
        policy = load_policy(self.model, vec_normalize=False)
        if self._recorder:
            self._recorder.on_training_start(self.locals, self.globals)
        elif self._data is not None:
            evaluator = Evaluator(self._data, self._config)
            evaluator.prepare_policy(policy)
            check_constraints(self.constraints, self._data)
            if self.baseline is not None:
                evaluator.prepare_baseline(self.baseline)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        super().update_child_locals(locals_)
        if self._recorder:
            self._recorder.update_locals(locals_)

    def _on_training_end(self) -> None:
        if self._recorder:
            self._recorder.on_training_end()

    def _on_step(self) -> bool:
        if self._recorder:
            self._recorder.on_step()
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        try:
            estimate = self._estimate_policy()
        except InputError as error:
            emit_warning(f"No off-policy estimate at step {self.num_timesteps:,}. {error}")
            return True
        except Exception as error:  # an estimate is not worth a training run
            report_failure(f"The off-policy estimate failed with {error!r}. Training continues.", error)
            return True
        self._log_estimate(estimate)
        if not estimate.reliable:
            return True

        continue_training = True
        self.last_mean_reward = estimate.low if self.pessimistic else estimate.value
        accepted_statuses = {"satisfied"} if self.pessimistic else {"satisfied", "likely satisfied"}
        keeps_constraints = all(constraint.status in accepted_statuses for constraint in estimate.constraints)
        if keeps_constraints and self.last_mean_reward > self.best_mean_reward:
            self.best_mean_reward = self.last_mean_reward
            self._save_best_model()
            if self.callback_on_new_best is not None:
                continue_training = self.callback_on_new_best.on_step()
        return continue_training and self._on_event()

    def _estimate_policy(self) -> Estimate:
        if self._recorder:
            self._recorder.flush()
            self._data = load(self._recorder.path)
        assert self._data is not None
        self._evaluator = evaluator = Evaluator(self._data, self._config, warm_start=self._evaluator)
        evaluation = evaluator.prepare_policy(self.model, f"step {self.num_timesteps}")
        (estimate,), _ = compare_policies(
            evaluator, [evaluation], [self.estimator], baseline=self.baseline, constraints=self.constraints
        )
        if estimate.diagnostics.unreliable_reason is UnreliableReason.NOT_APPLICABLE:
            raise NotApplicableError(estimate.trust)
        return estimate

    def _log_estimate(self, estimate: Estimate) -> None:
        self.estimates.append(estimate)
        if self.verbose >= 1:
            print(estimate if self.verbose >= 2 else repr(estimate).splitlines()[0])
        metrics = {
            "mean_reward": estimate.value if estimate.reliable else math.nan,
            "low": estimate.low,
            "high": estimate.high,
            "reliable": int(estimate.reliable),
            "off_data_share": estimate.diagnostics.get("off_data_share", math.nan),
            "effective_episodes": estimate.diagnostics.get("effective_sample_size", math.nan),
        }
        results = [
            ("difference", estimate.difference),
            *((item.estimate.signal, item.estimate) for item in estimate.constraints),
        ]
        for name, result in results:
            if result is not None and result.reliable:
                metrics |= {name: result.value, f"{name}_low": result.low, f"{name}_high": result.high}
        for name, value in metrics.items():
            if math.isfinite(value):
                self.logger.record(f"ope/{name}", value)
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def _save_best_model(self) -> None:
        if self.best_model_save_path is None:
            return
        self.model.save(self.best_model_save_path / "best_model")
        if (normalizer := self.model.get_vec_normalize_env()) is not None:
            normalizer.save(str(self.best_model_save_path / "best_model_vecnormalize.pkl"))
