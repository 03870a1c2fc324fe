"""Where temporaries lie in one block of memory: two share a place only if their lives do not overlap.

Which buffer lies above which is decided once, for a typical shape. Each offset is then "the highest end of
the buffers below me", a formula that is right for every shape and takes no search.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from oarlock.backends.program import Buffer
from oarlock.ir.sizes import Size, Symbol, substitute, symbols_of
from oarlock.runtime.memory import ALIGNMENT_BYTES
from oarlock.runtime.size_code import SizeCode

_TYPICAL_LENGTH = 256


def lay_out(lives: Mapping[Buffer, tuple[int, int]], code: SizeCode) -> tuple[dict[Buffer, str], str]:
    """Each buffer's offset and the arena's size, given the first and the last step that use each."""
    offsets: dict[Buffer, str] = {}
    ends: dict[Buffer, str] = {}
    for buffer, supports in _stack(lives).items():
        offsets[buffer] = _highest([ends[support] for support in supports], code)
        size = code.let(f"{code[buffer.size_bytes]} + {ALIGNMENT_BYTES - 1} & {-ALIGNMENT_BYTES}")
        ends[buffer] = code.let(f"{offsets[buffer]} + max({size}, 0)")
    return offsets, _highest(list(ends.values()), code)


def _highest(ends: list[str], code: SizeCode) -> str:
    ends = sorted(set(ends)) or ["0"]
    return code.let(f"max({', '.join(ends)})") if len(ends) > 1 else ends[0]


def _stack(lives: Mapping[Buffer, tuple[int, int]]) -> dict[Buffer, list[Buffer]]:
    """The buffers from the bottom up, each with those that live at the same time and lie right below it."""
    buffers = list(lives)
    first, last = np.array([*lives.values()], int).reshape(-1, 2).T
    sizes = _typical_sizes([buffer.size_bytes for buffer in buffers])
    offsets = np.full(len(buffers), np.inf)
    for i in np.argsort(-sizes, kind="stable"):  # the largest first, each into the lowest gap that fits it
        others = np.flatnonzero((first <= last[i]) & (last >= first[i]) & (offsets < np.inf))
        offset = 0.0
        for start, size in sorted(zip(offsets[others].tolist(), sizes[others].tolist(), strict=True)):
            if start - offset >= sizes[i]:
                break
            offset = max(offset, start + size)
        offsets[i] = offset

    topmost = np.full(last.max(initial=0) + 1, -1)  # at each step
    stack = {}
    for i in np.argsort(offsets, kind="stable"):
        life = slice(first[i], last[i] + 1)
        stack[buffers[i]] = [buffers[below] for below in set(topmost[life].tolist()) if below >= 0]
        topmost[life] = i
    return stack


def _typical_sizes(sizes: list[Size]) -> np.ndarray:
    typical: dict[Symbol, Size] = dict.fromkeys(symbols_of(sizes), _TYPICAL_LENGTH)
    values = {size: substitute(size, typical) for size in set(sizes)}
    return np.array([values[size] for size in sizes], float).clip(1)
