"""Record a training run."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    EvalCallback,
    EventCallback,
)
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_ope.callbacks.action_capture.base import UnknownBehaviorError
from sb3_ope.callbacks.action_capture.selection import select_capture
from sb3_ope.callbacks.action_capture.training import TrainingCapture, get_policy_input
from sb3_ope.callbacks.env_access.resets import ExternalResetDetector
from sb3_ope.callbacks.env_access.vec_env_reader import VecEnvReader
from sb3_ope.callbacks.env_access.wrapper_chain import get_env_attribute
from sb3_ope.callbacks.recording.recorder import FLUSH_SECONDS, Recorder
from sb3_ope.callbacks.recording.segment_index import SegmentEnd
from sb3_ope.callbacks.recording.signals import DEFAULT_INFO_KEYWORDS, check_info_keywords
from sb3_ope.callbacks.recording.step_buffer import RecordingConfig, StepBuffer
from sb3_ope.common.errors import InputError

_EXTERNAL_RESET_NOTE = (
    "Something reset the training env during learn(), most often an EvalCallback that was given that env. "
    "The episodes in progress are stored as unfinished. Give the evaluation an env of its own."
)


class RecordCallback(BaseCallback):
    """Records every step of ``learn()``: raw observations and rewards, and the distribution that chose the action.

    Training is not affected. A set-up that cannot be recorded raises ``InputError`` before the first step. A later
    failure is reported and stored in ``error``, and training continues.

    :param path: the dataset's directory, to which the recording is appended. By default it is ``episodes`` in the
        directory where a ``CheckpointCallback`` or ``EvalCallback`` of the same ``learn()`` saves, as in RL Zoo.
    :param info_keywords: the keys of ``info`` to store as ``Dataset.signals``.
    :param flush_seconds: the longest delay before a step is written, and so the most that SIGKILL can lose.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        info_keywords: Iterable[str] = DEFAULT_INFO_KEYWORDS,
        flush_seconds: float = FLUSH_SECONDS,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        self.path, self.flush_seconds = path, flush_seconds
        self.info_keywords = check_info_keywords(info_keywords)
        self._recorder: Recorder | None = None
        self._recorded_timesteps = -1
        self._end_state: tuple[Any, ...] | None = None  # the model and Monitor's step counts after the last learn()

    @property
    def error(self) -> Exception | None:
        """The exception that interrupted the latest recording, if any."""
        return self._recorder.error if self._recorder else None

    def flush(self) -> None:
        """Write all steps so far. The end of ``learn()`` does this, and so do Python's exit and SIGTERM."""
        if self._recorder:
            self._recorder.flush()

    def _on_training_start(self) -> None:
        model = self.model
        if self.parent is not None:
            raise InputError(
                f"RecordCallback is a child of {type(self.parent).__name__}, but it has to see every step. "
                "Pass it to learn() itself, alone or in a list."
            )
        if not isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm):
            raise InputError(f"{type(model).__name__} passes no steps to callbacks. Wrap the env in RecordEpisodes.")
        self.flush()
        callbacks = list(_iterate_callbacks(self.locals.get("callback")))
        was_reset = bool(self.locals.get("reset_num_timesteps") or model.num_timesteps == 0)
        if was_reset or not self._can_continue_episodes():
            self._start_recording(was_reset, _find_output_directory(callbacks) if self.path is None else self.path)
        eval_envs = [callback.eval_env for callback in callbacks if isinstance(callback, EvalCallback)]
        self._reset_detector = ExternalResetDetector(self._reader.base, eval_envs)
        self._buffer.begin_run(int(model.start_time), model.num_timesteps)
        self._end_state, self._recorded_timesteps = None, model.num_timesteps
        if self.verbose >= 1 and self._recorder:
            print(f"Recording episodes to {self._recorder.output_directory}")

    def _start_recording(self, was_reset: bool, path: str | os.PathLike[str]) -> None:
        model = self.model
        previous_reader = self._reader if self._recorder else None
        self._reader: VecEnvReader = VecEnvReader(self.training_env, lambda text: self._buffer.add_note(text))
        reader = self._reader
        config = RecordingConfig(
            observation_space=reader.observation_space,
            action_space=model.action_space,
            env_count=model.n_envs,
            horizon=reader.horizon,
            normalized=reader.raw_observations is not None,
            info_keywords=self.info_keywords,
            learning=True,
            shared_coin=hasattr(model, "exploration_rate") and model.n_envs > 1,
        )
        self._uses_masks = bool(self.locals.get("use_masking"))
        self._capture = TrainingCapture(model)
        self._buffer: StepBuffer = StepBuffer(config, self._capture)
        self._recorder = Recorder(self._buffer, path, self.flush_seconds)
        try:
            self._capture = self._buffer.action_capture = select_capture(model)
        except UnknownBehaviorError as cause:
            self._buffer.withhold_probabilities(str(cause))
        for note in reader.describe_inner_normalization():
            self._buffer.add_note(note)

        # After a callback stopped training, the model's last observation is stale, and nothing shows such a stop.
        is_unused = self._get_monitor_step_counts() == [0] * model.n_envs
        self._is_synchronized, self._last_observations = was_reset or is_unused, None
        if self._is_synchronized:
            # SB3 has already reset the env, so the seed is known only if the generator was observed before that.
            seeds = [tracker.get_current_seed() for tracker in reader.seed_trackers if is_unused]
            if previous_reader and previous_reader.base is reader.base:
                seeds = [tracker.read_seed() for tracker in previous_reader.seed_trackers]
            self._buffer.begin_run(int(model.start_time), model.num_timesteps)
            self._buffer.start_segments(reader.read_reset(get_policy_input(model)), True, seeds or -1)

    def _can_continue_episodes(self) -> bool:
        """Whether the model and the env are as this callback's previous ``learn()`` left them."""
        # Which episodes shared DQN's exploration draws is known only within one run.
        if self._end_state is None or self.error or self._buffer.config.shared_coin:
            return False
        model, monitor_step_counts = self._end_state
        return (
            model is self.model
            and self._uses_masks == bool(self.locals.get("use_masking"))
            and self._reader.env is self.training_env
            and get_policy_input(model) is self._last_observations
            and not self._reset_detector.was_reset(has_stepped=False)
            and self._get_monitor_step_counts() == monitor_step_counts
        )

    def _get_monitor_step_counts(self) -> list[int] | None:
        return get_env_attribute(self._reader.base, "total_steps")

    def update_locals(self, locals_: dict[str, Any]) -> None:
        # SB3 calls this before any callback's on_step, so their order in a list does not matter.
        self.locals = locals_
        if self._recorder and (timesteps := self.model.num_timesteps) != self._recorded_timesteps:
            self._recorded_timesteps = timesteps
            self._recorder.update_buffer(self._add_step, locals_)

    def _add_step(self, step: dict[str, Any]) -> None:
        # A gradient step leaves the CPU caches cold, so each call here costs about 0.1% of a small network's training.
        reader, buffer, dones = self._reader, self._buffer, step["dones"]
        observations = self._last_observations = step["new_obs"]
        done_flags = dones.tolist()
        if self._reset_detector.was_reset(True, done_flags[0]):
            self._is_synchronized = False
            if reader.raw_observations:
                reader.raw_observations.invalidate_frames()
            buffer.add_note(_EXTERNAL_RESET_NOTE)
        if not self._is_synchronized:
            buffer.skip_step()
            buffer.start_segments(*reader.skip_step(observations, dones, step["infos"]))
            self._is_synchronized = not reader.raw_observations or reader.raw_observations.has_all_frames
            return

        capture = None
        if "probabilities" not in buffer.withheld:
            try:
                capture = self._capture.capture_step(step)
            except UnknownBehaviorError as cause:
                buffer.withhold_probabilities(str(cause))
        if self._uses_masks:
            buffer.set_masks(step["action_masks"])
        rewards, infos = step["rewards"], step["infos"]
        ends: Sequence[SegmentEnd] = ()
        if reader.has_per_step_work or True in done_flags:
            observations, rewards, ends = reader.read_step(observations, rewards, dones, infos)
        buffer.add_step(step[self._capture.action_key], rewards, observations, infos, capture, ends)

    def _on_step(self) -> bool:
        if self.num_timesteps != self._recorded_timesteps:
            if self._recorder is None:
                raise InputError("RecordCallback did not receive on_training_start. Pass it to learn() itself.")
            self._recorder.update_buffer(self._raise_missed_step)
        return True

    def _raise_missed_step(self) -> None:
        raise InputError(f"{type(self.model).__name__} does not call update_locals. Wrap the env in RecordEpisodes.")

    def _on_training_end(self) -> None:
        if self._recorder:
            self._recorder.update_buffer(self._store_end_state)
            self._recorder.finish_recording()

    def _store_end_state(self) -> None:
        self._end_state = (self.model, self._get_monitor_step_counts())


def _iterate_callbacks(callback: Any) -> Iterator[Any]:
    """``callback`` and its descendants."""
    yield callback
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            yield from _iterate_callbacks(child)
    elif isinstance(callback, EventCallback) and callback.callback:
        yield from _iterate_callbacks(callback.callback)


def _find_output_directory(callbacks: list[Any]) -> Path:
    for callback in callbacks:
        if isinstance(callback, CheckpointCallback):
            return Path(callback.save_path) / "episodes"
        if isinstance(callback, EvalCallback) and callback.best_model_save_path:
            return Path(callback.best_model_save_path) / "episodes"
    raise InputError(
        "RecordCallback has no path, and no CheckpointCallback or EvalCallback of this run saves to a directory. "
        "Pass one: RecordCallback('run/episodes')."
    )
