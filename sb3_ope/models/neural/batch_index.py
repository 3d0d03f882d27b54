"""The layout of rows that each belong to one ensemble member."""

import numpy as np
import torch
from torch import Tensor

# Matrix kernels round a partial block differently. With whole blocks, a row's result is independent of the batch.
_BLOCK_ROWS = 32


class EnsembleBatchIndex:
    """Converts between [row_count, ...] and [member_count, padded_row_count, ...]. Padding repeats row 0.

    :param members: [row_count], the member of each row.
    """

    def __init__(self, members: np.ndarray, member_count: int, device: torch.device) -> None:
        counts = np.bincount(members, minlength=member_count)
        padded_count = -(-counts.max() // _BLOCK_ROWS) * _BLOCK_ROWS
        used_slots = np.flatnonzero(np.arange(padded_count) < counts[:, None])
        order = np.argsort(members, kind="stable")
        rows, slots = np.zeros(member_count * padded_count, np.int64), np.empty(len(members), np.int64)
        rows[used_slots], slots[order] = order, used_slots
        self.member_count = member_count
        self.rows, self.slots = torch.as_tensor(rows, device=device), torch.as_tensor(slots, device=device)

    def pack_rows(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.rows).unflatten(0, (self.member_count, -1))

    def unpack_rows(self, packed: Tensor) -> Tensor:
        return packed.flatten(0, 1).index_select(0, self.slots)
