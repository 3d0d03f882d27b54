"""Where a dataset came from, and what that implies for the estimators."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from sb3_ope.common.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Each boolean flag weakens what may be concluded, so a pooled dataset has the flags of all its sources.

    :param path: the file or directory that ``load`` read.
    :param normalized: whether the behavior policy saw observations through ``VecNormalize``; None if unknown.
    :param dropped_nonfinite_episodes: the recorder discarded episodes that held NaN or infinity.
    :param assumed_terminations: the source has no ending flags, and episodes shorter than the horizon were taken as
        terminated although they may be incomplete.
    :param continuous_stream: the episodes are slices of one stream, so each starts where the behavior policy left the
        system and not at a reset.
    :param declared_policy: the user declared which policy acted; no recorder observed the segments' fingerprints.
    :param unverified_rewards: the rewards are a replay buffer's, so they may differ from those that ``Monitor`` saw.
    :param incomplete_signals: signals that pooling dropped, because only some sources had them.
    """

    path: Path | None = None
    normalized: bool | None = None
    dropped_nonfinite_episodes: bool = False
    assumed_terminations: bool = False
    continuous_stream: bool = False
    declared_policy: bool = False
    unverified_rewards: bool = False
    incomplete_signals: tuple[str, ...] = ()

    def get_flags(self) -> tuple[str, ...]:
        """The names of the flags that are set. Stored datasets depend on these names."""
        return tuple(flag.name for flag in fields(self) if flag.type is bool and getattr(self, flag.name))

    @classmethod
    def from_flags(cls, flags: Collection[str], **values: Any) -> Self:
        if unknown := set(flags) - {flag.name for flag in fields(cls) if flag.type is bool}:
            raise InputError(f"The dataset has the flags {sorted(unknown)} of a later release. Upgrade sb3-ope.")
        values.update(dict.fromkeys(flags, True))
        return cls(**values)
