"""Winograd convolution. A block of patches is transformed, multiplied and transformed back while in L2."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from oarlock import lang, ops
from oarlock.backends.cpu.dense import cook_toom
from oarlock.backends.cpu.dense.anchor import (
    CACHE_LINE_BYTES,
    Bindings,
    Dense,
    Tasks,
    counter,
    digits,
    epilogue,
    is_inside,
    memo,
    precomputed,
    split_index,
)
from oarlock.backends.cpu.dense.geometry import Geometry
from oarlock.backends.cpu.dense.tile import Lookahead, Tile
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.kernel import Kernel
from oarlock.backends.program import Buffer
from oarlock.backends.sites import Site
from oarlock.ir import Array, DType, Shape, Size, TensorType, Value, sizes
from oarlock.lang import Index, Ptr, Val, loop, otherwise, select_pointer, when

_FEW_PATCHES, _MOST_PATCHES = 16, 48


class WinogradConv(Dense):
    """The operands are x, the packed filters [branches, panels, points * depth * width] and the bias.

    A patch is `outputs[axis]` outputs along each axis, a dilation apart, and the inputs that they read.
    """

    geometry: Geometry
    outputs: tuple[int, ...]
    tile: Tile

    @staticmethod
    def sizes_for(g: Geometry) -> Iterator[tuple[int, ...]]:
        """The patches that keep fp32 accuracy. Errors multiply across axes, so only 1-D takes 8 points."""
        moving = [axis for axis in g.axes if axis.taps > 1]
        if len(moving) not in (1, 2) or any(axis.stride > 1 for axis in moving):
            return
        for n in cook_toom.POINTS:
            if all(n > axis.taps for axis in moving) and (n <= 6 or len(moving) == 1):
                yield tuple(n - axis.taps + 1 if axis.taps > 1 else 1 for axis in g.axes)

    @staticmethod
    def tile_for(isa: Isa, dtype: DType, g: Geometry, outputs: tuple[int, ...]) -> Tile:
        patches = sizes.product(patch_grid(g, outputs))
        if not _is_wide(isa, g, outputs):
            return Tile.choose(isa, dtype, patches, g.depth, g.columns)
        # Few tiles share each piece of the filters, and each fetches at most a cache line a step of the next.
        rows = patches if isinstance(patches, int) else _FEW_PATCHES
        return Tile.choose(
            isa, dtype, rows, g.depth, g.columns, most_vectors=2 * CACHE_LINE_BYTES // isa.vector_bytes
        )

    @classmethod
    def apply(
        cls,
        isa: Isa,
        g: Geometry,
        outputs: tuple[int, ...],
        result: TensorType,
        flops: Size,
        x: Value,
        w: Value,
        bias: Value,
    ) -> Value:
        tile = cls.tile_for(isa, x.dtype, g, outputs)
        matrix = functools.reduce(
            np.kron, [cook_toom.transform(m, r).filter for m, r in zip(outputs, g.taps)]
        )
        taps = ops.reshape(g.filters(w), [g.branches, math.prod(g.taps), g.depth * g.columns])
        filters = ops.reshape(
            ops.constant(matrix, w.dtype) @ taps, [g.branches, len(matrix) * g.depth, g.columns]
        )
        return cls(result, flops, g, outputs, tile)(x, precomputed(tile.pack(filters), w), bias)

    @property
    def algorithm(self) -> str:
        outputs, taps = ("x".join(map(str, numbers)) for numbers in (self.outputs, self.geometry.taps))
        return f"winograd F({outputs}, {taps}), {self.tile}"

    def emit(self, k: Kernel, isa: Isa, site: Site) -> Size:
        return _Emitter(self, k, isa, site).emit()


def patch_grid(g: Geometry, outputs: Sequence[int]) -> Shape:
    """The number of patches along the batch and each axis."""
    spans = [(axis, m * axis.dilation) for axis, m in zip(g.axes, outputs, strict=True)]
    return (g.batch, *(sizes.ceil_div(axis.positions, span) * axis.dilation for axis, span in spans))


def _is_wide(isa: Isa, g: Geometry, outputs: Sequence[int]) -> bool:
    """Whether the transformed filters are well beyond what L2 holds."""
    points = math.prod(m + r - 1 for m, r in zip(outputs, g.taps))
    return 4 * points * g.depth * g.columns > 1.5 * isa.l2_bytes


class _Emitter:
    def __init__(self, op: WinogradConv, k: Kernel, isa: Isa, site: Site) -> None:
        g, tile = op.geometry, op.tile
        self.k, self.g, self.tile, self.site, self.outputs = k, g, tile, site, op.outputs
        self.transforms = [cook_toom.transform(m, r) for m, r in zip(op.outputs, g.taps)]
        self.points = tuple(len(transform.data) for transform in self.transforms)

        grid = patch_grid(g, op.outputs)
        self.patch, self.branch = counter("patch", sizes.product(grid)), counter("branch", g.branches)
        self.image, *cells = digits(self.patch, grid)
        *self.phases, self.group = digits(self.branch, [*g.phases, g.groups])
        self.corners = [
            cell // axis.dilation * axis.dilation * m + cell % axis.dilation
            for cell, axis, m in zip(cells, g.axes, op.outputs)
        ]

        self.cell, self.step = counter("cell", math.prod(op.outputs[:-1])), counter("step", op.outputs[-1])
        self.column = counter("channel", g.columns)
        offsets = (*digits(self.cell, op.outputs[:-1]), self.step)
        self.coordinates = [
            axis.output(corner + i * axis.dilation, phase)
            for axis, corner, i, phase in zip(g.axes, self.corners, offsets, self.phases)
        ]
        self.index = (self.image, *self.coordinates, self.group * g.columns + self.column)

        self.is_wide = _is_wide(isa, g, op.outputs)

        # One matrix for each point, a cache line apart so that they do not all fall into the same cache sets.
        size = tile.dtype.itemsize
        self.data_row, self.product_row = (-(-n // tile.lanes) * tile.lanes for n in (g.depth, tile.width))
        patch_bytes = math.prod(self.points) * (self.data_row + self.product_row) * size
        self.most_patches = (
            max(min(isa.l2_bytes * 5 // 8 // patch_bytes, _MOST_PATCHES) // tile.rows, 2) * tile.rows
        )
        self.data_stride, self.product_stride = (
            self.most_patches * row + CACHE_LINE_BYTES // size for row in (self.data_row, self.product_row)
        )
        self.last_run = memo(k)
        self.data, self.products = (
            k.pointer(Buffer(tile.dtype, math.prod(self.points) * stride, private=True))
            for stride in (self.data_stride, self.product_stride)
        )

    def emit(self) -> Size:
        k, tile, patches = self.k, self.tile, self.patch.limit
        # A last block of less than a tile would read all the filters for next to nothing.
        blocks = sizes.ceil_div(patches, self.most_patches)
        length = sizes.ceil_div(sizes.ceil_div(patches, tile.rows), blocks) * tile.rows
        cycles = length * math.prod(self.points) * (self.g.depth // tile.fold + 8) * tile.vectors // 2
        tasks = Tasks(blocks * self.g.branches, tile.panels(self.g.columns), cycles)
        with tasks.runs(k) as (run, begin, end):
            is_transformed = self.last_run[0] == run + 1  # by this worker's last call, for other panels
            self.last_run[0] = run + 1
            block, branch = split_index(k, run, (blocks, self.g.branches))
            first = block * k.size(length)
            count = lang.minimum(k.size(length), k.size(patches) - first)
            with when(~is_transformed), loop(count) as i:
                self._transform_input(
                    {self.branch: branch, self.patch: first + i}, self.data + i * self.data_row
                )
            with loop(begin, end) as panel:
                self._multiply({self.branch: branch, self.patch: first}, panel, count)
                with loop(count) as i:
                    at = {self.branch: branch, self.patch: first + i}
                    self._transform_output(at, panel, self.products + i * self.product_row)
        return tasks.count

    def _transform_input(self, at: Bindings, data: Ptr) -> None:
        k, g, lanes, x = self.k, self.g, self.tile.lanes, self.site.operands[0]
        zeros = lang.table(np.zeros(g.depth, x.dtype))
        lines = [
            [axis.input(corner, phase, point) for point in range(n)]
            for axis, corner, phase, n in zip(g.axes, self.corners, self.phases, self.points)
        ]
        corner = k.pointer(x.buffer) + k.index(
            x.address([self.image, *(line[0] for line in lines), self.group * g.depth]), at
        )
        inside = [[is_inside(k, [(c, axis.inputs)], at) for c in line] for axis, line in zip(g.axes, lines)]
        pointers = []
        for point in np.ndindex(self.points):
            pointer, present = corner, True
            for axis, i, stride, flags in zip(g.axes, point, x.strides[1:], inside):
                pointer, present = pointer + k.size(i * axis.dilation * stride), flags[i] & present
            pointers.append(select_pointer(present, pointer, zeros))
        count = min(lanes, g.depth)
        with loop(0, g.depth, lanes) as unaligned:
            c = lang.minimum(unaligned, g.depth - count)  # the last vector overlaps the one before it
            matrices = [transform.data for transform in self.transforms]
            for point, value in enumerate(_separable(matrices, lambda i: pointers[i].load(c, lanes, count))):
                data.store(point * self.data_stride + c, value)

    def _multiply(self, at: Bindings, panel: Index, patches: Index) -> None:
        k, tile, depth, w = self.k, self.tile, self.g.depth, self.site.operands[1]
        filters = k.pointer(w.buffer) + (
            k.size(w.offset) + at[self.branch] * k.size(w.strides[0]) + panel * k.size(w.strides[1])
        )
        half = (tile.rows + 1) // 2
        with loop(math.prod(self.points)) as point:
            b = (filters + point * (depth * tile.width)).pinned()
            tiles = lang.ceil_div(lang.maximum(patches, 1), tile.rows)
            # Wide layers have few patches and stream their filters. Narrow ones stream their images.
            weights = [Lookahead(b + depth * tile.width, lang.ceil_div(tile.step_bytes, tiles))]
            with loop(0, patches, tile.rows) as first:
                data = (self.data + (point * self.data_stride + first * self.data_row)).pinned()
                products = self.products + (point * self.product_stride + first * self.product_row)
                here = {**at, self.patch: at[self.patch] + first}
                ahead = weights if self.is_wide else [*weights, *self._images_ahead(here, patches, point)]
                for rows, branch_taken in ((tile.rows, when(patches - first > half)), (half, otherwise())):
                    with branch_taken:  # rows past the last patch are stale scratch, and are never read back
                        sums = tile.start(rows)
                        tile.multiply(
                            sums, [data + i * self.data_row for i in range(rows)], 1, b, depth, ahead
                        )
                        for i, row in enumerate(sums):
                            for j, vector in enumerate(tile.unfold([total.get() for total in row])):
                                products.store(i * self.product_row + j * tile.lanes, vector)

    def _images_ahead(self, at: Bindings, patches: Index, point: Index) -> Iterator[Lookahead]:
        """While one tile of patches is multiplied, the memory that its output and the next input need arrives.

        Their lines are nearly contiguous, and each point takes its own piece of one.
        """
        k, g, x, n = self.k, self.g, self.site.operands[0], self.points[-1]
        line, piece = lang.divide_index(point, n)
        row = counter("row", math.prod(self.points[:-1]))
        taps = (*digits(row, self.points[:-1]), 0)
        coordinates = [axis.input(*place) for axis, *place in zip(g.axes, self.corners, self.phases, taps)]
        following = {**at, self.patch: at[self.patch] + patches, row: line}
        store = epilogue(self.site, self.index)
        own = {**at, self.cell: lang.minimum(line, k.size(self.cell.limit) - 1), self.step: 0, self.column: 0}
        for buffer, offset, pixel in [
            (x.buffer, k.index(x.address([self.image, *coordinates, 0]), following), x.strides[-2]),
            (
                store.buffer,
                k.index(store.address, own),
                (sizes.linear_in(store.address, self.step) or (0, 0))[0],
            ),
        ]:
            length = sizes.ceil_div(self.tile.rows * self.outputs[-1] * pixel, n)
            pace = sizes.ceil_div(length * buffer.dtype.itemsize * self.tile.fold, g.depth)
            yield Lookahead(k.pointer(buffer) + (offset + piece * k.size(length)), k.size(pace))

    def _transform_output(self, at: Bindings, panel: Index, products: Ptr) -> None:
        k, g, tile, bias = self.k, self.g, self.tile, self.site.operands[2]
        cell, step, column, channel = self.cell, self.step, self.column, self.index[-1]
        *line_bounds, step_bound = [(c, axis.outputs) for c, axis in zip(self.coordinates, g.axes)]
        write = self.site.writer(k, self.index, column)
        n, lanes = self.points[-1], tile.lanes
        halfway = lang.stack_array(tile.dtype, math.prod(self.outputs[:-1]) * n * lanes)

        first = panel * tile.width
        columns = lang.minimum(g.columns - first, tile.width)
        with loop(0, columns, lanes) as j:
            count = (
                lanes if g.columns % lanes == tile.width % lanes == 0 else lang.minimum(columns - j, lanes)
            )
            here = {**at, column: first + j}
            addend = k.pointer(bias.buffer).load(k.index(bias.address([channel]), here), lanes, count)
            # The last axis comes last, in a loop over the lines, so that the epilogue is written for one line.
            outer = [transform.result for transform in self.transforms[:-1]]
            for i in range(n):
                lines = _separable(
                    outer, lambda p, i=i: products.load((p * n + i) * self.product_stride + j, lanes)
                )  # type: ignore[misc]
                for line, value in enumerate(lines):
                    halfway.store((line * n + i) * lanes, value)
            with loop(k.size(cell.limit)) as line, when(is_inside(k, line_bounds, {**here, cell: line})):
                values = [halfway.load((line * n + i) * lanes, lanes) for i in range(n)]
                for i, value in enumerate(cook_toom.apply(self.transforms[-1].result, values)):
                    bindings = {**here, cell: line, step: i}
                    with when(is_inside(k, [step_bound], bindings)):
                        write(bindings, value + addend, count)


def _separable(matrices: Sequence[Array], load: Callable[[int], Val]) -> Iterator[Val]:
    """Applies a matrix along each axis of a row-major array of vectors, loading as late as it can."""
    if not matrices:
        yield load(0)
        return
    *outer, last = matrices
    n = last.shape[1]
    columns = [list(_separable(outer, lambda p, i=i: load(p * n + i))) for i in range(n)]  # type: ignore[misc]
    yield from itertools.chain.from_iterable(
        cook_toom.apply(last, line) for line in zip(*columns, strict=True)
    )
