"""Cuts a loop nest into boxes, one for each task. The cut depends on the shape alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from oarlock import lang
from oarlock.backends.loopnest.kernel import Kernel
from oarlock.ir import Size, Symbol, sizes
from oarlock.lang import Index

#: The range of each loop that does not run over all its values.
Box = Mapping[Symbol, tuple[Index, Index]]

#: Loads, stores and simple functions, counted for each element, that take a microsecond or two. Workers
#: claim tasks in runs, so small ones cost little, and let each keep the rows that it made in the last step.
TASK_WORK = 1 << 15


@dataclass(frozen=True)
class Tiling:
    #: How many values of a loop a task takes, from the innermost loop outwards. Other loops run whole.
    steps: Mapping[Symbol, Size]

    @classmethod
    def of(cls, loops: Sequence[Symbol], room: Size, grains: Mapping[Symbol, int]) -> Tiling:
        """About `room` points in each box, from inner loops first, and in multiples of `grains`."""
        steps = {}
        room = room // math.prod(grains.get(i, 1) for i in loops)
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
