"""A frozen copy of the transformation that ``VecNormalize`` applies to observations."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.common.files import resolve_existing_path
from sb3_ope.common.spaces import get_subspaces, join_fields, split_fields, to_batch
from sb3_ope.policies.hashing import hash_values
from sb3_ope.policies.normalization import frame_stack
from sb3_ope.sb3_files.metadata import get_seed_stream
from sb3_ope.sb3_files.unpickle import ObjectStub, get_qualified_name, unpickle_path

_VEC_NORMALIZE_MODULE = "stable_baselines3.common.vec_env.vec_normalize"
_VEC_NORMALIZE = f"{_VEC_NORMALIZE_MODULE}.VecNormalize"


@dataclass(frozen=True, eq=False)
class Normalizer:
    """
    :param moments: mean and standard deviation, by the keys of ``split_fields``. Empty if only rewards were scaled.
    :param step_count: the env steps that have updated the statistics.
    :param observation_count: the observations that have. Each ``reset()`` adds one for each env.
    :param last_raw_observation: [env_count, ...], the wrapper's ``old_obs``.
    :param is_training: the wrapper was updating its statistics.
    :param seed_stream: ``get_seed_stream`` of the wrapper's action space.
    :param path: the file that was read.
    """

    moments: dict[str, tuple[np.ndarray, np.ndarray]]
    clip: float
    epsilon: float = 0.0
    step_count: int = 0
    observation_count: float = 0.0
    last_raw_observation: np.ndarray | None = None
    is_training: bool = False
    seed_stream: int | None = None
    path: Path | None = None

    @classmethod
    def from_env(cls, env: Any) -> Self | None:
        """From a VecEnv or any wrapper around one; None if the chain has no ``VecNormalize``."""
        wrappers = []
        while env is not None:
            if _VEC_NORMALIZE in map(get_qualified_name, type(env).__mro__):
                wrappers.append(env)
            env = getattr(env, "__dict__", {}).get("venv")
        active = [wrapper for wrapper in wrappers if wrapper.norm_obs]
        if len(active) > 1:
            raise InputError(
                "The env normalizes its observations twice, and SB3 undoes only one. Use one VecNormalize."
            )
        if active and {active[0].normalize_obs.__module__, active[0]._normalize_obs.__module__} != {
            _VEC_NORMALIZE_MODULE
        }:
            raise InputError(
                f"{type(active[0]).__name__} overrides how VecNormalize normalizes. "
                "Pass an object with an action_distribution(observations) method that does the same."
            )
        return cls._from_attributes(vars((active or wrappers)[0])) if wrappers else None

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        path = resolve_existing_path(path, ".pkl")
        saved = unpickle_path(path)
        if (class_name := get_qualified_name(saved)) != _VEC_NORMALIZE:
            raise InputError(
                f"{path} holds a {class_name}, not a VecNormalize. Pass the file written by VecNormalize.save(). "
                "If this is a subclass of your own and you trust the file, unpickle it yourself and pass the object."
            )
        try:
            return replace(cls._from_attributes(saved.state), path=path)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"The statistics in {path} are damaged ({error!r}). Save or copy them again.") from error

    @classmethod
    def _from_attributes(cls, wrapper: Mapping[str, Any]) -> Self:
        statistics = wrapper["obs_rms"] if wrapper["norm_obs"] else {}
        moments, observation_count = {}, 0.0
        for key, running in (statistics if isinstance(statistics, dict) else {"": statistics}).items():
            mean, variance, observation_count = (
                np.array(_get_attributes(running)[name], np.float64) for name in ("mean", "var", "count")
            )
            moments[key] = (mean, np.sqrt(variance + wrapper["epsilon"]))
            if not np.isfinite(moments[key]).all():
                raise InputError("The VecNormalize statistics contain NaN or infinity. Use those of an earlier step.")
        last_observation = to_batch(wrapper.get("old_obs", ()))  # absent or empty before the first reset
        return cls(
            moments,
            clip=float(wrapper["clip_obs"]),
            epsilon=float(wrapper["epsilon"]),
            step_count=round(float(_get_attributes(wrapper["ret_rms"])["count"])),
            observation_count=float(observation_count),
            last_raw_observation=last_observation.copy() if last_observation.size and last_observation.ndim else None,
            is_training=bool(wrapper["training"]),
            seed_stream=get_seed_stream(wrapper.get("action_space")),
        )

    @property
    def frame_shapes(self) -> frame_stack.FrameShapes:
        return {key: mean.shape for key, (mean, _) in self.moments.items()}

    def count_frames(self, space: spaces.Space) -> int:
        """How many frames of the statistics' shape an observation of ``space`` stacks; 0 if it does not fit them."""
        shapes = {key: subspace.shape or () for key, subspace in get_subspaces(space).items()}
        counts = {
            frame_stack.count_frames(shapes[key], frame_shape) if key in shapes else 0
            for key, frame_shape in self.frame_shapes.items()
        }
        return max(counts, default=1) if len(counts) < 2 else 0

    def normalize(self, observations: np.ndarray) -> np.ndarray:
        fields = split_fields(observations)
        for key, (mean, std) in self.moments.items():
            frame_count = frame_stack.count_frames(fields[key].shape[1:], mean.shape)
            if frame_count > 1:
                mean, std = np.tile(mean, frame_count), np.tile(std, frame_count)
            fields[key] = np.clip((fields[key] - mean) / std, -self.clip, self.clip).astype(np.float32)
            if frame_count > 1:
                is_padding = frame_stack.find_padding(observations, self.frame_shapes)
                fields[key] = frame_stack.zero_frames(fields[key], is_padding)
        return join_fields(fields)

    def compute_hash(self) -> int:
        """Equal for normalizers that apply the same transformation."""
        moments = [value for key in sorted(self.moments) for value in (key, *self.moments[key])]
        return hash_values(self.clip, *moments)

    def to_identity(self) -> Self:
        """A normalizer of the same keys and shapes that changes nothing."""
        moments = {key: (np.zeros(shape), np.ones(shape)) for key, shape in self.frame_shapes.items()}
        return replace(self, moments=moments, clip=np.inf)

    def revert_last_update(self) -> Self:
        """The statistics before ``last_raw_observation`` updated them: ``RunningMeanStd.update``, inverted."""
        batch, count = self.last_raw_observation, self.observation_count
        if batch is None or not self.is_training or count <= len(batch):
            return self
        previous_count, moments = count - len(batch), {}
        for key, (mean, std) in self.moments.items():
            values = split_fields(batch)[key]
            batch_mean = values.mean(axis=0).astype(np.float64)
            previous_mean = (count * mean - len(batch) * batch_mean) / previous_count
            squared_error = count * (std**2 - self.epsilon) - len(batch) * values.var(axis=0)
            variance = squared_error / previous_count - (batch_mean - previous_mean) ** 2 * len(batch) / count
            moments[key] = (previous_mean, np.sqrt(np.maximum(variance, 0) + self.epsilon))
        return replace(self, moments=moments, observation_count=previous_count, last_raw_observation=None)


def _get_attributes(value: Any) -> Mapping[str, Any]:
    return value.state if isinstance(value, ObjectStub) else vars(value)
