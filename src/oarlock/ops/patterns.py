"""Tensors and masks whose elements follow from their positions."""

import math
from numbers import Integral

from oarlock.errors import GraphError
from oarlock.ir import F64, I64, DTypeLike, Expr, Size, Value, is_integer, require, sizes
from oarlock.ops.axes import as_shape, normalize_axis
from oarlock.ops.elementwise import cast, equal, where
from oarlock.ops.reshaping import along, expand_dims, positions, reshape
from oarlock.ops.sources import iota


def arange(start: Size | float, stop: Size | float, step: Size | float = 1, dtype: DTypeLike = I64) -> Value:
    """start, start + step, ... up to but without `stop`. Bounds that are floats must be numbers."""
    require(step != 0, "a range's step cannot be 0")
    if all(isinstance(bound, Expr | Integral) for bound in (start, stop, step)):
        first, end, stride = as_shape([start, stop, step])
        return cast(iota(sizes.maximum(-sizes.floor_div(first - end, stride), 0)) * stride + first, dtype)
    if isinstance(start, Expr) or isinstance(stop, Expr) or isinstance(step, Expr):
        raise GraphError(f"the range from {start} to {stop} by {step} mixes floats with run-time sizes")
    count = (stop - start) / step
    require(math.isfinite(count), f"the range from {start} to {stop} by {step} has no end")
    return cast(cast(iota(max(math.ceil(count), 0)), F64) * step + start, dtype)


def one_hot(indices: Value, depth: Size, axis: int = -1) -> Value:
    """A new axis of `depth` booleans, true at the index alone. None is true for one outside [0, depth)."""
    require(is_integer(indices.dtype), f"indices must be integers, not {indices.type}")
    axis = normalize_axis(axis, indices.rank + 1)
    return equal(expand_dims(cast(indices, I64), axis), along(iota(depth), axis, indices.rank + 1))


def _diagonals(rows: Size, columns: Size) -> Value:
    """The number of each element's diagonal: 0 on the main one, and positive above it."""
    return positions((rows, columns), 1) - positions((rows, columns), 0)


def eye(rows: Size, columns: Size, k: Size, dtype: DTypeLike) -> Value:
    """Ones on diagonal k."""
    return cast(equal(_diagonals(rows, columns), k), dtype)


def _above_diagonal(x: Value, k: Size | Value) -> Value:
    require(x.rank >= 2, f"{x.type} is not a matrix")
    return _diagonals(*x.shape[-2:]) - (reshape(cast(k, I64), ()) if isinstance(k, Value) else k)


def tril(x: Value, k: Size | Value = 0) -> Value:
    """Zeros above diagonal k of each matrix."""
    return where(_above_diagonal(x, k) <= 0, x, 0)


def triu(x: Value, k: Size | Value = 0) -> Value:
    """Zeros below diagonal k of each matrix."""
    return where(_above_diagonal(x, k) >= 0, x, 0)
