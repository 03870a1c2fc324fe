"""A product on the paired tile: each block of rows is first balanced into scratch memory.

A row that is too uneven for a panel takes plain products there, which changes no bit of any other row.
"""

from __future__ import annotations

from oarlock import lang
from oarlock.backends.cpu.gemm.contraction import Contraction, Reading
from oarlock.backends.cpu.gemm.paired_tile import PairedTile
from oarlock.backends.cpu.gemm.product import Piece
from oarlock.backends.cpu.gemm.staging import StagedProduct
from oarlock.backends.cpu.indices import Bindings, whole_vectors
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.fusion.sites import Site
from oarlock.ir import F32, I64
from oarlock.lang import Index, Ptr, Val, any_lane, loop, when
from oarlock.program import Buffer

_LEAST_CALLED_DEPTH = 64  # a call adds a twentieth to a tile half as deep


class PairedProduct(StagedProduct):
    tile: PairedTile

    def __init__(self, k: Kernel, site: Site, c: Contraction, tile: PairedTile) -> None:
        super().__init__(k, site, c, tile.depth, tile.row_size)
        self.masses = Buffer(F32, self.most_rows + tile.lanes, private=True)

    def _stage(self, bindings: Bindings, rows: Index) -> None:
        k, c, tile = self.k, self.c, self.tile
        gains = k.pointer(c.weights[2].buffer) + k.index(c.weights[2].address([*c.matrix, 0]), bindings)

        def source(i: Index) -> Ptr:
            at = {**bindings, c.row: self.first_row + i}
            return self._source_row(at) if self.is_contiguous else self._row(at)

        if not self.is_contiguous:
            with (
                loop(rows) as i,
                self._taps({**bindings, c.row: self.first_row + i}) as (terms, place, length),
            ):
                with whole_vectors(length, tile.lanes) as j:
                    source(i).store(place + j, terms.load(j, tile.lanes))
        sources = lang.stack_array(I64, tile.lanes)
        with loop(0, rows, tile.lanes) as first:
            some = lang.as_val(lang.minimum(rows - first, tile.lanes))
            with loop(some) as i:
                sources[i] = source(first + i).address()
            balanced = k.pointer(self.block) + first * tile.row_size
            tile.balance(some, sources, gains, balanced, k.pointer(self.masses) + first)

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
