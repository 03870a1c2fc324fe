"""One processor core: its vectors, pipes and caches. This is all of the machine that steers generated code.

The number of cores is no part of it, so a model gives the same bits on any number of them.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from oarlock.machine import macos

if sys.platform == "win32":
    from oarlock.machine import windows

CACHE_LINE_BYTES = 64

#: Always the first processor, so that a machine with cores of two kinds is described alike in every process.
FIRST_CPU = Path("/sys/devices/system/cpu/cpu0")

# Virtual machines make sizes up, and the largest caches serve so many cores that no kernel can fill them.
_CREDIBLE_BYTES = {2: (256 << 10, 2 << 20), 3: (8 << 20, 32 << 20)}


@dataclass(frozen=True, kw_only=True)
class Core:
    """The defaults are those of a recent server's core."""

    vector_bytes: int = 64
    registers: int = 32

    fma_pipes: int = 2
    load_pipes: int = 2
    has_spare_adders: bool = False  # an adder beside each FMA pipe, and the registers to feed them

    l2_bytes: int = 1 << 20  # its own share
    l3_bytes: int = 32 << 20  # shared with the other cores
    l2_bytes_per_cycle: int = 32
    l3_bytes_per_cycle: int = 12
    memory_bytes_per_cycle: int = 7

    def lanes(self, dtype: DTypeLike = np.float32) -> int:
        """How many elements of `dtype` fill a vector register."""
        return self.vector_bytes // np.dtype(dtype).itemsize

    def with_detected_caches(self) -> Self:
        """With this machine's cache sizes, as far as the system tells them."""
        found = {2: self.l2_bytes, 3: self.l3_bytes}
        for level, size_bytes in _caches().items():
            if level in found:
                least, most = _CREDIBLE_BYTES[level]
                found[level] = min(max(size_bytes, least), most)
        return replace(self, l2_bytes=found[2], l3_bytes=found[3])


def _caches() -> dict[int, int]:
    """The bytes at each level. Of the second, a core's share."""
    if sys.platform == "win32":
        return windows.caches()
    if sys.platform == "darwin":
        return macos.caches()
    found = {}
    for cache in FIRST_CPU.glob("cache/index*"):
        with suppress(OSError, ValueError, ZeroDivisionError):
            if (level := int((cache / "level").read_text())) in _CREDIBLE_BYTES:
                size_bytes = int((cache / "size").read_text().strip().removesuffix("K")) << 10
                found[level] = size_bytes // (_sharers(cache) if level == 2 else 1)
    return found


def _sharers(cache: Path) -> int:
    """How many cores use a cache. The hardware threads of a core count as one."""
    threads, siblings = (
        int(mask.read_text().replace(",", ""), 16).bit_count()
        for mask in (cache / "shared_cpu_map", FIRST_CPU / "topology/thread_siblings")
    )
    return threads // siblings
