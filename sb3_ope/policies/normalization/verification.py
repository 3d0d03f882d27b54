"""Test whether ``VecNormalize`` statistics are those that a model had when it was saved.

Neither file names the other. docs/methods/normalization.md lists the evidence, and what it cannot exclude.
"""

from pathlib import Path

import numpy as np

from sb3_ope.common.spaces import flatten_batch
from sb3_ope.policies.normalization import frame_stack
from sb3_ope.policies.normalization.normalizer import Normalizer
from sb3_ope.sb3_files.metadata import CheckpointMetadata
from sb3_ope.sb3_files.model_zip import SavedAttributes
from sb3_ope.sb3_files.run_directory import find_paired_checkpoint

# In standard deviations. A float32 input of at most clip_obs=10 is exact to 1e-6; reverting an update adds rounding.
_EXACT_TOLERANCE = 2e-5
# Heuristic: a script may evaluate the finished model on its training env before it saves the statistics. A share s of
# further steps moves the mean by only s standard deviations, even if their own mean differs by one.
_MAX_EXTRA_STEP_SHARE = 0.1


def is_verified(normalizer: Normalizer, model: CheckpointMetadata) -> bool:
    """Whether the statistics reproduce the network's last input exactly."""
    errors = [compute_input_error(normalizer, normalizer.last_raw_observation, model)]
    if model.is_off_policy and normalizer.moments:
        # Inside a callback, the statistics are one update ahead of that input.
        for version in (normalizer, normalizer.revert_last_update()):
            errors.append(compute_input_error(version, model.last_raw_observation, model))
    return any(error is not None and error <= _EXACT_TOLERANCE for error in errors)


def compute_input_error(normalizer: Normalizer, raw: np.ndarray | None, model: CheckpointMetadata) -> float | None:
    """The largest difference between normalized ``raw`` and the model's last input; None if they are not comparable."""
    if raw is None or model.last_input is None or len(raw) != len(model.last_input):
        return None
    if normalizer.moments:  # wrappers outside VecNormalize may stack frames, and transpose the other keys' images
        actual, expected = (
            frame_stack.split_frames(batch, normalizer.frame_shapes)[:, -1]
            for batch in (normalizer.normalize(raw), model.last_input)
        )
    elif (raw.shape, raw.dtype) == (model.last_input.shape, model.last_input.dtype):
        actual, expected = flatten_batch(raw), flatten_batch(model.last_input)
    else:
        return None
    return float(np.abs(actual - expected).max())


def find_mismatch(
    normalizer: Normalizer, model: CheckpointMetadata, checkpoint: Path | None, *, is_paired: bool
) -> str | None:
    """Why the statistics are not the model's; None if nothing contradicts that.

    :param is_paired: the file's name says that it was saved with this checkpoint.
    """
    if not model.step or is_verified(normalizer, model):
        return None
    if model.is_off_policy:
        error = compute_input_error(normalizer, model.last_raw_observation, model)
        if error is not None and error > _MAX_EXTRA_STEP_SHARE:
            return "they are from another run or step, since they do not reproduce the network's last input"
    elif model.last_raw_observation is None and normalizer.moments:
        return "the model was trained without VecNormalize"
    if _is_from_other_run(normalizer, model, checkpoint):
        return "they are from another run"

    extra_step_count = normalizer.step_count - model.step
    # After a second learn() call, or with frozen statistics, the two step counters diverge.
    counts_same_steps = normalizer.is_training and not model.is_continued and _count_resets(normalizer) == 1
    if extra_step_count == 0:
        # Outside a callback, statistics of the same step have seen the model's last input, and so would be verified.
        is_comparable = compute_input_error(normalizer, normalizer.last_raw_observation, model) is not None
        if counts_same_steps and is_comparable and model.stored_step_count == model.step:
            return "they are from another run, since they did not see the model's last observation"
        return None
    if is_paired and not counts_same_steps:
        return None
    # evaluate_policy resets the env, whereas a slightly longer run does not.
    was_reset_again = (_count_resets(normalizer) or 0) > 1
    if model.is_finished and was_reset_again and 0 < extra_step_count <= _MAX_EXTRA_STEP_SHARE * model.step:
        return None
    return f"they are from step {normalizer.step_count:,}, and the model is from step {model.step:,}"


def _count_resets(normalizer: Normalizer) -> int | None:
    if normalizer.last_raw_observation is None or not normalizer.moments:
        return None
    return round((normalizer.observation_count - normalizer.step_count) / len(normalizer.last_raw_observation))


def _is_from_other_run(normalizer: Normalizer, model: CheckpointMetadata, checkpoint: Path | None) -> bool:
    """By the seed, by the checkpoint that the file is named after, or by its modification time."""
    seed_streams = {normalizer.seed_stream, model.seed_stream}
    # A loaded model keeps its own action space, whatever the seed of its new env.
    if not model.is_continued and None not in seed_streams and len(seed_streams) > 1:
        return True
    if normalizer.path is None or not model.training_points:
        return False
    start_time = model.training_points[0].run
    if (owner := find_paired_checkpoint(normalizer.path)) and owner != checkpoint:
        owner_points = CheckpointMetadata.from_attributes(SavedAttributes(owner).get).training_points
        if owner_points and owner_points[0].run != start_time:
            return True
    # Copying sets both times later or preserves both, so it cannot put the run's start between them.
    return checkpoint is not None and normalizer.path.stat().st_mtime_ns < start_time <= checkpoint.stat().st_mtime_ns
