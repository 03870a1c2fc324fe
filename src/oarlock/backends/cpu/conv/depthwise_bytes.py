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
        """A run at the edge of the image reads a copy of its pixels, with the padding filled in.

        So does every run of a view that mirrors or repeats pixels.
        """
        g, columns, step = self.geometry, self._reach + 1, x.strides[-2]
        lines, channels = math.prod(g.taps[:-1]), g.groups * g.depth
        is_in_order = isinstance(step, int) and step >= channels
        stride = step if isinstance(step, int) and is_in_order else channels
        copy = k.pointer(Buffer(x.dtype, lines * columns * stride + k.isa.vector_bytes, private=True))
        has_lines = window.line(0)[1] & window.line(lines - 1)[1]
        is_inside = self._is_clear_of_the_sides(window) & has_lines & is_in_order
        with when(~lang.as_val(is_inside)), loop(lines) as t:
            (pixels, has_line), line = window.line(t), copy + t * (columns * stride)
            begin = lang.where(has_line, lang.clamp(-window.first_column, 0, columns), columns)
            end = lang.clamp(window.width - window.first_column, begin, columns)
            for first, last in ((0, begin), (end, columns)):  # the padding may overhang
                with loop(first * stride, last * stride, k.isa.vector_bytes) as at:
                    line.store(at, lang.const(self.zero_point, x.dtype, k.isa.vector_bytes))
            with loop(begin, end, columns if is_in_order else 1) as at:
                count = ((end - begin - 1) * stride if is_in_order else 0) + channels
                self._copy(k.isa, pixels + at * window.stride, line + at * stride, count)
        firsts = lang.stack_array(I64, lines)
        for t in range(lines):
            firsts[t] = select_pointer(is_inside, window.line(t)[0], copy + t * columns * stride).address()
        return window._replace(line=lambda t: (lang.pointer_at(firsts[t], x.dtype), True), stride=stride)

    def _copy(self, isa: Isa, source: Ptr, target: Ptr, count: Index) -> None:
        """The bytes of one pixel at least."""
        lanes = min(isa.vector_bytes, 1 << (self.geometry.groups * self.geometry.depth).bit_length() - 1)
        with loop(0, count - lanes, lanes) as at:
            target.store(at, source.load(at, lanes))
        target.store(count - lanes, source.load(count - lanes, lanes))

    def _accumulate(self, sums: Sequence[Register[Val]], window: Window, c: Index, count: int) -> None:
        g, lanes = self.geometry, sums[0].get().lanes
        members, fours, step = min(g.depth, _TERMS), max(g.depth // _TERMS, 1), window.filter_stride
        together, terms = _TERMS // members, g.taps[-1] * fours

        def add(bundle: Index, lines: int) -> None:
            filters = window.filters + (bundle * terms * step + c * _TERMS)
            words = ((filters + i * step).view(I32).load(0, lanes, count) for i in range(terms))
            weights = [lang.bitcast(word, i8) for word in words]
            rows = [(window.line(bundle * together + i)[0] + c).pinned() for i in range(lines)]
            firsts = [
                min(term // members, lines - 1) * lanes + lane - lane % g.depth + term % members
                for lane, term in np.ndindex(lanes, _TERMS)
            ]
            for column, uses in self._uses(sums):
                seen = lang.concat([row.load(column * window.stride, lanes, count) for row in rows])
                for four in range(fours):
                    picks = (first + four * _TERMS for first in firsts)
                    factor = lang.shuffle(seen, None, picks) ^ (128 if self.dot.shift_of(seen.dtype) else 0)
                    for total, tap in uses:
                        total.set(self.dot(factor, weights[tap * fours + four], total.get()))

        whole, rest = divmod(math.prod(g.taps[:-1]), together)
        with loop(whole) as bundle:
            add(bundle, together)
        if rest:
            add(whole, rest)
