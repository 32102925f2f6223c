"""Raises `Canceled` in the thread of a plain task that has not stopped by itself.

Such an exception can come between any two instructions, and so can leave a lock held that the
thread has just taken. Two things limit that harm. It is never raised within `logging` or an import,
whose locks every task needs, and a process in which it has been raised is replaced.
"""

import ctypes
import sys
import threading
import time
import traceback
from collections.abc import Callable

from .._errors import Canceled

_TAKERS_OF_LOCKS = ("importlib", "logging")
_RETRY_PAUSE = 0.005


class Interruptible:
    """The stretch of a thread's life in which it runs one task. It is interrupted once at most."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread_id: int | None = None

    def enter(self) -> None:
        self._thread_id = threading.get_ident()

    def leave(self) -> None:
        """Ends the stretch. An interrupt that is on its way is raised before this returns."""
        with self._lock:
            self._thread_id = None

    def stack(self) -> str:
        """Returns the innermost calls of the thread, or nothing if the stretch is over."""
        frame = sys._current_frames().get(self._thread_id or 0)
        return "".join(traceback.format_stack(frame, 8)).rstrip() if frame else ""

    def interrupt(self, is_wanted: Callable[[], bool]) -> bool:
        """Raises the exception in the thread as soon as that is safe, and returns whether it did."""
        while True:
            with self._lock:
                if self._thread_id is None or not is_wanted():
                    return False
                # This thread has the interpreter lock, so the other stays where it is seen.
                module = sys._current_frames()[self._thread_id].f_globals.get("__name__", "")
                if module.partition(".")[0] not in _TAKERS_OF_LOCKS:
                    thread, exception = ctypes.c_ulong(self._thread_id), ctypes.py_object(Canceled)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, exception)
                    return True
            time.sleep(_RETRY_PAUSE)
