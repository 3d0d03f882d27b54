"""Read a pickle without running code from it.

No name in the file is ever imported or called. Each becomes a stub that holds the arguments and state of the call;
numeric arrays and Gymnasium spaces are then rebuilt from those stubs, by code that validates them.
"""

import os
import pickle
import pickletools
from collections import OrderedDict, deque
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError

_CONTAINERS = {"OrderedDict": OrderedDict, "deque": deque}


class ObjectStub:
    """Replaces a pickled object. Each subclass replaces the class or function that its ``origin`` names."""

    origin = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> "ObjectStub":
        stub = super().__new__(cls)
        stub.args = args
        return stub

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *_: Any) -> "ObjectStub":
        return self

    __call__ = __setitem__ = append = extend = _ignore


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "collections" and name in _CONTAINERS:
            return _CONTAINERS[name]
        return type("ObjectStub", (ObjectStub,), {"origin": f"{module}.{name}"})


def get_qualified_name(value: Any) -> str:
    """The full name of the class that a value is, or is an instance of."""
    if isinstance(value, ObjectStub) and value.origin.endswith("._make_skeleton_class"):
        return str(value.args[1])  # cloudpickle stores a class from a script by value
    if isinstance(value, ObjectStub) and value.origin.startswith("cloudpickle."):
        return "a function that was saved by value"
    cls = value if isinstance(value, type) else type(value)
    return cls.origin if issubclass(cls, ObjectStub) else f"{cls.__module__}.{cls.__qualname__}"


def unpickle_file(file: IO[bytes], label: str) -> Any:
    """The content of a seekable file, with :class:`ObjectStub` replacing everything except data and spaces."""
    try:
        _check_sizes(file)
        return _Rebuilder().rebuild(_StubUnpickler(file).load())
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{label} is damaged, cut short or not a pickle ({type(error).__name__}: {error!s:.100}). "
            "Save or copy it again."
        ) from error


def unpickle_path(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return unpickle_file(file, str(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from error


def _check_sizes(file: IO[bytes]) -> None:
    """Scan the opcodes first, because the unpickler allocates a declared size before it checks that size."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    for opcode, argument, _ in pickletools.genops(_BoundedReader(file, size)):  # type: ignore[arg-type]
        if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and int(argument or 0) > size:
            raise ValueError("it claims more bytes than the file has")
    file.seek(0)


class _BoundedReader:
    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size, self.readline = file, size, file.readline

    def read(self, count: int) -> bytes:
        return self._file.read(min(count, self._size))


class _Rebuilder:
    def __init__(self) -> None:
        self._rebuilt: dict[int, tuple[Any, Any]] = {}  # holds each source too, so that its id is never reused

    def rebuild(self, value: Any) -> Any:
        if not isinstance(value, ObjectStub | dict | list | tuple | deque):
            return value
        if id(value) not in self._rebuilt:
            self._rebuilt[id(value)] = (value, value)  # a cycle sees the stub
            self._rebuilt[id(value)] = (value, self._convert(value))
        return self._rebuilt[id(value)][1]

    def _convert(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.rebuild(item) for key, item in value.items()}
        if isinstance(value, list | tuple | deque):
            return type(value)(map(self.rebuild, value))
        value.args, value.state = self.rebuild(value.args), self.rebuild(value.state)
        package, name = value.origin.split(".")[0], value.origin.split(".")[-1]
        builder = _BUILDERS.get(("gymnasium" if package == "gym" else package, name))
        result = builder(value) if builder else value
        if isinstance(result, spaces.Space) and (generator := value.state.get("_np_random")) is not None:
            _restore_generator(result, generator)
        return result


def _restore_generator(space: spaces.Space, stub: ObjectStub) -> None:
    """A space's generator shows which seed its run had. NumPy 2 pickles the state in the bit generator."""
    is_numpy_2 = stub.state is None and stub.args and isinstance(stub.args[0], ObjectStub)
    state = stub.args[0].state[0] if is_numpy_2 else stub.state
    if isinstance(state, dict) and state.get("bit_generator") == "PCG64":
        space._np_random = np.random.default_rng(0)
        space._np_random.bit_generator.state = state


def _build_dtype(stub: ObjectStub) -> Any:
    dtype = np.dtype(str(stub.args[0]))
    return dtype.newbyteorder(stub.state[1]) if dtype.kind in "biuf" else stub


def _build_array(stub: ObjectStub, data: Any, dtype: Any, shape: Any, order: Any = "C", axes: Any = None) -> Any:
    if not isinstance(dtype, np.dtype):
        return stub
    flat = np.frombuffer(data, dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _build_reconstructed_array(stub: ObjectStub) -> Any:
    _, shape, dtype, fortran, data = stub.state
    return _build_array(stub, data, dtype, shape, "F" if fortran else "C")


def _build_scalar(stub: ObjectStub) -> Any:
    return np.frombuffer(stub.args[1], stub.args[0])[0] if isinstance(stub.args[0], np.dtype) else stub


def _build_box(stub: ObjectStub) -> spaces.Box:
    low, high = (np.asarray(stub.state[key]).astype(stub.state["dtype"]) for key in ("low", "high"))
    return spaces.Box(low, high, dtype=stub.state["dtype"])


def _build_dict_space(stub: ObjectStub) -> Any:
    subspaces = stub.state["spaces"]
    # Networks concatenate a Dict's features in its own order, which a plain dict would lose by sorting.
    return (
        spaces.Dict(list(subspaces.items())) if all(isinstance(p, spaces.Space) for p in subspaces.values()) else stub
    )


_BUILDERS: dict[tuple[str, str], Callable[[ObjectStub], Any]] = {
    ("numpy", "dtype"): _build_dtype,
    ("numpy", "_reconstruct"): _build_reconstructed_array,
    ("numpy", "_frombuffer"): lambda stub: _build_array(stub, *stub.args),
    ("numpy", "scalar"): _build_scalar,
    ("gymnasium", "Box"): _build_box,
    ("gymnasium", "Dict"): _build_dict_space,
    ("gymnasium", "Discrete"): lambda stub: spaces.Discrete(
        stub.state["n"], start=stub.state.get("start", 0), dtype=stub.state["dtype"]
    ),
    ("gymnasium", "MultiBinary"): lambda stub: spaces.MultiBinary(stub.state["n"]),
    ("gymnasium", "MultiDiscrete"): lambda stub: spaces.MultiDiscrete(
        stub.state["nvec"], stub.state["dtype"], start=stub.state.get("start")
    ),
}
