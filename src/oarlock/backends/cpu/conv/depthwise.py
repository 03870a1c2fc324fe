"""Depthwise convolution: a vector of channels slides along a run of pixels, so a load serves many taps."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from oarlock import lang, ops
from oarlock.backends.cpu.dense import Dense, vectors_at_once
from oarlock.backends.cpu.gemm.weights import precomputed
from oarlock.backends.cpu.indices import (
    Bindings,
    counter,
    digits,
    is_below,
    is_inside,
    split_index,
    whole_vectors,
)
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.cpu.tasks import Tasks
from oarlock.backends.fusion.sites import Site
from oarlock.backends.geometry import Geometry
from oarlock.backends.loopnest.stores import writer
from oarlock.ir import I32, DType, Size, TensorType, Value, ravel, sizes
from oarlock.lang import Index, Ptr, Register, Val, fma, loop, otherwise, register, select_pointer, when
from oarlock.program import Buffer

#: Whether the pixel this many columns into a run is inside the image.
Presence: TypeAlias = Callable[[int], Val | bool]

_MOST_UNROLLED = 32  # terms of one line of the filter
_RUN = 8  # pixels: enough independent sums to keep two FMA units busy


class DepthwiseConv(Dense):
    """Each group has as many outputs as inputs, and a vector holds whole groups: usually of one channel.

    The operands are x, the filters [phases, taps * depth, channels] and the bias.
    Integers are multiplied in lanes of 32 bits.
    """

    geometry: Geometry
    zero_point: int

    @classmethod
    def apply(
        cls, g: Geometry, result: TensorType, x: Value, w: Value, bias: Value, zero_point: int = 0
    ) -> Value:
        phases, terms = math.prod(g.phases), math.prod(g.taps) * g.depth
        filters = ops.transpose(ops.reshape(g.filters(w), [phases, g.groups, terms, g.columns]), [0, 2, 1, 3])
        filters = precomputed(
            ops.cast(ops.reshape(filters, [phases, terms, g.groups * g.columns]), result.dtype)
        )
        return cls(result, g.flops, g, zero_point)(x, filters, bias)

    @staticmethod
    def suits(isa: Isa, dtype: DType, g: Geometry) -> bool:
        fits = g.depth == g.columns and isa.lanes(dtype) % (2 * g.depth) == 0
        return fits and g.groups > 1 and g.taps[-1] * g.depth <= _MOST_UNROLLED

    @property
    def algorithm(self) -> str:
        return f"depthwise {'x'.join(map(str, self.geometry.taps))}"

    @property
    def _runs(self) -> Size:
        return sizes.ceil_div(self.geometry.axes[-1].positions, _RUN)

    def emit(self, k: Kernel, site: Site) -> Size:
        g, lines = self.geometry, self.result.shape[:-2]
        vectors = _RUN * g.phases[-1] * sizes.ceil_div(g.groups * g.depth, k.isa.lanes(self.result.dtype))
        tasks = Tasks(sizes.product(lines), self._runs, vectors * (math.prod(g.taps) * g.depth + 8))
        with tasks.runs(k) as (line, begin, end):
            place = zip(lines, split_index(k, line, lines), strict=True)
            self._line(k, site, {counter("line", size): at for size, at in place}, begin, end)
        return tasks.count

    def emit_row(self, k: Kernel, site: Site, place: Bindings) -> None:
        """One row of one image: `place` binds the result's first two coordinates."""
        self._line(k, site, place, 0, k.size(self._runs))

    def _line(self, k: Kernel, site: Site, place: Bindings, begin: Index, end: Index) -> None:
        """Runs [begin, end) of the line of pixels whose other coordinates are `place`."""
        g, (x, w, bias) = self.geometry, site.operands
        (*outer, last), (image, *outputs) = g.axes, place
        lanes, channels = k.isa.lanes(self.result.dtype), g.groups * g.depth
        count = min(lanes, channels)
        position, phase = counter("position", last.positions), counter("phase", last.phases)
        channel, line = counter("channel", channels), counter("line", math.prod(g.taps[:-1]))
        pixel = last.output(position, phase)
        write = writer(k, site, (*place, pixel, channel), channel)

        located = [axis.locate(at) for axis, at in zip(outer, outputs)]
        line_taps = digits(line, g.taps[:-1])
        coordinates = [axis.input(*at, tap) for axis, at, tap in zip(outer, located, line_taps)]
        column, bounds = last.input(position, phase, 0), g.input_bounds(coordinates)
        for axis, (_, own), tap in zip(outer, located, line_taps):
            if axis.kernel % axis.phases:
                bounds.append((tap - axis.first_tap(own), axis.taps))
        pixels_at = x.address([image, *coordinates, column, channel])
        own_phase = ravel([*(p for _, p in located), phase], g.phases)
        terms = last.taps * g.depth
        filter_at = w.address([own_phase, line * terms, channel])
        reach = (_RUN - 1) * last.stride + (last.taps - 1) * last.dilation

        def accumulate(sums: Sequence[Register[Val]], at: Bindings, is_present: Presence) -> None:
            with loop(k.size(line.limit), is_hot=True) as t, when(is_inside(k, bounds, {**at, line: t})):
                pixels = (k.pointer(x.buffer) + k.index(pixels_at, {**at, line: t})).pinned()
                taps = k.pointer(w.buffer) + k.index(filter_at, {**at, line: t})
                weights = [taps.load(i * k.size(w.strides[1]), lanes, count) for i in range(terms)]
                has_first = last.kernel % last.phases == 0 or k.index(last.first_tap(phase), at) == 0
                self._slide(sums, weights, pixels, k.size(x.strides[-2]), is_present, has_first, count)

        def total(at: Bindings) -> list[Val]:
            start = k.pointer(bias.buffer).load(k.index(bias.address([channel]), at), lanes, count)
            sums = [register(start) for _ in range(_RUN)]
            first, width = k.index(column, at), k.size(last.inputs)
            with when((first >= 0) & (first + reach < width)):
                accumulate(sums, at, lambda offset: True)
            with otherwise():
                accumulate(sums, at, lambda offset: is_below(first + offset, width))
            return [each.get() for each in sums]

        def finish(at: Bindings, i: Index, vector: Val, count: int) -> None:
            here = {**at, position: at[position] + i}
            with when(
                last.outputs % (_RUN * last.phases) == 0 or k.index(pixel, here) < k.size(last.outputs)
            ):
                write(here, vector, count)

        with loop(begin, end) as run, loop(last.phases) as p:
            at = {**place, position: run * _RUN, phase: p}
            if vectors_at_once(site) == 1:
                with whole_vectors(channels, lanes) as c:
                    for i, vector in enumerate(total(at := {**at, channel: c})):
                        finish(at, i, vector, count)
                return
            spilled = k.pointer(Buffer(self.result.dtype, _RUN * channels + 4 * lanes, private=True))
            with whole_vectors(channels, lanes) as c:
                for i, vector in enumerate(total({**at, channel: c})):
                    spilled.store(i * channels + c, vector, count)
            wide = lanes * vectors_at_once(site)
            with loop(_RUN) as n:
                with loop(0, channels - wide + 1, wide) as c:
                    finish({**at, channel: c}, n, spilled.load(n * channels + c, wide), wide)
                if rest := channels % wide:
                    vector = spilled.load((n + 1) * channels - rest, max(lanes, 1 << (rest - 1).bit_length()))
                    finish({**at, channel: channels - rest}, n, vector, rest)

    def _slide(
        self,
        sums: Sequence[Register[Val]],
        weights: Sequence[Val],
        pixels: Ptr,
        stride: Index,
        is_present: Presence,
        has_first: Val | bool,
        count: int,
    ) -> None:
        """Adds one line of the filter to the sums of a run. Each pixel is loaded once.

        A phase may lack the first tap. Its weight is then a zero, which must not meet a NaN.
        """
        last, depth, lanes = self.geometry.axes[-1], self.geometry.depth, weights[0].lanes
        uses = defaultdict(list)
        for i, tap in np.ndindex(_RUN, last.taps):
            uses[i * last.stride + tap * last.dilation].append((sums[i], tap))
        padding = lang.table(np.full(lanes, self.zero_point, pixels.dtype))
        multiply_add = lang.multiply_add_shorts if self.result.dtype == I32 else fma
        for column in sorted(uses):
            seen = select_pointer(is_present(column), pixels + column * stride, padding).load(0, lanes, count)
            if self.result.dtype == I32:
                seen = lang.cast(seen, I32) - self.zero_point
            for member in range(depth):  # each input of a group, in the lanes of all its outputs
                picks = [lane - lane % depth + member for lane in range(lanes)]
                factor = lang.shuffle(seen, None, picks) if depth > 1 else seen
                for total, tap in uses[column]:
                    added = multiply_add(factor, weights[tap * depth + member], total.get())
                    total.set(lang.where(tap > 0 or has_first, added, total.get()))
