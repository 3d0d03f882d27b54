"""Selects the recurrences that predict a fitted model's residuals, by cross-validated likelihood."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_ope.models.features import standardize_columns
from sb3_ope.models.memory.history import History
from sb3_ope.models.memory.recurrences import Occupancy, Recurrence

SAMPLE_STEPS = 24_000  # heuristic: resolves a gain of 0.001 nats, the smallest that is acted on
MAX_SAMPLED_LENGTH = 4000  # bounds the sequential scan of one long segment
_MAX_RECURRENCES = 5  # heuristic: further ones add inputs faster than likelihood
# Gains are in nats per step, on the target that gains most. A gain g explains a fraction 2 g of a residual's variance.
_MIN_ADDITIONAL_GAIN = 0.003  # heuristic: once there is memory, more of it costs no further fit
_MIN_OPTIONAL_GAIN = 0.0005  # heuristic: a smaller gain is within the cross-validation's noise
_CHANCE_GAIN = 8.0  # nats over all rows: a likelihood ratio of 3,000, for up to about 100 candidates and targets
_STEP_COST, _COLUMN_COST = 0.03, 0.002  # fractions of the gain so far. Heuristic: inputs slow a network's fit
_TIE_RATIO = 0.9  # heuristic: the narrowest candidate wins if it has this fraction of the best gain
_MAX_RESIDUAL = 6.0  # root mean squares. Heuristic: keeps a few outliers from deciding the selection
_RIDGE = 1.0  # in rows: only enough to solve collinear candidates
# A residual below this fraction of its target's standard deviation is the fit's rounding, not hidden state. Heuristic.
MIN_RESIDUAL_FRACTION = 0.02


class MemoryChoice(NamedTuple):
    """``optional`` holds a recurrence that the data neither needs nor rejects. Half of the ensemble uses it."""

    required: tuple[Recurrence, ...] = ()
    optional: tuple[Recurrence, ...] = ()

    @property
    def recurrences(self) -> tuple[Recurrence, ...]:
        return self.optional + self.required


def normalize_residuals(residuals: np.ndarray) -> np.ndarray:
    """Scale each column of [n, T] to a root mean square of 1, and clip outliers. NaN, for no residual, becomes 0."""
    residuals = np.nan_to_num(residuals)
    scale = np.sqrt(np.mean(residuals**2, axis=0))
    return np.clip(residuals / np.where(scale > 0, scale, 1), -_MAX_RESIDUAL, _MAX_RESIDUAL).astype(np.float32)


class MemorySelector:
    """Every candidate's features at some logged steps, and their Gram matrices in each fold.

    :param folds: the fold of each of ``steps``.
    :param is_final: whether the steps end their episodes.
    """

    def __init__(self, history: History, steps: np.ndarray, folds: np.ndarray, *, is_final: bool = False) -> None:
        self.steps, self.folds, self.candidates = steps, folds, history.list_candidates() + [Occupancy()] * is_final
        actions, states = history.actions[steps], history.compute_states(self.candidates, steps)
        parts = [item.read_features(state, actions) for item, state in zip(self.candidates, states, strict=True)]
        parts = [np.hstack([history.observations[history.data.rows[steps]], actions]), *parts]
        self.features = np.column_stack([*map(standardize_columns, parts), np.ones(len(steps), np.float32)])
        bounds = np.cumsum([0, *(part.shape[1] for part in parts)])
        self.columns = dict(zip(self.candidates, map(np.arange, bounds[1:-1], bounds[2:]), strict=True))
        self.markov_columns = np.append(np.arange(bounds[1]), bounds[-1])
        self.fold_rows = [np.flatnonzero(folds == fold) for fold in np.unique(folds)]
        self.grams = np.array([(part := self.features[rows]).T @ part for rows in self.fold_rows], np.float64)

    def get_columns(self, recurrences: Sequence[Recurrence]) -> np.ndarray:
        """Return the feature columns of the observation, the action and these recurrences."""
        return np.concatenate([self.markov_columns, *(self.columns[item] for item in recurrences)])

    def list_remaining(self, selected: Sequence[Recurrence]) -> list[Recurrence]:
        return [item for item in self.candidates if not any(other.subsumes(item) for other in selected)]

    def _solve_ridge(self, grams: np.ndarray, moments: np.ndarray) -> np.ndarray:
        # The second term exceeds float32's rounding of the Gram matrix.
        return np.linalg.solve(grams + (_RIDGE + 1e-4 * len(self.steps)) * np.eye(grams.shape[-1]), moments)

    def compute_remainder(self, residuals: np.ndarray, recurrences: Sequence[Recurrence]) -> np.ndarray:
        """Return ``residuals``, [n, T], minus their regression on these recurrences."""
        columns = self.get_columns(recurrences)
        features, gram = self.features[:, columns], self.grams.sum(axis=0)[np.ix_(columns, columns)]
        return (residuals - features @ self._solve_ridge(gram, features.T @ residuals)).astype(np.float32)

    def select_recurrences(
        self, residuals: np.ndarray, known: Sequence[Recurrence], min_first_gain: float | np.ndarray
    ) -> MemoryChoice:
        """Forward selection of linear predictors of the normalized ``residuals``, [n, T].

        :param known: the recurrences that the model already has.
        :param min_first_gain: the gain that justifies fitting again, in nats per step; one value, or [T].
        """
        if len(self.fold_rows) < 2 or not residuals.any():
            return MemoryChoice()
        moments = np.array([self.features[rows].T @ residuals[rows] for rows in self.fold_rows], np.float64)
        total_squares = np.square(residuals, dtype=np.float64).sum(axis=0)

        def compute_log_likelihoods(recurrences: Sequence[Recurrence]) -> np.ndarray:
            columns = self.get_columns([*known, *recurrences])
            grams, fold_moments = self.grams[:, columns[:, None], columns], moments[:, columns]
            weights = self._solve_ridge(grams.sum(axis=0) - grams, fold_moments.sum(axis=0) - fold_moments)
            squares = total_squares + (weights * (grams @ weights - 2 * fold_moments)).sum(axis=(0, 1))
            return -0.5 * np.log(np.maximum(squares, 0) + 1e-3 * total_squares + 1e-30)

        required: list[Recurrence] = []
        baseline = compute_log_likelihoods(required)
        while len(required) < _MAX_RECURRENCES and (remaining := self.list_remaining([*known, *required])):
            gains = np.array([compute_log_likelihoods([*required, item]) for item in remaining])
            gains -= (current := compute_log_likelihoods(required))
            # Once a strong predictor is in, linear terms in the others gain by approximating its nonlinear effect.
            widths = np.array([len(self.columns[item]) for item in remaining])
            gains -= (_COLUMN_COST * widths[:, None] + _STEP_COST) * (current - baseline).max()
            largest_gains, total_gains = gains.max(axis=1), np.maximum(gains, 0).sum(axis=1)
            threshold = np.maximum(_MIN_ADDITIONAL_GAIN if required else min_first_gain, _CHANCE_GAIN / len(residuals))
            is_significant = (gains > threshold).any(axis=1)
            if not is_significant.any():
                is_plausible = bool(required) and largest_gains.max() > _MIN_OPTIONAL_GAIN
                return MemoryChoice(tuple(required), (remaining[largest_gains.argmax()],) if is_plausible else ())
            total_gains[~is_significant] = 0
            tied = [remaining[index] for index in np.flatnonzero(total_gains >= _TIE_RATIO * total_gains.max())]
            best = min(tied, key=lambda item: len(self.columns[item]))
            required = [*(item for item in required if not best.subsumes(item)), best]
        return MemoryChoice(tuple(required))
