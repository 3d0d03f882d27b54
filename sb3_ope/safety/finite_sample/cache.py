"""A cache for work that the candidates of one call would each repeat."""

from collections.abc import Callable, Hashable
from typing import Any


class LatestValueCache:
    """Each slot keeps only its latest value, so memory does not grow with the number of candidates."""

    def __init__(self) -> None:
        self._slots: dict[Hashable, tuple[Hashable, Any]] = {}

    def get_or_compute[Value](self, slot: Hashable, key: Hashable, compute: Callable[[], Value]) -> Value:
        if slot not in self._slots or self._slots[slot][0] != key:
            self._slots[slot] = key, compute()
        return self._slots[slot][1]
