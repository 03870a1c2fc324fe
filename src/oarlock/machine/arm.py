"""Which of Arm's extensions this processor has, as its operating system tells.

LLVM's own answer will not do: on Linux it reads /proc/cpuinfo, which an emulator or a sandbox may not fill.
"""

from __future__ import annotations

import ctypes
import sys
from typing import NamedTuple

from oarlock.machine import macos


class Extension(NamedTuple):
    """How to ask each system for it."""

    linux: tuple[int, int]  # an entry of the auxiliary vector, and a bit of it
    macos: str  # for sysctl
    windows: int  # for IsProcessorFeaturePresent


_HWCAP, _HWCAP2 = 16, 26

#: By LLVM's names.
EXTENSIONS = {
    "lse": Extension((_HWCAP, 8), "hw.optional.armv8_1_atomics", 34),
    "dotprod": Extension((_HWCAP, 20), "hw.optional.arm.FEAT_DotProd", 43),
    "bf16": Extension((_HWCAP2, 14), "hw.optional.arm.FEAT_BF16", 68),
}


def present() -> dict[str, bool]:
    return {name: _has(extension) for name, extension in EXTENSIONS.items()}


def _has(extension: Extension) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.WinDLL("kernel32").IsProcessorFeaturePresent(extension.windows))
    if sys.platform == "darwin":
        return bool(macos.sysctl(extension.macos))
    entry, bit = extension.linux
    return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry)) >> bit & 1)
