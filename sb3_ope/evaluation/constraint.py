"""A limit on the mean of a signal, such as a cost or a success rate."""

import math
import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Self

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.data.dataset import Dataset

SUCCESS_SIGNAL = "is_success"
MAXIMIZED_SIGNALS = ("reward", SUCCESS_SIGNAL)  # for any other, it is unknown whether higher is better

_SYNTAX = re.compile(
    r"\s*(?P<signal>[^<>=]+?)\s*(?P<relation>[<>])=?(?P<limit>[^\[]+)(\[(?P<low>.*),(?P<high>.*)\])?\s*"
)


@dataclass(frozen=True)
class Constraint:
    """The mean over episodes of a signal's sum must be at least ``minimum`` and at most ``maximum``.

    :param value_range: the lowest and highest sum that one episode can have, which a guarantee needs.
        For ``is_success`` it is (0, 1) by default.
    """

    signal: str
    _: KW_ONLY
    minimum: float | None = None
    maximum: float | None = None
    value_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.minimum, self.maximum) if limit is not None]
        if not limits or not all(isinstance(limit, Real) and math.isfinite(limit) for limit in limits):
            raise InputError(
                f"The constraint on {self.signal!r} has minimum={self.minimum!r} and maximum={self.maximum!r}. "
                "Pass a finite number for at least one of them."
            )
        if limits != sorted(limits):
            raise InputError(f"minimum={self.minimum} is above maximum={self.maximum} for {self.signal!r}. Swap them.")
        value_range = self.get_value_range()
        if np.shape(value_range) != (2,) or not value_range[0] <= limits[0] <= limits[-1] <= value_range[1]:
            raise InputError(
                f"The constraint {self.describe()} lies outside value_range={value_range}. Pass (lowest, highest), "
                "the sums of the signal that one episode can have, in the same units as the limit."
            )

    @classmethod
    def parse(cls, text: str) -> Self:
        """From ``SIGNAL<=LIMIT`` or ``SIGNAL>=LIMIT``, optionally followed by the value range ``[LOW,HIGH]``."""
        try:
            if (match := _SYNTAX.fullmatch(text)) is None:
                raise ValueError(text)
            limit = float(match["limit"])
            value_range = None if match["low"] is None else (float(match["low"]), float(match["high"]))
        except ValueError as error:
            raise InputError(
                f"--constraint {text!r} cannot be parsed. Write it in quotes, such as 'is_success>=0.9', or with the "
                "range of one episode's sum, such as 'cost<=0.2[0,1]'."
            ) from error
        minimum, maximum = (limit, None) if match["relation"] == ">" else (None, limit)
        return cls(match["signal"], minimum=minimum, maximum=maximum, value_range=value_range)

    def get_value_range(self) -> tuple[float, float]:
        if self.value_range is not None:
            return self.value_range
        return (0.0, 1.0) if self.signal == SUCCESS_SIGNAL else (-math.inf, math.inf)

    def compute_margin(self, value: float) -> float:
        """How far ``value`` is inside the nearest limit; negative if it is outside."""
        above_minimum = math.inf if self.minimum is None else value - self.minimum
        return min(above_minimum, math.inf if self.maximum is None else self.maximum - value)

    def describe(self) -> str:
        if self.maximum is None:
            return f"{self.signal} >= {self.minimum:g}"
        return f"{'' if self.minimum is None else f'{self.minimum:g} <= '}{self.signal} <= {self.maximum:g}"


def check_constraints(
    constraints: Constraint | Iterable[Constraint] | None, data: Dataset | None = None
) -> tuple[Constraint, ...]:
    """The constraints as a tuple. With ``data``, each signal must be present in it."""
    if constraints is None:
        return ()
    items = tuple(constraints) if isinstance(constraints, Iterable) else (constraints,)
    for constraint in items:
        if not isinstance(constraint, Constraint):
            raise InputError(
                f"constraints is {constraints!r:.80}. Pass a list such as [Constraint('cost', maximum=0.2)]."
            )
        if data is not None:
            data.get_signal(constraint.signal)
    return items
