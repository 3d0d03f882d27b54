"""Find the ``VecNormalize`` statistics that belong to a model. Its zip neither holds them nor says that it had any."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.policies.normalization.detection import build_missing_statistics_error, detect_normalization
from sb3_ope.policies.normalization.normalizer import Normalizer
from sb3_ope.policies.normalization.verification import compute_input_error, find_mismatch, is_verified
from sb3_ope.sb3_files.metadata import CheckpointMetadata
from sb3_ope.sb3_files.run_directory import find_nearby_statistics, find_paired_statistics, find_zoo_statistics


@dataclass(frozen=True)
class Normalization:
    """:param is_known: False if only a dataset can show whether the network was trained on raw observations."""

    normalizer: Normalizer | None = None
    is_known: bool = True
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class NormalizationResolver:
    """
    :param checkpoint: the model's file; None for a live model.
    :param env: the live model's env.
    :param check_statistics: raise on statistics that are not the model's own, instead of adding a note.
    """

    name: str
    model: CheckpointMetadata
    observation_space: spaces.Space
    checkpoint: Path | None
    env: Any
    check_statistics: bool

    def resolve(self, vec_normalize: Any) -> Normalization:
        if vec_normalize is False:
            return Normalization()
        if vec_normalize is not None:
            return self._load_argument(vec_normalize)
        if normalizer := Normalizer.from_env(self.env):
            if (
                self.model.step
                and normalizer.moments
                and not any(mean.any() for mean, _ in normalizer.moments.values())
            ):
                raise build_missing_statistics_error(self.name, "the VecNormalize of its env has seen no observation")
            return Normalization(self._check_shape(normalizer))
        is_normalized = detect_normalization(self.model, self.observation_space)
        # Setting a new env clears the last input, so a model that has both did step in this env, without normalization.
        if is_normalized is False or (self.env is not None and self.model.last_input is not None):
            return Normalization()
        if self.checkpoint and (normalization := self._search_run_directory(self.checkpoint, bool(is_normalized))):
            return normalization
        if is_normalized:
            raise build_missing_statistics_error(self.name, "its statistics were not found")
        return Normalization(is_known=False)

    def _load_argument(self, source: Any) -> Normalization:
        is_path = isinstance(source, str | os.PathLike)
        normalizer = Normalizer.from_file(source) if is_path else Normalizer.from_env(source)
        if normalizer is None:
            raise InputError(
                f"vec_normalize is a {type(source).__name__}. Pass a VecNormalize, the path of a saved one, "
                "or False if observations were not normalized."
            )
        self._check_shape(normalizer)
        paired_path = self.checkpoint and find_paired_statistics(self.checkpoint)
        own_normalizer = Normalizer.from_file(paired_path) if paired_path else Normalizer.from_env(self.env)
        is_own = own_normalizer is not None and own_normalizer.compute_hash() == normalizer.compute_hash()
        if is_own and not paired_path:  # the live model acts with these statistics
            return Normalization(normalizer)
        return self._verify(normalizer, is_paired=is_own or not normalizer.moments)

    def _search_run_directory(self, checkpoint: Path, is_normalized: bool) -> Normalization | None:
        if path := find_paired_statistics(checkpoint):
            return self._verify(self._check_shape(Normalizer.from_file(path)), is_paired=True)
        if path := find_zoo_statistics(checkpoint):
            normalizer = self._check_shape(Normalizer.from_file(path))
            return self._verify(
                normalizer,
                is_paired=checkpoint.stem == path.parent.name or not normalizer.moments,
                context=f" RL Zoo keeps one set of statistics, those of the final model, {path.parent.name}.zip.",
            )
        candidates = []
        for path in find_nearby_statistics(checkpoint):
            with suppress(InputError):  # the name was only a hint
                candidates.append(self._check_shape(Normalizer.from_file(path)))
        if verified := [candidate for candidate in candidates if is_verified(candidate, self.model)]:
            return Normalization(verified[0])
        consistent = {
            candidate.compute_hash(): candidate
            for candidate in candidates
            if not find_mismatch(candidate, self.model, checkpoint, is_paired=False)
        }
        if len(consistent) == 1:
            return Normalization(consistent.popitem()[1])
        candidates = [candidate for candidate in candidates if is_normalized or self._approximates_input(candidate)]
        if len(candidates) == 1:
            return self._verify(candidates[0], is_paired=False)
        if candidates:
            raise build_missing_statistics_error(
                self.name, f"none of the {len(candidates)} statistics files beside it is clearly from its run and step"
            )
        return None

    def _approximates_input(self, normalizer: Normalizer) -> bool:
        """Whether normalizing removes most of the difference between an off-policy model's two observations."""
        raw = self.model.last_raw_observation
        error = compute_input_error(normalizer, raw, self.model)
        baseline_error = compute_input_error(normalizer.to_identity(), raw, self.model)
        return error is not None and baseline_error is not None and error < baseline_error / 2

    def _verify(self, normalizer: Normalizer, *, is_paired: bool, context: str = "") -> Normalization:
        mismatch = find_mismatch(normalizer, self.model, self.checkpoint, is_paired=is_paired)
        if mismatch is None:
            return Normalization(normalizer)
        origin = f"in {normalizer.path}" if normalizer.path else "passed as vec_normalize"
        problem = f"The VecNormalize statistics {origin} are not those of {self.name}: {mismatch}.{context}"
        if self.check_statistics:
            raise InputError(
                f"{problem} Pass vec_normalize= the statistics saved with it (CheckpointCallback writes them with "
                "save_vecnormalize=True), or vec_normalize=False if its observations were not normalized. To evaluate "
                "these weights with these statistics deliberately, pass check_statistics=False (--no-check-statistics)."
            )
        return Normalization(normalizer, notes=(f"{problem} The result is for its weights with these statistics.",))

    def _check_shape(self, normalizer: Normalizer) -> Normalizer:
        if not normalizer.count_frames(self.observation_space):
            shapes = ", ".join(f"{key} {shape}".strip() for key, shape in normalizer.frame_shapes.items())
            raise InputError(
                f"The VecNormalize statistics have shape {shapes}, but the policy's observation space is "
                f"{self.observation_space}. Pass this model's own statistics. Outside VecNormalize, VecFrameStack is "
                "supported only if it stacks on the last axis."
            )
        return normalizer
