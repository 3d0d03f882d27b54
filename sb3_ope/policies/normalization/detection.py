"""Detect whether a model that has no statistics file was trained on normalized observations."""

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import Ending
from sb3_ope.common.spaces import flatten_batch, get_subspaces, split_fields
from sb3_ope.data.dataset import Dataset
from sb3_ope.policies.normalization.likelihood import NO_EVIDENCE, estimate_normalization_probability
from sb3_ope.sb3_files.metadata import CheckpointMetadata

_REMEDY = (
    "Pass vec_normalize= the statistics saved with it (CheckpointCallback writes them with save_vecnormalize=True), "
    "or vec_normalize=False if its observations were not normalized."
)
# A likelihood ratio of 2. docs/methods/normalization.md gives the false alarms and misses at this threshold.
_ERROR_PROBABILITY = 2 / 3
# Heuristic: if the behavior policy used VecNormalize, only a likelihood ratio of 1,000 clears the model.
_ERROR_PROBABILITY_ON_NORMALIZED_DATA = 0.001
# Heuristic: runs with the same seed can share this many observations at the start of an episode.
_SHARED_STEP_COUNT = 10
# Heuristic: many envs exceed their declared bounds by a small share of the range.
_BOUND_SLACK = 0.1
_MAX_COMPARED_VALUES = 2**22  # 16 MiB of float32 at a time


def build_missing_statistics_error(name: str, cause: str) -> InputError:
    return InputError(f"{name} seems to have been trained with VecNormalize, and {cause}. {_REMEDY}")


def detect_normalization(model: CheckpointMetadata, space: spaces.Space) -> bool | None:
    """From the model alone: True if its inputs were normalized, False if they were raw, None if that is unknown."""
    boxes = {key: subspace for key, subspace in get_subspaces(space).items() if isinstance(subspace, spaces.Box)}
    # VecNormalize takes only a Box, and it declares a normalized image to be float.
    if all(box.dtype == np.uint8 and len(box.shape) == 3 for box in boxes.values()):
        return False
    if model.step is None:
        return None
    if model.last_raw_observation is None or not model.is_off_policy:
        return model.last_raw_observation is not None
    if model.last_input is None:
        return None
    if np.array_equal(flatten_batch(model.last_input), flatten_batch(model.last_raw_observation)):
        return False  # at most the rewards were normalized
    inputs, raw = split_fields(model.last_input), split_fields(model.last_raw_observation)
    for key, box in boxes.items():
        if inputs[key].dtype != raw[key].dtype and inputs[key].dtype == np.float32 != box.dtype:
            return True
        if _exceeds_bounds(inputs[key], box) and not _exceeds_bounds(raw[key], box):
            return True
    return None


def check_raw_inputs(name: str, model: CheckpointMetadata, data: Dataset) -> list[str]:
    """Decide from ``data`` what :func:`detect_normalization` could not. Raise if the model needs statistics."""
    is_data_normalized = data.provenance.normalized
    is_same_run = any((data.segments["run"] == point.run).any() for point in model.training_points)
    if is_same_run and is_data_normalized is not None:
        probability = float(is_data_normalized)
    elif model.last_input is None or model.last_raw_observation is None:
        probability = NO_EVIDENCE if is_data_normalized is None else float(is_data_normalized)
    else:
        probability = _compute_probability(model.last_raw_observation, model.last_input, model, data)
    if probability > (_ERROR_PROBABILITY_ON_NORMALIZED_DATA if is_data_normalized else _ERROR_PROBABILITY):
        raise build_missing_statistics_error(name, "its statistics were not found")
    if probability < NO_EVIDENCE:
        return []
    return [f"The policy receives raw observations, but may have been trained with VecNormalize. {_REMEDY}"]


def _exceeds_bounds(values: np.ndarray, box: spaces.Box) -> bool:
    width = box.high.astype(np.float64) - box.low
    slack = _BOUND_SLACK * np.where(width < 1e30, width, 1)
    return bool(((values < box.low - slack) | (values > box.high + slack)).any())


def _compute_probability(raw: np.ndarray, inputs: np.ndarray, model: CheckpointMetadata, data: Dataset) -> float:
    """That an off-policy model's ``inputs`` are ``raw`` normalized, as opposed to the observations after ``raw``."""
    model_sizes, data_sizes = (
        {key: field[0].size for key, field in split_fields(batch).items()} for batch in (raw, data.observations)
    )
    if model_sizes != data_sizes:
        return NO_EVIDENCE
    minimum_probability = 0.0
    for env in range(len(raw)):
        if len(_find_rows(inputs[env : env + 1], data)):
            return 0.0
        rows = _find_rows(raw[env : env + 1], data)
        probability = _compute_probability_at_row(rows[0], model, len(raw), data) if len(rows) == 1 else None
        if probability in (0, 1):
            return float(probability)
        minimum_probability = probability or minimum_probability
    probability = estimate_normalization_probability(
        flatten_batch(raw, np.float64), flatten_batch(inputs, np.float64), data, model.stored_step_count // len(raw)
    )
    return max(minimum_probability, probability)


def _find_rows(observation: np.ndarray, data: Dataset) -> np.ndarray:
    """The rows of ``data.observations`` that equal ``observation``, a batch of one."""
    expected = flatten_batch(observation)
    first_field = next(iter(split_fields(data.observations).values()))
    first_column = first_field.reshape(len(first_field), -1)[:, 0]
    rows = np.flatnonzero(first_column.astype(np.float32, copy=False) == expected[0, 0])
    if not len(rows):
        return rows
    chunks = np.array_split(rows, 1 + len(rows) * expected.size // _MAX_COMPARED_VALUES)
    return np.concatenate(
        [chunk[(flatten_batch(data.observations[chunk]) == expected).all(axis=1)] for chunk in chunks if len(chunk)]
    )


def _compute_probability_at_row(row: int, model: CheckpointMetadata, env_count: int, data: Dataset) -> float | None:
    """The dataset holds the model's raw observation at ``row``, but not its input. None if that is inconclusive."""
    segment_ends = np.cumsum(data.lengths + 1)
    index = np.searchsorted(segment_ends, row, side="right")
    segment, remaining_steps = data.segments[index], segment_ends[index] - 1 - row
    step_index, has_ended = segment["length"] - remaining_steps, segment["ending"] != Ending.OPEN
    # The dataset's clock is the model's, unless the buffer has wrapped or holds several runs.
    lag = model.stored_step_count // env_count - (segment["clock"] + step_index)
    if lag in (0, 1):
        return 1.0 - lag
    if remaining_steps > has_ended:  # without normalization, the input would be the next row
        return 1.0 if step_index >= _SHARED_STEP_COUNT else NO_EVIDENCE
    # A model saved after training has seen the step that ends this episode, so its input starts the next one.
    return 0.0 if has_ended and model.stored_step_count == model.step else None
