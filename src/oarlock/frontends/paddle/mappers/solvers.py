"""Small dense solvers, as loops over the columns. Rectifying layers and thin-plate splines use them."""

from oarlock import ops
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import Value


def _solve(a: Value, b: Value) -> Value:
    """The x for which a @ x = b, by Gauss-Jordan elimination with partial pivoting."""
    n, batch = a.shape[-1], (a @ b).shape[:-2]
    system = ops.concat([ops.broadcast_to(m, [*batch, *m.shape[-2:]]) for m in (a, b)], -1)
    rows = ops.positions(system.shape, system.rank - 2)

    def eliminate(m: Value, j: Value) -> list[Value]:
        def column(matrix: Value) -> Value:
            return ops.take(matrix, ops.reshape(j, [1]), -1)

        pivot = ops.argmax(ops.where(rows >= j, abs(column(m)), -1), -2, keepdims=True)
        leading = ops.take_along_axis(m, pivot, -2)
        leading = leading / column(leading)
        m = ops.take_along_axis(m, ops.where(ops.equal(rows, pivot), j, rows), -2)
        return [ops.where(ops.equal(rows, j), leading, m - column(m) * leading)]

    (solved,) = ops.fold(eliminate, [system], [ops.iota(n)])
    return ops.narrow(solved, -1, n, b.shape[-1])


@maps("inverse", "inverse(Input)", out="Output")
def inverse(Input: Value) -> Value:
    return _solve(Input, ops.eye(Input.shape[-1], Input.shape[-1], 0, Input.dtype))


@maps("triangular_solve", "triangular_solve(X, Y)")
def triangular_solve(
    X: Value, Y: Value, *, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Value:
    a = ops.triu(X, int(unitriangular)) if upper else ops.tril(X, -int(unitriangular))
    if unitriangular:
        a = a + ops.eye(X.shape[-1], X.shape[-1], 0, X.dtype)
    return _solve(ops.swap_axes(a, -1, -2) if transpose else a, Y)


@maps("cholesky", "cholesky(X)")
def cholesky(X: Value, *, upper: bool = False) -> Value:
    """Each step takes one column of the factor, and subtracts its outer product from the rest."""

    def peel(rest: Value, j: Value) -> list[Value]:
        column = ops.take(rest, j, -1)
        scaled = column / ops.sqrt(ops.take(column, ops.reshape(j, [1]), -1))
        column = ops.where(ops.iota(X.shape[-1]) >= j, scaled, 0)
        return [rest - ops.expand_dims(column, -1) * ops.expand_dims(column, -2), column]

    _, columns = ops.fold(peel, [ops.swap_axes(X, -1, -2) if upper else X], [ops.iota(X.shape[-1])])
    return ops.move_axis(columns, 0, -2 if upper else -1)
