"""Signals: numbers from the env's ``info`` that are stored for each step, like the reward."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sb3_ope.common.errors import InputError

DEFAULT_INFO_KEYWORDS = ("cost", "is_success")
SUCCESS_KEYWORD = "is_success"  # read at an episode's final step only, as SB3 does, so that its sum is 0 or 1


def check_info_keywords(info_keywords: Iterable[str] | str) -> tuple[str, ...]:
    if info_keywords is DEFAULT_INFO_KEYWORDS:
        return DEFAULT_INFO_KEYWORDS
    is_collection = isinstance(info_keywords, Iterable) and not isinstance(info_keywords, str)
    keywords: list[Any] = list(info_keywords) if is_collection else [info_keywords]
    if not all(isinstance(keyword, str) and keyword not in ("", "reward") for keyword in keywords):
        raise InputError(
            f"info_keywords is {info_keywords!r}. Pass keys of the env's info dict, such as ('cost', 'is_success'), "
            "or () for none. The name 'reward' is reserved."
        )
    return tuple(dict.fromkeys(keywords))


class SignalBuffer:
    """``values[name]`` is [capacity, env_count]. It exists once ``info`` has had the key; a step without it is 0."""

    def __init__(self, keywords: tuple[str, ...], shape: tuple[int, int]) -> None:
        self.values: dict[str, np.ndarray] = {}
        self.step_keywords = tuple(keyword for keyword in keywords if keyword != SUCCESS_KEYWORD)
        self.invalid_values: dict[str, str] = {}  # the first value of each signal that is not a finite number
        self._stores_success = SUCCESS_KEYWORD in keywords
        self._required_keywords = () if keywords is DEFAULT_INFO_KEYWORDS else keywords
        self._shape = shape

    def store_values(self, name: str, step: int, infos: Sequence[Mapping[str, Any]]) -> None:
        for env_index, info in enumerate(infos):
            self._store_value(name, step, env_index, info.get(name))

    def store_success(self, step: int, env_index: int, final_info: Mapping[str, Any]) -> None:
        if self._stores_success:
            self._store_value(SUCCESS_KEYWORD, step, env_index, final_info.get(SUCCESS_KEYWORD))

    def _store_value(self, name: str, step: int, env_index: int, value: Any) -> None:
        if value is None or name in self.invalid_values:
            return
        if name not in self.values:
            self.values[name] = np.zeros(self._shape)
        try:
            self.values[name][step, env_index] = value if isinstance(value, float) else np.asarray(value, float).item()
        except (TypeError, ValueError):
            self.invalid_values[name] = f"{value!r:.40}"

    def gather_signals(self, step_rows: np.ndarray) -> dict[str, np.ndarray]:
        """The valid signals at these rows of the flattened buffer."""
        signals = {name: values.ravel()[step_rows] for name, values in self.values.items()}
        for name, values in signals.items():
            if not (is_finite := np.isfinite(values)).all():
                self.invalid_values.setdefault(name, str(values[~is_finite][0]))
        return {name: values for name, values in signals.items() if name not in self.invalid_values}

    def clear_steps(self, step_count: int) -> None:
        for values in self.values.values():
            values[: step_count + 1] = 0  # an interrupted step can have written one more row

    def describe_invalid_signals(self) -> list[str]:
        return [
            f"The signal {name!r} is not stored, because info[{name!r}] was {value}. Give it one finite number."
            for name, value in self.invalid_values.items()
        ]

    def describe_missing_keywords(self) -> list[str]:
        """One note for each keyword that the user passed and that no ``info`` has had so far."""
        return [
            f"info_keywords contains {name!r}, but the env's info never had that key"
            f"{' at the end of an episode' * (name == SUCCESS_KEYWORD)}, so the dataset has no such signal."
            for name in self._required_keywords
            if name not in self.values
        ]
