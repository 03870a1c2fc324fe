"""Ops that only move elements. Most are index maps, which the back ends turn into addressing."""

from __future__ import annotations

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
from oarlock.ops.sources import constant, iota


def numbers(shape: Iterable[Size]) -> tuple[int, ...]:
    """The sizes of an op whose symbols have all been given values, as they have in a reference."""
    return tuple(map(int, shape))  # type: ignore[arg-type]


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: int | Iterable[int], rank: int) -> tuple[int, ...]:
    listed = [normalize_axis(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes])]
    require(len(set(listed)) == len(listed), f"axes {listed} name an axis twice")
    return tuple(listed)


def replaced(shape: Sequence[Any], axis: int, *items: Any) -> tuple[Any, ...]:
    """`shape` with `items` in place of its entry at `axis`."""
    return (*shape[:axis], *items, *shape[axis + 1 :])


def inverse_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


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

    def source(self, index: Shape, x: Shape) -> Shape:
        return broadcast_index(index, x)


class Slice(IndexMap):
    """y[i] = x[start + i * step] on every axis. A step may be negative."""

    starts: Shape
    steps: tuple[int, ...]
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(
            len(self.starts) == len(self.steps) == len(self.shape) == x.rank,
            "it needs a range for every axis",
        )
        for n, start, step, count in zip(x.shape, self.starts, self.steps, self.shape, strict=True):
            require_at_least(count, 0, "a size cannot be negative")
            first, last = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
            any_taken = sizes.minimum(count, 1)  # an empty slice may start anywhere
            for margin in (first, n - 1 - last):
                if not sizes.is_nonnegative(margin):
                    require_at_least(margin * any_taken, 0, "the slice leaves the tensor")
        return x.with_shape(self.shape)

    def reference(self, x: Array) -> Array:
        ranges = zip(numbers(self.starts), self.steps, strict=True)
        return x[(*(slice(start, None, step) for start, step in ranges), ...)][(*map(slice, self.shape), ...)]

    def source(self, index: Shape, x: Shape) -> Shape:
        return tuple(start + i * step for i, start, step in zip(index, self.starts, self.steps, strict=True))


class Repeat(IndexMap):
    """Each element `factors[axis]` times in a row: nearest upsampling by whole factors."""

    factors: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(
            len(self.factors) == x.rank and min(self.factors) > 0, "it needs a positive factor for every axis"
        )
        return x.with_shape([size * factor for size, factor in zip(x.shape, self.factors, strict=True)])

    def reference(self, x: Array) -> Array:
        for axis, factor in enumerate(self.factors):
            x = np.repeat(x, factor, axis)
        return x

    def source(self, index: Shape, x: Shape) -> Shape:
        return tuple(i // factor for i, factor in zip(index, self.factors, strict=True))


class Pad(Op):
    """(before, after) elements of the scalar `fill` around every axis."""

    arithmetic = False
    pads: tuple[tuple[Size, Size], ...]

    def infer(self, x: TensorType, fill: TensorType) -> TensorType:
        require(len(self.pads) == x.rank, "it needs two pads for every axis")
        require(fill == x.with_shape(()), f"the fill value must be a scalar of {x.dtype}")
        for pad in itertools.chain(*self.pads):
            require_at_least(pad, 0, "a pad cannot be negative")
        return x.with_shape(
            [size + before + after for size, (before, after) in zip(x.shape, self.pads, strict=True)]
        )

    def reference(self, x: Array, fill: Array) -> Array:
        pads = [numbers(pair) for pair in self.pads]
        y = np.full([size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)], fill, x.dtype)
        y[tuple(slice(before, before + size) for size, (before, _) in zip(x.shape, pads, strict=True))] = x
        return y


class Concat(Op):
    arithmetic = False
    axis: int

    def infer(self, *parts: TensorType) -> TensorType:
        first = parts[0]
        require(0 <= self.axis < first.rank, f"axis {self.axis} is out of range")
        require(all((x.dtype, x.rank) == (first.dtype, first.rank) for x in parts), "dtypes or ranks differ")
        shape = list(first.shape)
        for x, axis in itertools.product(parts[1:], range(first.rank)):
            if axis == self.axis:
                shape[axis] += x.shape[axis]
            else:
                shape[axis] = require_equal(shape[axis], x.shape[axis], f"the parts differ on axis {axis}")
        return first.with_shape(shape)

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


def as_shape(shape: Iterable[Any]) -> Shape:
    """Sizes from outside, such as NumPy's integers, in their normal form."""
    return tuple(size if isinstance(size, Expr) else int(size) for size in shape)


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
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def transpose(x: Value, axes: Iterable[int]) -> Value:
    order = tuple(normalize_axis(axis, x.rank) for axis in axes)
    return x if order == tuple(range(x.rank)) else Transpose(order)(x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def broadcast_to(x: Value, shape: Iterable[Size]) -> Value:
    target = as_shape(shape)
    return x if target == x.shape else Broadcast(target)(x)


def full(shape: Iterable[Size], fill: Any, dtype: DTypeLike) -> Value:
    return broadcast_to(constant(fill, dtype), shape)


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector as a tensor of `rank` that varies along `axis` only."""
    return reshape(x, replaced((1,) * rank, normalize_axis(axis, rank), x.type.count))


def positions(shape: Shape, axis: int) -> Value:
    """Each element's index on `axis`, in a form that broadcasts to `shape`."""
    return along(iota(shape[axis]), axis, len(shape))


def narrow(x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
    """`count` elements from `start` on, which must all exist."""
    axis = normalize_axis(axis, x.rank)
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    zeros, ones = (0,) * x.rank, (1,) * x.rank
    return Slice(replaced(zeros, axis, start), replaced(ones, axis, step), replaced(x.shape, axis, count))(x)


def slice_axis(x: Value, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Value:
    """x[start:stop:step] on one axis, by Python's rules: negative bounds wrap, and all are clamped."""
    require(step != 0, "a slice's step cannot be 0")
    n = x.shape[normalize_axis(axis, x.rank)]
    low, high = (0, n) if step > 0 else (-1, n - 1)

    def clamped(bound: Size) -> Size:
        is_negative = sizes.minimum(sizes.maximum(-bound, 0), 1)
        return sizes.maximum(sizes.minimum(bound + n * is_negative, high), low)

    first = (low if step > 0 else high) if start is None else clamped(start)
    end = (high if step > 0 else low) if stop is None else clamped(stop)
    distance = end - first if step > 0 else first - end
    return narrow(x, axis, first, sizes.ceil_div(sizes.maximum(distance, 0), abs(step)), step)


def flip(x: Value, axes: int | Iterable[int]) -> Value:
    for axis in normalize_axes(axes, x.rank):
        x = narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def split(x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    return [narrow(x, axis, sizes.total(lengths[:i]), length) for i, length in enumerate(lengths)]


def repeat(x: Value, factors: Iterable[int]) -> Value:
    counts = tuple(map(int, factors))
    return x if counts == (1,) * x.rank else Repeat(counts)(x)


def tile(x: Value, copies: Sequence[Size]) -> Value:
    require(len(copies) == x.rank, f"tile needs a count for every axis of {x.type}")
    pairs = list(zip(copies, x.shape, strict=True))
    spread = broadcast_to(expand_dims(x, range(0, 2 * x.rank, 2)), itertools.chain(*pairs))
    return reshape(spread, [count * size for count, size in pairs])


def pad(x: Value, pads: Sequence[tuple[Size, Size]], fill: Value | float = 0) -> Value:
    """A negative pad crops."""
    require(len(pads) == x.rank, f"pad needs two amounts for every axis of {x.type}")
    for axis, (before, after) in enumerate(pads):
        front, back = sizes.maximum(-before, 0), sizes.maximum(-after, 0)
        x = narrow(x, axis, front, x.shape[axis] - front - back)
    added = tuple(
        (sizes.maximum(before, 0), sizes.maximum(after, 0)) for before, after in map(as_shape, pads)
    )
    if all(pair == (0, 0) for pair in added):
        return x
    return Pad(added)(x, reshape(fill, ()) if isinstance(fill, Value) else constant(fill, x.dtype))


def concat(parts: Sequence[Value], axis: int = 0) -> Value:
    require(parts, "concat needs at least one tensor")
    return parts[0] if len(parts) == 1 else Concat(normalize_axis(axis, parts[0].rank))(*parts)


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return concat([expand_dims(x, axis) for x in parts], axis)
