"""Winograd convolution. A block of patches is transformed, multiplied and transformed back while in L2."""

from __future__ import annotations

import math

from oarlock import lang
from oarlock.backends.cpu.dense.anchor import CACHE_LINE_BYTES, Bindings, Dense, Tasks, memo, split_index
from oarlock.backends.cpu.dense.pairing import PairedTile
from oarlock.backends.cpu.dense.patches import PatchEmitter, Patches
from oarlock.backends.cpu.dense.tile import Lookahead, Tile
from oarlock.backends.cpu.dense.weights import best_tile, pack
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.kernel import Kernel
from oarlock.backends.program import Buffer
from oarlock.backends.sites import Site
from oarlock.ir import F32, Size, TensorType, Value, sizes
from oarlock.lang import Index, Ptr, loop, otherwise, when

_FEW_PATCHES, _MOST_PATCHES = 16, 48


class WinogradConv(Dense):
    """The operands are x, the bias, and the packed filters: a matrix for each branch and point."""

    patches: Patches
    tile: Tile

    @staticmethod
    def tile_for(isa: Isa, patches: Patches, paired: bool) -> Tile:
        g, rows = patches.geometry, patches.count
        if not _is_wide(isa, patches):
            return best_tile(isa, F32, rows, g.depth, g.columns, run=g.depth, paired=paired)
        # Few tiles share each piece of the filters, and each fetches at most a cache line a step of the next.
        rows = rows if isinstance(rows, int) else _FEW_PATCHES
        return best_tile(
            isa, F32, rows, g.depth, g.columns, run=g.depth, paired=paired, most_bytes=2 * CACHE_LINE_BYTES
        )

    @classmethod
    def apply(
        cls, patches: Patches, tile: Tile, result: TensorType, x: Value, w: Value, bias: Value
    ) -> Value:
        return cls(result, patches.geometry.flops, patches, tile)(x, bias, *pack(tile, patches.filters(w)))

    @property
    def algorithm(self) -> str:
        return f"winograd {self.patches}, {self.tile}"

    def emit(self, k: Kernel, isa: Isa, site: Site) -> Size:
        return _Blocks(self, k, isa, site).emit()


def _is_wide(isa: Isa, patches: Patches) -> bool:
    """Whether the transformed filters are well beyond what L2 holds. Then the image is usually small."""
    g = patches.geometry
    return math.prod(patches.points) * g.depth * g.columns * F32.itemsize > 1.5 * isa.l2_bytes


class _Blocks:
    """Scratch memory holds a block's `data` and one panel's `products`, as a matrix for each point."""

    def __init__(self, op: WinogradConv, k: Kernel, isa: Isa, site: Site) -> None:
        g, tile = op.patches.geometry, op.tile
        self.k, self.g, self.tile, self.weights = k, g, tile, site.operands[2:]
        self.emitter, self.points = PatchEmitter(k, op.patches, site), math.prod(op.patches.points)
        self.is_wide = _is_wide(isa, op.patches)

        self.data_row, self.product_row = (-(-n // tile.lanes) * tile.lanes for n in (g.depth, tile.width))
        if isinstance(tile, PairedTile):
            self.data_row = tile.row_size
        patch_bytes = self.points * (self.data_row + self.product_row) * F32.itemsize
        self.most_patches = (
            max(min(isa.l2_bytes * 5 // 8 // patch_bytes, _MOST_PATCHES) // tile.rows, 2) * tile.rows
        )
        # The matrices are a cache line further apart than they need be, so that they fall into different sets.
        gap = CACHE_LINE_BYTES // F32.itemsize
        self.data_stride = self.most_patches * self.data_row + gap
        self.product_stride = self.most_patches * self.product_row + gap
        self.latest = memo(k)
        self.data = k.pointer(Buffer(F32, self.points * self.data_stride, private=True))
        self.products = k.pointer(Buffer(F32, self.points * self.product_stride, private=True))

    def emit(self) -> Size:
        k, g, tile, emitter = self.k, self.g, self.tile, self.emitter
        patches = emitter.patch.limit
        blocks = sizes.ceil_div(patches, self.most_patches)
        length = sizes.ceil_div(sizes.ceil_div(patches, tile.rows), blocks) * tile.rows
        cycles = length * self.points * (g.depth // tile.fold + 8) * tile.vectors // 2
        tasks = Tasks(blocks * g.branches, tile.panels(g.columns), cycles)
        with tasks.runs(k) as (run, begin, end):
            block, branch = split_index(k, run, (blocks, g.branches))
            first = block * k.size(length)
            count = lang.minimum(k.size(length), k.size(patches) - first)
            at = {emitter.branch: branch, emitter.patch: first}
            with when(self.latest[0] != run + 1):  # else this worker has the data, from other panels
                self.latest[0] = run + 1
                self._transform_inputs(at, count)
            with loop(begin, end) as panel:
                self._multiply(at, panel, count)
                self._transform_outputs(at, panel, count)
        return tasks.count

    def _weights(self, which: int, at: Bindings, *index: Index) -> Ptr:
        k, view = self.k, self.weights[which]
        steps = zip((at[self.emitter.branch], *index), view.strides)
        return k.pointer(view.buffer) + sum((i * k.size(stride) for i, stride in steps), k.size(view.offset))

    def _transform_inputs(self, at: Bindings, count: Index) -> None:
        patch = self.emitter.patch
        with loop(count) as i:
            self.emitter.transform_input(
                {**at, patch: at[patch] + i}, self.data + i * self.data_row, self.data_stride
            )
        if isinstance(self.tile, PairedTile):
            with loop(self.points) as point, loop(count) as i:
                row = self.data + (point * self.data_stride + i * self.data_row)
                self.tile.balance(row, self._weights(2, at, point), row)

    def _multiply(self, at: Bindings, panel: Index, count: Index) -> None:
        tile, patch, half = self.tile, self.emitter.patch, (self.tile.rows + 1) // 2
        pace = lang.ceil_div(tile.loop_bytes, lang.ceil_div(lang.maximum(count, 1), tile.rows))
        with loop(self.points) as point:
            # A paired step reads three rows of the filters, which is more than one prefetch can cover.
            repeats = tile.loop_bytes // tile.step_bytes if self.is_wide else 1
            filters = repeats * [
                Lookahead(self._weights(0, at, point + 1, panel), lang.ceil_div(pace, repeats))
            ]
            with loop(0, count, tile.rows) as first:
                here, steps = (
                    {**at, patch: at[patch] + first},
                    self.g.depth * tile.width * F32.itemsize // tile.loop_bytes,
                )
                images = (
                    []
                    if self.is_wide
                    else self.emitter.lookaheads(here, tile.rows, count, point, max(steps, 1))
                )
                with when(count - first > half):
                    self._multiply_tile(at, point, panel, first, tile.rows, filters + images)
                with otherwise():
                    self._multiply_tile(at, point, panel, first, half, filters + images)

    def _multiply_tile(
        self, at: Bindings, point: Index, panel: Index, first: Index, rows: int, ahead: list[Lookahead]
    ) -> None:
        """Rows past the last patch are stale scratch, and are never read back."""
        tile, b = self.tile, self._weights(0, at, point, panel).pinned()
        data = (self.data + (point * self.data_stride + first * self.data_row)).pinned()
        a = [data + i * self.data_row for i in range(rows)]
        if isinstance(tile, PairedTile):
            table = self._weights(1, at, point, panel)
            sums = tile.start(rows, table)
            tile.multiply_pairs(sums, data, b, tile.third, ahead)
            results = (
                tile.restore([total.get() for total in row], a_row, table) for row, a_row in zip(sums, a)
            )
        else:
            sums = tile.start(rows)
            tile.multiply(sums, a, 1, b, self.g.depth, ahead)
            results = (tile.unfold([total.get() for total in row]) for row in sums)
        products = self.products + (point * self.product_stride + first * self.product_row)
        for i, vectors in enumerate(results):
            for j, vector in enumerate(vectors):
                products.store(i * self.product_row + j * tile.lanes, vector)

    def _transform_outputs(self, at: Bindings, panel: Index, count: Index) -> None:
        emitter, lanes, first = self.emitter, self.tile.lanes, panel * self.tile.width
        columns = lang.minimum(self.g.columns - first, self.tile.width)
        is_whole = self.g.columns % lanes == self.tile.width % lanes == 0
        with loop(count) as i, loop(0, columns, lanes) as j:
            here = {**at, emitter.patch: at[emitter.patch] + i, emitter.column: first + j}
            channels = lanes if is_whole else lang.minimum(columns - j, lanes)
            emitter.transform_output(
                here, self.products + (i * self.product_row + j), self.product_stride, channels
            )
