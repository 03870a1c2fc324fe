"""Recognises weights that are stored as small integers, however a file has arranged them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from oarlock import ops
from oarlock.ir import F32, Array, Constant, Value


@dataclass(frozen=True)
class QuantizedWeights:
    """w[..., k, n] = (codes[..., k, n] - zero_points[b, n]) * scales[b, n], where b = k // `block`."""

    codes: Array
    scales: Array
    zero_points: Array
    block: int

    @classmethod
    def of(cls, w: Value) -> QuantizedWeights | None:
        """A layer's weights, if they are constant bytes with a scale for each column or block of a column."""
        moves: list[ops.IndexMap] = []
        while isinstance(w.op, ops.IndexMap) and not w.op.symbols:
            moves.insert(0, w.op)
            (w,) = w.node.inputs
        if not isinstance(w.op, ops.Dequantize | ops.DequantizeBlocks):
            return None
        arrays = [array for x in w.node.inputs if (array := _contents(x)) is not None]
        if len(arrays) != 3 or not ops.is_byte(arrays[0].dtype) or not arrays[0].size:
            return None
        if isinstance(w.op, ops.DequantizeBlocks) and (w.rank, w.op.axis, moves) == (2, 0, []):
            codes, scales, zero_points = arrays
            return cls(codes, scales, np.broadcast_to(zero_points, scales.shape), w.op.length)
        if not isinstance(w.op, ops.Dequantize):
            return None
        codes, *parameters = np.broadcast_arrays(*arrays)
        for move in moves:
            codes, *parameters = (move.reference(array) for array in (codes, *parameters))
        by_column = [_by_column(parameter) for parameter in parameters]
        if by_column[0] is None or by_column[1] is None:
            return None
        return cls(codes, by_column[0], by_column[1], codes.shape[-2])

    @classmethod
    def of_whole_floats(cls, w: Value) -> QuantizedWeights | None:
        """A layer's weights, if they are constant whole numbers that bytes can hold."""
        if (
            not isinstance(w.op, Constant)
            or not w.op.array.size
            or (codes := ops.as_bytes(w.op.array)) is None
        ):
            return None
        row = (1, codes.shape[-1])
        return cls(codes, np.ones(row, F32), np.zeros(row, codes.dtype), codes.shape[-2])

    @property
    def has_blocks(self) -> bool:
        return len(self.scales) > 1

    @property
    def has_nibbles(self) -> bool:
        """Whether 4 bits can tell the codes apart."""
        return int(self.codes.max()) - int(self.codes.min()) < 16


def _contents(x: Value) -> Array | None:
    """Those of a constant, which may still be packed."""
    if isinstance(x.op, ops.IndexMap | ops.Unpack | ops.Gather) and not x.op.symbols:
        sources = [source for operand in x.node.inputs if (source := _contents(operand)) is not None]
        return x.op.reference(*sources) if len(sources) == len(x.node.inputs) else None
    return x.op.array if isinstance(x.op, Constant) else None


def _by_column(spread: Array) -> Array | None:
    """[1, columns], if nothing varies down a column."""
    distinct = spread[tuple(slice(None if stride else 1) for stride in spread.strides[:-1])]
    rows = distinct.reshape(-1, spread.shape[-1])
    return rows[:1].copy() if (rows == rows[:1]).all() else None
