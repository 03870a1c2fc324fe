"""Interpreter settings that suit a compiler, for as long as one is running."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A thread in LLVM needs the GIL back some forty times a kernel, and by default waits 5 ms for it each time.
_SWITCH_SECONDS = 50e-6
# Nearly all that a compiler allocates stays alive, so frequent collections find nothing.
_ALLOCATIONS_PER_COLLECTION = 200_000

_in_haste = threading.Lock()
_usual: list[tuple[float, tuple[int, int, int]]] = []


@contextmanager
def haste() -> Iterator[None]:
    """Of threads that compile at once, the first changes the settings and puts them back."""
    if not _in_haste.acquire(blocking=False):
        yield
        return
    try:
        _usual.append((sys.getswitchinterval(), gc.get_threshold()))
        sys.setswitchinterval(_SWITCH_SECONDS)
        if gc.get_threshold()[0]:  # 0 turns the collector off
            gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        yield
    finally:
        _restore()


def _restore() -> None:
    while _usual:
        interval, thresholds = _usual.pop()
        sys.setswitchinterval(interval)
        gc.set_threshold(*thresholds)
    if _in_haste.locked():
        _in_haste.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore)
