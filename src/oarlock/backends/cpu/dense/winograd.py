"""Winograd convolution. A block of patches is transformed, multiplied and transformed back while in L2."""

from __future__ import annotations

import math

from oarlock import lang
from oarlock.backends.cpu.dense.anchor import Dense
from oarlock.backends.cpu.dense.indices import Bindings, split_index
from oarlock.backends.cpu.dense.patches import PatchEmitter, Patches
from oarlock.backends.cpu.dense.sharing import Blocks, Tasks, memo
from oarlock.backends.cpu.dense.tile import CACHE_LINE_BYTES, Lookahead, Tile
from oarlock.backends.cpu.dense.weights import best_tile, pack
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.kernel import Kernel
from oarlock.backends.program import Buffer
from oarlock.backends.sites import Site
from oarlock.ir import F32, Size, TensorType, Value, sizes
from oarlock.lang import Index, loop, when

_L2_SHARE = 5 / 8
_FEW_PATCHES, _MOST_PATCHES = 16, 48


class WinogradConv(Dense):
    """The operands are x, the bias, and the packed filters: a matrix for each branch and point."""

    patches: Patches
    tile: Tile

    @staticmethod
    def tile_for(isa: Isa, patches: Patches) -> Tile:
        """A plain one: balancing rows as short as these costs what pairing saves."""
        g, rows = patches.geometry, patches.count
        if not _is_wide(isa, patches):
            return best_tile(isa, F32, rows, g.depth, g.columns, run=g.depth)
        # Few tiles share each piece of the filters, and each fetches at most a cache line a step of the next.
        rows = rows if isinstance(rows, int) else _FEW_PATCHES
        return best_tile(isa, F32, rows, g.depth, g.columns, run=g.depth, most_bytes=2 * CACHE_LINE_BYTES)

    @classmethod
    def apply(
        cls, patches: Patches, tile: Tile, result: TensorType, x: Value, w: Value, bias: Value
    ) -> Value:
        return cls(result, patches.geometry.flops, patches, tile)(x, bias, *pack(tile, patches.filters(w)))

    @property
    def algorithm(self) -> str:
        return f"winograd {self.patches}, {self.tile}"

    def emit(self, k: Kernel, site: Site) -> Size:
        return _Emitter(self, k, site).emit()


def _is_wide(isa: Isa, patches: Patches) -> bool:
    """Whether the transformed filters are well beyond what L2 holds. Then the image is usually small."""
    g = patches.geometry
    return math.prod(patches.points) * g.depth * g.columns * F32.itemsize > 1.5 * isa.l2_bytes


class _Emitter:
    """Scratch memory holds a block's `data` and one panel's `products`, as a matrix for each point."""

    def __init__(self, op: WinogradConv, k: Kernel, site: Site) -> None:
        g, tile = op.patches.geometry, op.tile
        self.k, self.g, self.tile, self.filters = k, g, tile, site.operands[2]
        self.emitter, self.points = PatchEmitter(k, op.patches, site), math.prod(op.patches.points)
        # An image that fits L2 is there already, and fetching ahead would pull in other cores' rows.
        _, image_bytes = sizes.interval(site.operands[0].buffer.size_bytes)
        self.streams_images = image_bytes > k.isa.l2_bytes and not _is_wide(k.isa, op.patches)

        self.data_row, self.product_row = (-(-n // tile.lanes) * tile.lanes for n in (g.depth, tile.width))
        patch_bytes = self.points * (self.data_row + self.product_row) * F32.itemsize
        fitting = min(int(k.isa.l2_bytes * _L2_SHARE) // patch_bytes, _MOST_PATCHES)
        self.most_patches = max(fitting // tile.rows, 2) * tile.rows
        # A spare cache line between the matrices spreads them over the cache's sets.
        gap = CACHE_LINE_BYTES // F32.itemsize
        self.data_stride = self.most_patches * self.data_row + gap
        self.product_stride = self.most_patches * self.product_row + gap
        self.latest = memo(k)
        self.data = k.pointer(Buffer(F32, self.points * self.data_stride, private=True))
        self.products = k.pointer(Buffer(F32, self.points * self.product_stride, private=True))

    def emit(self) -> Size:
        k, g, tile, emitter = self.k, self.g, self.tile, self.emitter
        patches = emitter.patch.limit
        half = (tile.rows + 1) // 2
        blocks = Blocks(sizes.ceil_div(patches, half), self.most_patches // half)
        cycles = blocks.longest * half * self.points * (g.depth // tile.fold + 8) * tile.vectors // 2
        tasks = Tasks(blocks.count * g.branches, tile.panels(g.columns), cycles)
        with tasks.runs(k) as (run, begin, end):
            block, branch = split_index(k, run, (blocks.count, g.branches))
            first = blocks.start(k, block) * half
            count = lang.minimum(blocks.start(k, block + 1) * half, k.size(patches)) - first
            at = {emitter.branch: branch, emitter.patch: first}
            with when(self.latest[0] != run + 1):  # else this worker has the data, from other panels
                self.latest[0] = run + 1
                self._transform_inputs(at, count)
            with loop(begin, end) as panel:
                self._multiply(at, panel, count)
                self._transform_outputs(at, panel, count)
        return tasks.count

    def _transform_inputs(self, at: Bindings, count: Index) -> None:
        with loop(count) as i:
            here = {**at, self.emitter.patch: at[self.emitter.patch] + i}
            self.emitter.transform_input(here, self.data + i * self.data_row, self.data_stride)

    def _multiply(self, at: Bindings, panel: Index, count: Index) -> None:
        k, tile, w, patch = self.k, self.tile, self.filters, self.emitter.patch
        branch_stride, point_stride, panel_stride = map(k.size, w.strides[:3])
        filters = k.pointer(w.buffer) + (at[self.emitter.branch] * branch_stride + panel * panel_stride)
        pace = lang.ceil_div(tile.step_bytes, lang.ceil_div(lang.maximum(count, 1), tile.rows))
        with loop(self.points) as point:
            b = (filters + (k.size(w.offset) + point * point_stride)).pinned()
            following = Lookahead(b + point_stride, pace)
            with loop(0, count, tile.rows) as first:
                ahead, here = [following], {**at, patch: at[patch] + first}
                if self.streams_images:
                    ahead += self.emitter.lookaheads(here, tile.rows, count, point, self.g.depth // tile.fold)
                data = (self.data + (point * self.data_stride + first * self.data_row)).pinned()
                products = self.products + (point * self.product_stride + first * self.product_row)
                # A tile's rows past the last patch are stale scratch, and are never read back.
                for rows in tile.heights(count - first):
                    sums = tile.start(rows)
                    tile.multiply(
                        sums, [data + i * self.data_row for i in range(rows)], 1, b, self.g.depth, ahead
                    )
                    for i, row in enumerate(sums):
                        for j, vector in enumerate(tile.unfold([total.get() for total in row])):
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
