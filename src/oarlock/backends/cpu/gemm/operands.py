"""The left operand of a product, in the dtype that a dot instruction takes."""

from __future__ import annotations

from oarlock import ops
from oarlock.ir import DType, Value


class Conversions:
    """Each is made once for all its users, and before the tensor is moved about, so by its own kernel."""

    def __init__(self) -> None:
        self._made: dict[tuple[Value, DType], Value] = {}

    def of(self, x: Value, dtype: DType) -> Value:
        """Bytes that change their signedness move by 128."""
        if (x, dtype) not in self._made:
            self._made[x, dtype] = x if x.dtype == dtype else self._converted(x, dtype)
        return self._made[x, dtype]

    def _converted(self, x: Value, dtype: DType) -> Value:
        if isinstance(x.op, ops.Reshape | ops.Transpose | ops.Concat):
            return x.op(*(self.of(part, dtype) for part in x.node.inputs))
        if ops.is_byte(dtype):
            return ops.bitcast(ops.bitcast(x, "uint8") ^ 128, dtype)
        if (
            isinstance(x.op, ops.Cast)
            and x.node.inputs[0].dtype == dtype
            and dtype.itemsize < x.dtype.itemsize
        ):
            return x.node.inputs[0]
        return ops.cast(x, dtype)
