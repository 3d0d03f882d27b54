"""A Dataset from an SB3 replay buffer, which holds transitions but no episodes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gymnasium import spaces

from sb3_ope.behavior.probabilities import is_declared_policy, with_behavior
from sb3_ope.common.errors import InputError
from sb3_ope.common.ragged import concatenate_ranges
from sb3_ope.common.segments import Ending, compute_final_rows
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.provenance import Provenance
from sb3_ope.data.read_only import mark_read_only
from sb3_ope.data.validation import check_horizon
from sb3_ope.readers.replay_buffer.final_observations import restore_final_observations
from sb3_ope.readers.replay_buffer.segmentation import find_segments
from sb3_ope.readers.replay_buffer.view import ReplayBufferView
from sb3_ope.sb3_files.monitor import check_sibling_checkpoints
from sb3_ope.sb3_files.unpickle import get_qualified_name, unpickle_file, unpickle_path

_BUFFER_CLASSES = (
    "stable_baselines3.common.buffers.ReplayBuffer",
    "stable_baselines3.common.buffers.DictReplayBuffer",
    "stable_baselines3.common.buffers.NStepReplayBuffer",
    "stable_baselines3.her.her_replay_buffer.HerReplayBuffer",
)
_SCALING_TOLERANCE = 1e-5  # about 100 float32 epsilons, for the rounding of SB3's scale_action


def from_replay_buffer(
    buffer: Any, *, horizon: int | None = None, behavior: Any = None, check_monitor: bool = True
) -> Dataset:
    """Copy ``model.replay_buffer`` into a Dataset. Episodes without their start or their ending are kept as partial.

    :param horizon: the env's time limit, if the buffer's timeouts do not show it.
    :param behavior: the fixed policy that filled the buffer, or ``"fit"`` to estimate the probabilities.
    :param check_monitor: raise if a model of the same run shows that ``Monitor`` reported other returns.
    """
    if _BUFFER_CLASSES[0] not in map(get_qualified_name, type(buffer).__mro__):
        raise InputError(
            f"A {type(buffer).__name__} is not a replay buffer. Pass model.replay_buffer, or open a saved one with "
            "load(path). PPO and A2C have none: record their episodes with RecordCallback."
        )
    notes = []
    if not type(buffer).add.__module__.startswith("stable_baselines3."):
        notes.append(f"{type(buffer).__name__} has its own add(). It is assumed to store every step as SB3 does.")
    return with_behavior(_build_dataset(vars(buffer), horizon, behavior, check_monitor, notes), behavior)


def read_replay_buffer(
    source: Path | BinaryIO, *, horizon: int | None = None, behavior: Any = None, check_monitor: bool = True
) -> Dataset:
    """Like ``from_replay_buffer``, for a file written by ``model.save_replay_buffer``."""
    label = str(source) if isinstance(source, Path) else "The file"
    saved = unpickle_path(source) if isinstance(source, Path) else unpickle_file(source, label)
    if get_qualified_name(saved) not in _BUFFER_CLASSES or not isinstance(saved.state, dict):
        raise InputError(
            f"{label} holds a {get_qualified_name(saved)}, not one of SB3's replay buffers. Pass the file written by "
            "model.save_replay_buffer(). If this is a buffer class of your own and you trust the file, "
            "unpickle it yourself and pass it to from_replay_buffer."
        )
    data = _build_dataset(saved.state, horizon, behavior, check_monitor, [])
    if isinstance(source, Path):
        check_sibling_checkpoints(data := data.attach_source(source), source)
    return with_behavior(data, behavior)


def _build_dataset(
    attributes: Mapping[str, Any], horizon: int | None, behavior: Any, check_monitor: bool, notes: list[str]
) -> Dataset:
    view = ReplayBufferView.from_attributes(attributes)
    segments = find_segments(view, check_horizon(horizon))
    segments["learning"] = not is_declared_policy(behavior)
    segments["shared_coin"] = isinstance(view.action_space, spaces.Discrete) and view.dones.shape[1] > 1
    if view.timeouts is None:
        notes.append("The buffer does not distinguish timeouts from terminations (handle_timeout_termination=False).")

    lengths = segments["length"]
    steps, envs = concatenate_ranges(segments["clock"], lengths), np.repeat(segments["env"], lengths)
    last = np.cumsum(lengths) - 1
    rows = np.insert(
        np.arange(len(steps)), last, last
    )  # repeating each last step makes a row for the final observation
    observations = view.get_observations(steps[rows], envs[rows])
    observations[compute_final_rows(lengths)] = view.get_observations(steps[last], envs[last], after_step=True)
    if view.is_memory_optimized:
        segments["has_last"] = segments["ending"] == Ending.OPEN
        notes.append(
            "With optimize_memory_usage=True the buffer cannot show where a later learn() reset the env. If there was "
            "one, the episodes that it interrupted count as finished, or are joined to the next."
        )
    else:
        segments["has_last"] = restore_final_observations(observations, segments, view.observation_space)
    data = Dataset(
        mark_read_only(observations),
        _unscale_actions(view.actions[steps, envs], view.action_space),
        view.rewards[steps, envs],
        segments,
        observation_space=view.observation_space,
        action_space=view.action_space,
        horizon=horizon,
        notes=tuple(notes),
        provenance=Provenance(unverified_rewards=check_monitor),
    )
    return data.attach_source(None)


def _unscale_actions(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Undo SB3's flattening of a Box and its scaling to [-1, 1]."""
    if not isinstance(space, spaces.Box) or not space.is_bounded():
        return actions
    if not np.issubdtype(actions.dtype, np.floating):
        raise InputError(
            f"SB3's buffer rounds the scaled actions of the integer space {space}, so the executed ones are lost. "
            "Give the env a float Box."
        )
    if np.abs(actions).max() > 1 + _SCALING_TOLERANCE or actions[0].size != space.low.size:
        raise InputError(
            f"The buffer's actions are not those of {space} scaled to [-1, 1], as SB3 stores them. If you fill "
            "it yourself, add model.policy.scale_action(action), or build the dataset with from_episodes."
        )
    actions, low, high = actions.reshape(len(actions), *space.shape), space.low, space.high
    # Rounding must not move an action off its bound, where it has a probability mass and not a density.
    return np.where(actions >= 1, high, np.clip(low + 0.5 * (actions + 1.0) * (high - low), low, high))
