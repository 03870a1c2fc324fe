"""How operands are lined up for elementwise ops and products."""

from collections.abc import Callable

from oarlock import ops
from oarlock.ir import Value, is_float, require, sizes


def rounding(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """Rounding leaves integers as they are."""
    return lambda x: function(x) if is_float(x.dtype) else x


def aligned(x: Value, y: Value, axis: int = -1) -> tuple[Value, Value]:
    """The operand of lower rank starts at `axis` of the other; -1 is NumPy's rule."""
    if axis == -1 or x.rank == y.rank:
        return x, y
    if x.rank < y.rank:
        return aligned(y, x, axis)[::-1]
    shape = (*y.shape, *(1,) * x.rank)
    require(
        0 <= axis < x.rank and set(shape[x.rank - axis :]) == {1},
        f"axis={axis} does not place {y.type} inside {x.type}",
    )
    return x, ops.reshape(y, shape[: x.rank - axis])


def flattened_matmul(x: Value, y: Value, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Value:
    rows, columns = x.shape[:x_num_col_dims], y.shape[y_num_col_dims:]
    left = ops.reshape(x, [*rows, sizes.product(x.shape[x_num_col_dims:])])
    right = ops.reshape(y, [sizes.product(y.shape[:y_num_col_dims]), sizes.product(columns)])
    return ops.reshape(left @ right, [*rows, *columns])
