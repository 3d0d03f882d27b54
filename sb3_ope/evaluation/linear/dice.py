"""DICE with tabular or linear features: rewards weighted by a stationary distribution ratio."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from sb3_ope.common.errors import NotApplicableError
from sb3_ope.common.ragged import compute_offsets
from sb3_ope.common.segments import Ending
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.horizon import HORIZON_REMEDY
from sb3_ope.data.selection import label_dependent_episodes
from sb3_ope.data.time_limit import infer_time_limit
from sb3_ope.estimators import confidence_interval
from sb3_ope.estimators.intervals import bound_unseen_probability, compute_skew_correction, widen_for_rare_events
from sb3_ope.evaluation.linear.features import FeatureMap, Matrix, scale_rows
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation, check_return_variance
from sb3_ope.results.diagnostics import Diagnostics
from sb3_ope.results.estimate import Estimate

_STEPS_PER_FEATURE = 30  # heuristic: the plug-in bias is then small beside the standard error
_RIDGE_PENALTY = 1e-7  # of the mean eigenvalue; only resolves collinear features
_TIME_BLOCK_SIZE = 32  # bounds the [steps, times] arrays
_MIN_EFFECTIVE_SAMPLE_SIZE = 30  # the usual rule of thumb for the normal approximation
_MAX_OFF_DATA_SHARE = 0.2  # as for the models
_MAX_RUNNING_SHARE = 0.01  # as for the models
_MAX_Z_SCORE = 4.0  # two-sided level 6e-5, for tests at up to a thousand steps


class _Solution(NamedTuple):
    """
    :param ratios: [N], each step's weight, 0 if it is not used. The estimate is ``ratios @ rewards``.
    :param influences: [M], each segment's first-order contribution to the error of the estimate.
    :param bellman_errors: [N], r + gamma V(t + 1, s') - Q(t, s, a) at each step's own t; 0 if that is not known.
    :param step_values: [T], the expected discounted reward at each step.
    :param off_data_share: the probability that an episode reaches an (observation, action) pair with no data.
    """

    ratios: np.ndarray
    influences: np.ndarray
    bellman_errors: np.ndarray
    step_values: np.ndarray
    off_data_share: float
    running_share: float


def estimate_with_dice(evaluation: PolicyEvaluation) -> Estimate:
    """Needs no behavior probabilities, and its variance does not grow exponentially with the horizon."""
    evaluation.policy.reject_required_inputs("history")
    objective, config = evaluation.objective, evaluation.config
    data = evaluation.data.select_signal(objective.signal)
    if not len(data):
        raise NotApplicableError("The dataset has no finished episode, which dice needs. Use estimator='model'.")
    feature_map = FeatureMap(data, data.n_steps // _STEPS_PER_FEATURE)
    solution = _solve(evaluation, data, feature_map)
    value, logged = float(solution.step_values.sum()), evaluation.logged_returns
    returns = evaluation.get_possible_returns(np.append(logged, value))
    segment_weights = np.add.reduceat(np.abs(solution.ratios), data.first_steps)
    effective_size = segment_weights.sum() ** 2 / max((segment_weights**2).sum(), np.finfo(float).tiny)
    if problem := _find_problem(solution, effective_size, feature_map.is_tabular) or check_return_variance(returns):
        return evaluation.build_unreliable_estimate("dice", value, problem, evidence="model", diagnostics=Diagnostics())

    scores = value + len(data.segments) * solution.influences
    groups = label_dependent_episodes(data.segments)
    interval = confidence_interval(
        scores, confidence=config.confidence, method=config.interval, groups=groups, seed=config.seed
    )
    unseen = bound_unseen_probability(effective_size, config.confidence)
    low, high = widen_for_rare_events(value, interval, compute_skew_correction(solution.influences), unseen, returns)
    margin = solution.off_data_share * np.ptp(returns) + 2 * _measure_systematic_error(data, solution.bellman_errors)
    # A policy that trained on these episodes favors their lucky transitions; the tabular model measures that.
    low -= evaluation.prediction.optimism
    if objective.horizon is None and infer_time_limit(data) is None:
        if objective.gamma == 1 and solution.running_share > _MAX_RUNNING_SHARE:
            raise NotApplicableError(
                f"The horizon is unknown, and this policy's episodes may never end. {HORIZON_REMEDY}"
            )
        margin += abs(solution.step_values[data.lengths.max() :].sum())  # an unknown time limit may remove this part
    return evaluation.build_estimate(
        "dice",
        value,
        (low - margin, high + margin),
        evidence="model",
        trust=(
            f"The interval rests on stationary distribution ratios with an effective sample size of "
            f"{effective_size:,.0f} episodes, and assumes that observations are Markov."
        ),
        diagnostics=Diagnostics(),
    )


def _solve(evaluation: PolicyEvaluation, data: Dataset, feature_map: FeatureMap) -> _Solution:
    """Solve the flow equations sum_i w_i phi(s_i, a_i) = sum_(t < T) m_t for w linear in phi.

    Here m_0 = E[phi(s_0, A)] and m_(t+1) = gamma P' m_t, with P the least-squares map from phi(s, a) to
    E[phi(s', A)]. As T grows these become the DICE equations, sum_i w_i (phi_i - gamma E[phi(s'_i, A)]) = m_0.
    """
    gamma, step_count = evaluation.objective.gamma, evaluation.objective.count_modeled_steps(data)
    last_steps, is_last = data.first_steps + data.lengths - 1, np.zeros(data.n_steps, bool)
    is_last[last_steps] = True
    endings, limit = data.segments["ending"], infer_time_limit(data)
    has_terminated = (endings == Ending.TERMINATED) | ((endings == Ending.UNKNOWN) & (data.lengths != data.horizon))
    is_terminal = is_last & np.repeat(has_terminated, data.lengths)
    is_used = is_terminal | data.has_next
    if limit and limit > 1:  # these endings are due to time, so they say nothing about the next state
        is_used[last_steps[data.lengths == limit]] = False
    if data.masks is not None:
        is_used &= is_terminal | data.masks[data.rows + 1].any(axis=1)
    is_continued = is_used & ~is_terminal

    def encode_policy(rows: np.ndarray) -> Matrix:
        distribution = evaluation.policy.compute_logged_distribution(data, rows)
        return feature_map.encode_expectation(rows, distribution, evaluation.create_rng())

    features = feature_map.encode(data.rows, data.actions)
    next_features = scale_rows(encode_policy(data.rows + is_continued), gamma * is_continued)
    start_features = encode_policy(compute_offsets(data.lengths + 1)[data.segments["has_start"]])
    used_features = scale_rows(features, is_used)
    gram = used_features.T @ features
    if feature_map.is_tabular:
        duals = used_features @ sparse.diags_array(1 / np.maximum(gram.diagonal(), 1))
    else:
        duals = used_features @ np.linalg.inv(gram + _RIDGE_PENALTY * gram.diagonal().mean() * np.eye(len(gram)))
    transition, mean_rewards = duals.T @ next_features, duals.T @ data.rewards
    flows, q_weights = np.zeros((2, step_count + 1, feature_map.feature_count))
    flows[0] = start_features.mean(axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        for step in range(step_count):
            flows[step + 1] = transition.T @ flows[step]
            q_weights[step_count - step - 1] = mean_rewards + transition @ q_weights[step_count - step]
    if not np.abs(flows).max() < 1e6:
        raise NotApplicableError("The linear DICE equations diverge for this policy. Use estimator='model'.")

    # The influence of step i is sum_t w_t(i) (r_i + gamma V(t + 1, s'_i) - Q(t, s_i, a_i)).
    step_influences, bellman_errors = np.zeros((2, data.n_steps))
    for start in range(0, step_count, _TIME_BLOCK_SIZE):
        times = np.arange(start, min(start + _TIME_BLOCK_SIZE, step_count))
        errors = data.rewards[:, None] + next_features @ q_weights[times + 1].T - features @ q_weights[times].T
        step_influences += np.einsum("it,it->i", duals @ flows[times].T, errors)
        own = np.flatnonzero(
            (data.times >= start) & (data.times <= times[-1]) & (is_used | (data.times == step_count - 1))
        )
        bellman_errors[own] = errors[own, data.times[own] - start]
    influences, start_values = np.add.reduceat(step_influences, data.first_steps), start_features @ q_weights[0]
    influences[data.segments["has_start"]] += (start_values - start_values.mean()) / len(start_values)

    ratios, step_masses = duals @ flows[:-1].sum(axis=0), flows @ duals.sum(axis=0)
    # Mass that neither terminates nor continues has reached a pair without data.
    continued_masses = gamma * flows[:-2] @ (duals.T @ is_continued)
    off_data_share = 1 - step_masses[0] + (continued_masses - step_masses[1:-1]).sum()
    return _Solution(
        ratios,
        influences,
        bellman_errors,
        flows[:-1] @ mean_rewards,
        abs(float(off_data_share)),
        float(step_masses[-1]),
    )


def _find_problem(solution: _Solution, effective_size: float, is_tabular: bool) -> str | None:
    remedy = "Record more episodes, from a policy closer to this one."
    if solution.off_data_share > _MAX_OFF_DATA_SHARE:
        return (
            f"The dataset lacks support for this policy: {min(solution.off_data_share, 1):.0%} of its episodes reach "
            f"states or actions that were never logged. {remedy}"
        )
    if effective_size < _MIN_EFFECTIVE_SAMPLE_SIZE:
        return f"The stationary distribution ratios have an effective sample size of {effective_size:.1f}. {remedy}"
    if not is_tabular:
        return (
            "With continuous observations or actions the ratio is linear in fixed features, and the dataset cannot "
            "bound the resulting bias. Use estimator='auto', or a weighted estimator."
        )
    return None


def _measure_systematic_error(data: Dataset, errors: np.ndarray) -> float:
    """The part of a return that hidden state makes predictable; 0 unless it is significant.

    If observations are Markov, the Bellman errors of an episode are uncorrelated, with mean 0 at each step index.
    """
    products = np.add.reduceat(errors, data.first_steps) ** 2 - np.add.reduceat(errors**2, data.first_steps)
    is_correlated = products.sum() > _MAX_Z_SCORE * np.sqrt((products**2).sum())
    sums = np.bincount(data.times, errors)
    is_shifted = np.abs(sums) > _MAX_Z_SCORE * np.sqrt(np.bincount(data.times, errors**2))
    shifts = np.abs(sums / np.bincount(data.times))[is_shifted]
    return float(np.sqrt(is_correlated * abs(products.mean())) + shifts.sum())
