"""Ops that cut tensors apart, and their adjoints, which pad and join them."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from oarlock.ir import (
    BOOL,
    Array,
    Op,
    Shape,
    Size,
    TensorType,
    Value,
    require,
    require_at_least,
    require_equal,
    sizes,
)
from oarlock.ops.axes import as_shape, fixed, normalize_axes, normalize_axis, numbers, replaced
from oarlock.ops.elementwise import as_values, where
from oarlock.ops.reshaping import IndexMap, broadcast_to, expand_dims, flatten, full, reshape, squeeze

Bounds: TypeAlias = Sequence[Size | None]

_MOST_PARTS = 1 << 16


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
            require(step != 0, "a step cannot be 0")
            require_at_least(count, 0, "a size cannot be negative")
            first, last = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
            any_taken = sizes.minimum(count, 1)  # an empty slice may start anywhere
            for margin in (first, n - 1 - last):
                if not sizes.is_nonnegative(margin):
                    require_at_least(margin * any_taken, 0, "the slice leaves the tensor")
        return x.with_shape(self.shape)

    def reference(self, x: Array) -> Array:
        ranges = zip(numbers(self.starts), self.steps, strict=True)
        onwards = x[tuple(slice(start, None, step) for start, step in ranges)]
        return np.asarray(onwards[tuple(map(slice, self.shape))])

    def source(self, index: Shape, x: Shape) -> Shape:
        return tuple(start + i * step for i, start, step in zip(index, self.starts, self.steps, strict=True))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (self.embed(dy, x.shape),)

    def embed(self, y: Value, shape: Shape) -> Value:
        """Zeros of `shape`, with `y` where this slice would read it from."""
        pads = []
        for axis, (n, start, step) in enumerate(zip(shape, self.starts, self.steps, strict=True)):
            if step < 0:
                y, start = flip(y, axis), start + (y.shape[axis] - 1) * step
            y = spread(y, axis, abs(step))
            before = sizes.maximum(sizes.minimum(start, n), 0)  # an empty slice may start anywhere
            pads.append((before, n - before - y.shape[axis]))
        return broadcast_to(pad(y, pads), shape)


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
            [sizes.short_sum(size, sum(pair)) for size, pair in zip(x.shape, self.pads, strict=True)]
        )

    def reference(self, x: Array, fill: Array) -> Array:
        pads = [numbers(pair) for pair in self.pads]
        y = np.full([size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)], fill, x.dtype)
        y[tuple(slice(before, before + size) for size, (before, _) in zip(x.shape, pads, strict=True))] = x
        return y

    def gradient(self, dy: Value, y: Value, x: Value, fill: Value) -> tuple[Value, Value]:
        inside = Slice(tuple(before for before, _ in self.pads), (1,) * x.rank, x.shape)
        return inside(dy), where(pad(full(x.shape, True, BOOL), self.pads), 0, dy)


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
                shape[axis] = sizes.short_sum(shape[axis], x.shape[axis])
            else:
                shape[axis] = require_equal(shape[axis], x.shape[axis], f"the parts differ on axis {axis}")
        return first.with_shape(shape)

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def gradient(self, dy: Value, y: Value, *parts: Value) -> list[Value]:
        return split(dy, self.axis, [x.shape[self.axis] for x in parts])


def narrow(x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
    """`count` elements from `start` on, which must all exist."""
    axis, (start, count) = normalize_axis(axis, x.rank), as_shape([start, count])
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    zeros, ones = (0,) * x.rank, (1,) * x.rank
    return Slice(replaced(zeros, axis, start), replaced(ones, axis, step), replaced(x.shape, axis, count))(x)


def wrapped_index(index: Size, n: Size) -> Size:
    """A negative index counts from the end of an axis of size n."""
    return index + n * sizes.one_if_positive(-index)


def slice_range(n: Size, start: Size | None, stop: Size | None, step: int) -> tuple[Size, Size]:
    """The first index and the length of range(n)[start:stop:step]: negative bounds wrap, all are clamped."""
    require(step != 0, "a slice's step cannot be 0")
    low, high = (0, n) if step > 0 else (-1, n - 1)

    def clamped(bound: Size) -> Size:
        return sizes.maximum(sizes.minimum(wrapped_index(bound, n), high), low)

    first = (low if step > 0 else high) if start is None else clamped(*as_shape([start]))
    end = (high if step > 0 else low) if stop is None else clamped(*as_shape([stop]))
    distance = sizes.short_sum(end, -first) if step > 0 else sizes.short_sum(first, -end)
    return first, sizes.ceil_div(sizes.maximum(distance, 0), abs(step))


def python_slice(
    shape: Shape, axes: Sequence[int], starts: Bounds, stops: Bounds, steps: Sequence[int] | None
) -> Slice:
    steps = numbers(steps or [1] * len(axes))
    require(
        len(axes) == len(starts) == len(stops) == len(steps), "a slice needs a range for each of its axes"
    )
    firsts: list[Size] = [0] * len(shape)
    strides, counts = [1] * len(shape), list(shape)
    for axis, start, stop, step in zip(normalize_axes(axes, len(shape)), starts, stops, steps, strict=True):
        firsts[axis], counts[axis] = slice_range(shape[axis], start, stop, step)
        strides[axis] = step if counts[axis] not in (0, 1) else 1
    return Slice(tuple(firsts), tuple(strides), tuple(counts))


def slice_axes(
    x: Value, axes: Sequence[int], starts: Bounds, stops: Bounds, steps: Sequence[int] | None = None
) -> Value:
    """x[start:stop:step] on each of `axes`, by Python's rules."""
    op = python_slice(x.shape, axes, starts, stops, steps)
    return x if op == Slice((0,) * x.rank, (1,) * x.rank, x.shape) else op(x)


def slice_axis(x: Value, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Value:
    return slice_axes(x, [axis], [start], [stop], [step])


def flip(x: Value, axes: int | Iterable[int]) -> Value:
    for axis in normalize_axes(axes, x.rank):
        x = narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def split(x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    starts = sizes.offsets(lengths)
    return [narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def unstack(x: Value, axis: int = 0) -> list[Value]:
    count = fixed(x.shape[normalize_axis(axis, x.rank)], f"the size of axis {axis} of {x.type}")
    require(count <= _MOST_PARTS, f"{x.type} cannot be taken apart into more than {_MOST_PARTS} tensors")
    return [squeeze(narrow(x, axis, i, 1), axis) for i in range(count)]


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
    return Pad(added)(x, reshape(as_values(x, fill)[1], ()))


def pad_axis(x: Value, axis: int, before: Size, after: Size, fill: Value | float = 0) -> Value:
    return pad(x, replaced([(0, 0)] * x.rank, normalize_axis(axis, x.rank), (before, after)), fill)


def spread(x: Value, axis: int, step: int) -> Value:
    """step - 1 zeros after each element of `axis`."""
    if step == 1:
        return x
    return flatten(pad_axis(expand_dims(x, axis + 1), axis + 1, 0, step - 1), axis, axis + 1)


def concat(parts: Sequence[Value], axis: int = 0) -> Value:
    require(parts, "concat needs at least one tensor")
    return parts[0] if len(parts) == 1 else Concat(normalize_axis(axis, parts[0].rank))(*parts)


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return concat([expand_dims(x, axis) for x in parts], axis)
