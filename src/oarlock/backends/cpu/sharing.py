"""Shares out a dense kernel's work as tasks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from oarlock import lang
from oarlock.backends.loopnest.kernel import Kernel
from oarlock.ir import I64, Size, sizes
from oarlock.lang import Index, Ptr, register, while_loop
from oarlock.program import Buffer

_TASK_CYCLES = 8192  # less work than this is not worth handing to another core


class Tasks:
    """Units of work in rows of `length`, grouped into tasks of about `_TASK_CYCLES`."""

    def __init__(self, rows: Size, length: Size, unit_cycles: Size) -> None:
        self.length = length
        self.units = rows * length
        self.grain = sizes.ceil_div(_TASK_CYCLES, sizes.maximum(unit_cycles, 1))
        self.count = sizes.minimum(self.units, sizes.maximum(self.units // self.grain, 1))

    @contextmanager
    def runs(self, k: Kernel) -> Iterator[tuple[Index, Index, Index]]:
        """A loop over the kernel's share as (row, begin, end): neighbouring units stay together."""
        grain, length = k.size(self.grain), k.size(self.length)
        last = lang.where(k.end == k.size(self.count), k.size(self.units), k.end * grain)
        unit = register(k.begin * grain)
        with while_loop(lambda: unit.get() < last):
            row, begin = lang.divide_index(unit.get(), length)
            end = lang.minimum(length, begin + last - unit.get())
            unit.set(unit.get() + end - begin)
            yield row, begin, end


class Blocks:
    """`items` in nearly equal blocks of at most `most`: one block, or an even number, to share out evenly."""

    def __init__(self, items: Size, most: Size) -> None:
        fewest = sizes.maximum(sizes.ceil_div(items, most), 1)
        self.items = items
        self.count = fewest + fewest % 2 * sizes.minimum(fewest - 1, 1)
        self.longest = sizes.ceil_div(items, self.count)

    def start(self, k: Kernel, block: Index) -> Index:
        return lang.divide_index(block * k.size(self.items), k.size(self.count))[0]


def memo(k: Kernel) -> Ptr:
    """A word that is 0 at a worker's first call in a launch, and lasts until its next."""
    assert k.scratch_bytes == 0, "the runtime clears only the first word of scratch"
    return k.pointer(Buffer(I64, 1, private=True))
