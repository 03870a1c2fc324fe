"""Ops that combine the elements along axes."""

from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

import numpy as np

from oarlock.ir import (
    BOOL,
    I64,
    Array,
    DType,
    Op,
    TensorType,
    Value,
    compute_dtype,
    is_float,
    require,
    sizes,
    value_range,
)
from oarlock.ops.elementwise import cast, equal, not_equal, where
from oarlock.ops.indexing import COMBINERS
from oarlock.ops.movement import normalize_axes, normalize_axis, positions, squeeze

#: The name of the elementwise function that combines two elements.
Combiner: TypeAlias = Literal["add", "multiply", "maximum", "minimum"]
Axes: TypeAlias = int | Iterable[int] | None


def identity_of(combine: Combiner, dtype: DType) -> float:
    low, high = value_range(dtype)
    return {"add": 0, "multiply": 1, "maximum": low, "minimum": high}[combine]


def _require_combinable(x: TensorType, combine: Combiner, axes: tuple[int, ...]) -> None:
    require(all(0 <= axis < x.rank for axis in axes), f"axes {list(axes)} are out of range")
    require(x.dtype != BOOL or combine in ("maximum", "minimum"), f"bool cannot be combined by {combine}")


class Reduce(Op):
    """Combines the elements along `axes`, which stay with size 1. No elements give the identity."""

    combine: Combiner
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        _require_combinable(x, self.combine, self.axes)
        return x.with_shape([1 if axis in self.axes else size for axis, size in enumerate(x.shape)])

    def reference(self, x: Array) -> Any:
        wide = x.astype(np.float64) if is_float(x.dtype) else x  # NumPy sums across rows one at a time
        initial = identity_of(self.combine, x.dtype)
        return COMBINERS[self.combine].reduce(wide, self.axes, wide.dtype, keepdims=True, initial=initial)


class Scan(Op):
    """Running sums, products, maxima or minima along `axis`, each including its own element."""

    combine: Combiner
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        _require_combinable(x, self.combine, (self.axis,))
        return x

    def reference(self, x: Array) -> Any:
        return COMBINERS[self.combine].accumulate(x, self.axis, x.dtype)


class ArgSort(Op):
    """The indices that sort `axis`. Equal elements keep their order, and NaN is greater than every number."""

    axis: int
    descending: bool

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank, f"axis {self.axis} is out of range")
        return TensorType(I64, x.shape)

    def reference(self, x: Array) -> Any:
        if not self.descending:
            return np.argsort(x, self.axis, kind="stable")
        backwards = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
        return x.shape[self.axis] - 1 - np.flip(backwards, self.axis)


def reduce(combine: Combiner, x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """Over all axes if `axes` is None."""
    listed = tuple(sorted(normalize_axes(range(x.rank) if axes is None else axes, x.rank)))
    y = Reduce(combine, listed)(x) if listed else x
    return y if keepdims else squeeze(y, listed)


def reduce_sum(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("add", x, axes, keepdims)


def reduce_max(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("maximum", x, axes, keepdims)


def reduce_min(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("minimum", x, axes, keepdims)


def mean(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    listed = normalize_axes(range(x.rank) if axes is None else axes, x.rank)
    count = sizes.product(x.shape[axis] for axis in listed)
    return cast(reduce_sum(cast(x, compute_dtype(x.dtype)), listed, keepdims) / count, x.dtype)


def arg_extreme(combine: Combiner, x: Value, axis: int, keepdims: bool = False, last: bool = False) -> Value:
    """The index of the first (or last) maximum or minimum. NaN beats every number, as in NumPy."""
    axis = normalize_axis(axis, x.rank)
    is_best = equal(x, reduce(combine, x, axis, keepdims=True)) | not_equal(x, x)
    candidates = where(is_best, positions(x.shape, axis), -1 if last else x.shape[axis])
    return reduce("maximum" if last else "minimum", candidates, axis, keepdims)


def argsort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    return ArgSort(normalize_axis(axis, x.rank), descending)(x)
