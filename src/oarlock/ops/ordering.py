"""Sorting, and finding the greatest, least and distinct elements."""

from typing import Any

import numpy as np

from oarlock.ir import I64, Array, Op, Size, TensorType, Value, require, require_at_least, sizes
from oarlock.ops.axes import normalize_axis, numbers, replaced
from oarlock.ops.combiners import Combiner
from oarlock.ops.control import fold, while_loop
from oarlock.ops.elementwise import cast, clz, equal, minimum, not_equal, where
from oarlock.ops.indexing import nonzero, scatter, take, take_along_axis
from oarlock.ops.maths import is_nan
from oarlock.ops.reduction import reduce, reduce_any
from oarlock.ops.reshaping import flatten, full, move_axis, positions, reshape
from oarlock.ops.scans import cumsum
from oarlock.ops.shapes import expect_at_least
from oarlock.ops.slicing import concat, narrow, pad
from oarlock.ops.sources import constant, iota, size_tensor


class ArgSort(Op):
    """The first `count` of the indices that sort `axis`.

    Equal elements keep their order, and NaN is greater than every number.
    """

    axis: int
    descending: bool
    count: Size

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank, f"axis {self.axis} is out of range")
        require_at_least(x.shape[self.axis], self.count, f"axis {self.axis} is too short for k")
        require_at_least(self.count, 0, "k is negative")
        return TensorType(I64, replaced(x.shape, self.axis, self.count))

    def reference(self, x: Array) -> Any:
        order = np.argsort(np.flip(x, self.axis) if self.descending else x, self.axis, kind="stable")
        if self.descending:
            order = x.shape[self.axis] - 1 - np.flip(order, self.axis)
        return order.take(np.arange(*numbers([self.count])), self.axis)


def argsort(x: Value, axis: int = -1, descending: bool = False, count: Size | None = None) -> Value:
    axis = normalize_axis(axis, x.rank)
    return ArgSort(axis, descending, x.shape[axis] if count is None else count)(x)


def sort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    return take_along_axis(x, argsort(x, axis, descending), axis)


def top_k(x: Value, k: Size, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The k largest (or smallest) elements in order, and their indices."""
    indices = argmax(x, axis, keepdims=True) if k == 1 and largest else argsort(x, axis, largest, k)
    return take_along_axis(x, indices, axis), indices


def unique(x: Value, axis: int = 0, ascending: bool = True) -> tuple[Value, Value, Value]:
    """For the distinct slices: where each first occurs, which each slice is, and the counts.

    Unless `ascending`, they come in the order in which they occur.
    """
    if not ascending:
        first, inverse, counts = unique(x, axis)
        arrival = argsort(first)
        return take(first, arrival), take(argsort(arrival), inverse), take(counts, arrival)
    slices = move_axis(x, axis, 0)
    n = slices.shape[0]
    rows, position = reshape(slices, [n, sizes.product(slices.shape[1:])]), iota(n)

    def sorted_by(order: Value, column: Value) -> list[Value]:
        return [take(order, argsort(take(column, order)))]

    if rows.shape[1] == 1:
        order = argsort(flatten(rows))
    else:  # the sort is stable, so the first column decides most
        (order,) = fold(sorted_by, [position], [move_axis(rows, 1, 0)], reverse=True)
    starts, which, counts = runs(take(rows, order))
    return take(order, starts), scatter(position, order, which), counts


def runs(x: Value) -> tuple[Value, Value, Value]:
    """The runs of equal slices along the first axis: their starts, each slice's run, and their lengths."""
    n, position = x.shape[0], iota(x.shape[0])
    is_first = reduce_any(not_equal(x, take(x, position - 1)), range(1, x.rank)) | equal(position, 0)
    starts = flatten(nonzero(is_first))
    ends = narrow(concat([starts, size_tensor([n])]), 0, 1, starts.shape[0])
    return starts, cumsum(cast(is_first, I64), 0) - 1, ends - starts


def _arg_extreme(combine: Combiner, x: Value, axis: int, keepdims: bool = False, last: bool = False) -> Value:
    """The index of the first (or last) maximum or minimum. NaN beats every number, as in NumPy."""
    axis = normalize_axis(axis, x.rank)
    is_best = equal(x, reduce(combine, x, axis, keepdims=True)) | is_nan(x)
    candidates = where(is_best, positions(x.shape, axis), -1 if last else x.shape[axis])
    index = reduce("maximum" if last else "minimum", candidates, axis, keepdims)
    return expect_at_least(index, x.shape[axis], 1, f"axis {axis} is empty, so it has no {combine}")


def argmax(x: Value, axis: int, keepdims: bool = False, last: bool = False) -> Value:
    return _arg_extreme("maximum", x, axis, keepdims, last)


def argmin(x: Value, axis: int, keepdims: bool = False, last: bool = False) -> Value:
    return _arg_extreme("minimum", x, axis, keepdims, last)


def search_sorted(sorted: Value, x: Value, right: bool = False) -> Value:
    """How many elements of each row of `sorted` lie before x, and if `right` also at it. By bisection.

    The rows are along the last axis. One row serves all of x; otherwise x has as many rows. NaN lies last.
    """
    n = sorted.shape[-1]
    if n == 0:
        return full(x.shape, 0, I64)
    row = sorted if isinstance(n, int) else pad(sorted, [*[(0, 0)] * (sorted.rank - 1), (0, 1)])

    def advanced(count: Value, step: Value) -> list[Value]:
        last = minimum(count + step, n) - 1
        seen = take(row, last) if row.rank == 1 else take_along_axis(row, last, -1)
        return [where(~(x < seen) if right else ~(x <= seen), last + 1, count), step >> 1]

    state = [full(x.shape, 0, I64), constant(1, I64) << (63 - clz(size_tensor(sizes.maximum(n, 1))))]
    if not isinstance(n, int):
        return while_loop(lambda _, step: step > 0, advanced, state)[0]
    for _ in range(n.bit_length()):
        state = advanced(*state)
    return state[0]
