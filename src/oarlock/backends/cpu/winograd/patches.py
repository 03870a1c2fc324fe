"""The patches of a Winograd convolution, and their transforms from the input and into the output."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from oarlock import lang, ops
from oarlock.backends.cpu.gemm.tile import Lookahead
from oarlock.backends.cpu.gemm.weights import precomputed
from oarlock.backends.cpu.indices import Bindings, counter, digits, is_inside, whole_vectors
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.cpu.winograd import cook_toom
from oarlock.backends.fusion.sites import Site
from oarlock.backends.geometry import Geometry
from oarlock.backends.loopnest.stores import site_store, writer
from oarlock.ir import BOOL, F32, I64, Array, Constant, Shape, Size, Symbol, Value, sizes
from oarlock.ir.caching import cached_property
from oarlock.lang import Index, Ptr, Val, loop, register, select_pointer, when
from oarlock.machine.parallel import in_parallel
from oarlock.program import Buffer

_PIECE, _RUN = 512, 64  # columns of the filters, and the pieces that a thread takes at once


@dataclass(frozen=True)
class Patches:
    """A patch is `outputs[axis]` outputs along each axis, a dilation apart, and the inputs that they read."""

    geometry: Geometry
    outputs: tuple[int, ...]

    @classmethod
    def accurate(cls, g: Geometry) -> Iterator[Patches]:
        """Those that keep fp32 accuracy. Errors multiply across axes, so at most two may have taps."""
        moving = [axis for axis in g.axes if axis.taps > 1]
        if len(moving) not in (1, 2) or any(axis.stride > 1 for axis in moving) or not g.has_even_phases:
            return
        for n in cook_toom.POINTS:
            if all(n > axis.taps for axis in moving):
                yield cls(g, tuple(n - axis.taps + 1 if axis.taps > 1 else 1 for axis in g.axes))

    @property
    def symbols(self) -> frozenset[Symbol]:
        return self.geometry.symbols

    @cached_property
    def transforms(self) -> list[cook_toom.Transform]:
        return list(map(cook_toom.transform, self.outputs, self.geometry.taps))

    @cached_property
    def points(self) -> tuple[int, ...]:
        return tuple(m + r - 1 for m, r in zip(self.outputs, self.geometry.taps))

    @cached_property
    def grid(self) -> Shape:
        """The number of patches along the batch and each axis."""
        axes = zip(self.geometry.axes, self.outputs)
        return (
            self.geometry.batch,
            *(sizes.ceil_div(a.positions, m * a.dilation) * a.dilation for a, m in axes),
        )

    @property
    def count(self) -> Size:
        return sizes.product(self.grid)

    def transformed(self, filters: Value) -> Value:
        """filters[branches, taps, ...] as [branches, points, ...]."""
        matrix = functools.reduce(np.kron, [t.filter for t in self.transforms]).astype(F32)
        taps = precomputed(ops.flatten(filters, 2, -1))
        if isinstance(taps.op, Constant):
            points = ops.constant(_product(matrix, taps.op.array))
        else:
            points = ops.constant(matrix) @ taps
        return ops.reshape(points, ops.replaced(filters.shape, 1, len(matrix)))

    def __str__(self) -> str:
        outputs, taps = ("x".join(map(str, numbers)) for numbers in (self.outputs, self.geometry.taps))
        return f"F({outputs}, {taps})"


def _product(matrix: Array, b: Array) -> Array:
    """matrix @ b[branches, :, :], in pieces too small to wake BLAS's threads, which would spin for 0.1 s."""
    result = np.empty((len(b), len(matrix), b.shape[-1]), F32)
    pieces, out = (
        x.reshape(*x.shape[:2], -1, math.gcd(b.shape[-1], _PIECE)).swapaxes(1, 2) for x in (b, result)
    )

    def multiply(first: int) -> None:
        with np.errstate(all="ignore"):
            np.matmul(matrix, pieces[:, first : first + _RUN], out=out[:, first : first + _RUN])

    in_parallel(multiply, range(0, pieces.shape[1], _RUN))
    return result


class PatchEmitter:
    """Emits the transforms of the patch that the counters `patch` and `branch` name."""

    def __init__(self, k: Kernel, patches: Patches, site: Site) -> None:
        g, outputs = patches.geometry, patches.outputs
        self.k, self.g, self.patches, self.site, self.lanes = k, g, patches, site, k.isa.lanes(F32)
        self.x, self.bias = site.operands[:2]
        self.patch, self.branch = counter("patch", patches.count), counter("branch", g.branches)
        self.image, *cells = digits(self.patch, patches.grid)
        *self.phases, self.group = digits(self.branch, [*g.phases, g.groups])
        self.corners = [
            cell // axis.dilation * axis.dilation * m + cell % axis.dilation
            for cell, axis, m in zip(cells, g.axes, outputs)
        ]
        # An output within the patch: on which line along the last axis, how far along it, and which channel.
        self.line, self.step = counter("line", math.prod(outputs[:-1])), counter("step", outputs[-1])
        self.column = counter("channel", g.columns)
        places = zip(g.axes, self.corners, (*digits(self.line, outputs[:-1]), self.step), self.phases)
        coordinates = [axis.output(corner + i * axis.dilation, phase) for axis, corner, i, phase in places]
        self.index = (self.image, *coordinates, self.group * g.columns + self.column)
        self.bounds = [(at, axis.outputs) for at, axis in zip(coordinates, g.axes)]

    def _input_address(self, point: Sequence[Size]) -> Size:
        places = zip(self.g.axes, self.corners, self.phases, point)
        return self.x.address(
            [self.image, *(axis.input(*at) for axis, *at in places), self.group * self.g.depth]
        )

    def pixel(self, at: Bindings, point: Sequence[Size]) -> Ptr:
        """The channels at a point of the patch, or zeros if that lies in the padding."""
        k, g = self.k, self.g
        corner = k.pointer(self.x.buffer) + k.index(self._input_address([0] * len(point)), at)
        offset = sizes.total(i * axis.dilation * s for i, axis, s in zip(point, g.axes, self.x.strides[1:]))
        places = zip(g.axes, self.corners, self.phases, point)
        is_present = is_inside(k, [(axis.input(*place), axis.inputs) for axis, *place in places], at)
        return select_pointer(is_present, corner + k.index(offset, at), lang.table(np.zeros(g.depth, F32)))

    def pixels(self, at: Bindings) -> Ptr:
        """The address of each `pixel` of the patch, in row-major order."""
        *outer, length = self.patches.points
        addresses, row = lang.stack_array(I64, math.prod(outer) * length), counter("row", math.prod(outer))
        with loop(math.prod(outer)) as i:
            for j in range(length):
                addresses[i * length + j] = self.pixel({**at, row: i}, (*digits(row, outer), j)).address()
        return addresses

    def stored_outputs(self, at: Bindings) -> Ptr:
        """For each output of the patch, in row-major order and whole vectors, whether it is in the image."""
        count, lanes = math.prod(self.patches.outputs), self.lanes
        flags = lang.stack_array(BOOL, count + lanes)
        for first in range(0, count, lanes):
            outputs = np.arange(first, first + lanes) % count
            lines, steps = (
                lang.vector(n.tolist(), I64) for n in np.divmod(outputs, self.patches.outputs[-1])
            )
            is_stored = is_inside(self.k, self.bounds, {**at, self.line: lines, self.step: steps})
            flags.store(first, lang.first_lanes(count - first, lanes) & is_stored)
        return flags

    def transform_output(
        self, at: Bindings, products: Ptr, point_stride: int, count: Index, is_even: Val
    ) -> None:
        """Stores A' m A + bias for `count` channels from the one that `at` binds, m being the `products`.

        For a patch that is not even, the first points hold the outputs' sums themselves.
        """
        k, lanes, n = self.k, self.lanes, self.patches.points[-1]
        *outer, last = (transform.result for transform in self.patches.transforms)
        *line_bounds, step_bound = self.bounds
        write, lines = writer(k, self.site, self.index, self.column), k.size(self.line.limit)
        bias = k.pointer(self.bias.buffer).load(k.index(self.bias.address(self.index[-1:]), at), lanes, count)

        # The last axis comes last, in a loop over the lines, so that the epilogue is written for one line.
        halfway = lang.stack_array(F32, math.prod(self.patches.outputs[:-1]) * n * lanes)
        for i in range(n):
            load = partial(_along, lambda point: products.load(point * point_stride, lanes), n, i)
            for row, value in enumerate(separable(outer, load)):
                halfway.store((row * n + i) * lanes, value)
        with loop(lines, is_hot=True) as line, when(is_inside(k, line_bounds, {**at, self.line: line})):
            values = [halfway.load((line * n + i) * lanes, lanes) for i in range(n)]
            sums = [register(value) for value in cook_toom.apply(last, values)]
            with when(~is_even):
                for step, total in enumerate(sums):
                    total.set(products.load((line * len(sums) + step) * point_stride, lanes))
            for step, total in enumerate(sums):
                here = {**at, self.line: line, self.step: step}
                with when(is_inside(k, [step_bound], here)):
                    write(here, total.get() + bias, count)

    def lookaheads(self, at: Bindings, count: int, later: Index, point: Index, steps: int) -> list[Lookahead]:
        """Over all the points, these fetch the output of `count` patches and the input of those `later` on.

        A line of neighbouring patches is nearly contiguous, and each point takes its own piece of one.
        """
        k, points = self.k, self.patches.points
        line, piece = lang.divide_index(point, points[-1])

        def stream(buffer: Buffer, start: Index, pixel_stride: Size) -> Lookahead:
            length = sizes.ceil_div(count * self.patches.outputs[-1] * pixel_stride, points[-1])
            pace = sizes.ceil_div(length * buffer.dtype.itemsize, steps)
            return Lookahead(k.pointer(buffer) + (start + piece * k.size(length)), k.size(pace))

        row, store = counter("row", math.prod(points[:-1])), site_store(self.site, self.index)
        source = self._input_address([*digits(row, points[:-1]), 0])
        own = {**at, self.line: lang.minimum(line, k.size(self.line.limit) - 1), self.step: 0, self.column: 0}
        output_stride, _ = sizes.linear_in(store.address, self.step) or (0, 0)
        return [
            stream(
                self.x.buffer,
                k.index(source, {**at, self.patch: at[self.patch] + later, row: line}),
                self.x.strides[-2],
            ),
            stream(store.buffer, k.index(store.address, own), output_stride),
        ]


@lang.routine
def transform_input(
    outputs: Sequence[int],
    taps: Sequence[int],
    lanes: int,
    depth: Val,
    pixels: Ptr,
    data: Ptr,
    point_stride: Val,
) -> None:
    """data[point * point_stride + channel] = B' x B, for the x whose pixels have those addresses."""
    matrices = [transform.data for transform in map(cook_toom.transform, outputs, taps)]
    with whole_vectors(depth, lanes) as c:
        place = data + c
        for value in separable(matrices, lambda i: lang.pointer_at(pixels[i], F32).load(c, lanes)):
            place.store(0, value)
            place = (place + point_stride).pinned()


def separable(matrices: Sequence[Array], load: Callable[[int], Val]) -> Iterator[Val]:
    """Applies a matrix along each axis of a row-major array of vectors, loading as late as it can."""
    if not matrices:
        yield load(0)
        return
    *outer, last = matrices
    n = last.shape[1]
    columns = [list(separable(outer, partial(_along, load, n, i))) for i in range(n)]
    for line in zip(*columns, strict=True):
        yield from cook_toom.apply(last, line)


def _along(load: Callable[[int], Val], n: int, i: int, line: int) -> Val:
    """Entry i of a line of n."""
    return load(line * n + i)
