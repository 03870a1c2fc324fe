"""Kernels' text to object code, each compiled once on this machine."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Self, TypeAlias

import numpy as np

from oarlock.backends import llvm
from oarlock.backends.cpu.isa import Isa
from oarlock.driver import disk_cache
from oarlock.ir import Array
from oarlock.machine import limits

#: Hears (kernels compiled, kernels to compile).
Progress: TypeAlias = Callable[[int, int], None]

_MOST_THREADS = 8  # each takes memory, and by then the longest kernel sets the pace


class Assembler:
    """Turns kernels' text into object code on the other cores, while this thread writes more of them.

    `concurrent.futures` will not do: it refuses work once the main thread has ended.
    """

    def __init__(self, isa: Isa) -> None:
        self._isa = isa
        self._keys: dict[str, str] = {}  # of each text in the disk cache
        self._objects: dict[str, Array] = {}
        self._missed = 0
        self._queue: SimpleQueue[str | None] = SimpleQueue()
        self._helpers: list[threading.Thread] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        while self._next():
            pass
        self._dismiss_helpers()

    def submit(self, text: str) -> None:
        if text in self._keys:
            return
        self._keys[text] = disk_cache.key(text, repr(self._isa), llvm.VERSION)
        if (code := disk_cache.load(self._keys[text])) is not None:
            self._objects[text] = code
            return
        self._missed += 1
        self._queue.put(text)
        if len(self._helpers) + 1 < min(limits.usable_cores(), _MOST_THREADS):
            with suppress(RuntimeError):  # the system has no more threads to give
                (helper := threading.Thread(target=self._assist, daemon=True)).start()
                self._helpers.append(helper)

    def finish(self, progress: Progress | None = None) -> dict[str, Array]:
        """Joins in the work, and returns the object code of each text in the order of submission."""

        def report() -> None:
            if progress and self._missed:
                progress(self._missed - len(self._keys) + len(self._objects), self._missed)

        while text := self._next():
            self._compile(text)
            report()
        self._dismiss_helpers()
        for text in self._keys.keys() - self._objects.keys():  # what failed there can raise its error here
            self._compile(text)
        report()
        return {text: self._objects[text] for text in self._keys}

    def _next(self) -> str | None:
        try:
            return self._queue.get_nowait()
        except Empty:
            return None

    def _assist(self) -> None:
        while text := self._queue.get():
            with suppress(Exception):
                self._compile(text)

    def _compile(self, text: str) -> None:
        self._objects[text] = np.frombuffer(llvm.compile_object(text, self._isa), np.uint8)
        disk_cache.store(self._keys[text], self._objects[text])

    def _dismiss_helpers(self) -> None:
        for _ in self._helpers:
            self._queue.put(None)
        while self._helpers:
            self._helpers.pop().join()
