"""The steps of parallel envs since the last flush, in preallocated arrays."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from sb3_ope.callbacks.action_capture.base import ActionCapture, UnknownBehaviorError
from sb3_ope.callbacks.recording.episode_checks import (
    OverwriteDetector,
    contradicts_horizon,
    describe_statistics_mismatch,
    find_finite_segments,
)
from sb3_ope.callbacks.recording.segment_index import BufferedSegment, SegmentEnd, SegmentIndex, SegmentStart
from sb3_ope.callbacks.recording.signals import SignalBuffer
from sb3_ope.callbacks.reporting import emit_warning
from sb3_ope.common.segments import Ending
from sb3_ope.common.spaces import check_space_supported, conform_to_space, to_batch
from sb3_ope.data.behavior import Behavior
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.provenance import Provenance
from sb3_ope.storage.directory import create_writer_id
from sb3_ope.storage.shard import SIGNAL_PREFIX, ArrayShard, ShardHeader

_MAX_BYTES = 16 * 2**20
_MAX_STEPS = 2**14
_NONFINITE_NOTE = "Some episodes held NaN or infinity and were left out, which may bias estimates. Fix the env."


@dataclass(frozen=True, kw_only=True)
class RecordingConfig:
    """What is constant throughout a recording. The fields from ``learning`` on are columns of the segment table."""

    observation_space: spaces.Space
    action_space: spaces.Space
    env_count: int
    horizon: int | None
    normalized: bool | None
    info_keywords: tuple[str, ...]
    learning: bool = False
    shared_coin: bool = False
    policy_fingerprint: int = 0


class StepBuffer:
    """Call ``start_segments``, then ``add_step`` at each step. ``drain_steps`` returns the steps as a shard.

    ``withheld`` names what the recording retracts, in earlier shards too: ``"probabilities"``, ``"horizon"`` or
    ``"policy_fingerprint"``. The notes and retractions of the last shard apply to the whole recording.
    """

    def __init__(self, config: RecordingConfig, action_capture: ActionCapture) -> None:
        self.config, self.action_capture = config, action_capture
        self.notes: list[str] = []
        self.withheld: set[str] = set()
        self.has_unconfirmed_probabilities = False  # written, but retracted unless a later shard confirms them
        self.step_count = 0
        observations = _create_empty_batch(config.observation_space, config.env_count, "observations")
        actions = _create_empty_batch(config.action_space, config.env_count, "actions")
        self.capacity = int(np.clip(_MAX_BYTES // (observations.nbytes + actions.nbytes), 1, _MAX_STEPS))
        self.signals = SignalBuffer(config.info_keywords, (self.capacity, config.env_count))
        self._observations = np.zeros((self.capacity + 1, *observations.shape), observations.dtype)
        self._actions = np.zeros((self.capacity, *actions.shape), get_action_dtype(config.action_space))
        self._rewards = np.zeros((self.capacity, config.env_count))
        self._masks: np.ndarray | None = None
        self._captures: list[Any] = []
        self._boundaries: list[tuple[int, SegmentEnd, SegmentStart]] = []
        self._starts = [SegmentStart(0, 0, -1, False)] * config.env_count
        self._overwrite_detector = OverwriteDetector()
        self._has_dropped_episodes = False
        self._writer_id, self._shard_count = create_writer_id(), 0
        self._last_header: ShardHeader | None = None
        # The jitter separates recordings that start within one tick of a coarse clock.
        self.begin_run(time.time_ns() + secrets.randbelow(10**5))

    @property
    def has_drained_steps(self) -> bool:
        return self._shard_count > 0

    def add_note(self, text: str) -> None:
        """Warn once, and store the text in ``Dataset.notes``."""
        if text not in self.notes:
            self.notes.append(text)
            emit_warning(text)

    def withhold_probabilities(self, cause: str) -> None:
        """Record no more probabilities, and retract those of earlier shards."""
        self.withheld.add("probabilities")
        self.add_note(
            f"The episodes were recorded without behavior probabilities, because {cause}. "
            "The model estimators need none; IS and DR do."
        )

    def begin_run(self, run: int, num_timesteps: int | None = None) -> None:
        self._run, self._first_timestep, self._clock = run, num_timesteps, 0

    def skip_step(self) -> None:
        """Count a step that cannot be recorded. ``start_segments`` must follow."""
        self._clock += 1

    def start_segments(
        self,
        observations: Any,
        has_start: bool | np.ndarray,
        reset_seeds: int | Sequence[int] = -1,
        is_discarded: bool | np.ndarray = False,
    ) -> None:
        """Leave the current segments open, and start new ones. Each option is a scalar or has one entry per env."""
        last_observations = self._observations[self.step_count].copy()
        options = (
            np.broadcast_to(value, len(last_observations)).tolist() for value in (has_start, reset_seeds, is_discarded)
        )
        for env_index, env_options in enumerate(zip(*options, strict=True)):
            end = SegmentEnd(env_index, Ending.OPEN, last_observations[env_index : env_index + 1])
            self._boundaries.append((self.step_count, end, self._create_start(self._clock, *env_options)))
        self.set_observations(observations)

    def set_observations(self, observations: Any) -> None:
        """The observations of the step that is added next."""
        _assign_row(self._observations, self.step_count, observations)

    def set_masks(self, masks: np.ndarray | None) -> None:
        """The action masks of the step that is added next. A recording has them at every step, or at none."""
        if masks is not None:
            if self._masks is None:
                self._masks = np.zeros((self.capacity + 1, self.config.env_count, masks[0].size), bool)
            self._masks[self.step_count] = masks.reshape(self.config.env_count, -1)

    def add_step(
        self,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        infos: Sequence[Mapping[str, Any]],
        capture: Any,
        ends: Sequence[SegmentEnd],
    ) -> None:
        """One step of every env. All arguments but ``capture`` are copied."""
        step = self.step_count
        self._actions[step] = actions
        self._rewards[step] = rewards
        if type(next_observations) is np.ndarray:  # the usual case, without a call
            self._observations[step + 1] = next_observations
        else:
            _assign_row(self._observations, step + 1, next_observations)
        self._captures.append(capture)
        for name in self.signals.step_keywords:
            for info in infos:
                if name in info:
                    self.signals.store_values(name, step, infos)
                    break
        for end in ends:
            self.signals.store_success(step, end.env_index, infos[end.env_index])
            if end.observation is not None:
                final_observation = np.empty_like(self._observations[0, :1])
                _assign_row(final_observation, 0, end.observation)
                end = SegmentEnd(end.env_index, end.ending, final_observation, *end[3:])  # faster than _replace
            next_start = self._create_start(self._clock + 1, True, end.next_reset_seed, end.discard_next)
            self._boundaries.append((step + 1, end, next_start))
        self._clock += 1
        self.step_count = step + 1  # last, so that a step interrupted by Ctrl-C does not count

    def drain_steps(self) -> ArrayShard | None:
        """Empty the buffer into a shard, open segments included. None if there is nothing new.

        If only the notes or retractions are new, the shard has no segments.
        """
        starts = list(self._starts)
        buffered = list(self._iterate_segments(starts))
        drained = self._build_dataset(buffered) if buffered else None
        shard = self._build_shard(drained)
        self._observations[0] = self._observations[self.step_count]
        self.signals.clear_steps(self.step_count)
        self._starts, self._boundaries, self._captures, self.step_count = starts, [], [], 0
        return shard

    def _create_start(self, clock: int, has_start: bool, reset_seed: int, is_discarded: bool) -> SegmentStart:
        began_at = -1 if self._first_timestep is None else self._first_timestep + clock * self.config.env_count
        return SegmentStart(self._run, clock, began_at, has_start, reset_seed, is_discarded)

    def _iterate_segments(self, starts: list[SegmentStart]) -> Iterator[BufferedSegment]:
        """Every env's segments. ``starts`` is advanced, in place, to those of the next shard."""
        step_count, first_steps = self.step_count, [0] * len(starts)
        cumulative_rewards = np.cumsum(np.r_[np.zeros((1, len(starts))), self._rewards[:step_count]], axis=0)
        open_boundaries = [
            (step_count, SegmentEnd(index, Ending.OPEN, self._observations[step_count, index : index + 1]), None)
            for index in range(len(starts))
        ]
        for stop, end, next_start in [*self._boundaries, *open_boundaries]:
            if stop > step_count:  # from an interrupted step
                continue
            index = end.env_index
            first_step, start = first_steps[index], starts[index]
            length = stop - first_step
            total_steps = start.drained_step_count + length
            total_return = start.drained_return + float(
                cumulative_rewards[stop, index] - cumulative_rewards[first_step, index]
            )
            if length and not start.is_discarded:
                yield BufferedSegment(first_step, length, start, end)
                self._check_episode(end, total_steps, total_return, start.has_start)
            first_steps[index] = stop
            starts[index] = next_start or start._replace(
                clock=start.clock + length, drained_step_count=total_steps, drained_return=total_return
            )

    def _check_episode(self, end: SegmentEnd, step_count: int, episode_return: float, has_start: bool) -> None:
        horizon = self.config.horizon
        if contradicts_horizon(horizon, step_count, has_start and end.ending == Ending.TRUNCATED):
            self.withheld.add("horizon")
            self.add_note(
                f"The env declares a time limit of {horizon} steps, but its episodes disagree, so it is ignored."
            )
        if has_start and (note := describe_statistics_mismatch(end.statistics, step_count, episode_return)):
            self.add_note(note)
        if end.ending != Ending.OPEN and end.observation is not None:
            self._overwrite_detector.add_episode(end.keys_equal_to_next_start)

    def _build_dataset(self, buffered: list[BufferedSegment]) -> tuple[Dataset, np.ndarray] | None:
        """The finite segments, and which of them continue a segment of the previous shard."""
        config = self.config
        index = SegmentIndex(
            buffered,
            learning=config.learning,
            shared_coin=config.shared_coin,
            policy_fingerprint=np.uint64(config.policy_fingerprint),
        )
        lengths, step_rows = index.lengths, index.compute_step_rows(config.env_count)
        observations = index.gather_observations(self._observations)
        if note := self._overwrite_detector.remove_overwritten(observations, index.segments):
            self.add_note(note)
        masks = None if self._masks is None else index.gather_masks(self._masks)
        buffered_actions = self._actions[: self.step_count].reshape(-1, *self._actions.shape[2:])
        actions, rewards = self.action_capture.compute_executed_actions(buffered_actions), self._rewards.ravel()

        is_finite = find_finite_segments(observations, lengths + 1)
        is_finite &= find_finite_segments(actions[step_rows], lengths) & find_finite_segments(
            rewards[step_rows], lengths
        )
        if not is_finite.all():
            self._has_dropped_episodes = True
            self.add_note(_NONFINITE_NOTE)
            is_kept_row = np.repeat(is_finite, lengths + 1)
            observations, step_rows = observations[is_kept_row], step_rows[np.repeat(is_finite, lengths)]
            masks = None if masks is None else masks[is_kept_row]
        if not is_finite.any():
            return None
        behavior = self._build_behavior(buffered_actions, actions)
        data = Dataset(
            observations,
            actions[step_rows],
            rewards[step_rows],
            index.segments[is_finite],
            observation_space=config.observation_space,
            action_space=config.action_space,
            behavior=behavior and behavior[step_rows],
            masks=masks,
            horizon=config.horizon,
            signals=self.signals.gather_signals(step_rows),
            provenance=Provenance(normalized=config.normalized),
        )
        return data, index.continues[is_finite]

    def _build_behavior(self, buffered_actions: np.ndarray, actions: np.ndarray) -> Behavior | None:
        if "probabilities" in self.withheld:
            return None
        try:
            behavior = self.action_capture.build_behavior(self._captures[: self.step_count], buffered_actions, actions)
        except UnknownBehaviorError as cause:
            self.withhold_probabilities(str(cause))
            return None
        if behavior and np.isnan(behavior.log_probs).any():
            self.add_note("Some steps have no probability, because the policy's standard deviation is almost 0 there.")
        return behavior

    def _build_shard(self, drained: tuple[Dataset, np.ndarray] | None) -> ArrayShard | None:
        for note in self.signals.describe_invalid_signals():
            self.add_note(note)
        notes = (*self.notes, *self.signals.describe_missing_keywords())
        withheld = self.withheld | {SIGNAL_PREFIX + name for name in self.signals.invalid_values}
        if self.has_unconfirmed_probabilities:
            withheld.add("probabilities")
        metadata: dict[str, Any] = {
            "notes": notes,
            "withheld": tuple(sorted(withheld)),
            "flags": Provenance(dropped_nonfinite_episodes=self._has_dropped_episodes).get_flags(),
        }
        if drained is not None:
            shard = drained[0].to_shard(self._writer_id, continues=drained[1])
        elif self._last_header and any(getattr(self._last_header, key) != value for key, value in metadata.items()):
            shard = ArrayShard(replace(self._last_header, row_types={}, source=None))
        else:
            return None
        self._last_header = replace(shard.header, sequence=self._shard_count, **metadata)
        self._shard_count += 1
        return replace(shard, header=self._last_header)


def get_action_dtype(space: spaces.Space) -> np.dtype:
    """SB3's policies send floats to an integer Box too."""
    return np.promote_types(space.dtype, np.float32) if isinstance(space, spaces.Box) else np.dtype(np.int64)


def _create_empty_batch(space: spaces.Space, env_count: int, name: str) -> np.ndarray:
    """Zeros for one step. Raises ``InputError``, before any step, for a space that a Dataset cannot hold."""
    check_space_supported(space, name)
    return conform_to_space(to_batch(create_empty_array(space, env_count)), space, name)


def _assign_row(target: np.ndarray, row: int, values: Any) -> None:
    if keys := target.dtype.names:
        for key in keys:
            target[key][row] = values[key]
    else:
        target[row] = values
