"""A bounded random sample of a dataset's steps, encoded as the inputs and outcomes of statistical tests."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from gymnasium import spaces

from sb3_ope.assumptions.sequences import combine_hashes, count_occurrences, find_rows, hash_rows, mix_bits
from sb3_ope.common.ragged import compute_offsets, concatenate_ranges
from sb3_ope.common.segments import Ending
from sb3_ope.common.spaces import flatten_batch
from sb3_ope.data.dataset import Dataset

# Heuristic: these limits keep a check near 0.1 s, and leave enough steps to detect the smallest effect that matters.
_MAX_TABULAR_STEP_COUNT = 60_000
_MAX_VALUE_COUNT = 150_000
_MAX_SCANNED_STEP_COUNT = 500_000  # the steps of the sampled episodes, sampled or not
_MIN_STEP_COUNT = 3000
_STEPS_PER_EPISODE = 8  # of a large dataset, sample at least this many steps in each sampled episode
MAX_DIMENSION = 32  # wider observations are projected onto this many principal components
_MAX_OBSERVATION_WIDTH = 1024  # wider observations, such as images, are not read
_MAX_CATEGORY_COUNT = 8  # only the most frequent observations and actions get an indicator of their own
_MIN_VISITS_PER_CELL = 4  # heuristic: on average, for vectors to be compared exactly
_HISTORY_BUCKET_COUNT = 16  # heuristic: earlier cells are hashed into this many indicators
_MIN_DISCOUNT = 0.01  # steps that the objective discounts further are not tested


@dataclass(frozen=True, eq=False)
class StepSample:
    """n steps of m episodes, in chronological order of the episodes.

    :param segments: [m], the episodes' segment indices.
    :param episodes: [n], each step's index into ``segments``.
    :param steps: [n], each step's index in the dataset.
    :param is_uniform: [n], the steps that were sampled regardless of their outcome.
    :param states: [n] labels of the observations if they repeat often enough to be compared exactly, else None.
    :param observations: [n, D], standardized values, or indicators of the most frequent ``states``. Context and action
        masks are included. D is 0 for images.
    :param actions: [n, A], standardized values, or indicators of the most frequent discrete actions.
    :param outcomes: [n, J]: the signal, the termination flag, the signal's absolute deviation, then functions of the
        next observation. NaN marks a value that is not known.
    """

    data: Dataset
    segments: np.ndarray
    episodes: np.ndarray
    steps: np.ndarray
    is_uniform: np.ndarray
    states: np.ndarray | None
    observations: np.ndarray
    actions: np.ndarray
    outcomes: np.ndarray

    def select(self, mask: np.ndarray) -> Self:
        """The steps at which ``mask`` is true. Episode indices keep their meaning."""
        if mask.all():
            return self
        names = "episodes", "steps", "is_uniform", "observations", "actions", "outcomes"
        selected = {name: getattr(self, name)[mask] for name in names}
        return replace(self, states=None if self.states is None else self.states[mask], **selected)

    def select_recent(self, split: int) -> Self:
        """The episodes from index ``split`` on, numbered from 0."""
        recent = self.select(self.episodes >= split)
        return replace(recent, segments=self.segments[split:], episodes=recent.episodes - split)

    @cached_property
    def times(self) -> np.ndarray:
        return self.steps - self.data.first_steps[self.segments[self.episodes]]

    @cached_property
    def cells(self) -> np.ndarray | None:
        """[n] labels of the (observation, action) pairs; None if either is continuous."""
        if self.states is None or isinstance(self.data.action_space, spaces.Box):
            return None
        return label_keys(combine_hashes(self.states, hash_rows(self.data.actions[self.steps])))

    @cached_property
    def clusters(self) -> np.ndarray | None:
        """[m] labels, if the dataset declares clusters."""
        cluster_ids = self.data.cluster_ids
        return None if cluster_ids is None else label_keys(cluster_ids[self.segments])

    def get_subgroups(self) -> np.ndarray:
        """[n, K]: 1, the actions, then the observations or, in a tabular dataset, the most frequent cells."""
        last_columns = self.observations if self.cells is None else encode_frequent_labels(self.cells)
        if isinstance(self.data.action_space, spaces.Box):  # a quadratic cost of actions is common
            last_columns = np.column_stack([last_columns, standardize((self.actions**2).sum(axis=1, keepdims=True))])
        return np.column_stack([np.ones(len(self.steps), np.float32), self.actions, last_columns])

    def get_match_coordinates(self) -> np.ndarray:
        """[n, D + A] for a neighbor search. Discrete actions are scaled up so that they match exactly."""
        action_scale = 1 if isinstance(self.data.action_space, spaces.Box) else 20
        return np.column_stack([self.observations, action_scale * self.actions])

    def label_histories(self) -> np.ndarray:
        """[n] labels, equal for steps with the same observations and actions since the episode's start."""
        steps = self._list_all_steps()
        hashes = combine_hashes(
            self._hash_steps(steps), concatenate_ranges(np.zeros_like(self.segments), self.data.lengths[self.segments])
        )
        return label_keys(combine_hashes(self._sum_earlier(hashes), self._hash_steps(self.steps)))

    def compute_history_features(self) -> np.ndarray:
        """[n, H] functions of the earlier steps of the episode, and the step index."""
        data, all_steps, times = self.data, self._list_all_steps(), self.times
        columns = [times, times % 2, times == 0, self._sum_earlier(data.rewards[all_steps].astype(np.float64))]
        if self.cells is not None:
            buckets = self._hash_steps(all_steps) % np.uint64(_HISTORY_BUCKET_COUNT)
            counts = [self._sum_earlier(buckets == bucket) for bucket in range(_HISTORY_BUCKET_COUNT)]
            columns += [*counts, *(count > 0 for count in counts)]
        else:
            columns += [self._sum_earlier(column) for column in flatten_batch(data.actions[all_steps]).T[:4]]
        for lag in (1, 2, times):
            steps = self.steps - np.minimum(lag, times)
            has_earlier = (times > 0)[:, None]
            if self.cells is not None:
                buckets = self._hash_steps(steps) % np.uint64(_HISTORY_BUCKET_COUNT)
                values = [buckets[:, None] == np.arange(_HISTORY_BUCKET_COUNT)]
            else:
                values = [flatten_batch(data.observations[find_rows(data, steps)]), flatten_batch(data.actions[steps])]
            columns.append(has_earlier * np.column_stack([*values, data.rewards[steps]]))
        return standardize(np.column_stack(columns))

    def _hash_steps(self, steps: np.ndarray) -> np.ndarray:
        return combine_hashes(_hash_inputs(self.data, find_rows(self.data, steps)), hash_rows(self.data.actions[steps]))

    def _list_all_steps(self) -> np.ndarray:
        return concatenate_ranges(self.data.first_steps[self.segments], self.data.lengths[self.segments])

    def _sum_earlier(self, values: np.ndarray) -> np.ndarray:
        """[n], the sum over the earlier steps of the episode, from one value for each of ``_list_all_steps``."""
        sums = values.cumsum(dtype=np.float64 if values.dtype.kind == "f" else None) - values
        starts = compute_offsets(self.data.lengths[self.segments])[self.episodes]
        return sums[starts + self.times] - sums[starts]


def sample_steps(data: Dataset, order: np.ndarray, gamma: float, horizon: int | None, signal: str) -> StepSample | None:
    """Sample the finished episodes among ``order``, which is chronological. None if there is none."""
    segments = _select_finished_episodes(data, order)
    if not len(segments):
        return None
    width = 0 if data.is_streamed else sum(flatten_batch(part[:1]).shape[1] for part in _list_inputs(data))
    is_readable = 0 < width <= _MAX_OBSERVATION_WIDTH
    is_discrete = isinstance(data.observation_space, spaces.Discrete) and width == 1
    budget = _MAX_TABULAR_STEP_COUNT if is_discrete else max(_MAX_VALUE_COUNT // (width + 4), _MIN_STEP_COUNT)
    limit = min(horizon or np.inf, np.log(_MIN_DISCOUNT) / np.log(max(gamma, 1e-9)) + 1 if gamma < 1 else np.inf)
    segments, episodes, steps, is_uniform = _subsample(data, segments, budget, int(min(limit, data.lengths.max())))

    values, rows = data.get_signal(signal), find_rows(data, steps)
    own_segments = segments[episodes]
    times = steps - data.first_steps[own_segments]
    is_last = times == data.lengths[own_segments] - 1
    is_termination = is_last & (data.segments["ending"][own_segments] != Ending.TRUNCATED)
    # An ending at the longest length may be the time limit, whatever its flag says.
    terminations = np.where(times == data.lengths.max() - 1, np.nan, is_termination)
    states, observations, next_values = None, np.empty((len(steps), 0), np.float32), np.empty((len(steps), 0))
    if is_readable:
        hashes = _hash_inputs(data, rows)
        labels = label_keys(hashes)
        if is_discrete or ((labels.max() + 1) * _MIN_VISITS_PER_CELL <= len(steps) and _repeats_mostly(labels)):
            states, observations = labels, encode_frequent_labels(labels)
            if not is_last.all():
                next_values = _encode_next_states(data, segments, episodes, steps, values, hashes)
        else:
            observations, next_values = _encode_continuous(data, rows)
    next_values = np.where(is_last[:, None], np.nan, next_values)[:, : 0 if is_last.all() else None]
    if isinstance(data.action_space, spaces.Box):
        actions = standardize(flatten_batch(data.actions[steps]))[:, :MAX_DIMENSION]
    else:
        actions = encode_frequent_labels(label_keys(hash_rows(data.actions[steps])))
    # The spread of a signal with two values follows from its mean.
    signal_values = values[steps]
    spreads = np.abs(signal_values - signal_values.mean()) * (len(np.unique(signal_values)) > 2)
    outcomes = np.column_stack([signal_values, terminations, spreads, next_values]).astype(np.float64)
    return StepSample(data, segments, episodes, steps, is_uniform, states, observations, actions, outcomes)


def label_keys(keys: np.ndarray) -> np.ndarray:
    """[n] labels from 0, equal for equal keys."""
    return np.searchsorted(np.unique(keys), keys)


def encode_frequent_labels(labels: np.ndarray) -> np.ndarray:
    """[n, K] indicators of the most frequent labels; K is 0 if there is only one label."""
    counts = np.bincount(labels)
    frequent = np.argsort(-counts, kind="stable")[:_MAX_CATEGORY_COUNT]
    return (labels[:, None] == frequent[(counts[frequent] > 0) & (counts[frequent] < len(labels))]).astype(np.float32)


def standardize(values: np.ndarray) -> np.ndarray:
    """The columns that vary, with mean 0 and variance 1."""
    values = values[:, values.min(axis=0) < values.max(axis=0)].astype(np.float64)
    return ((values - values.mean(axis=0)) / values.std(axis=0)).astype(np.float32)


def _repeats_mostly(labels: np.ndarray) -> bool:
    return (np.bincount(labels) == 1).sum() < 0.1 * len(labels)


def _select_finished_episodes(data: Dataset, order: np.ndarray) -> np.ndarray:
    """Omit the episodes that began after one that the recording's end interrupted: only short ones finished by then."""
    is_selected = data.is_whole[order]
    if is_selected.all():
        return order
    segments = data.segments[order]
    runs = label_keys(segments["run"])
    stops, run_stops = segments["clock"] + segments["length"], np.zeros(runs.max() + 1, np.int64)
    np.maximum.at(run_stops, runs, stops)
    is_interrupted = (segments["ending"] == Ending.OPEN) & (stops == run_stops[runs])
    np.minimum.at(run_stops, runs[is_interrupted], segments["clock"][is_interrupted])
    return order[is_selected & (segments["clock"] < run_stops[runs])]


def _subsample(data: Dataset, segments: np.ndarray, budget: int, limit: int) -> tuple[np.ndarray, ...]:
    """About ``budget`` steps with index below ``limit``. First and terminal steps are kept, for sparse rewards."""
    rng = np.random.default_rng(0)
    lengths = np.minimum(data.lengths[segments], limit)
    episode_budget = min(
        budget / min(lengths.mean(), _STEPS_PER_EPISODE), max(_MAX_SCANNED_STEP_COUNT / lengths.mean(), 200)
    )
    is_kept = rng.random(len(segments)) * len(segments) < episode_budget
    segments, lengths = segments[is_kept], lengths[is_kept]
    steps, episodes = (
        concatenate_ranges(data.first_steps[segments], lengths),
        np.repeat(np.arange(len(segments)), lengths),
    )
    if len(steps) <= budget:
        return segments, episodes, steps, np.ones(len(steps), bool)
    is_uniform = rng.random(len(steps)) * len(steps) < budget
    is_kept = is_uniform.copy()
    starts = compute_offsets(lengths)
    is_kept[starts] = True
    is_kept[(starts + lengths - 1)[(lengths < limit) | (lengths == lengths.min())]] = True
    return segments, episodes[is_kept], steps[is_kept], is_uniform[is_kept]


def _list_inputs(data: Dataset) -> list[np.ndarray]:
    return [data.observations, *data.context.values(), *([] if data.masks is None else [data.masks])]


def _hash_inputs(data: Dataset, rows: np.ndarray) -> np.ndarray:
    return combine_hashes(*(hash_rows(part[rows]) for part in _list_inputs(data)))


def _encode_next_states(
    data: Dataset, segments: np.ndarray, episodes: np.ndarray, steps: np.ndarray, values: np.ndarray, hashes: np.ndarray
) -> np.ndarray:
    """[n, 4]: the next state's value, the transition's relative frequency, and two random signs of the next state."""
    next_hashes = _hash_inputs(data, find_rows(data, steps) + 1)
    states, next_states = np.split(label_keys(np.r_[hashes, next_hashes]), 2)
    cumulative = np.r_[0, values.cumsum(dtype=np.float64)]
    returns = cumulative[(data.first_steps + data.lengths)[segments[episodes]]] - cumulative[steps]
    # Each episode gets the values of the other half of the episodes; its own return would reveal its date.
    folds, size = episodes % 2, 2 * max(states.max(), next_states.max()) + 2
    totals = np.bincount(2 * states + folds, returns - returns.mean(), size)
    state_values = totals / (np.bincount(2 * states + folds, minlength=size) + 1)
    cells = combine_hashes(hashes, hash_rows(data.actions[steps]))
    frequencies = count_occurrences(combine_hashes(cells, next_hashes)) / count_occurrences(cells)
    signs = mix_bits(next_hashes)[:, None] >> np.arange(2, dtype=np.uint64) & np.uint64(1)
    return np.column_stack([state_values[2 * next_states + 1 - folds], frequencies, signs])


def _encode_continuous(data: Dataset, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standardized inputs, and the change of the observation in units of its standard deviation."""
    inputs = standardize(np.column_stack([flatten_batch(part[rows], np.float64) for part in _list_inputs(data)]))
    observations = flatten_batch(data.observations[rows], np.float64)
    scales = observations.std(axis=0)
    changes = (flatten_batch(data.observations[rows + 1], np.float64) - observations)[:, scales > 0] / scales[
        scales > 0
    ]
    return project_columns(inputs), project_columns(changes)


def project_columns(values: np.ndarray) -> np.ndarray:
    """At most ``MAX_DIMENSION`` columns: the leading principal components, approximated by one power iteration."""
    if values.shape[1] <= MAX_DIMENSION:
        return values
    directions = np.random.default_rng(0).normal(size=(values.shape[1], MAX_DIMENSION)).astype(values.dtype)
    return standardize(values @ np.linalg.qr(values.T @ (values @ directions))[0])
