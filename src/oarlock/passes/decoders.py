"""Weights that a decoder keeps in 16 bits.

A step reads every weight for one row, so its time is their size. Most were trained in 16 bits and widened
for the file, and narrowing those again loses nothing.
"""

from __future__ import annotations

import numpy as np

from oarlock import ops
from oarlock.ir import BF16, F16, F32, Array, Constant, DType, Graph, Input, Symbol, Value

_LEAST_WEIGHTS = 1 << 16
_ROWS_AT_ONCE = 64


def has_cache(graph: Graph) -> bool:
    """Whether it appends to an input, as a decoder's step does."""
    firsts = ((node.inputs[0], node.op.axis) for node in graph.nodes if isinstance(node.op, ops.Concat))
    return any(isinstance(x.op, Input) and isinstance(x.shape[axis], Symbol) for x, axis in firsts)


def likely_half(w: Value) -> DType | None:
    """The 16-bit type that holds a sample of a large matrix of weights exactly."""
    if not isinstance(w.op, Constant) or (w.dtype, w.rank) != (F32, 2) or w.op.array.size < _LEAST_WEIGHTS:
        return None
    return next((dtype for dtype in (BF16, F16) if _narrowed(w.op.sample, dtype) is not None), None)


def in_halves(w: Value) -> Value | None:
    """The weights in 16 bits, if that changes none of them."""
    if not isinstance(w.op, Constant) or (dtype := likely_half(w)) is None:
        return None
    wide, halves = w.op.array, np.empty_like(w.op.array, dtype)
    for first in range(0, len(wide), _ROWS_AT_ONCE):
        if (rows := _narrowed(wide[first : first + _ROWS_AT_ONCE], dtype)) is None:
            return None
        halves[first : first + _ROWS_AT_ONCE] = rows
    return Constant(halves)()


def _narrowed(wide: Array, dtype: DType) -> Array | None:
    with np.errstate(all="ignore"):
        narrow = wide.astype(dtype)
    return narrow if np.array_equal(narrow.astype(F32), wide) else None
