"""Flush buffered steps when the process exits or is terminated.

``SubprocVecEnv`` and ``AsyncVectorEnv`` run envs in daemon processes, which their parent ends with SIGTERM.
"""

import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.util import Finalize
from types import FrameType

_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
# By process id, because a forked child inherits its parent's buffers and must not write them.
_flush_functions: dict[int, set[Callable[[], None]]] = {}


def register_flush(flush: Callable[[], None]) -> None:
    """Call ``flush`` at exit, and at a termination signal for which the program has no handler of its own."""
    if os.getpid() not in _flush_functions:
        _flush_functions[os.getpid()] = set()
        Finalize(None, _flush_all, exitpriority=0)  # unlike atexit, this runs in every kind of child process too
    _flush_functions[os.getpid()].add(flush)
    if threading.current_thread() is threading.main_thread():
        for signal_number in _TERMINATION_SIGNALS:
            if signal.getsignal(signal_number) is signal.SIG_DFL:
                signal.signal(signal_number, _flush_and_terminate)


def unregister_flush(flush: Callable[[], None]) -> None:
    registered = _flush_functions.get(os.getpid(), set())
    registered.discard(flush)
    if not registered and threading.current_thread() is threading.main_thread():
        for signal_number in _TERMINATION_SIGNALS:
            if signal.getsignal(signal_number) is _flush_and_terminate:
                signal.signal(signal_number, signal.SIG_DFL)


def _flush_all() -> None:
    for flush in list(_flush_functions.get(os.getpid(), ())):
        flush()


def _flush_and_terminate(signal_number: int, frame: FrameType | None) -> None:
    try:
        _flush_all()
    finally:
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)
