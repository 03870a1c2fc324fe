"""Ops that read or write at positions held in tensors."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from oarlock.errors import InputError
from oarlock.ir import I64, Array, Op, Shape, Symbol, TensorType, Value, is_integer, require, require_equal
from oarlock.ops.elementwise import broadcast_shapes
from oarlock.ops.movement import normalize_axis, replaced, reshape

COMBINERS = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


def _indexed_shape(x: TensorType, axes: tuple[int, ...], indices: Sequence[TensorType]) -> Shape:
    require(len(axes) == len(indices) > 0 and all(0 <= a < x.rank for a in axes), f"axes {axes} do not fit")
    require(
        all(is_integer(i.dtype) and i.rank == x.rank for i in indices), "indices must be integers of its rank"
    )
    rest = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return broadcast_shapes(rest, *(index.shape for index in indices))


def _numpy_index(x: Array, axes: tuple[int, ...], indices: Sequence[Array]) -> tuple[Array, ...]:
    index = list(np.indices(x.shape, sparse=True))
    for axis, chosen in zip(axes, indices, strict=True):
        if chosen.size and not -x.shape[axis] <= int(chosen.min()) <= int(chosen.max()) < x.shape[axis]:
            raise InputError(f"an index is out of range for an axis of size {x.shape[axis]}")
        index[axis] = chosen.astype(I64)
    return tuple(index)


class Gather(Op):
    """y[i] = x[i, with its entry on axes[k] replaced by indices[k][i]].

    Every operand has the same rank, and they broadcast together on all but x's indexed axes. A negative index
    counts from the end, and one that is out of range is an error.
    """

    arithmetic = False
    axes: tuple[int, ...]

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        return x.with_shape(_indexed_shape(x, self.axes, indices))

    def reference(self, x: Array, *indices: Array) -> Any:
        return x[_numpy_index(x, self.axes, indices)]


class Scatter(Op):
    """x, with updates[i] combined into the element that `Gather` would read for i, in row-major order."""

    axes: tuple[int, ...]
    combine: Literal["assign", "add", "multiply", "maximum", "minimum"]

    def infer(self, x: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        require((updates.dtype, updates.rank) == (x.dtype, x.rank), "the updates' dtype or rank differs")
        for size, count in zip(_indexed_shape(x, self.axes, indices), updates.shape, strict=True):
            if size != 1:
                require_equal(size, count, "the updates do not fit the indices")
        return x

    def reference(self, x: Array, updates: Array, *indices: Array) -> Array:
        y = x.copy()
        index = tuple(np.broadcast_to(i, updates.shape).ravel() for i in _numpy_index(x, self.axes, indices))
        if self.combine == "assign":
            y[index] = updates.ravel()
        else:
            COMBINERS[self.combine].at(y, index, updates.ravel())
        return y


class NonZero(Op):
    """The indices of the elements that are not zero: a row for each axis."""

    on_host = True
    count: Symbol

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.count,)

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(I64, (x.rank, self.count))

    def reference(self, x: Array) -> Array:
        return np.argwhere(x).T


def take(x: Value, indices: Value, axis: int = 0) -> Value:
    """NumPy's take: the axes of `indices` stand in for `axis`."""
    axis = normalize_axis(axis, x.rank)
    flat = reshape(indices, replaced((1,) * x.rank, axis, indices.type.count))
    return reshape(Gather((axis,))(x, flat), replaced(x.shape, axis, *indices.shape))


def take_along_axis(x: Value, indices: Value, axis: int) -> Value:
    return Gather((normalize_axis(axis, x.rank),))(x, indices)


def nonzero(x: Value) -> Value:
    return NonZero(Symbol("nonzeros"))(x)
