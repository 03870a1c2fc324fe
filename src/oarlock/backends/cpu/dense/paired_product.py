"""A product on the paired tile: each block of rows is balanced into scratch memory, and multiplied from there."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from oarlock import lang
from oarlock.backends.cpu.dense.anchor import Bindings, counter, is_inside, memo
from oarlock.backends.cpu.dense.pairing import PairedTile
from oarlock.backends.cpu.dense.product import Contraction, Product, Reading, panel_depth
from oarlock.backends.cpu.dense.tile import Lookahead, Sums
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.kernel import Kernel
from oarlock.backends.program import Buffer
from oarlock.backends.sites import Site
from oarlock.ir import F32, sizes
from oarlock.lang import Index, Ptr, Val, loop, select_pointer, when


def product(k: Kernel, isa: Isa, site: Site, c: Contraction) -> Product:
    """The emitter for a contraction's tile."""
    return (
        PairedProduct(k, isa, site, c, c.tile) if isinstance(c.tile, PairedTile) else Product(k, isa, site, c)
    )


class PairedProduct(Product):
    tile: PairedTile

    def __init__(self, k: Kernel, isa: Isa, site: Site, c: Contraction, tile: PairedTile) -> None:
        self.source = c.reading
        pieces = -(-tile.depth // panel_depth(isa, tile))
        piece, steps = counter("piece", pieces), -(-tile.third // pieces)
        own_steps = (
            steps if steps * pieces == tile.third else sizes.minimum(steps, tile.third - piece * steps)
        )
        balanced = Reading({piece: pieces}, piece * steps, piece * steps * 3, own_steps, 3 * steps)
        super().__init__(k, isa, site, replace(c, reading=balanced), row_size=tile.row_size)
        self.block = Buffer(F32, self.most_tiles * tile.rows * tile.row_size, private=True)
        self.first_row: Index = 0

    def _row(self, at: Bindings) -> Ptr:
        return self.k.pointer(self.block) + (at[self.c.row] - self.first_row) * self.tile.row_size

    def _prepare(self, bindings: Bindings, first_tile: Index, tiles: Index, key: Index | None = None) -> None:
        k, c, tile = self.k, self.c, self.tile
        self.first_row, is_new = first_tile * tile.rows, True
        if key is not None:
            latest = memo(k)
            is_new, latest[0] = latest[0] != key, key
        gains = k.pointer(c.weights[2].buffer) + k.index(c.weights[2].address([*c.matrix, 0]), bindings)
        end = lang.minimum(self.first_row + tiles * tile.rows, k.index(c.row.limit, bindings))
        # A tile's rows past the end are stale scratch, and are not stored.
        with when(is_new), loop(self.first_row, end) as row:
            at = {**bindings, c.row: row}
            tile.balance(self._gathered(at), gains, self._row(at))

    def _gathered(self, at: Bindings) -> Ptr:
        """A row's terms side by side: where they already are, or else copied into its place in the block."""
        k, r, lanes = self.k, self.source, self.tile.lanes
        (segment,) = r.loops
        if not r.bounds and r.a_at - r.b_row == sizes.substitute(r.a_at, {segment: 0}):
            return k.pointer(self.c.a) + k.index(r.a_at, {**at, segment: 0})
        assert isinstance(r.depth, int)
        zeros, row = lang.table(np.zeros(r.depth, F32)), self._row(at)
        with loop(k.size(segment.limit)) as tap:
            here = {**at, segment: tap}
            terms = select_pointer(
                is_inside(k, r.bounds, here), k.pointer(self.c.a) + k.index(r.a_at, here), zeros
            )
            with loop(0, r.depth, lanes) as unaligned:
                j = lang.minimum(unaligned, r.depth - lanes)  # the last vector overlaps the one before it
                row.store(k.index(r.b_row, here) + j, terms.load(j, lanes))
        return row

    def _accumulate(self, sums: Sums, at: Bindings, b: Ptr, ahead: list[Lookahead]) -> None:
        k, r = self.k, self.c.reading
        a, panel = self._row(at) + k.index(r.a_at, at), b + self.tile.width * k.index(r.b_row, at)
        self.tile.multiply_pairs(sums, a.pinned(), panel.pinned(), k.index(r.depth, at), ahead)

    def _totals(self, at: Bindings, panel: Index, spilled: Ptr) -> list[Val]:
        return self.tile.restore(self.tile.load_row(spilled), self._row(at), self._weights(1, at, panel))
