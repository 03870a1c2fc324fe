"""Kernels by content: linked once in this process."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from functools import cache

from oarlock.ir import Array
from oarlock.linker import Library, new_linker
from oarlock.program import SYMBOL

_linked: weakref.WeakValueDictionary[bytes, Library] = weakref.WeakValueDictionary()


def link(objects: Mapping[str, Array], routines: Mapping[str, Array]) -> dict[str, Library]:
    """The kernels in executable memory, where each stays for as long as anything holds it."""
    linker = cache(new_linker)

    def linked(array: Array, symbol: str, callees: Mapping[str, Library]) -> Library:
        if (library := _linked.get(code := array.tobytes())) is None:
            imports = {name: callee for name, callee in callees.items() if name.encode() in code}
            library = _linked[code] = Library(code, [symbol], imports, linker())
        return library

    callees = {symbol: linked(array, symbol, {}) for symbol, array in routines.items()}
    return {name: linked(array, SYMBOL, callees) for name, array in objects.items()}
