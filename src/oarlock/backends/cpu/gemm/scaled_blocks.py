"""Products with weights of 4 or 8 bits that have a scale for each block of a column.

A block is summed on its own, and then scaled and added to the total. With an integer dot, each block of a row
is first rounded to bytes with a scale of its own.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from oarlock import lang, ops
from oarlock.backends.cpu.gemm.contraction import Contraction
from oarlock.backends.cpu.gemm.dots import Dot
from oarlock.backends.cpu.gemm.rounded_rows import LEAST_SCALE
from oarlock.backends.cpu.gemm.staging import StagedProduct, Totals
from oarlock.backends.cpu.gemm.tile import Lookahead, Sums, Tile
from oarlock.backends.cpu.indices import Bindings
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.fusion.sites import Site
from oarlock.ir import F32, I32, Array, DType, Size, Value, sizes
from oarlock.lang import Index, Ptr, Val, bitcast, cast, fma, i8, loop, register, u8
from oarlock.lang.floats import nearest_integer
from oarlock.machine.core import CACHE_LINE_BYTES
from oarlock.passes.codes import QuantizedWeights

_VECTORS = 2  # the two halves of the same bytes, if weights have 4 bits
_MOST_ROWS = 6
_LARGEST_CODE = 127
_ONE_ROW_STEPS = 8
_AHEAD_BYTES = 2048


@dataclass(frozen=True)
class BlockScaledTile(Tile):
    """A panel holds for each block its codes, then their scales, and then any zero points."""

    block: int
    #: That of all blocks, if they have the same.
    zero_point: int | None

    @classmethod
    def for_weights(cls, isa: Isa, w: QuantizedWeights, rounds: bool) -> tuple[BlockScaledTile, Value]:
        """The tile, and the panels. If it `rounds`, it multiplies integers."""
        least, bits = int(w.codes.min()), 4 if w.has_nibbles else 8
        dot = Dot.of_bytes(isa) if rounds and w.block % isa.lanes(F32) == 0 else Dot.of_floats(F32)
        if dot.a == u8:  # which operand is signed is free
            dot = replace(dot, a=i8, b=u8)
        origin = least if bits == 4 or dot.b == u8 else least + 128  # the code that is stored as 0
        zero_points = w.zero_points.astype(F32) - origin
        shared = int(zero_points.flat[0]) if (zero_points == zero_points.flat[0]).all() else None
        rows = min((isa.registers - _VECTORS - 2) // (2 * _VECTORS), _MOST_ROWS)
        tile = cls(rows, _VECTORS, isa.lanes(F32), 1, dot.on_weights_of(bits), w.block, shared)
        codes = w.codes.view(u8) - np.uint8(origin % 256)
        return tile, ops.constant(tile._panels(codes, [w.scales, *[zero_points] * (shared is None)]))

    def _panels(self, codes: Array, tables: list[Array]) -> Array:
        (depth, columns), blocks, terms = codes.shape, len(tables[0]), self.dot.terms
        missing, panels = -columns % self.width, -(-columns // self.width)
        if missing or depth % self.block:
            codes = np.pad(codes, [(0, -depth % self.block), (0, missing)])
        steps = codes.reshape(-1, terms, panels, _VECTORS, self.lanes).transpose(2, 0, 3, 4, 1)
        if self.dot.weight_bits == 4:
            steps = steps[:, :, 0] | steps[:, :, 1] << 4
        rows = (np.pad(table, [(0, 0), (0, missing)]).reshape(blocks, panels, -1) for table in tables)
        parts = [
            steps.reshape(panels, blocks, -1),
            *(np.ascontiguousarray(r.swapaxes(0, 1)).view(u8) for r in rows),
        ]
        return np.concatenate(parts, -1).reshape(panels, -1)

    @property
    def dtype(self) -> DType:
        return F32

    @property
    def rounds(self) -> bool:
        return self.dot.total == I32

    def __str__(self) -> str:
        return f"{super().__str__()}, blocks of {self.block}"

    def depth_for(self, depth: Size) -> Size:
        return -(-depth // self.block) * self.block

    @property
    def block_bytes(self) -> int:
        """Of a panel."""
        tables = 1 if self.zero_point is not None else 2
        return self.block // self.stride * self.step_bytes + tables * self.width * F32.itemsize

    @property
    def row_block(self) -> int:
        """The elements of a block of a row. A rounded one is followed by its scale and its negated sum."""
        return self.block + self.rounds * 2 * F32.itemsize // self.dot.a.itemsize

    def offset(self, k: Index) -> Index:
        return k // self.block * self.block_bytes

    def pack_weights(self, b: Value, bias: Value | None) -> list[Value]:
        return [b]

    def multiply(
        self, sums: Sums, a: Sequence[Ptr], step: Index, b: Ptr, depth: Index, ahead: Sequence[Lookahead] = ()
    ) -> None:
        with loop(depth // self.block) as j:
            codes, rows = (b + j * self.block_bytes).pinned(), [row + j * self.row_block for row in a]
            tables = (codes + self.block // self.stride * self.step_bytes).view(F32)
            shared = [lang.const(self.zero_point or 0, F32)] * self.vectors
            zeros = self.load_row(tables + self.span) if self.zero_point is None else shared
            parts = self._block(rows, codes, zeros)
            for row, totals, own in zip(rows, sums, parts):
                for total, part, scale, zero in zip(totals, own, self.load_row(tables), zeros):
                    if self.rounds:
                        row_scale, negated_sum = ((row + self.block).view(F32)[n] for n in (0, 1))
                        part, scale = fma(negated_sum, zero, cast(part, F32)), scale * row_scale
                    total.set(fma(part, scale, total.get()))

    def _block(self, rows: Sequence[Ptr], codes: Ptr, zeros: Sequence[Val]) -> list[list[Val]]:
        """The sums of one block. A single row takes turns among several, so as not to wait for each."""
        steps = self.block // self.stride
        run = math.gcd(steps, _ONE_ROW_STEPS) if len(rows) == 1 else 1
        ways = [
            [[register(0, self.dot.total, self.lanes) for _ in zeros] for _ in rows]
            for _ in range(min(run, 2))
        ]
        with loop(0, steps, run, is_hot=True) as first:
            for line in range(0, run * self.step_bytes, CACHE_LINE_BYTES):
                codes.prefetch(first * self.step_bytes + line + _AHEAD_BYTES)
            for i in range(run):
                self.step(ways[i % len(ways)], rows, first + i, self._weights(codes, first + i, zeros))
        return [[reduce(operator.add, (r.get() for r in same)) for same in zip(*row)] for row in zip(*ways)]

    def _weights(self, codes: Ptr, step: Index, zeros: Sequence[Val]) -> list[Val]:
        """Those of one step. As floats they are less their zero points.

        The low and the high half of a byte count in units when they are the last bits of 2^23 and of 2^19.
        """
        if self.rounds:
            return self.load_weights(codes, step)
        if self.dot.weight_bits == 8:
            return [w - zero for w, zero in zip(self.load_weights(codes, step), zeros)]
        pairs = cast(codes.load(step * self.step_bytes, self.lanes), I32)
        return [
            bitcast(pairs & mask | int(np.float32(base).view(I32)), F32) - (zero + base)
            for mask, base, zero in zip((0x0F, 0xF0), (2.0**23, 2.0**19), zeros)
        ]


class BlockRoundingProduct(StagedProduct):
    tile: BlockScaledTile

    def __init__(self, k: Kernel, site: Site, c: Contraction, tile: BlockScaledTile) -> None:
        depth = sizes.as_int(site.operands[-1].shape[-1])
        self.blocks = depth // tile.block
        super().__init__(k, site, c, depth, self.blocks * tile.row_block)

    def _stage(self, bindings: Bindings, rows: Index) -> None:
        """A vector's worth of blocks at a time, whatever rows they are in."""
        tile, lanes, count = self.tile, self.tile.lanes, rows * self.blocks
        peaks, sums, inverses = Totals(I32, lanes), Totals(I32, lanes), lang.stack_array(F32, lanes)

        def source(n: Index) -> Ptr:
            row, block = lang.divide_index(n, self.blocks)
            return self._source_row({**bindings, self.c.row: self.first_row + row}) + block * tile.block

        with loop(0, count, lanes) as first:
            some = lang.minimum(count - first, lanes)
            staged = self.k.pointer(self.block) + first * tile.row_block
            with loop(some) as i:
                terms, peak = source(first + i), register(0, I32, lanes)
                with loop(0, tile.block, lanes) as j:
                    peak.set(lang.maximum(peak.get(), bitcast(abs(terms.load(j, lanes)), I32)))
                peaks[i] = peak.get()
            scales = lang.maximum(bitcast(peaks.combined(lang.maximum), F32) / _LARGEST_CODE, LEAST_SCALE)
            inverses.store(0, 1 / scales)
            with loop(some) as i:
                terms, total = source(first + i), register(0, I32, lanes)
                with loop(0, tile.block, lanes) as j:
                    _, codes = nearest_integer(terms.load(j, lanes), inverses[i])
                    staged.store(i * tile.row_block + j, codes)
                    total.set(total.get() - codes)
                sums[i] = total.get()
            ends = (staged + tile.block).view(F32)
            places = lang.iota(lanes, I32) * (tile.row_block * tile.dot.a.itemsize // 4)
            ends.scatter(places, scales, some)
            (ends + 1).scatter(places, cast(sums.combined(operator.add), F32), some)
