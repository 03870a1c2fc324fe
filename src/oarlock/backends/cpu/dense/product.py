"""The loops around the register tile: one kernel for matmul, direct convolution and their gradients."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from oarlock import lang
from oarlock.backends.cpu.dense.anchor import epilogue
from oarlock.backends.cpu.dense.indices import Bindings, Bound, is_inside, split_index
from oarlock.backends.cpu.dense.sharing import Tasks
from oarlock.backends.cpu.dense.tile import CACHE_LINE_BYTES, Lookahead, Sums, Tile
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.formulas import Load, is_guard, walk
from oarlock.backends.kernel import Kernel
from oarlock.backends.program import Buffer, View
from oarlock.backends.sites import Site
from oarlock.ir import Shape, Size, Symbol, sizes
from oarlock.lang import Index, Ptr, Val, loop, otherwise, select_pointer, when

_LEAST_BLOCK_TILES = 8
_LEAST_BLOCK_CYCLES = 4096
_LEAST_PREFETCHED_BYTES = 32 << 10


@dataclass(frozen=True)
class Reading:
    """The sum over segments, and over k < depth, of a[a_at + k * step] * b[b_row + k, column].

    A segment is a run of k over which the addresses are linear, such as one tap of a filter.
    """

    #: The counters that name a segment, and how far each runs. That may be short of its limit.
    loops: Mapping[Symbol, Size]
    a_at: Size
    b_row: Size
    depth: Size
    longest_depth: Size
    step: Size = 1
    bounds: Sequence[Bound] = ()
    row_stride: Size = 0


@dataclass(frozen=True)
class Contraction:
    """result[index] = bias + a reading, whose addresses are sizes over these counters.

    Batches share nothing, and branches share the memory of the left operand.
    """

    tile: Tile
    batch: Symbol
    branch: Symbol
    row: Symbol
    column: Symbol
    a: Buffer
    #: As `Tile.pack_weights` makes them, and which of their matrices is b.
    weights: Sequence[View]
    matrix: Shape
    #: It has one counter, and `a` counts as zero outside its bounds.
    reading: Reading
    index: Shape
    index_bounds: Sequence[Bound] = ()  # outside these, nothing is stored
    #: A quicker reading with rows `row_stride` apart, for the tiles whose first row is inside its bounds.
    interior: Reading | None = None


def panel_depth(isa: Isa, tile: Tile) -> int:
    """The most k for which a piece of a panel, and the next one, stay in L2 beside the left operand."""
    return isa.l2_bytes // 4 // (tile.width * tile.operand.itemsize) // tile.stride * tile.stride


class Product:
    """Emits a contraction. A block of rows stays in cache while each panel of columns passes over it.

    A panel too deep for L2 passes in chunks of segments, and the block's sums wait in scratch memory.
    """

    def __init__(self, k: Kernel, site: Site, c: Contraction) -> None:
        self.k, self.c, self.tile, isa = k, c, c.tile, k.isa
        self.write = site.writer(k, c.index, c.column)
        loads = (part for part in walk(epilogue(site, c.index), stop=is_guard) if isinstance(part, Load))
        self.residuals = [x for x in loads if {c.row, c.column} <= x.symbols and not x.buffer.private]
        self.panels = c.tile.panels(c.column.limit)
        self.tiles = sizes.ceil_div(c.row.limit, c.tile.rows)

        (self.segment,) = c.reading.loops
        segments, depth = self.segment.limit, sizes.maximum(c.reading.longest_depth, 1)
        most_segments = sizes.maximum(panel_depth(isa, c.tile) // depth, 1)
        self.chunks = sizes.maximum(sizes.ceil_div(segments, most_segments), 1)
        self.chunk_segments = sizes.ceil_div(segments, self.chunks)
        self.tile_cycles = (segments * depth // c.tile.stride + 4) * c.tile.rows * c.tile.vectors // 2

        b = c.weights[0]
        weight_bytes = sizes.interval(c.branch.limit * sizes.product(b.shape[-2:]) * b.dtype.itemsize)[1]
        self.prefetches = weight_bytes >= _LEAST_PREFETCHED_BYTES and b.buffer.data is not None
        if weight_bytes > isa.l2_bytes // 4:
            # The weights stream past, so they should serve as many rows as L2 holds. But cores share out the
            # blocks before the panels, and that moves less memory once the rows outweigh the weights.
            fitting = isa.l2_bytes // 2 // (sizes.maximum(depth, c.tile.span) * c.a.dtype.itemsize)
            outweighing = segments * depth * c.column.limit // (depth + c.column.limit)
            most_tiles = sizes.minimum(fitting, outweighing) // c.tile.rows
        else:
            most_tiles = _LEAST_BLOCK_CYCLES // self.tile_cycles
        self.most_tiles = sizes.maximum(most_tiles, _LEAST_BLOCK_TILES)

        self.held_stride = 0 if self.chunks == 1 else c.tile.rows * c.tile.span
        held = c.tile.rows * c.tile.span + (self.most_tiles - 1) * self.held_stride
        self.spilled = Buffer(c.tile.dtype, held, private=True)

    def emit_tasks(self) -> Size:
        """The whole contraction, in tasks. Returns their number."""
        k, c = self.k, self.c
        fewest = sizes.maximum(sizes.ceil_div(self.tiles, self.most_tiles), 1)
        blocks = fewest + fewest % 2 * sizes.minimum(fewest - 1, 1)  # one, or an even number
        shape, length = (
            (c.batch.limit, blocks, c.branch.limit, self.panels),
            sizes.ceil_div(self.tiles, blocks),
        )
        tasks = Tasks(sizes.product(shape), length, self.tile_cycles)
        with tasks.runs(k) as (run, begin, end):
            batch, block, branch, panel = split_index(k, run, shape)
            first, last = (
                lang.divide_index(i * k.size(self.tiles), k.size(blocks))[0] for i in (block, block + 1)
            )
            end = lang.minimum(end, last - first)
            with when(begin < end):
                bindings = {c.batch: batch, c.branch: branch}
                self._prepare(bindings, first, last - first, key=run - panel + 1)
                self._panel(bindings, panel, first + begin, end - begin)
        return tasks.count

    def emit_all(self, bindings: Bindings) -> None:
        """Every branch and row of the batch that `bindings` name, as a stage of a strip."""
        k, c = self.k, self.c
        most, tiles = k.size(self.most_tiles), k.index(self.tiles, bindings)
        with loop(0, tiles, most) as first, loop(k.size(c.branch.limit)) as branch:
            here, count = {**bindings, c.branch: branch}, lang.minimum(most, tiles - first)
            self._prepare(here, first, count)
            with loop(k.size(self.panels)) as panel:
                self._panel(here, panel, first, count)

    def _panel(self, bindings: Bindings, panel: Index, first_tile: Index, tiles: Index) -> None:
        k, c, tile = self.k, self.c, self.tile
        b = self._weights(0, bindings, panel)
        bias = self._weights(1, bindings, panel) if len(c.weights) > 1 else None
        chunks, length = k.size(self.chunks), k.size(self.chunk_segments)
        with loop(chunks) as chunk:
            begin = chunk * length
            end = lang.minimum(begin + length, k.index(c.reading.loops[self.segment], bindings))
            ahead = []
            if self.prefetches:
                this = b + tile.width * k.index(c.reading.b_row, {**bindings, self.segment: begin})
                following = this + k.size(self.chunk_segments * c.reading.longest_depth * tile.width)
                ahead = [Lookahead(following, lang.ceil_div(tile.loop_bytes, tiles))]
            with loop(tiles) as t:
                at = {**bindings, c.row: (first_tile + t) * tile.rows}
                rows = lang.minimum(k.index(c.row.limit, bindings) - at[c.row], tile.rows)
                spilled = k.pointer(self.spilled) + t * self.held_stride
                self._prefetch_residuals(at, panel, rows)
                for height, interior in self._variants(at, panel, rows):
                    sums = self._start(height, bias, spilled, chunk)
                    if interior:
                        self._accumulate_interior(sums, interior, at, b)
                    else:
                        with loop(begin, end) as segment:
                            self._accumulate(sums, {**at, self.segment: segment}, b, ahead)
                    tile.spill(sums, spilled)
                with when(chunk == chunks - 1):
                    self._finish(at, panel, rows, spilled)

    def _weights(self, which: int, bindings: Bindings, panel: Index) -> Ptr:
        k, view = self.k, self.c.weights[which]
        first = k.index(view.address([*self.c.matrix, 0, 0]), bindings)
        return k.pointer(view.buffer) + (first + panel * k.size(view.strides[-2]))

    def _prepare(self, bindings: Bindings, first_tile: Index, tiles: Index, key: Index | None = None) -> None:
        """What a block of rows needs before its first panel. Blocks with the same `key` are the same."""

    def _totals(self, at: Bindings, panel: Index, spilled: Ptr) -> list[Val]:
        """The results in one spilled row."""
        return self.tile.unfold(self.tile.load_row(spilled))

    def _prefetch_residuals(self, at: Bindings, panel: Index, rows: Index) -> None:
        """What the epilogue reads arrives while the tile is multiplied."""
        for load in self.residuals:
            with loop(rows) as i:
                here = {**at, self.c.row: at[self.c.row] + i, self.c.column: panel * self.tile.width}
                first = self.k.pointer(load.buffer) + self.k.index(load.address, here)
                for column in range(0, self.tile.width, CACHE_LINE_BYTES // load.dtype.itemsize):
                    first.prefetch(column)

    def _variants(self, at: Bindings, panel: Index, rows: Index) -> Iterator[tuple[int, Reading | None]]:
        """Opens, in turn, each branch that a tile may take: the interior one, a whole tile, or half."""
        full, half, interior = self.tile.rows, (self.tile.rows + 1) // 2, self.c.interior
        rest = self.c.row.limit % full
        if interior and self.chunks == 1:
            with when(is_inside(self.k, interior.bounds, at)):
                yield full, interior
            with otherwise():
                yield full, None
        elif half == full or (isinstance(rest, int) and not 0 < rest <= half):
            yield full, None
        else:
            yield from ((height, None) for height in self.tile.heights(rows))

    def _start(self, rows: int, bias: Ptr | None, spilled: Ptr, chunk: Index) -> Sums:
        """The bias in the first chunk, and the sums so far in the others."""
        if self.chunks == 1:
            return self.tile.start(rows, bias)
        bias = bias or lang.table(np.zeros(self.tile.span, self.tile.dtype))
        return self.tile.start(
            rows, select_pointer(chunk == 0, bias, spilled), lang.where(chunk == 0, 0, self.tile.span)
        )

    def _accumulate(self, sums: Sums, at: Bindings, b: Ptr, ahead: list[Lookahead]) -> None:
        """One segment. Rows past the end repeat the last one, and are not stored."""
        k, c, r = self.k, self.c, self.c.reading
        last = k.index(c.row.limit, at) - 1
        each = [at, *({**at, c.row: lang.minimum(at[c.row] + i, last)} for i in range(1, len(sums)))]
        a = [k.pointer(c.a) + k.index(r.a_at, bindings) for bindings in each]
        panel, depth, step = (
            (b + self.tile.width * k.index(r.b_row, at)).pinned(),
            k.index(r.depth, at),
            k.size(r.step),
        )
        if not r.bounds:
            self.tile.multiply(sums, [row.pinned() for row in a], step, panel, depth, ahead)
            return
        assert isinstance(depth, int)
        zeros = lang.table(np.zeros(max(depth, 1), c.a.dtype))
        inside = [is_inside(k, r.bounds, bindings) for bindings in each]
        a = [select_pointer(ok, row, zeros).pinned() for ok, row in zip(inside, a)]
        if r.step == 1:
            self.tile.multiply(sums, a, 1, panel, depth, ahead)
            return
        for row_sums, row, ok in zip(
            sums, a, inside
        ):  # each has its own step, since the zeros are contiguous
            self.tile.multiply([row_sums], [row], lang.where(ok, step, 0), panel, depth)

    def _accumulate_interior(self, sums: Sums, r: Reading, at: Bindings, b: Ptr) -> None:
        k = self.k
        with ExitStack() as nest:
            at = {
                **at,
                **{tap: nest.enter_context(loop(k.index(count, at))) for tap, count in r.loops.items()},
            }
            first = (k.pointer(self.c.a) + k.index(r.a_at, at)).pinned()
            a = [first + i * k.size(r.row_stride) for i in range(len(sums))]
            self.tile.multiply(
                sums, a, k.size(r.step), b + self.tile.width * k.index(r.b_row, at), k.size(r.depth)
            )

    def _finish(self, at: Bindings, panel: Index, rows: Index, spilled: Ptr) -> None:
        """The epilogue. It is a loop over the spilled rows, so that its code is written only once."""
        c, tile = self.c, self.tile
        for columns in self._widths(panel):
            with loop(rows) as i:
                here = {**at, c.row: at[c.row] + i}
                with when(is_inside(self.k, c.index_bounds, here)):
                    for j, vector in enumerate(self._totals(here, panel, spilled + i * tile.span)):
                        count = lang.minimum(columns - j * tile.lanes, tile.lanes)
                        with when(count > 0):
                            self.write({**here, c.column: panel * tile.width + j * tile.lanes}, vector, count)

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
