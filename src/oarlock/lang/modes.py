"""The floating-point mode of a CPU thread."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from oarlock.lang.calls import call
from oarlock.lang.emitter import target
from oarlock.lang.memory import stack_array
from oarlock.lang.types import i32, i64

_MXCSR_MASKED, _MXCSR_FTZ_DAZ = 0x1F80, 0x8040
_FPCR_FZ = 1 << 24


@contextmanager
def float_mode(flushes: bool = False) -> Iterator[None]:
    """The body rounds to nearest, traps nothing, and keeps denormals unless it `flushes`."""
    if target().arch == "x86":
        modes = stack_array(i32, 2, align=4)
        call("llvm.x86.sse.stmxcsr", None, modes)
        modes[1] = _MXCSR_MASKED | flushes * _MXCSR_FTZ_DAZ
        call("llvm.x86.sse.ldmxcsr", None, modes + 1)
        yield
        call("llvm.x86.sse.ldmxcsr", None, modes)
    else:
        mode = call("llvm.aarch64.get.fpcr", i64)
        call("llvm.aarch64.set.fpcr", None, flushes * _FPCR_FZ)
        yield
        call("llvm.aarch64.set.fpcr", None, mode)
