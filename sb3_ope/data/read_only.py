"""Arrays that no reference can modify, so that results cached on a Dataset stay valid."""

from mmap import mmap

import numpy as np


def mark_read_only(array: np.ndarray) -> np.ndarray:
    """Make an array that the caller owns read-only in place, so that ``Dataset`` need not copy it."""
    view = array
    while isinstance(view, np.ndarray):
        view.flags.writeable = False
        view = view.base  # type: ignore[assignment]
    return array.view()  # unlike the owner of the memory, a view cannot be made writeable again


def copy_if_writeable(array: np.ndarray, source: object) -> np.ndarray:
    """``array``, converted from ``source``, made read-only. It is copied if a write to ``source`` could change it."""
    view: object = array
    while isinstance(view, np.ndarray) and not view.flags.writeable:
        view = view.base
    is_read_only = view is None or isinstance(view, bytes | mmap)  # pickle and joblib restore arrays on those
    is_safe = is_read_only or (isinstance(source, np.ndarray) and not np.may_share_memory(array, source))
    return mark_read_only(array if is_safe else array.copy())
