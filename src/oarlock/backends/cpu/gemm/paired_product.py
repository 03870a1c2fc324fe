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
from oarlock.backends.cpu.gemm.tile import Lookahead, Sums
from oarlock.backends.cpu.indices import Bindings, counter, is_inside, whole_vectors
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.cpu.tasks import memo
from oarlock.backends.fusion.sites import Site
from oarlock.ir import F32, sizes
from oarlock.lang import Index, Ptr, Val, any_lane, loop, select_pointer, when
from oarlock.program import Buffer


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
            tile.balance(end - self.first_row, source, gains, k.pointer(self.block), k.pointer(self.masses))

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
            sums = tile.start(tile.rows)
            tile.multiply_rows(
                sums, self._row(at).pinned(), piece.weights.pinned(), piece.ahead, in_pairs=False
            )
            for i, row in enumerate(sums):
                with when(~lang.extract(is_even, i)):
                    tile.spill([row], spilled + i * tile.span)

    def _accumulate(self, sums: Sums, at: Bindings, b: Ptr, ahead: list[Lookahead]) -> None:
        self.tile.multiply_rows(sums, self._row(at).pinned(), b.pinned(), ahead, in_pairs=True)

    def _totals(self, at: Bindings, panel: Index, spilled: Ptr) -> list[Val]:
        totals, table = self.tile.load_row(spilled), self._weights(1, at, panel)
        return self.tile.restore(totals, self._row(at), table, self._is_even(at, panel))
