"""Read a state dict in the file format of PyTorch before 1.6, which some published RL Zoo agents have.

``torch.load`` reads that format only with ``weights_only=False``, which runs code from the file. The layout, from
``torch.serialization._legacy_save``: five pickles (a magic number, a protocol version, system information, the state
dict, the storage keys), then for each key an int64 element count and the little-endian elements.
"""

import io
import math
import pickle
from collections import OrderedDict
from typing import Any

import numpy as np

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {"HalfStorage": "<f2", "FloatStorage": "<f4", "DoubleStorage": "<f8", "LongStorage": "<i8"}


def is_legacy_format(content: bytes) -> bool:
    return content.startswith(pickle.dumps(_MAGIC_NUMBER, protocol=2))


class _StateDictUnpickler(pickle._Unpickler):  # the C version allocates a memo as large as the file claims
    """Turns each tensor into the arguments of ``_rebuild_tensor_v2``, and each storage into its dtype and key."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: (*storage, offset, shape, strides)
        if module == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        raise ValueError(f"its weights name {module}.{name}, which is not part of a state dict")

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        return pid[1], pid[2]


def read_legacy_weights(content: bytes) -> dict[str, np.ndarray]:
    file = io.BytesIO(content)
    *_, tensors, storage_keys = [_StateDictUnpickler(file).load() for _ in range(5)]
    dtypes = {key: np.dtype(dtype) for dtype, key, *_ in tensors.values() if dtype in _STORAGE_DTYPES.values()}
    storages = {}
    for key in storage_keys:
        element_count = int.from_bytes(file.read(8), "little")
        storages[key] = np.frombuffer(content, dtypes[key], element_count, file.tell())
        file.seek(storages[key].nbytes, io.SEEK_CUR)
    weights = {}
    for name, (_, key, offset, shape, strides) in tensors.items():
        storage = storages[key]
        if math.prod(shape) > storage.size:
            raise ValueError(f"its weight {name} claims more elements than it holds")
        byte_strides = [stride * storage.itemsize for stride in strides]
        weights[name] = np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, byte_strides)
    return weights
