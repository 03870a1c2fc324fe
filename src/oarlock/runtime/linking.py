"""Kernels by content: compiled once on this machine, and linked once in this process."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from oarlock.backends import llvm
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.kernel import SYMBOL
from oarlock.ir import Array
from oarlock.runtime import disk_cache, limits

#: Hears (kernels compiled, kernels to compile).
Progress: TypeAlias = Callable[[int, int], None]

_MOST_THREADS = 8  # each takes memory, and by then the longest kernel sets the pace

_linked: weakref.WeakValueDictionary[bytes, llvm.Library] = weakref.WeakValueDictionary()


def compile_kernels(texts: Iterable[str], isa: Isa, progress: Progress | None = None) -> dict[str, Array]:
    """The object code of each text: from the disk cache, or else compiled on all usable cores."""
    keys = {text: disk_cache.key(text, repr(isa), llvm.VERSION) for text in set(texts)}
    objects = {text: code for text, key in keys.items() if (code := disk_cache.load(key)) is not None}
    missing, cached = sorted(keys.keys() - objects.keys(), key=len, reverse=True), len(objects)

    def compile_one(text: str) -> None:
        objects[text] = np.frombuffer(llvm.compile_object(text, isa), np.uint8)
        disk_cache.store(keys[text], objects[text])

    def report() -> None:
        if progress and missing:
            progress(len(objects) - cached, len(missing))

    _share_out(compile_one, missing, report)
    return objects


def _share_out(work: Callable[[str], None], items: list[str], report: Callable[[], None]) -> None:
    """Does the work on this thread and some helpers, and reports on this one.

    `concurrent.futures` will not do: it refuses work once the main thread has ended.
    """
    pending, failed = deque(items), []

    def taken() -> Iterator[str]:
        with suppress(IndexError):
            while True:
                yield pending.popleft()

    def assist() -> None:
        for item in taken():
            try:
                work(item)
            except Exception:
                failed.append(item)

    helpers = []
    try:
        with suppress(RuntimeError):  # the system has no more threads to give
            for _ in range(min(limits.usable_cores(), _MOST_THREADS, len(items)) - 1):
                (helper := threading.Thread(target=assist)).start()
                helpers.append(helper)
        for item in taken():
            work(item)
            report()
    finally:
        pending.clear()
        for helper in helpers:
            helper.join()
    for item in failed:  # again here, where the error can be raised
        work(item)
    report()


def link(code: bytes) -> llvm.Library:
    """The kernel in executable memory, where it stays for as long as anything holds the result."""
    library = _linked.get(code)
    if library is None:
        library = _linked[code] = llvm.Library(code, [SYMBOL])
    return library
