"""Depthwise convolution: a vector of channels, slid along a run of pixels so that each load serves many taps."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from oarlock import lang
from oarlock.backends.cpu.dense.anchor import Bindings, Dense, Tasks, is_below, is_inside
from oarlock.backends.cpu.dense.geometry import Geometry, counter, digits
from oarlock.backends.cpu.dense.product import split_index
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.kernel import Kernel
from oarlock.backends.sites import Site
from oarlock.ir import Size, sizes
from oarlock.lang import Index, Ptr, fma, loop, otherwise, register, select_pointer, when

LONGEST_ROW = 32  # taps along the last axis, which are unrolled
import os

_RUN = int(os.environ.get("OARLOCK_RUN", 8))  # pixels: enough independent sums to keep two FMA units busy


class DepthwiseConv(Dense):
    """The operands are those of a `Conv` with one channel in each group."""

    geometry: Geometry

    @property
    def algorithm(self) -> str:
        return f"depthwise {'x'.join(map(str, self.geometry.taps))}"

    def emit(self, k: Kernel, isa: Isa, site: Site) -> Size:
        *lines, length, channels = self.result.shape
        cycles = (
            _RUN
            * sizes.ceil_div(channels, isa.lanes(self.result.dtype))
            * (math.prod(self.geometry.taps) + 4)
            // 2
        )
        tasks = Tasks(sizes.product(lines), sizes.ceil_div(length, _RUN), cycles)
        with tasks.runs(k) as (line, begin, end):
            place = zip(lines, split_index(k, line, tuple(lines)), strict=True)
            self._line(k, isa, site, {counter("line", size): at for size, at in place}, begin, end)
        return tasks.count

    def emit_row(self, k: Kernel, isa: Isa, site: Site, bindings: Bindings) -> None:
        self._line(k, isa, site, bindings, 0, k.size(sizes.ceil_div(self.result.shape[-2], _RUN)))

    def _line(self, k: Kernel, isa: Isa, site: Site, place: Bindings, begin: Index, end: Index) -> None:
        """Runs [begin, end) of the line of pixels whose other coordinates are `place`."""
        g, (x, w, bias) = self.geometry, site.operands
        *outer, last = g.axes
        image, *positions = place
        lanes = isa.lanes(x.dtype)
        count = min(lanes, g.groups)
        pixel, channel = counter("pixel", last.outputs), counter("channel", g.groups)
        write = site.writer(k, (*place, pixel, channel), channel)

        line = counter("line", math.prod(g.taps[:-1]))
        taps = digits(line, g.taps[:-1])
        coordinates = [axis.input(position, 0, tap) for axis, position, tap in zip(outer, positions, taps)]
        bounds = g.input_bounds(coordinates)
        uses = defaultdict(list)  # which sums and taps each column of the input serves
        for i, tap in np.ndindex(_RUN, last.taps):
            uses[i * last.stride + tap * last.dilation].append((i, tap))

        with loop(begin, end) as run, loop(0, g.groups, lanes) as unaligned:
            first_pixel = run * _RUN
            first_column = first_pixel * last.stride - k.size(last.pad)
            c = lang.minimum(unaligned, g.groups - count)  # the last vector overlaps the one before it
            start = (k.pointer(bias.buffer) + k.size(bias.offset)).load(c, lanes, count)
            sums = [register(start) for _ in range(_RUN)]
            for guarded in _variants(first_column, max(uses), k.size(last.inputs), x.dtype, lanes):
                with loop(k.size(line.limit)) as t:
                    at = {**place, line: t}
                    with when(is_inside(k, bounds, at)):
                        row = k.pointer(x.buffer) + k.index(x.address([image, *coordinates, 0, 0]), at)
                        row = (row + (first_column * k.size(x.strides[-2]) + c)).pinned()
                        filter_row = [
                            k.pointer(w.buffer) + k.index(w.address([*taps, tap, 0, 0]), at)
                            for tap in range(last.taps)
                        ]
                        weights = [tap.load(c, lanes, count) for tap in filter_row]
                        for column in sorted(uses):
                            seen = guarded(row + column * k.size(x.strides[-2]), column).load(0, lanes, count)
                            for i, tap in uses[column]:
                                sums[i].set(fma(seen, weights[tap], sums[i].get()))
            for i, total in enumerate(sums):
                with when(i == 0 or last.outputs % _RUN == 0 or first_pixel + i < k.size(last.outputs)):
                    write({**place, pixel: first_pixel + i, channel: c}, total.get(), count)


def _variants(
    first: Index, reach: int, width: Index, dtype: np.dtype[np.generic], lanes: int
) -> Iterator[Callable[[Ptr, int], Ptr]]:
    """Opens a branch for runs inside the image and one for runs at its edges, where zeros stand in."""
    with when((first >= 0) & (first + reach < width)):
        yield lambda pointer, column: pointer
    with otherwise():
        zeros = lang.table(np.zeros(lanes, dtype))
        yield lambda pointer, column: select_pointer(is_below(first + column, width), pointer, zeros)
