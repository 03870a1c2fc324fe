"""Chooses the kernel of a float layer whose weights are small integers, or may be rounded to such."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from oarlock import ops
from oarlock.backends.cpu.gemm.dots import Dot
from oarlock.backends.cpu.gemm.matmul import PackedMatMul
from oarlock.backends.cpu.gemm.rounded_rows import BYTE_STEPS, RoundingTile
from oarlock.backends.cpu.gemm.scaled_blocks import BlockScaledTile
from oarlock.backends.cpu.gemm.tile import Tile
from oarlock.backends.cpu.gemm.weights import pack
from oarlock.backends.cpu.isa import Isa
from oarlock.ir import F32, Array, Size, TensorType, Value
from oarlock.lang import i8, i16
from oarlock.passes.codes import QuantizedWeights

_LARGEST_SUM = 2**31 - 1
_MOST_WORD_STEPS = 2**13


@dataclass(frozen=True)
class Columns:
    """Weights as signed codes with a scale for each column, which the layer's epilogue applies."""

    codes: Value
    scales: Value

    @classmethod
    def of(cls, w: QuantizedWeights) -> Columns | None:
        """If they fit in int8 with no zero point."""
        if w.has_blocks or (w.zero_points != (128 if w.codes.dtype == np.uint8 else 0)).any():
            return None
        return cls(ops.constant((w.codes - w.zero_points[0]).view(i8)), ops.constant(w.scales[0]))

    @classmethod
    def rounding(cls, w: Array, tile: RoundingTile) -> Columns | None:
        """The finest codes with which no sum on this tile can overflow."""
        magnitudes, dtype = np.abs(w).reshape(-1, w.shape[-1]), i8 if tile.dot.weight_bits == 8 else i16
        room = _LARGEST_SUM // (tile.steps + 1) - len(magnitudes)
        scales = np.maximum(magnitudes.max(0) / np.iinfo(dtype).max, magnitudes.sum(0) / room)
        if room < len(magnitudes) or not np.isfinite(scales).all():
            return None
        codes = np.rint(w / np.maximum(scales, np.finfo(F32).tiny)).astype(dtype)
        return cls(ops.constant(codes), ops.constant(scales))


def rounding_tile(isa: Isa, precision: str, rows: Size, depth: int, columns: Size) -> RoundingTile:
    """The quickest. In words, the bits of a sum are shared about equally between a row and a column."""
    dot, steps = Dot.of_bytes(isa), BYTE_STEPS
    if precision == "int16":
        dot, steps = Dot.of_words(isa), min(2 * math.isqrt(_LARGEST_SUM // depth), _MOST_WORD_STEPS)
    plain = Tile.fitting(isa, dot, rows, -(-depth // dot.terms) * dot.terms)
    tiles = (RoundingTile(t.rows, t.vectors, t.lanes, t.fold, dot, depth, steps) for t in plain)
    return min(tiles, key=lambda tile: tile.cycles(isa, rows, depth, columns))


def matmul_by_blocks(isa: Isa, result: TensorType, a: Value, w: QuantizedWeights, rounds: bool) -> Value:
    tile, panels = BlockScaledTile.for_weights(isa, w, rounds)
    depth = len(w.codes)
    a = ops.pad_axis(ops.reshape(a, [*a.shape[:-1], depth]), -1, 0, tile.depth_for(depth) - depth)
    return PackedMatMul.on_panels(tile, result, a, pack(tile, panels))
