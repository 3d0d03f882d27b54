"""A shard's header as strict JSON. Stored files depend on every key here."""

import json
import math
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ope.storage.shard import (
    BEHAVIOR_ARRAYS,
    CONTEXT_PREFIX,
    PROBABILITY_SOURCES,
    REQUIRED_ARRAYS,
    SIGNAL_PREFIX,
    ShardHeader,
)

_MAX_VALUES_PER_ROW = 2**25
# Format 1 has no flags. This note was its only record of `dropped_nonfinite_episodes`.
_FORMAT_1_DROPPED_EPISODES = (
    "Some episodes held NaN or infinity and were left out, which may bias estimates. Fix the env."
)


def encode_header(header: ShardHeader) -> str:
    return json.dumps(
        {
            "observation_space": encode_space(header.observation_space),
            "action_space": encode_space(header.action_space),
            "horizon": header.horizon,
            "spaces_inferred": header.spaces_inferred,
            "normalized": header.normalized,
            "notes": header.notes,
            "source": header.source,
            "arrays": {name: _encode_row_type(row_type) for name, row_type in header.row_types.items()},
            "writer": header.writer,
            "sequence": header.sequence,
            "withheld": header.withheld,
            "flags": header.flags,
            "incomplete_signals": header.incomplete_signals,
        },
        allow_nan=False,
    )


def decode_header(text: bytes, version: int) -> ShardHeader:
    """Unknown keys and arrays are ignored, so that later releases can add optional ones."""
    stored = json.loads(text)
    if version == 1:
        has_dropped = any(_FORMAT_1_DROPPED_EPISODES in note for note in stored["notes"])
        stored |= {"flags": ["dropped_nonfinite_episodes"] * has_dropped, "incomplete_signals": []}
    source, arrays = stored["source"], stored["arrays"]
    if source not in (None, *PROBABILITY_SOURCES) or stored["normalized"] not in (None, True, False):
        raise ValueError("its header holds an unknown value")
    if not arrays.keys() >= {*REQUIRED_ARRAYS, *["log_probs"] * bool(source)} and (arrays or version == 1):
        raise ValueError("its header lacks an array")
    return ShardHeader(
        _decode_space_cached(json.dumps(stored["observation_space"])),
        _decode_space_cached(json.dumps(stored["action_space"])),
        None if stored["horizon"] is None else int(stored["horizon"]),
        bool(stored["spaces_inferred"]),
        stored["normalized"],
        tuple(map(str, stored["notes"])),
        source,
        {name: _decode_row_type(arrays[name]) for name in arrays if _is_known_array(name)},
        str(stored["writer"]),
        int(stored["sequence"]),
        tuple(stored["withheld"]),
        tuple(map(str, stored["flags"])),
        tuple(map(str, stored["incomplete_signals"])),
    )


def _is_known_array(name: str) -> bool:
    return name in (*REQUIRED_ARRAYS, *BEHAVIOR_ARRAYS, "masks") or name.startswith((SIGNAL_PREFIX, CONTEXT_PREFIX))


def encode_space(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[key, encode_space(subspace)] for key, subspace in space.items()]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "dtype": dtype}
    assert isinstance(space, spaces.Box)
    low, high = _encode_bound(space.low), _encode_bound(space.high)
    return {"type": "Box", "shape": space.shape, "dtype": dtype, "low": low, "high": high}


@lru_cache(maxsize=8)
def _decode_space_cached(text: str) -> spaces.Space:
    """Thousands of shards share one space, and the bounds of an image space are as large as four images."""
    return decode_space(json.loads(text))


def decode_space(stored: dict[str, Any]) -> spaces.Space:
    match stored["type"]:
        case "Dict":
            return spaces.Dict([(key, decode_space(subspace)) for key, subspace in stored["spaces"]])
        case "MultiBinary":
            _decode_shape(np.ravel(stored["n"]).tolist())
            return spaces.MultiBinary(stored["n"])
        case "Discrete":
            return spaces.Discrete(stored["n"], dtype=_decode_dtype(stored["dtype"]))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(stored["nvec"], _decode_dtype(stored["dtype"]))
        case "Box":
            shape, dtype = _decode_shape(stored["shape"]), _decode_dtype(stored["dtype"])
            low, high = (_decode_bound(stored[side], shape, dtype) for side in ("low", "high"))
            return spaces.Box(low, high, shape, dtype)
    raise ValueError(f"it names the unknown space {stored['type']!r:.40}")


def _encode_bound(bound: np.ndarray) -> list[Any]:
    """Flat, or a single value if all are equal. JSON has no infinity, so that is a string."""
    flat = bound.ravel()
    values = (flat[:1] if (flat == flat[:1]).all() else flat).tolist()
    return [value if math.isfinite(value) else str(value) for value in values]


def _decode_bound(values: list[Any], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    flat = np.array([float(value) if isinstance(value, str) else value for value in values], dtype)
    return np.full(shape, flat[0]) if len(flat) == 1 else flat.reshape(shape)


def _encode_row_type(row_type: np.dtype) -> dict[str, Any]:
    if row_type.names:
        return {"fields": [[key, _encode_row_type(row_type[key])] for key in row_type.names]}
    return {"dtype": row_type.base.name, "shape": row_type.shape}


def _decode_row_type(stored: dict[str, Any]) -> np.dtype:
    if "fields" in stored:
        return np.dtype([(key, _decode_row_type(field)) for key, field in stored["fields"]])
    return np.dtype((_decode_dtype(stored["dtype"]), _decode_shape(stored["shape"])))


def _decode_dtype(name: str) -> Any:
    if np.dtype(name).kind not in "biuf":
        raise ValueError(f"it names the dtype {name!r:.40}, which is not numeric")
    return np.dtype(name).type


def _decode_shape(sizes: list[int]) -> tuple[int, ...]:
    shape = tuple(map(int, sizes))
    if not 0 < math.prod(shape) <= _MAX_VALUES_PER_ROW:
        raise ValueError(f"its row shape {shape!r:.60} is empty or exceeds {_MAX_VALUES_PER_ROW:,} values")
    return shape
