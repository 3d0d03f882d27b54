"""An SB3 model or checkpoint as a ``StatefulPolicy``."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.common.files import resolve_existing_path
from sb3_ope.common.ragged import iterate_blocks
from sb3_ope.common.spaces import join_fields, split_fields, to_batch
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.training_point import TrainingPoint
from sb3_ope.policies.distributions import ActionDistribution, Gaussian
from sb3_ope.policies.hashing import Fingerprint, hash_values
from sb3_ope.policies.normalization import frame_stack
from sb3_ope.policies.normalization.detection import check_raw_inputs
from sb3_ope.policies.normalization.resolution import Normalization, NormalizationResolver
from sb3_ope.policies.protocol import PolicyMetadata, StatefulPolicy, check_episode_starts, split_rows
from sb3_ope.policies.sb3.spaces import arrange_observations, check_spaces
from sb3_ope.sb3_files.metadata import CheckpointMetadata
from sb3_ope.sb3_files.monitor import check_monitor_returns

if TYPE_CHECKING:
    from sb3_ope.policies.sb3.network import PolicyNetwork

# Heuristic: at this std, float32's rounding of an action near 1 (1e-7) already shifts its z-score by 0.001.
_MIN_RELIABLE_STD = 1e-4
_PROBE_ROW_COUNT = 256


@dataclass(frozen=True, eq=False, repr=False)
class SB3Policy(StatefulPolicy):
    """What ``model.predict`` does with raw observations, frozen at one step. :func:`load_policy` creates one."""

    name: str
    deterministic: bool
    network: "PolicyNetwork"
    model_metadata: CheckpointMetadata
    normalization: Normalization
    path: Path | None = None
    dataset_notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"SB3Policy({self.name}, deterministic={self.deterministic})"

    @property
    def observation_space(self) -> spaces.Space:
        return self.network.module.observation_space

    @property
    def action_space(self) -> spaces.Space:
        return self.network.module.action_space

    @property
    def step(self) -> int | None:
        """The model's ``num_timesteps``."""
        return self.model_metadata.step

    @property
    def training_points(self) -> tuple[TrainingPoint, ...]:
        return self.model_metadata.training_points

    @property
    def notes(self) -> tuple[str, ...]:
        """Warnings that every result for this policy repeats."""
        notes = [*self.normalization.notes, *self.dataset_notes]
        if self.network.uses_sde:
            notes.append("This gSDE policy is evaluated with fresh noise at every step; predict() reuses its noise.")
        if not (self.deterministic or self.network.is_sampling or self.model_metadata.exploration_rate):
            notes.append("This policy's predict() never explores, so its stochastic form is its deterministic one.")
        return tuple(notes)

    @property
    def metadata(self) -> PolicyMetadata:
        normalizer = self.normalization.normalizer
        return PolicyMetadata(
            name=self.name,
            step=self.step,
            deterministic=self.deterministic,
            notes=self.notes,
            training_points=self.training_points,
            required_inputs=self.network.family.required_inputs,
            inexact_exploration=self.model_metadata.inexact_exploration,
            normalized=bool(normalizer and normalizer.moments),
            uses_sde=self.network.uses_sde,
        )

    @property
    def state_size(self) -> int:
        return self.network.state_size

    @property
    def _frame_count(self) -> int:
        """The frames that are stacked outside ``VecNormalize``."""
        normalizer = self.normalization.normalizer
        return normalizer.count_frames(self.observation_space) if normalizer else 1

    def action_distribution(self, observations: Any) -> ActionDistribution:
        """For a batch of raw observations: an array, or a dict of arrays."""
        observations = to_batch(observations)
        if observations.ndim == 0 or len(observations) == 0:
            raise InputError("action_distribution takes a batch of at least one observation. Add a leading axis.")
        return super().action_distribution(observations)

    def compute_distribution(
        self, observations: np.ndarray, state: np.ndarray, masks: np.ndarray | None = None
    ) -> tuple[ActionDistribution, np.ndarray]:
        masks, state = self._select_masks(masks, "env"), state.copy()
        outputs = self._map_chunks(
            self.network.compute_outputs, observations, masks, state if self.state_size else None
        )
        return self.network.build_distribution(outputs), state

    def compute_logged_distribution(self, data: Dataset, rows: np.ndarray) -> ActionDistribution:
        if self.state_size:
            check_episode_starts(data, rows)
            return self.network.build_distribution(self._replay_episodes(data)[rows])
        masks = self._select_masks(data.masks, "dataset")
        outputs = [
            self._map_chunks(self.network.compute_outputs, data.observations[chunk], _slice_rows(masks, chunk))
            for chunk in split_rows(data, rows)
        ]
        return self.network.build_distribution(np.concatenate(outputs))

    def pad_frame_stack(self, observations: np.ndarray, step: int) -> np.ndarray:
        frame_count = self._frame_count
        if step >= frame_count - 1:
            return observations
        is_padding = np.arange(frame_count)[None] < frame_count - 1 - step
        return join_fields(
            {key: frame_stack.zero_frames(field, is_padding) for key, field in split_fields(observations).items()}
        )

    def extract_features(self, observations: np.ndarray) -> np.ndarray:
        """The output of the network's features extractor."""
        return self._map_chunks(self.network.extract_features, observations)

    def bind_dataset(self, data: Dataset) -> Self:
        notes = check_spaces(self.observation_space, self.action_space, data)
        check_monitor_returns(data, self.model_metadata.monitor_history, self.path)
        if not self.normalization.is_known:
            notes += check_raw_inputs(self.name, self.model_metadata, data)
        if self.normalization.normalizer and self._frame_count > 1:
            frame_stack.check_stacks(data, self.normalization.normalizer.frame_shapes)
        # Rows from the whole dataset, unless that would read all of its images from disk.
        stride = 1 if data.is_streamed else 1 + len(data.observations) // _PROBE_ROW_COUNT
        rows = np.arange(0, len(data.observations), stride)[:_PROBE_ROW_COUNT]
        masks = _slice_rows(self._select_masks(data.masks, "dataset"), rows)
        distribution, _ = self.compute_distribution(data.observations[rows], self.create_state(len(rows)), masks)
        if isinstance(distribution, Gaussian) and distribution.std.min() < _MIN_RELIABLE_STD:
            notes.append(
                f"The policy's standard deviation falls to {distribution.std.min():.1g}. "
                "It is nearly deterministic there, and its importance weights are unreliable."
            )
        return self if tuple(notes) == self.dataset_notes else replace(self, dataset_notes=tuple(notes))

    def compute_fingerprint(self) -> Fingerprint:
        fingerprint, normalizer = self.network.compute_fingerprint(), self.normalization.normalizer
        if normalizer is None or not normalizer.moments:
            return fingerprint
        return fingerprint._replace(value=hash_values(fingerprint.value, normalizer.compute_hash()))

    def move_to_device(self, device: Any) -> Self:
        """This policy if ``device`` is None or already its network's, otherwise a copy there."""
        network = self.network if device is None else self.network.move_to_device(device)
        return self if network is self.network else replace(self, network=network)

    def _select_masks(self, masks: np.ndarray | None, owner: str) -> np.ndarray | None:
        if "masks" not in self.network.family.required_inputs:
            return None
        if masks is None:
            raise InputError(
                f"{self.name} needs action masks, and the {owner} has none. Give the env an action_masks() method, "
                "and record with RecordCallback on MaskablePPO, RecordEpisodes or collect."
            )
        return masks

    def _replay_episodes(self, data: Dataset) -> np.ndarray:
        """A recurrent network's outputs at all of ``data.observations``. Episodes of equal length share a batch."""
        all_rows, visited_rows, outputs = np.arange(len(data.observations)), [], []
        for block in iterate_blocks(data.lengths + 1):
            episode_rows = block(all_rows)
            state = self.create_state(len(episode_rows))
            window_size = max(self.network.chunk_rows // len(episode_rows), 1)
            for start in range(0, block.length, window_size):
                rows = episode_rows[:, start : start + window_size].ravel()
                outputs.append(self.network.compute_outputs(self._preprocess(data.observations[rows]), state=state))
                visited_rows.append(rows)
        return np.concatenate(outputs)[np.argsort(np.concatenate(visited_rows))]

    def _preprocess(self, observations: np.ndarray) -> np.ndarray:
        inputs, normalizer = arrange_observations(observations, self.observation_space), self.normalization.normalizer
        return normalizer.normalize(inputs) if normalizer else inputs

    def _map_chunks(
        self, function: Callable[..., np.ndarray], observations: np.ndarray, *arrays: np.ndarray | None
    ) -> np.ndarray:
        """Apply ``function`` to chunks of the preprocessed observations and to views of the same rows of ``arrays``."""
        chunk_rows = self.network.chunk_rows
        outputs = [
            function(self._preprocess(observations[chunk]), *(_slice_rows(array, chunk) for array in arrays))
            for chunk in (slice(start, start + chunk_rows) for start in range(0, len(observations), chunk_rows))
        ]
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)


def _slice_rows(array: np.ndarray | None, rows: np.ndarray | slice) -> np.ndarray | None:
    return None if array is None else array[rows]


def load_policy(
    model_or_path: Any,
    *,
    deterministic: bool = True,
    vec_normalize: Any = None,
    check_statistics: bool = True,
    trust: bool = False,
    device: Any = None,
) -> SB3Policy:
    """Freeze an SB3 model, an SB3 policy or a checkpoint. The model and the global random generators are unchanged.

    :param model_or_path: a checkpoint is a path or a binary file object, as for SB3's ``load``.
    :param deterministic: as in ``model.predict``. The stochastic form of DQN explores at the model's current rate.
    :param vec_normalize: a ``VecNormalize``, the path of a saved one, or False if observations were not normalized.
        By default the model's own statistics are searched for, and required if it was trained with any.
    :param check_statistics: False accepts statistics from another step or run, with a note on the result.
    :param trust: let a checkpoint import and run the custom classes that it was saved with.
    :param device: where the network runs. By default a checkpoint runs on the CPU, and a model on its own device.
    """
    from sb3_ope.policies.sb3.checkpoint import read_checkpoint  # these load torch
    from sb3_ope.policies.sb3.network import PolicyNetwork, copy_network

    source, path, env = _get_file_path(model_or_path) or model_or_path, None, None
    if isinstance(source, str | os.PathLike):
        path = resolve_existing_path(source, ".zip")
        if path.is_dir():
            raise InputError(f"{path} is a directory. Pass one checkpoint, or pass the directory to compare().")
        name, (module, metadata) = path.name, read_checkpoint(path, trust=trust)
    elif hasattr(source, "read"):
        name = type(source).__name__
        with tempfile.TemporaryDirectory() as directory:
            source.seek(0)
            Path(directory, name).write_bytes(source.read())
            module, metadata = read_checkpoint(Path(directory, name), trust=trust)
    else:
        name, module, metadata = type(source).__name__, copy_network(source), CheckpointMetadata()
        if hasattr(source, "num_timesteps"):
            env, metadata = source.env, CheckpointMetadata.from_attributes(lambda name: getattr(source, name, None))

    network = PolicyNetwork(module, deterministic=deterministic, epsilon=metadata.exploration_rate or 0.0)
    resolver = NormalizationResolver(name, metadata, module.observation_space, path, env, check_statistics)
    return SB3Policy(name, deterministic, network, metadata, resolver.resolve(vec_normalize), path).move_to_device(
        device
    )


def _get_file_path(source: Any) -> Path | None:
    """The path of an open file, beside which its statistics may be saved."""
    name = getattr(source, "name", None) if hasattr(source, "read") else None
    if not isinstance(name, str) or not Path(name).is_file():
        return None
    if not source.closed:
        source.flush()
    return Path(name)
