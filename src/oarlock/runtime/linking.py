"""Kernels by content: linked once in this process."""

from __future__ import annotations

import weakref
from collections.abc import Mapping

from oarlock.backends import llvm
from oarlock.backends.loopnest.kernel import SYMBOL
from oarlock.ir import Array

_linked: weakref.WeakValueDictionary[bytes, llvm.Library] = weakref.WeakValueDictionary()


def link(objects: Mapping[str, Array]) -> dict[str, llvm.Library]:
    """The kernels in executable memory, where each stays for as long as anything holds it."""
    linker, kernels = None, {}
    for name, array in objects.items():
        library = _linked.get(code := array.tobytes())
        if library is None:
            linker = linker or llvm.new_linker()
            library = _linked[code] = llvm.Library(code, [SYMBOL], linker=linker)
        kernels[name] = library
    return kernels
