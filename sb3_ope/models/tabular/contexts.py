"""Discrete summaries of the history that extend a table's state, selected by cross-validated likelihood."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from sb3_ope.common.ragged import concatenate_ranges
from sb3_ope.common.spaces import compute_row_keys
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.horizon import classify_step_endings
from sb3_ope.models.markov_test import sample_test_episodes

# Heuristic grids. A longer window splits the counts too finely, and is left to the neural model.
_MAX_WINDOW, _RUN_CAPS = 4, (2, 3, 4, 6, 8, 12, 16)
_MAX_CONTEXTS = 2
_FOLD_COUNT = 5
_PRIOR_STEPS = 4.0  # heuristic: a context's prediction is shrunk toward the shorter state's, with this weight
_MIN_GAIN_DEVIATIONS = 3.0  # a useless context loses held-out likelihood, so it passes with probability below 1e-3
_MIN_GAIN = 0.002  # nats per step. Heuristic: a smaller gain does not repay splitting the counts
_MIN_REWARD_VARIANCE = 0.01  # of the total. Heuristic: bounds a deterministic reward's gain at 2.3 nats
_MIN_EPISODES = 10  # heuristic: fewer give no usable standard error of a gain


class HistoryContext(NamedTuple):
    """An integer for each observation row, [N + M]. It is a function of its last value and of the last step."""

    labels: np.ndarray
    descriptions: tuple[str, ...]
    is_timed: bool = False

    def combine_with(self, other: "HistoryContext | None") -> Self:
        if other is None:
            return self
        labels = _combine_labels(self.labels, other.labels)
        return type(self)(labels, other.descriptions + self.descriptions, self.is_timed or other.is_timed)


def _label_rows(values: np.ndarray) -> np.ndarray:
    return np.unique(compute_row_keys(values), return_inverse=True)[1]


def _combine_labels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _label_rows(first * (second.max() + 1) + second)


def _compute_row_times(data: Dataset) -> np.ndarray:
    return concatenate_ranges(np.zeros_like(data.lengths), data.lengths + 1)


def build_step_context(data: Dataset) -> HistoryContext:
    return HistoryContext(_compute_row_times(data), ("step index",), is_timed=True)


def build_column_context(data: Dataset) -> HistoryContext | None:
    """Return the joint value of ``data.context``, if it has any column."""
    context = None
    for values in data.context.values():
        context = HistoryContext(_label_rows(values), ()).combine_with(context)
    return context


def _generate_candidates(data: Dataset) -> Iterator[HistoryContext]:
    times, observations = _compute_row_times(data), _label_rows(data.observations)
    rows, last_actions = np.arange(len(times)), np.zeros(len(times), np.int64)
    last_actions[data.rows + 1] = _label_rows(data.actions) + 1
    last_observations = np.where(times > 0, np.roll(observations, 1) + 1, 0)
    yield build_step_context(data)
    yield HistoryContext(observations[rows - times], ("first observation",))
    yield HistoryContext(last_actions[rows - times + (times > 0)], ("first action",))
    sources = {
        "actions": last_actions,
        "observations": last_observations,
        "steps": _combine_labels(last_actions, last_observations),
    }
    for name, source in sources.items():
        labels = np.zeros_like(source)
        for lag in range(_MAX_WINDOW):
            labels = _combine_labels(labels, np.where(times > lag, np.roll(source, lag), 0))
            yield HistoryContext(labels, (f"last {lag + 1} {name}",))
    run_lengths = rows - np.maximum.accumulate(np.where(last_actions != np.roll(last_actions, 1), rows, 0)) + 1
    for cap in _RUN_CAPS:
        labels = last_actions * (cap + 1) + np.minimum(run_lengths, cap)
        yield HistoryContext(labels, (f"length of the current action run, up to {cap}",))


class _CrossValidator:
    """Held-out predictions of each step's reward and next observation, from counts within cells."""

    def __init__(self, data: Dataset) -> None:
        self.data, self.rewards = data, (data.rewards - data.rewards.mean()) / (data.rewards.std() or 1)
        observations, (is_terminal, is_ending_known) = _label_rows(data.observations), classify_step_endings(data)
        self.outcomes = np.where(is_terminal, 0, observations[data.rows + 1] + 1)
        self.has_outcome = is_terminal | (data.has_next & is_ending_known)
        self.pairs = _combine_labels(observations[data.rows], _label_rows(data.actions))
        self.folds = np.repeat(np.arange(len(data.segments)) % _FOLD_COUNT, data.lengths)

    def _sum_other_folds(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        slots = cells * _FOLD_COUNT + self.folds
        return np.bincount(cells, values)[cells] - np.bincount(slots, values)[slots]

    def predict_cells(self, cells: np.ndarray, prior: np.ndarray, prior_steps: float) -> np.ndarray:
        """Return [2, N]: each step's mean reward and its outcome's probability, shrunk toward ``prior``."""
        reward_sums, counts = (self._sum_other_folds(cells, x) for x in (self.rewards, np.ones(len(cells))))
        matches = self._sum_other_folds(_combine_labels(cells, self.outcomes), self.has_outcome)
        totals = np.array([counts, self._sum_other_folds(cells, self.has_outcome)])
        return (np.array([reward_sums, matches]) + prior_steps * prior) / (totals + prior_steps)

    def compute_log_likelihoods(self, predictions: np.ndarray, reward_variance: float) -> np.ndarray:
        """Return [2, M]: each segment's log-likelihood of its rewards and of its outcomes."""
        reward_terms = -0.5 * (self.rewards - predictions[0]) ** 2 / reward_variance
        terms = np.array([reward_terms, np.log(predictions[1]) * self.has_outcome])
        return np.add.reduceat(terms, self.data.first_steps, axis=1)


def select_context(data: Dataset, known: HistoryContext | None, rng: np.random.Generator) -> HistoryContext | None:
    """Extend ``known`` by the candidates that significantly raise the held-out likelihood."""
    segments = sample_test_episodes(data, rng)
    if len(segments) < _MIN_EPISODES or data.lengths.max() < 2:
        return known
    sample = data.take(segments)
    validator, candidates = _CrossValidator(sample), list(_generate_candidates(sample))
    cells, selected = validator.pairs, []
    if known is not None:
        rows = concatenate_ranges(data.rows[data.first_steps[segments]], sample.lengths)
        cells = _combine_labels(cells, known.labels[rows])
    marginal = np.array(
        [np.zeros(sample.n_steps), np.bincount(validator.outcomes)[validator.outcomes] / sample.n_steps]
    )
    for _ in range(_MAX_CONTEXTS):
        # The baseline is barely shrunk, so no candidate gains merely by being shrunk less.
        baseline = validator.predict_cells(cells, marginal, 0.1)
        variance = np.mean((validator.rewards - baseline[0]) ** 2) + _MIN_REWARD_VARIANCE
        reference, totals = validator.compute_log_likelihoods(baseline, variance), np.zeros(len(candidates))
        for index, candidate in enumerate(candidates):
            finer_cells = _combine_labels(cells, candidate.labels[sample.rows])
            predictions = validator.predict_cells(finer_cells, baseline, _PRIOR_STEPS)
            gains = validator.compute_log_likelihoods(predictions, variance) - reference
            thresholds = np.maximum(
                _MIN_GAIN_DEVIATIONS * gains.std(axis=1) * len(segments) ** 0.5, _MIN_GAIN * sample.n_steps
            )
            totals[index] = gains.sum(axis=1) @ (gains.sum(axis=1) > thresholds)
        if not totals.any():
            break
        selected.append(best := int(totals.argmax()))
        cells = _combine_labels(cells, candidates[best].labels[sample.rows])
    for index, candidate in zip(range(max(selected, default=-1) + 1), _generate_candidates(data), strict=False):
        if index in selected:
            known = candidate.combine_with(known)
    return known


def last_step_differs(data: Dataset, limit: int) -> bool:
    """Whether the step at ``limit`` has another reward or outcome than the same observation and action have earlier."""
    data = data.take(np.flatnonzero(data.segments["has_start"]))
    is_last = data.times == limit - 1
    if is_last.all():
        return False
    states = _label_rows(data.observations)
    pairs, next_states = _combine_labels(states[data.rows], _label_rows(data.actions)), states[data.rows + 1]
    # A dataset may end each episode with a placeholder, which is then the most frequent final observation.
    is_placeholder = next_states == np.bincount(next_states[is_last]).argmax()
    for outcomes in (data.rewards, is_placeholder) if data.has_next[is_last].all() else (data.rewards,):
        residuals = (outcomes - (np.bincount(pairs, outcomes) / np.bincount(pairs))[pairs])[is_last]
        totals, squares = np.bincount(pairs[is_last], residuals), np.bincount(pairs[is_last], residuals**2)
        scores = totals[squares > 1e-18] ** 2 / squares[squares > 1e-18]  # each is about chi-squared with one degree
        if scores.sum() > len(scores) + 4 * np.sqrt(2 * len(scores)):  # four standard deviations
            return True
    return False
