"""Writes a ``StepBuffer`` to a directory, and keeps failures from the loop that fills it."""

import os
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sb3_ope.callbacks.recording.shutdown import register_flush, unregister_flush
from sb3_ope.callbacks.recording.step_buffer import StepBuffer
from sb3_ope.callbacks.reporting import emit_warning, report_failure
from sb3_ope.common.errors import InputError
from sb3_ope.storage.directory import add_shard, check_directory
from sb3_ope.storage.shard import ArrayShard, ShardHeader

FLUSH_SECONDS = 5.0
_MAX_UNSAVED_BYTES = 64 * 2**20


class Recorder:
    """Writes each step within ``flush_seconds``.

    A timer flushes, because the loop can go long without a step: in a gradient phase, or after Ctrl-C in a notebook.

    :param path: the output directory. None writes nothing.
    :param on_shard: called with each shard before it is written.
    """

    def __init__(
        self,
        buffer: StepBuffer,
        path: str | os.PathLike[str] | None,
        flush_seconds: float = FLUSH_SECONDS,
        on_shard: Callable[[ArrayShard], None] | None = None,
    ) -> None:
        if not 0 < flush_seconds <= threading.TIMEOUT_MAX:
            raise InputError(f"flush_seconds is {flush_seconds}. Pass a positive, finite number of seconds.")
        self.buffer = buffer
        self.output_directory = None if path is None else _create_directory(path, buffer)
        self.error: Exception | None = None
        self.is_stopped = False
        self._flush_seconds, self._on_shard = flush_seconds, on_shard
        self._lock = threading.RLock()  # a signal handler can flush while its thread holds the lock
        self._timer: threading.Timer | None = None
        self._unsaved_shards: deque[ArrayShard] = deque()

    def update_buffer(self, update: Callable[..., None], *arguments: Any) -> None:
        """Call ``update(*arguments)`` under the lock. If it raises, save the buffered steps and stop recording."""
        with self._lock:
            if self.is_stopped:
                return
            try:
                update(*arguments)
                if self._timer is None and self.output_directory:
                    self._schedule_flush()
            except Exception as error:
                self._stop_recording(error)
            if self.is_stopped or self.buffer.step_count == self.buffer.capacity:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            try:
                if shard := self.buffer.drain_steps():
                    if self.output_directory:
                        self._unsaved_shards.append(shard)
                    if self._on_shard:
                        self._on_shard(shard)
            except Exception as error:
                self._stop_recording(error)
            self._write_shards()
            if self._timer:
                self._timer.cancel()
                self._timer = None
            if not self._unsaved_shards:
                unregister_flush(self.flush)

    def finish_recording(self) -> None:
        """Flush, and report what is missing. An earlier message may have scrolled away."""
        self.flush()
        if self.buffer.has_drained_steps:
            for note in self.buffer.signals.describe_missing_keywords():
                emit_warning(note)
        if self.output_directory and self.error and (self.is_stopped or self._unsaved_shards):
            report_failure(f"The recording in {self.output_directory} is incomplete: {self.error!r}.", self.error)

    def _schedule_flush(self) -> None:
        self._timer = threading.Timer(self._flush_seconds, self.flush)
        self._timer.daemon = True
        self._timer.start()
        register_flush(self.flush)

    def _write_shards(self) -> None:
        try:
            while self.output_directory and self._unsaved_shards:
                add_shard(self._unsaved_shards[0], self.output_directory)
                self._unsaved_shards.popleft()
        except OSError as error:
            self._defer_write(error)
        except Exception as error:
            self._stop_recording(error)
            self._unsaved_shards.clear()

    def _defer_write(self, error: OSError) -> None:
        if self.error is None:
            self.error = error
            report_failure(
                f"Episodes cannot be written to {self.output_directory}: {error}. The run continues, and each flush "
                "retries.",
                error,
            )
        shards = self._unsaved_shards
        while sum(array.nbytes for shard in shards for array in shard.arrays.values()) > _MAX_UNSAVED_BYTES:
            shards.popleft()
            self.buffer.add_note("The recording has gaps, because writing to the disk failed for some time.")

    def _stop_recording(self, error: Exception) -> None:
        if not self.is_stopped:
            self.is_stopped, self.error = True, error
            self.buffer.notes.append(f"The recording stopped early, after {error!r}.")
            if self.output_directory:
                report_failure(f"Recording to {self.output_directory} has stopped, after {error!r}.", error)


def _create_directory(path: str | os.PathLike[str], buffer: StepBuffer) -> Path:
    directory, config = Path(path).expanduser().absolute(), buffer.config
    header = ShardHeader(config.observation_space, config.action_space, config.horizon)
    check_directory(directory, header)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The directory {directory} cannot be made ({error}). Pass another path.") from error
    return directory
