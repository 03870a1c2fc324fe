"""Ops that read or write at positions held in tensors."""

from collections.abc import Callable
from typing import Any

from oarlock import ops
from oarlock.frontends.onnx.registry import choose, maps, size
from oarlock.ir import I64, Size, Value, is_float
from oarlock.ir.sizes import LARGEST_SIZE

_COMBINERS = {"none": "assign", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@maps("Gather")
def gather(data: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(data, indices, axis)


@maps("GatherElements")
def gather_elements(data: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take_elements(data, indices, axis)


@maps("GatherND", "com.microsoft.GatherND")
def gather_nd(data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return ops.gather_nd(data, indices, batch_dims)


def _scattered(
    scatter: Callable[[Value, Value, Any], Value], data: Value, updates: Value, reduction: str
) -> Value:
    if reduction != "mean":
        return scatter(data, updates, choose("reduction", reduction, _COMBINERS))
    wide = "float64" if is_float(data.dtype) else I64
    total = scatter(ops.cast(data, wide), ops.cast(updates, wide), "add")
    count = scatter(ops.full(data.shape, 1, wide), ops.full(updates.shape, 1, wide), "add")
    return ops.cast(total / count if is_float(data.dtype) else total // count, data.dtype)


@maps("ScatterElements", "Scatter")
def scatter_elements(
    data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scattered(
        lambda x, u, how: ops.scatter_elements(x, indices, u, axis, how), data, updates, reduction
    )


@maps("ScatterND")
def scatter_nd(data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scattered(lambda x, u, how: ops.scatter_nd(x, indices, u, how), data, updates, reduction)


@maps("TensorScatter")
def tensor_scatter(
    past_cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    index = ops.positions(update.shape, axis)
    if write_indices:
        index = index + ops.along(write_indices, 0, update.rank)
    if choose("mode", mode, {"linear": False, "circular": True}):
        index = index % past_cache.shape[axis]
    return ops.scatter_elements(past_cache, ops.broadcast_to(index, update.shape), update, axis, "assign")


@maps("NonZero")
def nonzero(X: Value) -> Value:
    return ops.nonzero(X)


@maps("Compress")
def compress(input: Value, condition: Value, *, axis: int | None = None) -> Value:
    return ops.compress(ops.flatten(input) if axis is None else input, condition, axis or 0)


@maps("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    n, index = size(ops.cast(depth, I64)), ops.cast(indices, I64)
    off, on = ops.unstack(values, 0)
    return ops.where(ops.one_hot(ops.where(index < 0, index + n, index), n, axis), on, off)


@maps("Trilu", "com.microsoft.Trilu")
def trilu(input: Value, k: Value | None = None, *, upper: bool = True) -> Value:
    offset = ops.clip(ops.reshape(k, ()), -LARGEST_SIZE, LARGEST_SIZE) if k else 0  # so that no sum overflows
    return (ops.triu if upper else ops.tril)(input, offset)


@maps("ReverseSequence")
def reverse_sequence(input: Value, sequence_lens: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    t, length = ops.positions(input.shape, time_axis), ops.along(sequence_lens, batch_axis, input.rank)
    return ops.take_along_axis(input, ops.where(t < length, length - 1 - t, t), time_axis)


@maps("TopK", ignores={"sorted"})
def top_k(X: Value, k: Size, *, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    return ops.top_k(X, k, axis, bool(largest))


@maps("Unique")
def unique(X: Value, *, axis: int | None = None, sorted: bool = True) -> tuple[Value, Value, Value, Value]:
    x, axis = (ops.flatten(X), 0) if axis is None else (X, axis)
    first, inverse, counts = ops.unique(x, axis, ascending=sorted)
    return ops.take(x, first, axis), first, inverse, counts
