"""Depthwise convolution on the dot product of bytes, which takes four terms in each lane.

A shuffle gathers the four from a group's channels and, where those are fewer, from neighbouring lines.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from oarlock import lang, ops
from oarlock.backends.cpu.conv.depthwise import DepthwiseConv, Window
from oarlock.backends.cpu.gemm.dots import Dot
from oarlock.backends.cpu.gemm.tile import column_sums
from oarlock.backends.cpu.gemm.weights import precomputed
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.geometry import Geometry
from oarlock.ir import I32, I64, TensorType, Value
from oarlock.lang import Index, Ptr, Register, Val, i8, loop, select_pointer, when
from oarlock.program import Buffer, View

_TERMS = 4


class ByteDepthwiseConv(DepthwiseConv):
    """The filters are [1, bundles of lines * taps * fours of a group's channels, channels * 4]."""

    dot: Dot

    @staticmethod
    def pays(isa: Isa, g: Geometry, w: Value) -> bool:
        has_several_terms = math.prod(g.taps[:-1]) * g.depth > 1
        return isa.has_byte_dot and w.dtype == i8 and has_several_terms

    @classmethod
    def on_bytes(
        cls, dot: Dot, g: Geometry, result: TensorType, x: Value, w: Value, bias: Value, zero_point: int
    ) -> Value:
        members = min(g.depth, _TERMS)
        w = ops.reshape(w, [-1, g.taps[-1], g.depth // members, members, g.groups * g.columns])
        bias -= column_sums(w := precomputed(w), range(4)) * (zero_point + dot.shift_of(x.dtype))
        w = ops.pad_axis(w, 0, 0, -w.shape[0] % (_TERMS // members))
        w = ops.transpose(ops.reshape(w, [-1, _TERMS // members, *w.shape[1:]]), [0, 2, 3, 5, 1, 4])
        filters = precomputed(ops.reshape(w, [1, -1, g.groups * g.columns * _TERMS]))
        return cls(result, g.flops, g, zero_point, dot)(x, filters, precomputed(bias))

    @property
    def algorithm(self) -> str:
        return f"{super().algorithm}, int8"

    def _prepared(self, k: Kernel, x: View, window: Window) -> Window:
        """A run at the edge of the image reads a copy of its pixels, with the padding filled in."""
        g, columns = self.geometry, self._reach + 1
        lines, line_bytes = math.prod(g.taps[:-1]), columns * window.stride
        copy = k.pointer(Buffer(x.dtype, lines * columns * x.strides[-2] + k.isa.vector_bytes, private=True))
        is_inside = self._is_clear_of_the_sides(window) & window.line(0)[1] & window.line(lines - 1)[1]
        with when(~lang.as_val(is_inside)), loop(lines) as t:
            pixels, has_line = window.line(t)
            begin = lang.where(has_line, lang.clamp(-window.first_column, 0, columns), columns)
            end = lang.clamp(window.width - window.first_column, begin, columns)
            self._copy(
                k.isa, pixels, copy + t * line_bytes, begin * window.stride, end * window.stride, window
            )
        firsts = lang.stack_array(I64, lines)
        for t in range(lines):
            firsts[t] = select_pointer(is_inside, window.line(t)[0], copy + t * line_bytes).address()
        return window._replace(line=lambda t: (lang.pointer_at(firsts[t], x.dtype), True))

    def _copy(self, isa: Isa, source: Ptr, line: Ptr, begin: Index, end: Index, window: Window) -> None:
        """The pixels whose bytes lie in [begin, end), with padding on both sides that may overhang."""
        channels = self.geometry.groups * self.geometry.depth
        for side in ((0, begin), (end, (self._reach + 1) * window.stride)):
            with loop(*side, isa.vector_bytes) as at:
                line.store(at, lang.const(self.zero_point, line.dtype, isa.vector_bytes))
        lanes = min(isa.vector_bytes, 1 << channels.bit_length() - 1)
        last = end - window.stride + channels - lanes
        with when(begin < end):
            with loop(begin, last, lanes) as at:
                line.store(at, source.load(at, lanes))
            line.store(last, source.load(last, lanes))

    def _accumulate(self, sums: Sequence[Register[Val]], window: Window, c: Index, count: int) -> None:
        g, lanes = self.geometry, sums[0].get().lanes
        members, fours, channels = min(g.depth, _TERMS), max(g.depth // _TERMS, 1), g.groups * g.depth
        together, terms = _TERMS // members, g.taps[-1] * fours

        def add(bundle: Index, lines: int) -> None:
            filters = window.filters.view(I32) + (bundle * terms * channels + c)
            weights = [lang.bitcast(filters.load(i * channels, lanes, count), i8) for i in range(terms)]
            rows = [(window.line(bundle * together + i)[0] + c).pinned() for i in range(lines)]
            for column, uses in self._uses(sums):
                seen = lang.concat([row.load(column * window.stride, lanes, count) for row in rows])
                for four in range(fours):
                    picks = (
                        min(term // members, lines - 1) * lanes
                        + lane
                        - lane % g.depth
                        + four * _TERMS
                        + term % members
                        for lane, term in np.ndindex(lanes, _TERMS)
                    )
                    factor = lang.shuffle(seen, None, picks) ^ (128 if self.dot.shift_of(seen.dtype) else 0)
                    for total, tap in uses:
                        total.set(self.dot(factor, weights[tap * fours + four], total.get()))

        whole, rest = divmod(math.prod(g.taps[:-1]), together)
        with loop(whole) as bundle:
            add(bundle, together)
        if rest:
            add(whole, rest)
