"""Paths that users name, and atomic writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sb3_ope.common.errors import InputError


def resolve_existing_path(path: str | os.PathLike[str], suffix: str) -> Path:
    """``path``, or ``path`` with the suffix that SB3 adds when it saves."""
    path = Path(path).expanduser()
    completed = Path(f"{path}{suffix}")
    if not path.is_file() and completed.is_file():
        return completed
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    return path


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces ``path`` on success. A failure leaves an earlier file intact."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
