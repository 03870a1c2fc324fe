"""Kernels by content: linked once in this process."""

from __future__ import annotations

import weakref
from collections.abc import Mapping

from oarlock.ir import Array
from oarlock.linker import Library, new_linker
from oarlock.program import SYMBOL

_linked: weakref.WeakValueDictionary[bytes, Library] = weakref.WeakValueDictionary()


def link(objects: Mapping[str, Array]) -> dict[str, Library]:
    """The kernels in executable memory, where each stays for as long as anything holds it."""
    linker, kernels = None, {}
    for name, array in objects.items():
        library = _linked.get(code := array.tobytes())
        if library is None:
            linker = linker or new_linker()
            library = _linked[code] = Library(code, [SYMBOL], linker=linker)
        kernels[name] = library
    return kernels
