"""The options of ``load`` that only a table takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta, tzinfo
from typing import Any, Literal, get_args

from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.common.validation import check_integer, check_name

DefaultEnding = Literal["terminated", "unfinished"]
AutoresetMode = Literal["next_step", "same_step", "disabled"]


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Each field is documented in :func:`~sb3_ope.readers.load.load`."""

    observation_space: spaces.Space | None = None
    action_space: spaces.Space | None = None
    ending: DefaultEnding | None = None
    autoreset: AutoresetMode | None = None
    episode_length: int | None = None
    episode_period: str | timedelta | None = None
    timezone: str | tzinfo | None = None
    max_gap: str | timedelta | None = None
    real_resets: bool = False
    action_names: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None
    observation_categories: Mapping[str, Sequence[Any]] | None = None
    acting_policy: Any = None

    def __post_init__(self) -> None:
        if self.ending is not None:
            check_name(self.ending, get_args(DefaultEnding), "ending")
        if self.autoreset is not None:
            check_name(self.autoreset, get_args(AutoresetMode), "autoreset mode")
        if self.episode_length is not None:
            check_integer("episode_length", self.episode_length, 1)
            if self.episode_period is not None:
                raise InputError("episode_length and episode_period both define the episodes. Pass only one of them.")
        if self.is_windowed and self.ending is not None:
            raise InputError(
                f"ending={self.ending!r} does not apply with episode_length or episode_period, where a full window "
                "is truncated and a partial one is unfinished. Omit ending."
            )
        if not isinstance(self.observation_categories, Mapping | None):
            raise InputError(
                f"observation_categories is {self.observation_categories!r:.60}. Pass the names by column, such as "
                "{'obs_mode': ['eco', 'comfort']}."
            )

    @property
    def is_windowed(self) -> bool:
        """Whether episodes are fixed windows of a stream."""
        return self.episode_length is not None or self.episode_period is not None
