"""Ops that give the same elements another shape. They are index maps, which become addressing."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from oarlock.ir import (
    Array,
    DTypeLike,
    Expr,
    Op,
    Shape,
    Size,
    TensorType,
    Value,
    ravel,
    require,
    require_at_least,
    require_equal,
    sizes,
    unravel,
)
from oarlock.ops.axes import as_shape, inverse_permutation, normalize_axes, normalize_axis, numbers, replaced
from oarlock.ops.sources import constant, iota


class IndexMap(Op):
    """y[index] = x[source(index)]."""

    arithmetic = False

    def source(self, index: Shape, x: Shape) -> Shape:
        """Where the result's element at `index` stands in an operand of shape `x`."""
        raise NotImplementedError


class Reshape(IndexMap):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        for size in self.shape:
            require_at_least(size, 0, "a size cannot be negative")
        require_equal(
            x.count, sizes.product(self.shape), f"shape {list(self.shape)} holds another number of elements"
        )
        return x.with_shape(self.shape)

    def reference(self, x: Array) -> Array:
        return x.reshape(numbers(self.shape))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (reshape(dy, x.shape),)

    def source(self, index: Shape, x: Shape) -> Shape:
        result: list[Size] = [0] * len(x)
        for old, new in matching_axes(x, self.shape):
            position = ravel([index[axis] for axis in new], [self.shape[axis] for axis in new])
            for axis, digit in zip(old, unravel(position, [x[axis] for axis in old]), strict=True):
                result[axis] = digit
        return tuple(result)


def matching_axes(a: Shape, b: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in two shapes. Axes of size 1 are in none."""
    axes_a, axes_b = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (a, b))
    runs = []
    while axes_a or axes_b:
        counts_a = itertools.accumulate((a[axis] for axis in axes_a), lambda p, q: p * q)
        counts_b = list(itertools.accumulate((b[axis] for axis in axes_b), lambda p, q: p * q))
        ends = ((i + 1, counts_b.index(n) + 1) for i, n in enumerate(counts_a) if n in counts_b)
        i, j = next(ends, (len(axes_a), len(axes_b)))
        runs.append((axes_a[:i], axes_b[:j]))
        axes_a, axes_b = axes_a[i:], axes_b[j:]
    return runs


class Transpose(IndexMap):
    """Axis i of the result is axis `axes[i]` of the operand. Layout transfers are transposes."""

    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(
            sorted(self.axes) == list(range(x.rank)), f"{list(self.axes)} is not a permutation of its axes"
        )
        return x.with_shape([x.shape[axis] for axis in self.axes])

    def reference(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (transpose(dy, inverse_permutation(self.axes)),)

    def source(self, index: Shape, x: Shape) -> Shape:
        return tuple(index[axis] for axis in inverse_permutation(self.axes))


def broadcast_index(index: Shape, x: Shape) -> Shape:
    """Where a broadcast result's element at `index` stands in an operand of shape `x`."""
    return tuple(0 if size == 1 else i for i, size in zip(index[len(index) - len(x) :], x, strict=True))


class Broadcast(IndexMap):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        message = f"it does not broadcast to {list(self.shape)}"
        require(x.rank <= len(self.shape), message)
        for size, target in itertools.zip_longest(x.shape[::-1], self.shape[::-1], fillvalue=1):
            require_at_least(target, 0, "a size cannot be negative")
            if size != 1:
                require_equal(size, target, message)
        return x.with_shape(self.shape)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, numbers(self.shape))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy,)

    def source(self, index: Shape, x: Shape) -> Shape:
        return broadcast_index(index, x)


def reshape(x: Value, shape: Iterable[Size]) -> Value:
    """One size may be -1."""
    target = as_shape(shape)
    if -1 in target:
        require(target.count(-1) == 1, f"shape {list(target)} has more than one -1")
        others = sizes.product(size for size in target if size != -1)
        target = replaced(target, target.index(-1), sizes.floor_div(x.type.count, others))
    return x if target == x.shape else Reshape(target)(x)


def expand_dims(x: Value, axes: int | Sequence[int]) -> Value:
    """`axes` are positions in the result."""
    rank = x.rank + (len(axes) if isinstance(axes, Sequence) else 1)
    added, rest = normalize_axes(axes, rank), iter(x.shape)
    return reshape(x, [1 if axis in added else next(rest) for axis in range(rank)])


def squeeze(x: Value, axes: int | Iterable[int]) -> Value:
    dropped = normalize_axes(axes, x.rank)
    for axis in dropped:
        size = x.shape[axis]
        require(size == 1 or isinstance(size, Expr), f"axis {axis} of {x.type} does not have size 1")
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def flatten(x: Value, first: int = 0, last: int = -1) -> Value:
    """Joins the axes from `first` to `last`, both included. A scalar becomes a vector."""
    first, last = (normalize_axis(axis, max(x.rank, 1)) for axis in (first, last))
    require(first <= last, f"axis {first} comes after axis {last}")
    return reshape(x, [*x.shape[:first], sizes.product(x.shape[first : last + 1]), *x.shape[last + 1 :]])


def transpose(x: Value, axes: Iterable[int]) -> Value:
    order = tuple(normalize_axis(axis, x.rank) for axis in axes)
    return x if order == tuple(range(x.rank)) else Transpose(order)(x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def swap_axes(x: Value, a: int, b: int) -> Value:
    a, b = normalize_axis(a, x.rank), normalize_axis(b, x.rank)
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


def broadcast_to(x: Value, shape: Iterable[Size]) -> Value:
    target = as_shape(shape)
    return x if target == x.shape else Broadcast(target)(x)


def full(shape: Iterable[Size], fill: Any, dtype: DTypeLike) -> Value:
    return broadcast_to(constant(fill, dtype), shape)


def full_like(x: Value, fill: Any) -> Value:
    return full(x.shape, fill, x.dtype)


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector as a tensor of `rank` that varies along `axis` only."""
    return reshape(x, replaced((1,) * rank, normalize_axis(axis, rank), x.type.count))


def positions(shape: Shape, axis: int) -> Value:
    """Each element's index on `axis`, in a form that broadcasts to `shape`."""
    return along(iota(shape[axis]), axis, len(shape))
