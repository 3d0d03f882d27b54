"""Checks of arguments that several packages share."""

import difflib
import os
from collections.abc import Collection
from numbers import Integral

from sb3_ope.common.errors import InputError


def suggest_name(name: object, known: Collection[str]) -> str:
    """A sentence that suggests the closest known name, or nothing."""
    return "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(str(name), list(known), 1))


def check_name(name: object, known: Collection[str], kind: str) -> None:
    if not isinstance(name, str) or name not in known:
        raise InputError(
            f"There is no {kind} called {name!r}.{suggest_name(name, known)} Choose from: {', '.join(known)}."
        )


def check_integer(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} is {value!r}. Pass a whole number, {minimum} or more.")
    return int(value)


def check_fits_in_memory(n_bytes: float, what: str) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**40
    if n_bytes > memory:
        raise InputError(
            f"{what} claims {n_bytes / 1e9:,.0f} GB of data, more than this machine's memory. "
            "If that size is real, read a share of it; if not, remove the damaged file."
        )
