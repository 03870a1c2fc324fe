"""Ops that combine all the elements along some axes into one."""

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from oarlock.ir import BOOL, I64, Array, Op, Shape, TensorType, Value, compute_dtype, is_float, require, sizes
from oarlock.ops.axes import normalize_axes
from oarlock.ops.combiners import COMBINERS, Combiner, identity_of, product_of_others, require_combinable
from oarlock.ops.elementwise import (
    cast,
    divide,
    equal,
    exp,
    log,
    maximum,
    narrowed,
    not_equal,
    sqrt,
    where,
    widening,
)
from oarlock.ops.maths import is_finite, square
from oarlock.ops.reshaping import broadcast_to, reshape, squeeze

Axes: TypeAlias = int | Iterable[int] | None


class Reduce(Op):
    """Combines the elements along `axes`, which stay with size 1. No elements give the identity."""

    combine: Combiner
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(all(0 <= axis < x.rank for axis in self.axes), f"axes {list(self.axes)} are out of range")
        require_combinable(self.combine, x.dtype)
        return x.with_shape([1 if axis in self.axes else size for axis, size in enumerate(x.shape)])

    def reference(self, x: Array) -> Any:
        wide = np.float64 if is_float(x.dtype) else x.dtype  # NumPy sums across rows one at a time
        initial = identity_of(self.combine, x.dtype)
        return COMBINERS[self.combine].reduce(x, self.axes, wide, keepdims=True, initial=initial)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        match self.combine:
            case "add":
                return (broadcast_to(dy, x.shape),)
            case "multiply":
                return (dy * product_of_others(x, lambda combine, v: Reduce(combine, self.axes)(v)),)
            case _:  # ties share evenly
                won = equal(x, y)
                return (where(won, dy / cast(Reduce("add", self.axes)(cast(won, I64)), x.dtype), 0),)


def _listed(axes: Axes, rank: int) -> tuple[int, ...]:
    return tuple(sorted(normalize_axes(range(rank) if axes is None else axes, rank)))


def reduce(combine: Combiner, x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """Over all axes if `axes` is None."""
    listed = _listed(axes, x.rank)
    y = Reduce(combine, listed)(x) if listed else x
    return y if keepdims else squeeze(y, listed)


def reduce_sum(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("add", x, axes, keepdims)


def reduce_max(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("maximum", x, axes, keepdims)


def reduce_min(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("minimum", x, axes, keepdims)


def reduce_prod(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("multiply", x, axes, keepdims)


def reduce_all(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce_min(cast(x, BOOL), axes, keepdims)


def reduce_any(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce_max(cast(x, BOOL), axes, keepdims)


def sum_to(x: Value, shape: Shape) -> Value:
    """The adjoint of broadcasting: sums over the axes along which a tensor of `shape` would be repeated."""
    added = x.rank - len(shape)
    repeated = [axis for axis, size in enumerate((1,) * added + shape) if size == 1 != x.shape[axis]]
    total = reduce_sum(x, repeated, keepdims=True)
    return broadcast_to(reshape(total, total.shape[added:]), shape)


def summable(x: Value) -> Value:
    """x in a dtype in which the sums behind an average neither overflow nor lose its digits."""
    return cast(x, compute_dtype(x.dtype) if is_float(x.dtype) or x.dtype.itemsize == 8 else I64)


def mean(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """The mean of integers is truncated."""
    listed = _listed(axes, x.rank)
    count = sizes.product(x.shape[axis] for axis in listed)
    return narrowed(divide(reduce_sum(summable(x), listed, keepdims), count), x.dtype)


@widening
def variance(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """The mean squared distance from the mean. E[x^2] - E[x]^2 would cancel."""
    listed = _listed(axes, x.rank)
    return mean(square(x - mean(x, listed, keepdims=True)), listed, keepdims)


@widening
def logsumexp(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    listed = _listed(axes, x.rank)
    top = reduce_max(x, listed, keepdims=True)
    shift = where(is_finite(top), top, 0)  # keeps exp from overflowing; inf - inf would be NaN
    y = log(reduce_sum(exp(x - shift), listed, keepdims=True)) + shift
    return y if keepdims else squeeze(y, listed)


@widening
def norm(x: Value, p: float, axes: Axes = None, keepdims: bool = False) -> Value:
    """(sum of |x|^p)^(1/p), and its limits: the count of nonzeros for 0, the extremes for infinities."""
    if math.isinf(p):
        extreme = reduce("maximum" if p > 0 else "minimum", abs(x), axes, keepdims)
        return maximum(extreme, 0)  # of no elements, the maximum is -inf
    if p == 0:
        return reduce_sum(cast(not_equal(x, 0), x.dtype), axes, keepdims)
    if p == 1:
        return reduce_sum(abs(x), axes, keepdims)
    if p == 2:
        return sqrt(reduce_sum(square(x), axes, keepdims))
    return reduce_sum(abs(x) ** p, axes, keepdims) ** (1 / p)
