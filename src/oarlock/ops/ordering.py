"""Sorting, and finding the greatest and least elements."""

from typing import Any

import numpy as np

from oarlock.ir import I64, Array, Op, Size, TensorType, Value, require
from oarlock.ops.axes import normalize_axis
from oarlock.ops.combiners import Combiner
from oarlock.ops.elementwise import equal, where
from oarlock.ops.indexing import take_along_axis
from oarlock.ops.maths import is_nan
from oarlock.ops.reduction import reduce
from oarlock.ops.reshaping import positions
from oarlock.ops.shapes import expect_at_least
from oarlock.ops.slicing import narrow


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


def argsort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    return ArgSort(normalize_axis(axis, x.rank), descending)(x)


def sort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    return take_along_axis(x, argsort(x, axis, descending), axis)


def top_k(x: Value, k: Size, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The k largest (or smallest) elements in order, and their indices."""
    x = expect_at_least(x, x.shape[normalize_axis(axis, x.rank)], k, f"axis {axis} is too short for k")
    is_argmax = k == 1 and largest
    indices = argmax(x, axis, keepdims=True) if is_argmax else narrow(argsort(x, axis, largest), axis, 0, k)
    return take_along_axis(x, indices, axis), indices


def arg_extreme(combine: Combiner, x: Value, axis: int, keepdims: bool = False, last: bool = False) -> Value:
    """The index of the first (or last) maximum or minimum. NaN beats every number, as in NumPy."""
    axis = normalize_axis(axis, x.rank)
    is_best = equal(x, reduce(combine, x, axis, keepdims=True)) | is_nan(x)
    candidates = where(is_best, positions(x.shape, axis), -1 if last else x.shape[axis])
    index = reduce("maximum" if last else "minimum", candidates, axis, keepdims)
    return expect_at_least(index, x.shape[axis], 1, f"axis {axis} is empty, so it has no {combine}")


def argmax(x: Value, axis: int, keepdims: bool = False, last: bool = False) -> Value:
    return arg_extreme("maximum", x, axis, keepdims, last)


def argmin(x: Value, axis: int, keepdims: bool = False, last: bool = False) -> Value:
    return arg_extreme("minimum", x, axis, keepdims, last)
