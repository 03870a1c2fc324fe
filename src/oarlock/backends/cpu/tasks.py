"""Cuts a kernel's work into tasks. The cut depends on the shape alone, never on the number of threads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from oarlock import lang
from oarlock.backends.cpu.kernel import Kernel
from oarlock.ir import I64, Size, Symbol, sizes
from oarlock.lang import Index, Ptr, register, while_loop
from oarlock.machine.costs import TASK_CYCLES
from oarlock.program import Buffer

#: The range of each loop that does not run over all its values.
Box = Mapping[Symbol, tuple[Index, Index]]


class Tasks:
    """Units of work in rows of `length`, grouped into tasks of about `TASK_CYCLES`."""

    def __init__(self, rows: Size, length: Size, unit_cycles: Size) -> None:
        self.length = length
        self.units = rows * length
        self.grain = sizes.ceil_div(TASK_CYCLES, sizes.maximum(unit_cycles, 1))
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


@dataclass(frozen=True)
class Tiling:
    """A loop nest as boxes, one for each task."""

    #: How many values of a loop a task takes, from the innermost loop outwards. Other loops run whole.
    steps: Mapping[Symbol, Size]

    @classmethod
    def of(cls, loops: Sequence[Symbol], cycles: Size, lanes: int, grains: Mapping[Symbol, int]) -> Tiling:
        """Boxes of about `TASK_CYCLES`, if each `lanes` points of `loops` take `cycles`.

        They take from inner loops first, and in multiples of `grains`.
        """
        steps = {}
        room = TASK_CYCLES * lanes // cycles // math.prod(grains.get(i, 1) for i in loops)
        for i in reversed(loops):
            grain = grains.get(i, 1)
            step = sizes.maximum(room, 1) * grain
            if isinstance(step, int) and isinstance(i.limit, int):
                evenly = sizes.ceil_div(i.limit, sizes.ceil_div(i.limit, step))
                step = sizes.ceil_div(evenly, grain) * grain
            if not sizes.is_nonnegative(step - i.limit):
                steps[i] = step
            room = room * grain // i.limit
        return cls(steps)

    @property
    def count(self) -> Size:
        return sizes.product(sizes.ceil_div(i.limit, step) for i, step in self.steps.items())

    @contextmanager
    def each_box(self, k: Kernel) -> Iterator[Box]:
        """Runs the body for each of the kernel's tasks."""
        with lang.loop(k.begin, k.end) as rest:
            box = {}
            for position, (i, step) in enumerate(self.steps.items(), 1):
                chunk = rest
                if position < len(self.steps):
                    rest, chunk = lang.divide_index(rest, k.size(sizes.ceil_div(i.limit, step)))
                begin = chunk * k.size(step)
                end = begin + 1 if step == 1 else lang.minimum(begin + k.size(step), k.size(i.limit))
                box[i] = begin, end
            yield box


def memo(k: Kernel) -> Ptr:
    """A word that is 0 at a worker's first call in a launch, and lasts until its next."""
    assert k.scratch_bytes == 0, "the runtime clears only the first word of scratch"
    return k.pointer(Buffer(I64, 1, private=True))
