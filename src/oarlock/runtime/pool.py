"""The process's one pool of worker threads.

Workers are native threads that the interpreter never hears of, so nothing waits for them at exit. They are
started and put to sleep through CPython's own portable thread layer.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from dataclasses import replace
from typing import Any

from llvmlite.binding import get_host_cpu_features

from oarlock.backends import llvm
from oarlock.backends.cpu.isa import host_isas
from oarlock.driver import disk_cache
from oarlock.importing import importing
from oarlock.machine import limits
from oarlock.program.records import LINE, MOST_THREADS, Pool, Worker
from oarlock.runtime.memory import Block
from oarlock.runtime.once import once

# How long a thread spins before it sleeps: longer than the gap between two calls from a Python loop.
PATIENCE_SECONDS = 300e-6

_IMPORTS = ("PyThread_acquire_lock", "PyThread_acquire_lock_timed", "PyThread_release_lock")
_WORD = ctypes.c_int64


def _python_function(name: str, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *parameters)((name, ctypes.pythonapi))


def _held_lock() -> int:
    lock: int = _python_function("PyThread_allocate_lock")()
    _python_function("PyThread_acquire_lock", _WORD, ctypes.c_int)(lock, 1)
    return lock


def _scheduler_library() -> llvm.Library:
    isa = host_isas()[-1]
    if isa.arch == "x86" and get_host_cpu_features().get("prfchw"):
        isa = replace(isa, features=f"{isa.features},+prfchw")

    def compiled() -> bytes:
        with importing:
            from oarlock.backends.cpu.evaluator.scheduler import write_scheduler

        return llvm.compile_object(write_scheduler(isa), isa)

    code = disk_cache.cached(
        disk_cache.key("scheduler", disk_cache.source_fingerprint(), repr(isa)), compiled
    )
    imports = {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in _IMPORTS}
    return llvm.Library(code, ["run", "serve", "ticks"], imports)


class WorkerPool:
    """Grows on demand, up to one thread fewer than the cores: every caller works too."""

    def __init__(self) -> None:
        self._library = _scheduler_library()
        self._block = Block(8 * Pool.WORDS)
        self._words = self._block.array((Pool.WORDS,), "int64")
        self.address = self._block.address
        self.run = ctypes.CFUNCTYPE(_WORD, _WORD)(self._library["run"])
        self.ticks = ctypes.PYFUNCTYPE(_WORD)(self._library["ticks"])
        self._epoch = self.ticks(), time.perf_counter()
        self._reset()
        _python_function("Py_IncRef", ctypes.py_object)(self)  # workers outlive the interpreter
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """A child of fork has none of its parent's threads."""
        self._words[self._words.nonzero()] = 0
        self._words[Pool.NAP_LOCK] = _held_lock()
        self._lock = threading.Lock()
        self.demand = 0  # the most workers that have been asked for at once

    def seconds_per_tick(self) -> float:
        time.sleep(max(0, self._epoch[1] + 1e-3 - time.perf_counter()))
        return (time.perf_counter() - self._epoch[1]) / int(self.ticks() - self._epoch[0])

    def hire(self, workers: int) -> None:
        """Starts threads until there are this many. If the system refuses one, runs go on without it."""
        with self._lock:
            self._words[Pool.PATIENCE_TICKS] = PATIENCE_SECONDS / self.seconds_per_tick()
            start_thread = _python_function("PyThread_start_new_thread", _WORD, _WORD)
            affordable = min(workers, limits.usable_cores() - 1, MOST_THREADS)
            for index in range(self._words[Pool.WORKER_COUNT], affordable):
                at = Pool.WORKERS + index * LINE
                self._words[at : at + Worker.STATE] = self.address, index, _held_lock()
                if start_thread(self._library["serve"], self.address + 8 * at) == -1:
                    break
                self._words[Pool.WORKER_COUNT] = index + 1
            self.demand = max(self.demand, workers)


_pools: list[WorkerPool] = []


def worker_pool() -> WorkerPool:
    def make() -> WorkerPool:
        if not _pools:
            _pools.append(WorkerPool())
        return _pools[0]

    return once(WorkerPool, make)
