"""Reductions, running totals and sorting."""

import functools
import math
from collections.abc import Callable

from oarlock import ops
from oarlock.frontends.paddle.arguments import Ints
from oarlock.frontends.paddle.mappers.elementwise import equal
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import BOOL, F32, F64, I32, I64, DType, Size, Value, is_float, sizes

Reducer = Callable[[Value, Ints | None, bool], Value]


def _sum(x: Value, axes: Ints | None, keepdims: bool) -> Value:
    return ops.reduce_sum(ops.cast(x, I64) if x.dtype in (BOOL, I32) else x, axes, keepdims)


def _mean(x: Value, axes: Ints | None, keepdims: bool) -> Value:
    return ops.cast(ops.mean(x if is_float(x.dtype) else ops.cast(x, F32), axes, keepdims), x.dtype)


# (legacy names, PIR names) -> the reduction
_REDUCTIONS: dict[tuple[str, str], Reducer] = {
    ("reduce_sum", "sum"): _sum,
    ("reduce_mean", "mean"): _mean,
    ("reduce_max reduce_amax", "max amax"): ops.reduce_max,
    ("reduce_min reduce_amin", "min amin"): ops.reduce_min,
    ("reduce_prod", "prod"): ops.reduce_prod,
    ("reduce_all", "all"): ops.reduce_all,
    ("reduce_any", "any"): ops.reduce_any,
    ("logsumexp", "logsumexp"): ops.logsumexp,
    ("frobenius_norm", "frobenius_norm"): lambda x, axes, keepdims: ops.norm(x, 2, axes, keepdims),
}


def _reduce(
    reducer: Reducer,
    X: Value,
    *,
    dim: Ints = (0,),
    keep_dim: bool = False,
    reduce_all: bool = False,
    out_dtype: DType | None = None,
) -> Value:
    axes = None if reduce_all or not dim or not X.rank else dim
    if out_dtype is None:
        return reducer(X, axes, keep_dim)
    return ops.cast(reducer(ops.cast(X, out_dtype), axes, keep_dim), out_dtype)


for (_legacy, _pir), _reducer in _REDUCTIONS.items():
    maps(
        _legacy,
        f"{_pir}(X, dim)",
        dim="AxisTensor AxisTensorList axis",
        keep_dim="keepdim",
        out_dtype="dtype",
    )(functools.partial(_reduce, _reducer))


@maps("mean", "mean_all(X)")
def mean_of_all(X: Value) -> Value:
    return ops.mean(X)


@maps("", "var(X)")
def variance(X: Value, *, axis: Ints = (), keepdim: bool = False, correction: float = 1) -> Value:
    count = ops.cast(ops.size_tensor(sizes.product(X.shape[a] for a in axis or range(X.rank))), X.dtype)
    return ops.variance(X, axis or None, keepdim) * (count / ops.relu(count - correction))


@maps("", "std(X)")
def deviation(X: Value, *, axis: Ints = (), keepdim: bool = False, correction: float = 1) -> Value:
    return ops.sqrt(variance(X, axis=axis, keepdim=keepdim, correction=correction))


@maps("p_norm", "p_norm(X)")
def p_norm(
    X: Value, *, porder: float = 2, axis: int = -1, keepdim: bool = False, asvector: bool = False
) -> Value:
    return ops.norm(X, porder, None if asvector else axis, keepdim)


@maps("dist", "dist(X, Y)")
def distance(X: Value, Y: Value, *, p: float = 2) -> Value:
    return ops.norm(X - Y, p, None, False)


@maps("maxout", "maxout(X)")
def maxout(X: Value, *, groups: int, axis: int = 1) -> Value:
    axis = ops.normalize_axis(axis, X.rank)
    return ops.reduce_max(
        ops.reshape(X, ops.replaced(X.shape, axis, X.shape[axis] // groups, groups)), axis + 1
    )


def _arg_extreme(
    find: Callable[[Value, int, bool], Value],
    worst: float,
    X: Value,
    *,
    axis: int = -1,
    keepdims: bool = False,
    flatten: bool = False,
    dtype: DType | None = None,
) -> Value:
    """NaN never wins."""
    x = ops.where(ops.is_nan(X), worst, X) if is_float(X.dtype) else X
    if flatten or not X.rank:
        index = ops.reshape(find(ops.reshape(x, [-1]), 0, False), (1,) * X.rank * keepdims)
    else:
        index = find(x, axis, keepdims)
    return index if dtype is None else ops.cast(index, dtype)


maps("arg_max", "argmax(X, axis)")(functools.partial(_arg_extreme, ops.argmax, -math.inf))
maps("arg_min", "argmin(X, axis)")(functools.partial(_arg_extreme, ops.argmin, math.inf))


def _scan(combine: ops.Combiner, x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    """A scalar is a list of one."""
    return ops.reshape(ops.scan(combine, ops.reshape(x, x.shape or [1]), axis, exclusive, reverse), x.shape)


@maps("cumsum", "cumsum(X, axis)")
def cumsum(
    X: Value, *, axis: int = -1, flatten: bool = False, exclusive: bool = False, reverse: bool = False
) -> Value:
    return _scan("add", ops.reshape(X, [-1]) if flatten else X, axis, exclusive, reverse)


@maps("cumprod", "cumprod(X)")
def cumprod(X: Value, *, dim: int, exclusive: bool = False, reverse: bool = False) -> Value:
    return _scan("multiply", X, dim, exclusive, reverse)


def _running_extreme(
    combine: ops.Combiner, x: Value, *, axis: int = -1, dtype: DType = I64
) -> tuple[Value, Value]:
    """Of equal elements, the last counts."""
    best = ops.scan(combine, x, axis)
    places = ops.where(ops.equal(x, best) | ops.is_nan(x), ops.positions(x.shape, axis), 0)
    return best, ops.cast(ops.scan("maximum", places, axis), dtype)


maps("cummax", "cummax(x)", out="out indices")(functools.partial(_running_extreme, "maximum"))
maps("cummin", "cummin(x)", out="out indices")(functools.partial(_running_extreme, "minimum"))


@maps("argsort", "argsort(X)", out="Out Indices")
def argsort(X: Value, *, axis: int = -1, descending: bool = False) -> tuple[Value, Value]:
    if not X.rank:
        return top_k(X)
    order = ops.argsort(X, axis, descending)
    return ops.take_along_axis(X, order, axis), order


@maps("top_k top_k_v2", "topk(X, k)", out="Out Indices", k="K")
def top_k(X: Value, *, k: Size = 1, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    return ops.top_k(X, k, axis, largest) if X.rank else (X, ops.constant(0, I64))


@maps("kthvalue", "kthvalue(X)", out="Out Indices")
def kth_value(X: Value, *, k: int = 1, axis: int = -1, keepdim: bool = False) -> tuple[Value, ...]:
    last = (ops.narrow(y, axis, k - 1, 1) for y in ops.top_k(X, k, axis, largest=False))
    return tuple(y if keepdim else ops.squeeze(y, axis) for y in last)


@maps("bincount", "bincount(X, Weights, minlength)")
def bincount(X: Value, Weights: Value | None = None, *, minlength: Size = 0) -> Value:
    x = ops.cast(X, I64)
    (last,), (least,) = (
        ops.sizes_of(ops.clip(end(x), -1, 2**62)) for end in (ops.reduce_max, ops.reduce_min)
    )
    x = ops.expect_at_least(x, least, 0, "bincount takes no negative numbers")
    addends = ops.cast(Weights, F32 if Weights.dtype == F32 else F64) if Weights else ops.full_like(x, 1)
    return ops.scatter(
        ops.full([sizes.maximum(last + 1, sizes.maximum(minlength, 0))], 0, addends.dtype),
        x,
        addends,
        0,
        "add",
    )


@maps("equal_all", "equal_all(X, Y)")
def equal_all(X: Value, Y: Value) -> Value:
    if X.rank != Y.rank:
        return ops.constant(False)
    x, y, common = X, Y, list(map(sizes.minimum, X.shape, Y.shape))
    for axis, size in enumerate(common):
        x, y = ops.narrow(x, axis, 0, size), ops.narrow(y, axis, 0, size)
    same_shape = ops.reduce_all(ops.equal(ops.size_tensor(X.shape), ops.size_tensor(Y.shape)))
    return ops.reduce_all(equal(x, y)) & same_shape


@maps("unique", "unique(X)", out="Out Indices Index Counts")
def unique(X: Value, *, axis: Ints = (), dtype: DType = I64, is_sorted: bool = False) -> tuple[Value, ...]:
    """The distinct elements or slices, where each first occurs, which each one is, and their counts.

    Unless `is_sorted`, the elements come in the order of their first occurrence.
    """
    x, along = (X, axis[0]) if axis and is_sorted else (ops.flatten(X), 0)
    first, inverse, counts = ops.unique(x, along, ascending=is_sorted)
    return ops.take(x, first, along), *(ops.cast(y, dtype) for y in (first, inverse, counts))


@maps("unique_consecutive", "unique_consecutive(X)", out="Out Index Counts")
def unique_consecutive(X: Value, *, axis: Ints = (), dtype: DType = I64) -> tuple[Value, ...]:
    """The first slice of each run of equal ones, which run each slice is in, and the runs' lengths."""
    x, along = (X, axis[0]) if axis else (ops.flatten(X), 0)
    starts, numbers, lengths = ops.runs(ops.move_axis(x, along, 0))
    return ops.take(x, starts, along), ops.cast(numbers, dtype), ops.cast(lengths, dtype)
