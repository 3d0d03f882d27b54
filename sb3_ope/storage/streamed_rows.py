"""Images that stay on disk, and are read when they are indexed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

MAX_BYTES_IN_MEMORY = 2**29


@dataclass(frozen=True, eq=False)
class StreamedRows:
    """A lazy array of observations. Indexing its first axis returns an ``ndarray``.

    :param readers: each reads one block of stored rows.
    :param locations: [n, 2], each row's block index and its index within that block.
    """

    readers: Sequence[Callable[[], np.ndarray]]
    locations: np.ndarray
    row_type: np.dtype

    def __post_init__(self) -> None:
        self.locations.flags.writeable = False

    @property
    def dtype(self) -> np.dtype:
        return self.row_type.base

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_type.shape)

    def __len__(self) -> int:
        return len(self.locations)

    def __getitem__(self, index: Any) -> np.ndarray:
        locations = self.locations[np.arange(len(self))[index]]
        blocks, offsets = locations.reshape(-1, 2).T
        rows = np.empty(len(blocks), self.row_type)
        for block in np.unique(blocks):
            rows[blocks == block] = self.readers[block]()[offsets[blocks == block]]
        return rows.reshape(*locations.shape[:-1], *self.row_type.shape)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def select_rows(self, index: np.ndarray | slice) -> Self:
        """The indexed rows, without reading them."""
        return replace(self, locations=self.locations[index])
