"""Kernels by content: compiled once on this machine, and linked once in this process."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import TypeAlias

import llvmlite
import numpy as np

from oarlock.backends import llvm
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.kernel import SYMBOL
from oarlock.ir import Array
from oarlock.runtime import disk_cache, limits

#: Hears (kernels compiled, kernels to compile).
Progress: TypeAlias = Callable[[int, int], None]

_linked: weakref.WeakValueDictionary[bytes, llvm.Library] = weakref.WeakValueDictionary()


def compile_kernels(texts: Iterable[str], isa: Isa, progress: Progress | None = None) -> dict[str, Array]:
    """The object code of each text: from the disk cache, or else compiled on all usable cores."""
    from concurrent.futures import ThreadPoolExecutor

    keys = {text: disk_cache.key(text, repr(isa), llvmlite.__version__) for text in set(texts)}
    found = {text: disk_cache.load(key) for text, key in keys.items()}
    objects = {text: code for text, code in found.items() if code is not None}
    missing = sorted(keys.keys() - objects.keys(), key=len, reverse=True)
    threads = ThreadPoolExecutor(limits.usable_cores())
    try:
        compiled = threads.map(lambda text: llvm.compile_object(text, isa), missing)
        for done, (text, code) in enumerate(zip(missing, compiled, strict=True), 1):
            objects[text] = np.frombuffer(code, np.uint8)
            disk_cache.store(keys[text], code)
            if progress:
                progress(done, len(missing))
    finally:
        threads.shutdown(cancel_futures=True)
    return objects


def link(code: bytes) -> llvm.Library:
    """The kernel in executable memory, where it stays for as long as anything holds the result."""
    library = _linked.get(code)
    if library is None:
        library = _linked[code] = llvm.Library(code, [SYMBOL])
    return library
