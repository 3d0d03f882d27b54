"""Monte Carlo checks: the package's estimators, run on sampled datasets and compared with the exact value."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ope import estimators
from sb3_ope.common.errors import InputError
from sb3_ope.common.parallel import map_parallel
from sb3_ope.common.ragged import concatenate_ranges
from sb3_ope.common.validation import check_name
from sb3_ope.data.dataset import Dataset
from sb3_ope.estimators.intervals import check_interval_options
from sb3_ope.models.protocols import Objective
from sb3_ope.models.tabular.model import TabularModel
from sb3_ope.policies.tabular import TabularPolicy
from sb3_ope.theory.mdp import support
from sb3_ope.theory.mdp.policy_tables import BehaviorMixture, prepare_behavior, prepare_q_hats, prepare_targets
from sb3_ope.theory.mdp.process import compute_value
from sb3_ope.theory.mdp.sampling import EpisodeSampler
from sb3_ope.theory.mdp.tabular_mdp import TabularMDP
from sb3_ope.theory.mdp.validation import check_count
from sb3_ope.theory.variance.recursions import compute_weight_moment, subtract_baseline

MAX_EPISODES = 100_000_000  # one float64 error for each: 0.8 GB
_UNBIASED_ESTIMATORS = ("trajectory_is", "step_is", "dr")
_ESTIMATORS = (*_UNBIASED_ESTIMATORS, "wis", "step_wis", "wdr", "model", "step_model")
_STEPS_PER_BATCH = 1_000_000
# A second moment from n samples has a relative standard error of about sqrt(kurtosis / n). These limit it to 10% by
# the weights' exact kurtosis, and to 32% by the errors' sample kurtosis, which only shows rare events that occurred.
_SAMPLES_PER_WEIGHT_KURTOSIS = 100
_SAMPLES_PER_ERROR_KURTOSIS = 10


class IntervalEstimate(NamedTuple):
    value: float
    low: float
    high: float

    def covers(self, truth: float) -> bool:
        return self.low <= truth <= self.high

    def __repr__(self) -> str:
        return f"{self.value:.5g} [{self.low:.5g}, {self.high:.5g}]"


@dataclass(frozen=True)
class Simulation:
    """An estimator's errors on datasets of n episodes. ``variance`` and ``mse`` are times n, the scale of the bounds.

    :param heavy_tailed: too few samples for these tails. The intervals are then unbounded, and ``warnings`` says why.
    """

    estimator: str
    n_episodes: int
    repetitions: int
    truth: float
    bias: IntervalEstimate
    variance: IntervalEstimate
    mse: IntervalEstimate
    heavy_tailed: bool
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        heading = f"{self.estimator} on {self.repetitions:,} datasets of {self.n_episodes:,} episodes"
        errors = f"bias {self.bias}, n x variance {self.variance}, n x MSE {self.mse}"
        return "\n".join([f"{heading}, truth {self.truth:.5g}", errors, *self.warnings])


def monte_carlo(
    mdp: TabularMDP,
    behavior: Any,
    target: Any,
    estimator: str = "dr",
    *,
    baseline: Any = None,
    q_hat: Any = None,
    n_episodes: int = 500,
    repetitions: int = 200,
    confidence: float = 0.95,
    deterministic: bool = True,
    seed: int = 0,
    n_jobs: int | None = None,
) -> Simulation:
    """Simulate an estimator's bias, variance and MSE, with t intervals that do not assume normal errors.

    IS and DR are means of independent scores, so for them every episode is a sample, not only every dataset.

    :param estimator: ``trajectory_is``, ``step_is``, ``dr``, ``wis``, ``step_wis``, ``wdr``, ``model`` (the pooled
        tabular model) or ``step_model`` (the same, with the step as part of the state).
    :param baseline: simulates the paired difference: both policies are estimated from each dataset.
    :param q_hat: for ``dr`` and ``wdr``, as in ``dr_variance``.
    :param n_jobs: the number of joblib workers. The results do not depend on it.
    """
    check_name(estimator, _ESTIMATORS, "monte_carlo estimator")
    check_interval_options(confidence, "t")
    repetitions = check_count("repetitions", repetitions, 2, MAX_EPISODES)
    n_episodes = check_count("n_episodes", n_episodes, 1, MAX_EPISODES // repetitions)
    targets, mixture = prepare_targets(mdp, target, baseline, deterministic), prepare_behavior(mdp, behavior)
    uses_q_hat = estimator in ("dr", "wdr")
    if not uses_q_hat and q_hat is not None:
        raise InputError(f"{estimator} uses no Q-hat. Omit q_hat, or choose dr or wdr.")
    q_hats: list[Any] = prepare_q_hats(mdp, q_hat, len(targets)) if uses_q_hat else [None] * len(targets)
    runners = [_EstimatorRunner(mdp, estimator, *tables) for tables in zip(targets, q_hats, strict=True)]
    sampler = EpisodeSampler(mdp, mixture)
    batch_size = max(min(_STEPS_PER_BATCH, sampler.max_steps) // (mdp.step_count * n_episodes), 1)
    batches = (range(first, min(first + batch_size, repetitions)) for first in range(0, repetitions, batch_size))
    truth = float(subtract_baseline([compute_value(mdp, table) for table in targets]))
    estimates = map_parallel(partial(_run_batch, runners, sampler, n_episodes, seed), batches, n_jobs)
    errors = np.concatenate(list(estimates)) - truth

    tail_warnings = _check_error_kurtosis(errors, truth)
    if estimator in _UNBIASED_ESTIMATORS:
        tail_warnings = _check_weight_kurtosis(mdp, mixture, targets, len(errors)) or tail_warnings
    scale = 1 if estimator in _UNBIASED_ESTIMATORS else n_episodes
    deviations = (errors - errors.mean()) ** 2 * len(errors) / (len(errors) - 1)
    bias = _estimate_mean(errors, confidence)
    variance, mse = (_estimate_mean(scale * squares, confidence, minimum=0) for squares in (deviations, errors**2))
    if tail_warnings:
        bias = bias._replace(low=-np.inf, high=np.inf)
        variance, mse = variance._replace(low=0.0, high=np.inf), mse._replace(low=0.0, high=np.inf)
    violation = support.find_weight_violation(mdp, mixture.tables, targets)
    messages = support.describe_violation(violation, "estimates are biased, and the tree bound is")
    warnings = support.emit_warnings(tail_warnings + messages + support.describe_unobserved_pairs(mdp, targets))
    return Simulation(estimator, n_episodes, repetitions, truth, bias, variance, mse, bool(tail_warnings), warnings)


class _EstimatorRunner:
    """Applies one estimator of one target to sampled datasets."""

    def __init__(self, mdp: TabularMDP, estimator: str, target: np.ndarray, q_hat: np.ndarray | None) -> None:
        self.mdp, self.estimator, self.target = mdp, estimator, mdp.broadcast_steps(target)
        self.q_and_v_hat: list[np.ndarray] = []
        if q_hat is not None:
            v_hat = np.broadcast_to((q_hat * target).sum(axis=2), self.target.shape[:2])
            self.q_and_v_hat = [mdp.broadcast_steps(q_hat), v_hat]
        if estimator == "model" and (target != target[0]).any():
            raise InputError("The pooled model takes a target that ignores the step. Pass [s, a], or use step_model.")
        if estimator.endswith("model"):
            self.policy = TabularPolicy(target[0] if estimator == "model" else self.target.reshape(-1, mdp.n_actions))

    def estimate_batch(self, data: Dataset, episode_count: int) -> np.ndarray:
        """One estimate for each ``episode_count`` episodes, or for each episode if the estimator is their mean."""
        if self.estimator in _UNBIASED_ESTIMATORS:
            return self._compute_scores(data).episodes
        datasets = map(data.take, np.arange(len(data)).reshape(-1, episode_count))
        return np.array([self._estimate_value(dataset) for dataset in datasets])

    def _estimate_value(self, data: Dataset) -> float:
        if not self.estimator.endswith("model"):
            return self._compute_scores(data).value
        if self.estimator == "step_model":
            times = concatenate_ranges(np.zeros_like(data.lengths), data.lengths + 1)
            space = spaces.Discrete((self.mdp.step_count + 1) * self.mdp.n_states)
            data = replace(data, observations=times * self.mdp.n_states + data.observations, observation_space=space)
        return TabularModel(data).compute_value(self.policy, Objective(self.mdp.gamma, self.mdp.step_count))

    def _compute_scores(self, data: Dataset) -> estimators.Scores:
        assert data.behavior is not None
        index = (data.times, data.observations[data.rows], data.actions)
        with np.errstate(divide="ignore"):
            log_ratios = np.log(self.target[index]) - data.behavior.log_probs
        arrays = (data.rewards, log_ratios, data.lengths, *(table[index[: table.ndim]] for table in self.q_and_v_hat))
        return getattr(estimators, self.estimator)(*arrays, gamma=self.mdp.gamma)


def _run_batch(
    runners: list[_EstimatorRunner], sampler: EpisodeSampler, episode_count: int, seed: int, repetitions: range
) -> np.ndarray:
    """Sampling is most of the work, so each batch samples its own data, from a seed independent of the worker count."""
    data = sampler.sample_dataset(len(repetitions) * episode_count, np.random.default_rng([seed, repetitions.start]))
    return subtract_baseline([runner.estimate_batch(data, episode_count) for runner in runners])


def _estimate_mean(samples: np.ndarray, confidence: float, minimum: float = -np.inf) -> IntervalEstimate:
    from statsmodels.stats.weightstats import DescrStatsW  # slow to import

    low, high = DescrStatsW(samples).tconfint_mean(alpha=1 - confidence)
    return IntervalEstimate(float(samples.mean()), max(float(low), minimum), float(high))


def _check_weight_kurtosis(
    mdp: TabularMDP, behavior: BehaviorMixture, targets: list[np.ndarray], sample_count: int
) -> list[str]:
    for target in targets:
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            second, fourth = (
                behavior.shares @ [compute_weight_moment(mdp, table, target, power) for table in behavior.tables]
                for power in (2, 4)
            )
            required = _SAMPLES_PER_WEIGHT_KURTOSIS * fourth / second**2
        if not (required <= sample_count or second == 0):
            size = f"about {required:.1g}" if np.isfinite(required) else "more than 1e308"
            return [
                f"The importance weights are too heavy-tailed for {sample_count:,} simulated episodes: estimating "
                f"their variance needs {size} episodes, and fewer usually give far too low a value. Use the exact "
                "variance, or a shorter horizon."
            ]
    return []


def _check_error_kurtosis(errors: np.ndarray, truth: float) -> list[str]:
    if np.abs(errors).max() <= 1e-9 * abs(truth):  # the estimator is exact
        return []
    if np.ptp(errors):
        squares = ((errors - errors.mean()) / np.ptp(errors)) ** 2
        if squares.sum() ** 2 >= _SAMPLES_PER_ERROR_KURTOSIS * (squares**2).sum():
            return []
    return [
        f"Fewer than {_SAMPLES_PER_ERROR_KURTOSIS} of the {len(errors):,} simulated errors account for their variance, "
        "too few to estimate it. Increase repetitions."
    ]
