"""More robust doubly robust (Farajtabar, Chow and Ghavamzadeh 2018): the Q-hat that minimizes the variance of DR."""

import numpy as np
from scipy import sparse

from sb3_ope.common.ragged import cumsum_by_episode
from sb3_ope.estimators import step_baseline
from sb3_ope.evaluation.importance_weights import WeightedEpisodes
from sb3_ope.evaluation.linear.features import FeatureMap, Matrix, scale_rows, to_dense
from sb3_ope.evaluation.policy_evaluation import PolicyEvaluation
from sb3_ope.evaluation.q_values import QValues
from sb3_ope.models.splitting import make_independent_splits
from sb3_ope.policies.distributions import ActionDistribution

_STEPS_PER_FEATURE = 20  # heuristic: least squares then adds about 5% to the residual variance
_MAX_FEATURE_COUNT, _MAX_TABLE_SIZE = 120, 400  # heuristic: the eigendecompositions then take under a second
_PENALTIES = 10.0 ** np.arange(-4, 2)  # multiples of the Gram matrix's mean eigenvalue
_REFIT_COUNT = 3  # each refit replaces the importance-sampled future return by its DR estimate
_MAX_LOG_WEIGHT = 100  # keeps the squares finite


def fit_mrdr_q_values(
    evaluation: PolicyEvaluation, episodes: WeightedEpisodes, target: ActionDistribution | None = None
) -> QValues:
    """Cross-fit Q(t, s, a) = b_t + [phi(s, a), (t / T) phi(s, a)] beta, where b_t is the mean logged return from t on.

    The DR score is linear in beta, and its variance is a sum over steps. Up to a constant that sum is the expectation
    of sum_t (y_t - d_t beta)^2, with y_t = sum_(k >= t) gamma^k w_k (r_k + gamma b_(k+1) - b_k) and
    d_t = gamma^t (w_t phi(s_t, a_t) - w_(t-1) E[phi(s_t, A)]). So beta is a ridge regression.

    :param target: the distribution of A at the logged steps; by default that of the evaluated policy.
    """
    data, config, gamma = episodes.data, evaluation.config, evaluation.objective.gamma
    values = QValues(*np.zeros((2, data.n_steps)))
    feature_map = FeatureMap(data, min(data.n_steps // _STEPS_PER_FEATURE, _MAX_FEATURE_COUNT), _MAX_TABLE_SIZE)
    target = target or evaluation.policy.compute_logged_distribution(data, data.rows)
    taken = _append_time(feature_map.encode(data.rows, data.actions), data.times)
    expected = _append_time(feature_map.encode_expectation(data.rows, target, evaluation.create_rng()), data.times)
    weights, previous_weights = (
        np.exp(np.minimum(log_weights, _MAX_LOG_WEIGHT)) * gamma**data.times
        for log_weights in (episodes.previous_log_weights + episodes.log_ratios, episodes.previous_log_weights)
    )
    design = scale_rows(taken, weights) - scale_rows(expected, previous_weights)
    step_segments = np.repeat(np.arange(len(data.segments)), data.lengths)
    for split in make_independent_splits(data, config.folds, config.seed):
        fit_segments = np.sort(split.fit)
        fit_steps, score_steps = (np.flatnonzero(np.isin(step_segments, part)) for part in split)
        lengths, rewards, times = data.lengths[fit_segments], data.rewards[fit_steps], data.times[fit_steps]
        baseline = np.pad(step_baseline(rewards, lengths, gamma=gamma), (0, data.lengths.max() + 1))
        is_running = times < np.repeat(lengths, lengths) - 1
        terms = weights[fit_steps] * (rewards + gamma * baseline[times + 1] * is_running - baseline[times])
        coefficients = _minimize_variance(design[fit_steps], terms, lengths)
        for output, features in zip(values, (taken, expected), strict=True):
            output[score_steps] = baseline[data.times[score_steps]] + features[score_steps] @ coefficients
    return values


def _append_time(features: Matrix, times: np.ndarray) -> Matrix:
    if not times.any():
        return features
    parts = [features, scale_rows(features, 2 * times / times.max() - 1)]
    return np.hstack(parts) if isinstance(features, np.ndarray) else sparse.hstack(parts, format="csr")


def _minimize_variance(design: Matrix, terms: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The coefficients at the penalty whose DR scores vary least on held-out halves; 0 if none beats the baseline."""
    halves, starts = np.arange(len(lengths)) % 2 == 0, np.cumsum(lengths) - lengths
    scores = np.tile(np.add.reduceat(terms, starts)[:, None], len(_PENALTIES) + 1)
    for is_fitted in (halves, ~halves):
        steps = np.flatnonzero(np.repeat(is_fitted, lengths))
        coefficients = _solve_ridge(design[steps], terms[steps], lengths[is_fitted], _PENALTIES)
        scores[~is_fitted, :-1] -= np.add.reduceat(design @ coefficients, starts)[~is_fitted]
    best = scores.var(axis=0).argmin()
    if best == len(_PENALTIES):
        return np.zeros(design.shape[1])
    return _solve_ridge(design, terms, lengths, _PENALTIES[[best]])[:, 0]


def _solve_ridge(design: Matrix, terms: np.ndarray, lengths: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """[feature_count, penalty_count]."""
    eigenvalues, eigenvectors = np.linalg.eigh(to_dense(design.T @ design))
    coefficients = np.zeros((design.shape[1], len(penalties)))
    for index, penalty in enumerate(penalties * max(eigenvalues.mean(), np.finfo(float).tiny)):
        for _ in range(_REFIT_COUNT if lengths.max() > 1 else 1):
            controls = design @ coefficients[:, index]
            targets = cumsum_by_episode((terms - controls)[::-1], lengths[::-1])[::-1] + controls
            coefficients[:, index] = eigenvectors @ (eigenvectors.T @ (design.T @ targets) / (eigenvalues + penalty))
    return coefficients
