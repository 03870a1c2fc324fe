"""Small dense solvers. Rectifying layers and thin-plate splines use them."""

from oarlock import ops
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import Value


@maps("inverse", "inverse(Input)", out="Output")
def inverse(Input: Value) -> Value:
    return ops.inverse(Input)


@maps("determinant", "det determinant(Input)")
def determinant(Input: Value) -> Value:
    return ops.determinant(Input)


@maps("solve", "solve(X, Y)")
def solve(X: Value, Y: Value) -> Value:
    """Y holds vectors if it has X's shape without the last axis."""
    if Y.rank == 1 or Y.shape == X.shape[:-1]:
        return ops.squeeze(ops.solve(X, ops.expand_dims(Y, -1)), -1)
    return ops.solve(X, Y)


@maps("triangular_solve", "triangular_solve(X, Y)")
def triangular_solve(
    X: Value, Y: Value, *, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Value:
    a = ops.triu(X, int(unitriangular)) if upper else ops.tril(X, -int(unitriangular))
    if unitriangular:
        a = a + ops.eye(X.shape[-1], X.shape[-1], 0, X.dtype)
    return ops.solve(ops.swap_axes(a, -1, -2) if transpose else a, Y)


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
