"""How to tell a decoder's step, and which of its weights it can keep in 16 bits.

A step reads every weight for one row, so its time is their size. Most were trained in 16 bits and widened
for the file, and narrowing those again loses nothing.
"""

from __future__ import annotations

import numpy as np

from oarlock import ops
from oarlock.ir import BF16, F16, F32, Array, Constant, DType, Graph, Input, Node, Symbol, Value

_LEAST_WEIGHTS = 1 << 16
_ROWS_AT_ONCE = 64


def appends_to_input(node: Node) -> bool:
    """As a decoder's step does to its cache."""
    if not isinstance(node.op, ops.Concat):
        return False
    return isinstance(node.inputs[0].op, Input) and isinstance(node.inputs[0].shape[node.op.axis], Symbol)


def has_cache(graph: Graph) -> bool:
    return any(map(appends_to_input, graph.nodes))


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
