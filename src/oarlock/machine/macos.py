"""What macOS says of the machine."""

from __future__ import annotations

import ctypes


def sysctl(name: str) -> int:
    """A number of 32 or 64 bits, or 0 if this release does not know the name."""
    value, size_bytes = ctypes.c_int64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size_bytes), None, ctypes.c_size_t(0)
    )
    return value.value


def caches() -> dict[int, int]:
    """The bytes at each level, for the fastest kind of core. Of the second level, a core's share."""
    if shared := sysctl("hw.perflevel0.l2cachesize"):
        second = shared // max(sysctl("hw.perflevel0.cpusperl2"), 1)
    else:
        second = sysctl("hw.l2cachesize")
    return {level: size for level, size in {2: second, 3: sysctl("hw.l3cachesize")}.items() if size}
