"""Small dense systems, as loops over the columns. The last two axes hold the matrices."""

from oarlock.ir import Value, is_float, require
from oarlock.ops.control import fold
from oarlock.ops.elementwise import equal, where
from oarlock.ops.indexing import take, take_along_axis
from oarlock.ops.ordering import argmax
from oarlock.ops.patterns import eye
from oarlock.ops.reshaping import broadcast_to, full, positions, reshape
from oarlock.ops.shapes import expect_equal
from oarlock.ops.slicing import concat, narrow
from oarlock.ops.sources import iota


def _eliminated(system: Value) -> list[Value]:
    """Gauss-Jordan elimination with partial pivoting. Also gives the determinant of the leading square."""
    rows = positions(system.shape, system.rank - 2)

    def eliminate(m: Value, determinant: Value, j: Value) -> list[Value]:
        def column(matrix: Value) -> Value:
            return take(matrix, reshape(j, [1]), -1)

        chosen = argmax(where(rows >= j, abs(column(m)), -1), -2, keepdims=True)
        leading = take_along_axis(m, chosen, -2)
        pivot = column(leading)
        leading = leading / pivot
        m = take_along_axis(m, where(equal(rows, chosen), j, rows), -2)
        # After a pivot of 0 the rest is NaN.
        determinant = where(equal(determinant, 0), 0, determinant * where(equal(chosen, j), pivot, -pivot))
        return [where(equal(rows, j), leading, m - column(m) * leading), determinant]

    return fold(
        eliminate, [system, full([*system.shape[:-2], 1, 1], 1, system.dtype)], [iota(system.shape[-2])]
    )


def _square(a: Value) -> Value:
    require(a.rank >= 2 and is_float(a.dtype), f"{a.type} holds no matrices of floats")
    return expect_equal(a, a.shape[-1], a.shape[-2], "the matrices must be square")


def solve(a: Value, b: Value) -> Value:
    """The x for which a @ x = b."""
    batch = (a @ b).shape[:-2]
    solved, _ = _eliminated(concat([broadcast_to(m, [*batch, *m.shape[-2:]]) for m in (_square(a), b)], -1))
    return narrow(solved, -1, a.shape[-1], b.shape[-1])


def inverse(a: Value) -> Value:
    return solve(a, eye(a.shape[-1], a.shape[-1], 0, a.dtype))


def determinant(a: Value) -> Value:
    return reshape(_eliminated(_square(a))[1], a.shape[:-2])
