"""Matrix products."""

from collections.abc import Callable
from typing import Any

from oarlock.ir import BOOL, Array, Op, TensorType, Value, require, require_equal
from oarlock.ops.broadcasting import broadcastable
from oarlock.ops.elementwise import Operand, as_values, broadcast_shapes
from oarlock.ops.reshaping import expand_dims, flatten, squeeze, swap_axes


class MatMul(Op):
    """a[..., m, k] @ b[..., k, n], with the leading axes broadcast."""

    dense = True

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(a.dtype == b.dtype != BOOL, "the operands must be numbers of one dtype")
        require(min(a.rank, b.rank) >= 2, "the operands must be matrices")
        require_equal(a.shape[-1], b.shape[-2], "the inner sizes differ")
        return a.with_shape([*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]])

    def reference(self, a: Array, b: Array) -> Any:
        return a @ b

    def gradient(self, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        da = dy @ swap_axes(b, -1, -2)
        if b.rank == 2:  # a layer's weights: one product over all rows, not a sum of one per batch entry
            a, dy = flatten(a, 0, -2), flatten(dy, 0, -2)
        return da, swap_axes(a, -1, -2) @ dy


def transposed_if(condition: bool, x: Value) -> Value:
    """An operand of `matmul` under a file's transpose flag, which does nothing to a vector."""
    return swap_axes(x, -1, -2) if condition and x.rank > 1 else x


def matmul(left: Operand, right: Operand) -> Value:
    """NumPy's matmul: a vector counts as a row on the left and as a column on the right."""
    return on_matrices(MatMul(), *as_values(left, right))


def on_matrices(product: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """A product of matrices, extended to vectors as `matmul` is."""
    rows, columns = expand_dims(a, 0) if a.rank == 1 else a, expand_dims(b, 1) if b.rank == 1 else b
    y = product(*broadcastable(rows, columns, matrices=True))
    return squeeze(y, [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1])
