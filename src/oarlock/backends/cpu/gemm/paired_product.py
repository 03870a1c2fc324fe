"""A product on the paired tile: each block of rows is first balanced into scratch memory.

A row that is too uneven for a panel takes plain products there, which changes no bit of any other row.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from oarlock import lang
from oarlock.backends.cpu.gemm.contraction import Contraction, Reading
from oarlock.backends.cpu.gemm.paired_tile import PairedTile
from oarlock.backends.cpu.gemm.product import Piece, Product
from oarlock.backends.cpu.indices import Bindings, counter, is_inside, whole_vectors
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.cpu.tasks import memo
from oarlock.backends.fusion.sites import Site
from oarlock.ir import F32, I64, sizes
from oarlock.lang import Index, Ptr, Val, any_lane, loop, select_pointer, when
from oarlock.program import Buffer

_LEAST_CALLED_DEPTH = 64  # a call adds a twentieth to a tile half as deep


def emitter_for(k: Kernel, site: Site, c: Contraction) -> Product:
    """The emitter for a contraction's tile."""
    return PairedProduct(k, site, c, c.tile) if isinstance(c.tile, PairedTile) else Product(k, site, c)


class PairedProduct(Product):
    tile: PairedTile

    def __init__(self, k: Kernel, site: Site, c: Contraction, tile: PairedTile) -> None:
        self.source = c.reading
        balanced = Reading({counter("whole", 1): 1}, 0, 0, tile.depth, tile.depth)
        super().__init__(k, site, replace(c, reading=balanced))
        self.block = Buffer(F32, self.cut.most_tiles * tile.rows * tile.row_size, private=True)
        self.masses = Buffer(F32, self.cut.most_tiles * tile.rows + tile.lanes, private=True)
        self.first_row: Index = 0

    def _row(self, at: Bindings) -> Ptr:
        return self.k.pointer(self.block) + (at[self.c.row] - self.first_row) * self.tile.row_size

    def _prepare(self, bindings: Bindings, first_tile: Index, tiles: Index, key: Index | None = None) -> None:
        k, c, tile = self.k, self.c, self.tile
        self.first_row = first_tile * tile.rows
        is_new: Val | bool = True
        if key is not None:
            latest = memo(k)
            is_new, latest[0] = latest[0] != key, key
        gains = k.pointer(c.weights[2].buffer) + k.index(c.weights[2].address([*c.matrix, 0]), bindings)
        end = lang.minimum(self.first_row + tiles * tile.rows, k.index(c.row.limit, bindings))
        (segment,), a_at = self.source.loops, self.source.a_at
        start = sizes.substitute(a_at, {segment: 0})
        is_contiguous = not self.source.bounds and a_at - self.source.b_row == start

        def source(i: Index) -> Ptr:
            at = {**bindings, c.row: self.first_row + i}
            return k.pointer(c.a) + k.index(start, at) if is_contiguous else self._row(at)

        with when(is_new):  # a tile's rows past the end stay stale scratch, and are not stored
            if not is_contiguous:
                with loop(self.first_row, end) as row, loop(k.size(segment.limit)) as tap:
                    self._gather({**bindings, c.row: row, segment: tap})
            sources, count = lang.stack_array(I64, tile.lanes), end - self.first_row
            with loop(0, count, tile.lanes) as first:
                some = lang.as_val(lang.minimum(count - first, tile.lanes))
                with loop(some) as i:
                    sources[i] = source(first + i).address()
                rows = k.pointer(self.block) + first * tile.row_size
                tile.balance(some, sources, gains, rows, k.pointer(self.masses) + first)

    def _gather(self, at: Bindings) -> None:
        """Copies one segment of a row to its place in the block."""
        k, r, lanes = self.k, self.source, self.tile.lanes
        assert isinstance(r.depth, int)
        zeros, place = lang.table(np.zeros(r.depth, F32)), self._row(at) + k.index(r.b_row, at)
        terms = select_pointer(is_inside(k, r.bounds, at), k.pointer(self.c.a) + k.index(r.a_at, at), zeros)
        with whole_vectors(r.depth, lanes) as j:
            place.store(j, terms.load(j, lanes))

    def _is_even(self, at: Bindings, panel: Index, rows: int = 1) -> Val:
        """For each of some rows, whether its pairs with the panel are accurate."""
        masses = self.k.pointer(self.masses).load(at[self.c.row] - self.first_row, rows)
        return masses >= self.tile.least_mass(self._weights(1, at, panel))

    def _tile(self, at: Bindings, piece: Piece, rows: Index, spilled: Ptr) -> None:
        tile, lanes = self.tile, 1 << (self.tile.rows - 1).bit_length()
        is_even, exists = self._is_even(at, piece.panel, lanes), lang.first_lanes(rows, lanes)
        with when(any_lane(is_even & exists)):
            super()._tile(at, piece, rows, spilled)
        with when(any_lane(~is_even & exists)):
            tile.multiply_plainly(lang.lane_bits(~is_even), self._row(at), piece.weights, spilled)

    def _multiply(
        self,
        at: Bindings,
        piece: Piece,
        spilled: Ptr,
        height: int,
        skipped: Index = 0,
        interior: Reading | None = None,
    ) -> None:
        assert piece.bias and skipped == 0 and not interior
        stream = piece.ahead[0].lend(self.tile.steps) if piece.ahead else ()
        multiply = PairedTile.multiply_rows
        if self.tile.depth >= _LEAST_CALLED_DEPTH:
            multiply = lang.routine(multiply)
        multiply(self.tile, height, self._row(at), piece.weights, piece.bias, spilled, *stream)

    def _totals(self, at: Bindings, panel: Index, spilled: Ptr) -> list[Val]:
        totals, table = self.tile.load_row(spilled), self._weights(1, at, panel)
        return self.tile.restore(totals, self._row(at), table, self._is_even(at, panel))
