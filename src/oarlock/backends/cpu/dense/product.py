"""The loops around the register tile: one kernel for matmul, direct convolution and their gradients."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from oarlock import lang
from oarlock.backends.cpu.dense.anchor import CACHE_LINE_BYTES, Bindings, Bound, Tasks, epilogue, is_inside
from oarlock.backends.cpu.dense.tile import Lookahead, Sums, Tile
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.formulas import Load, Store, is_guard, walk
from oarlock.backends.kernel import Kernel
from oarlock.backends.program import Buffer
from oarlock.backends.sites import Site
from oarlock.ir import Shape, Size, Symbol, sizes
from oarlock.lang import Index, Ptr, Val, loop, otherwise, select_pointer, when

_LEAST_BLOCK_TILES = 8
_LEAST_PREFETCHED_BYTES = 32 << 10


@dataclass(frozen=True)
class Contraction:
    """result[index] = bias + the sum over segments and k < depth of a[a_at + k * step] * b[b_at + k, column].

    The addresses are sizes over five counters. Batches share nothing; branches share the left operand's
    memory; a segment is a run of k over which its address is linear, such as one tap of a filter.
    """

    tile: Tile
    batch: Symbol
    branch: Symbol
    row: Symbol
    segment: Symbol
    column: Symbol
    segments: Size  # may be fewer than the counter's limit in some branches
    depth: Size
    longest_depth: Size
    a: Buffer
    a_at: Size
    step: Size
    b: Buffer
    b_at: Size  # in the branch's first panel
    panel_stride: Size
    index: Shape
    bias: Buffer | None = None
    bias_at: Size = 0
    a_bounds: Sequence[Bound] = ()  # outside these, a counts as zero
    index_bounds: Sequence[Bound] = ()  # outside these, nothing is stored
    #: Multiplies a whole tile faster if it can: (bindings of its first row, b) -> (whether, how).
    shortcut: Callable[[Bindings, Ptr], tuple[Val | bool, Callable[[Sums], None]]] | None = None


def panel_depth(isa: Isa, tile: Tile) -> int:
    """The most k for which a piece of a panel, and the next one, stay in L2 beside the left operand."""
    return isa.l2_bytes // 4 // (tile.width * tile.operand.itemsize) // tile.stride * tile.stride


class Product:
    """Emits a contraction. A block of rows stays in cache while each panel of columns passes over it."""

    def __init__(self, k: Kernel, isa: Isa, site: Site, c: Contraction) -> None:
        self.k, self.c, self.tile = k, c, c.tile
        self.write = site.writer(k, c.index, c.column)
        parts = walk(epilogue(site, c.index), stop=is_guard)
        self.operands = [
            x
            for x in parts
            if (isinstance(x, Load) or os.environ.get("OARLOCK_PW") and isinstance(x, Store))
            and {c.row, c.column} <= sizes.symbols_of(x.sizes)
            and not x.buffer.private
        ]
        self.panels = c.tile.panels(c.column.limit)
        self.tiles = sizes.ceil_div(c.row.limit, c.tile.rows)

        total_depth = sizes.maximum(c.segment.limit * c.longest_depth, 1)
        most_segments = sizes.maximum(panel_depth(isa, c.tile) // sizes.maximum(c.longest_depth, 1), 1)
        self.chunks = sizes.maximum(sizes.ceil_div(c.segment.limit, most_segments), 1)
        self.chunk_segments = sizes.ceil_div(c.segment.limit, self.chunks)
        self.tile_cycles = (total_depth // c.tile.stride + 4) * c.tile.rows * c.tile.vectors // 2

        weight_bytes = sizes.interval(c.branch.limit * self.panels * c.panel_stride * c.b.dtype.itemsize)[1]
        self.prefetches = weight_bytes >= _LEAST_PREFETCHED_BYTES and c.b.data is not None
        if weight_bytes > isa.l2_bytes // 4:  # the weights stream past, so let them serve many rows
            tile_bytes = c.tile.rows * sizes.maximum(c.longest_depth, c.tile.span) * c.a.dtype.itemsize
            most_tiles = isa.l2_bytes // 2 // tile_bytes
            if isinstance(total_depth, int) and isinstance(columns := c.column.limit, int):
                # Cores share out the blocks first. That is better once the rows outweigh the weights.
                even_rows = total_depth * columns // (sizes.maximum(c.longest_depth, 1) + columns)
                most_tiles = sizes.minimum(most_tiles, even_rows // c.tile.rows)
            most_tiles = sizes.maximum(most_tiles, _LEAST_BLOCK_TILES)
        else:
            most_tiles = sizes.maximum(4096 // self.tile_cycles, _LEAST_BLOCK_TILES)
        blocks = sizes.ceil_div(self.tiles, most_tiles)
        self.blocks = sizes.maximum(
            blocks + blocks % 2 * sizes.minimum(blocks - 1, 1), 1
        )  # one, or an even number
        self.block_tiles = sizes.ceil_div(self.tiles, self.blocks)

        self.most_tiles = most_tiles
        held_tiles = 1 if self.chunks == 1 else most_tiles
        self.spilled = Buffer(c.tile.dtype, held_tiles * c.tile.rows * c.tile.span, private=True)
        self.held_stride = 0 if self.chunks == 1 else c.tile.rows * c.tile.span

    def emit_tasks(self) -> Size:
        """The whole contraction, in tasks. Returns their number."""
        k, c = self.k, self.c
        shape = (c.batch.limit, self.blocks, c.branch.limit, self.panels)
        tasks = Tasks(sizes.product(shape), self.block_tiles, self.tile_cycles)
        with tasks.runs(k) as (run, begin, end):
            batch, block, branch, panel = split_index(k, run, shape)
            first = block * k.size(self.block_tiles)
            end = lang.minimum(end, k.size(self.tiles) - first)
            with when(begin < end):
                self._panel({c.batch: batch, c.branch: branch}, panel, first + begin, end - begin)
        return tasks.count

    def emit_all(self, bindings: Bindings) -> None:
        """Every branch and row of the batch that `bindings` name, as a stage of a strip."""
        k, c = self.k, self.c
        block_tiles, tiles = k.size(self.most_tiles), k.index(self.tiles, bindings)
        with loop(0, tiles, block_tiles) as first, loop(k.size(c.branch.limit)) as branch:
            with loop(k.size(self.panels)) as panel:
                self._panel(
                    {**bindings, c.branch: branch}, panel, first, lang.minimum(block_tiles, tiles - first)
                )

    def _panel(self, bindings: Bindings, panel: Index, first_tile: Index, tiles: Index) -> None:
        k, c, tile = self.k, self.c, self.tile
        b = k.pointer(c.b) + panel * k.size(c.panel_stride)
        bias = c.bias and k.pointer(c.bias) + (k.index(c.bias_at, bindings) + panel * tile.span)
        chunks, length = k.size(self.chunks), k.size(self.chunk_segments)
        with loop(chunks) as chunk:
            begin = chunk * length
            end = lang.minimum(begin + length, k.index(c.segments, bindings))
            ahead = None
            if self.prefetches:
                this = b + k.index(c.b_at, {**bindings, c.segment: begin})
                ahead = Lookahead(
                    this + k.size(self.chunk_segments * c.longest_depth * tile.width), tile, tiles
                )
            with loop(tiles) as t:
                first_row = (first_tile + t) * tile.rows
                rows = lang.minimum(k.index(c.row.limit, bindings) - first_row, tile.rows)
                spilled = k.pointer(self.spilled) + t * self.held_stride
                at = {**bindings, c.row: first_row}
                self._prefetch_operands(at, panel, rows)
                for height, shortcut in self._variants(at, b, rows):
                    sums = self._start(height, bias, spilled, chunk)
                    if shortcut:
                        shortcut(sums)
                    else:
                        self._accumulate(sums, at, b, begin, end, ahead)
                    tile.spill(sums, spilled)
                with when(chunk == chunks - 1):
                    self._finish(at, panel, rows, spilled)

    def _prefetch_operands(self, at: Bindings, panel: Index, rows: Index) -> None:
        """What the epilogue reads, such as a residual, arrives while the tile is multiplied."""
        if not self.operands:
            return
        with loop(rows) as i:
            here = {**at, self.c.row: at[self.c.row] + i, self.c.column: panel * self.tile.width}
            for load in self.operands:
                first = self.k.pointer(load.buffer) + self.k.index(load.address, here)
                for column in range(0, self.tile.width, CACHE_LINE_BYTES // load.dtype.itemsize):
                    first.prefetch(column)

    def _variants(
        self, at: Bindings, b: Ptr, rows: Index
    ) -> Iterator[tuple[int, Callable[[Sums], None] | None]]:
        """Opens, in turn, each branch that a tile may take: the shortcut, half a tile, or a whole one."""
        full, half = self.tile.rows, (self.tile.rows + 1) // 2
        if self.c.shortcut and self.chunks == 1:
            applies, shortcut = self.c.shortcut(at, b)
            with when(applies):
                yield full, shortcut
            with otherwise():
                yield full, None
        elif isinstance(rest := self.c.row.limit % full, int) and not 0 < rest <= half < full:
            yield full, None
        else:
            with when(rows > half):
                yield full, None
            with otherwise():
                yield half, None

    def _start(self, rows: int, bias: Ptr | None, spilled: Ptr, chunk: Index) -> Sums:
        """The bias in the first chunk, and the sums so far in the others."""
        if self.chunks == 1:
            return self.tile.start(rows, bias)
        bias = bias or lang.table(np.zeros(self.tile.span, self.tile.dtype))
        return self.tile.start(
            rows, select_pointer(chunk == 0, bias, spilled), lang.where(chunk == 0, 0, self.tile.span)
        )

    def _accumulate(
        self, sums: Sums, at: Bindings, b: Ptr, begin: Index, end: Index, ahead: Lookahead | None
    ) -> None:
        k, c = self.k, self.c
        # Rows past the end repeat the last one, and are not stored.
        rows = [
            lang.minimum(at[c.row] + i, k.index(c.row.limit, at) - 1) if i else at[c.row]
            for i in range(len(sums))
        ]
        with loop(begin, end) as segment:
            here = {**at, c.segment: segment}
            panel, depth, step = (b + k.index(c.b_at, here)).pinned(), k.index(c.depth, here), k.size(c.step)
            each = [{**here, c.row: row} for row in rows]
            a = [k.pointer(c.a) + k.index(c.a_at, bindings) for bindings in each]
            if not c.a_bounds:
                self.tile.multiply(sums, [row.pinned() for row in a], step, panel, depth, ahead)
                return
            assert isinstance(depth, int)
            zeros = lang.table(np.zeros(max(depth, 1), c.a.dtype))
            inside = [is_inside(k, c.a_bounds, bindings) for bindings in each]
            # The zeros are contiguous, so a strided operand is taken one k at a time.
            for first, count in [(0, depth)] if c.step == 1 else [(i, 1) for i in range(depth)]:
                chosen = [
                    select_pointer(ok, row + first * step, zeros).pinned()
                    for ok, row in zip(inside, a, strict=True)
                ]
                self.tile.multiply(sums, chosen, 1, panel + first * self.tile.width, count, ahead)

    def _finish(self, at: Bindings, panel: Index, rows: Index, spilled: Ptr) -> None:
        """The epilogue. It is a loop over the spilled rows, so that its code is written only once."""
        c, tile = self.c, self.tile
        first = panel * tile.width
        for columns in self._widths(panel):
            with loop(rows) as i:
                here = {**at, c.row: at[c.row] + i}
                with when(is_inside(self.k, c.index_bounds, here)):
                    for j, vector in enumerate(tile.unfold(tile.load_row(spilled + i * tile.span))):
                        count = lang.minimum(columns - j * tile.lanes, tile.lanes)
                        with when(count > 0):
                            self.write({**here, c.column: first + j * tile.lanes}, vector, count)

    def _widths(self, panel: Index) -> Iterator[Index]:
        """Opens a branch for whole panels and one for the last, each with its number of columns."""
        last = self.c.column.limit - (self.panels - 1) * self.tile.width
        if self.panels == 1 or last == self.tile.width:
            yield self.k.size(last)
            return
        with when(panel < self.k.size(self.panels) - 1):
            yield self.tile.width
        with otherwise():
            yield self.k.size(last)


def split_index(k: Kernel, position: Index, shape: Shape) -> list[Index]:
    """The row-major index at `position`."""
    index: list[Index] = []
    for axis in range(len(shape) - 1, -1, -1):
        if all(size == 1 for size in shape[:axis]):
            return [*[0] * axis, position if shape[axis] != 1 else 0, *index]
        position, digit = lang.divide_index(position, k.size(shape[axis]))
        index.insert(0, digit)
    return index
