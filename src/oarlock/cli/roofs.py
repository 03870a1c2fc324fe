"""The two roofs over every kernel, as measured on this machine: arithmetic and memory bandwidth."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from oarlock import lang
from oarlock.backends import llvm
from oarlock.backends.cpu.isa import Isa, host_isa
from oarlock.linker import Library

CHAINS = 12  # independent sums: two FMA units with a latency of up to five cycles need ten in flight


def _fma_kernel(isa: Isa) -> Library:
    """fma(data, rounds): multiply-add on CHAINS vectors of `data`, `rounds` times, all in registers."""
    module, lanes = lang.Module(isa), isa.lanes()
    with module.function("fma", [lang.Pointer(lang.f32), lang.i64]) as (data, rounds):
        half = lang.const(0.5, lang.f32, lanes)
        sums = [lang.register(data.load(i * lanes, lanes)) for i in range(CHAINS)]
        with lang.loop(rounds):
            for total in sums:
                total.set(lang.fma(total.get(), half, half))
        for i, total in enumerate(sums):
            data.store(i * lanes, total.get())
    return Library(llvm.compile_object(module.text(), isa), ["fma"])


def _best_seconds(work: Callable[[int], object], threads: int, tries: int = 7) -> float:
    """The least time that `threads` threads take to do `work` on their own number, all at once."""
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(tries):
            start = time.perf_counter()
            list(pool.map(work, range(threads)))
            seconds.append(time.perf_counter() - start)
    return min(seconds)


def peak_gflops(threads: int, rounds: int = 20_000_000) -> float:
    """The fp32 rate of a kernel that does nothing but multiply-add."""
    isa = host_isa()
    library = _fma_kernel(isa)
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library["fma"])
    data = np.zeros((threads, CHAINS, isa.lanes()), np.float32)
    return 2e-9 * data.size * rounds / _best_seconds(lambda i: kernel(data[i].ctypes.data, rounds), threads)


def copy_gbps(threads: int, size_bytes: int = 1 << 27) -> float:
    """The bytes read and written a second, in GB, by a copy that is too large for the caches."""
    source, target = np.ones((2, threads, size_bytes // threads), np.uint8)
    return 2e-9 * source.size / _best_seconds(lambda i: np.copyto(target[i], source[i]), threads)
