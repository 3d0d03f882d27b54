"""The attributes that a live SB3 model and a checkpoint have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sb3_ope.common.spaces import to_batch
from sb3_ope.data.training_point import TrainingPoint
from sb3_ope.sb3_files.monitor import MonitorHistory


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckpointMetadata:
    """A model's state, apart from its network. The defaults describe a bare SB3 policy, which has none.

    :param last_input: [env_count, ...], the network's next input when the model was saved (``_last_obs``).
    :param last_raw_observation: ``_last_original_obs``. Under ``VecNormalize`` it is ``last_input`` before
        normalization (on-policy: the run's first observation). Otherwise it is the observation one step earlier
        (on-policy: None).
    :param stored_step_count: the steps that the training loop has processed. Inside ``on_step`` it is below ``step``.
    :param is_finished: ``learn()`` had reached ``total_timesteps``.
    :param is_continued: an earlier ``learn()`` call had trained the model.
    :param seed_stream: :func:`get_seed_stream` of the action space.
    :param inexact_exploration: why the model explored with another distribution in training; None if it did not.
    """

    step: int | None = None
    training_points: tuple[TrainingPoint, ...] = ()
    exploration_rate: float | None = None
    is_off_policy: bool = False
    last_input: np.ndarray | None = None
    last_raw_observation: np.ndarray | None = None
    stored_step_count: int = 0
    is_finished: bool = False
    is_continued: bool = False
    seed_stream: int | None = None
    inexact_exploration: str | None = None
    monitor_history: MonitorHistory | None = None

    @classmethod
    def from_attributes(cls, get: Callable[[str], Any]) -> Self:
        """:param get: returns the model's attribute of that name, or None."""
        step, start_time, exploration_rate = int(get("num_timesteps")), get("start_time"), get("exploration_rate")
        run = int(start_time * 1e9) if isinstance(start_time, float) else start_time  # seconds in early SB3 versions
        is_resumed, is_off_policy = bool(get("_num_timesteps_at_start")), get("learning_starts") is not None
        progress = 1 - (get("_current_progress_remaining") or 0)
        stored_step_count = round(progress * (get("_total_timesteps") or 0))
        # A reset of the step counter leaves `_n_updates`, which grows by at most `n_epochs` for each rollout.
        rollout_size = 0 if is_off_policy else (get("n_steps") or 0) * (get("n_envs") or 1)
        has_earlier_updates = rollout_size > 0 and (
            (get("_n_updates") or 0) > (get("n_epochs") or 1) * (step // rollout_size)
        )
        return cls(
            step=step,
            training_points=(TrainingPoint(int(run), step, is_resumed),) if run else (),
            exploration_rate=None if exploration_rate is None else float(exploration_rate),
            is_off_policy=is_off_policy,
            last_input=_copy_observations(get("_last_obs")),
            last_raw_observation=_copy_observations(get("_last_original_obs")),
            stored_step_count=stored_step_count,
            is_finished=progress >= 1 and stored_step_count == step,
            is_continued=is_resumed or has_earlier_updates,
            seed_stream=get_seed_stream(get("action_space")),
            inexact_exploration=_describe_inexact_exploration(get),
            monitor_history=MonitorHistory.from_attributes(get),
        )


def get_seed_stream(space: Any) -> int | None:
    """The increment of a space's PCG64 generator, which depends on its seed and not on the draws. None if unseeded.

    A model seeds its env's action space, and both the model and ``VecNormalize`` save that object.
    """
    generator = getattr(space, "_np_random", None)
    return generator.bit_generator.state["state"].get("inc") if isinstance(generator, np.random.Generator) else None


def _describe_inexact_exploration(get: Callable[[str], Any]) -> str | None:
    if get("action_noise") is not None:
        return "its action_noise is added after the network"
    if get("use_sde") and get("sde_sample_freq") != 1:
        return "gSDE keeps the same noise for many steps"
    return "ARS explores by perturbing its weights" if get("n_delta") else None


def _copy_observations(values: Any) -> np.ndarray | None:
    return to_batch(values).copy() if isinstance(values, np.ndarray | dict) else None
