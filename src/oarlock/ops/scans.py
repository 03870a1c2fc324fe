"""Running sums, products and extremes."""

from typing import Any

from oarlock.ir import I64, Array, Op, TensorType, Value, require
from oarlock.ops.axes import normalize_axis
from oarlock.ops.combiners import COMBINERS, Combiner, identity_of, require_combinable
from oarlock.ops.elementwise import cast, equal, where
from oarlock.ops.indexing import scatter_elements
from oarlock.ops.reshaping import full_like, positions
from oarlock.ops.slicing import flip, narrow, pad_axis


class Scan(Op):
    """Running sums, products, maxima or minima along `axis`, each including its own element."""

    combine: Combiner
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank, f"axis {self.axis} is out of range")
        require_combinable(self.combine, x.dtype)
        return x

    def reference(self, x: Array) -> Any:
        return COMBINERS[self.combine].accumulate(x, self.axis, x.dtype)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        def sum_of_later(v: Value) -> Value:
            return cumsum(v, self.axis, reverse=True)

        match self.combine:
            case "add":
                return (sum_of_later(dy),)
            case "multiply":  # the first zero cannot be divided out, and nothing after it matters
                zeros = cumsum(cast(equal(x, 0), I64), self.axis)
                is_first_zero = equal(x, 0) & equal(zeros, 1)
                at_zero = where(is_first_zero, sum_of_later(dy * self(where(is_first_zero, 1, x))), 0)
                return (where(equal(zeros, 0), sum_of_later(dy * y) / x, at_zero),)
            case _:
                leader = scan("maximum", where(equal(x, y), positions(x.shape, self.axis), 0), self.axis)
                return (scatter_elements(full_like(x, 0), leader, dy, self.axis, "add"),)


def scan(combine: Combiner, x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    """Each element combined with all before it (or after it, if `reverse`); if `exclusive`, those alone."""
    axis = normalize_axis(axis, x.rank)
    if reverse:
        return flip(scan(combine, flip(x, axis), axis, exclusive), axis)
    y = Scan(combine, axis)(x)
    if exclusive:
        return narrow(pad_axis(y, axis, 1, 0, identity_of(combine, x.dtype)), axis, 0, x.shape[axis])
    return y


def cumsum(x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    return scan("add", x, axis, exclusive, reverse)
