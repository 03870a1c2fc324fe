"""The machine's FMA peak, measured by a kernel that does nothing else."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from oarlock import lang
from oarlock.backends import llvm
from oarlock.backends.cpu.isa import Isa, host_isa

CHAINS = 12  # independent sums: two FMA units with a latency of up to five cycles need ten in flight


def fma_kernel(isa: Isa) -> llvm.Library:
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
    return llvm.Library(llvm.compile_object(module.text(), isa), ["fma"])


def peak_gflops(threads: int, rounds: int = 20_000_000, tries: int = 7) -> float:
    """The best fp32 rate of `threads` threads at once, over a few tries of some 30 ms each."""
    isa = host_isa()
    library = fma_kernel(isa)
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library["fma"])
    data = np.zeros((threads, CHAINS, isa.lanes()), np.float32)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(tries):
            start = time.perf_counter()
            list(pool.map(lambda own: kernel(own.ctypes.data, rounds), data))
            seconds.append(time.perf_counter() - start)
    return 2e-9 * data.size * rounds / min(seconds)
