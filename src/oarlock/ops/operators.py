"""Gives Python's operators on values their meaning. Where that would not be Python's own, they refuse."""

from collections.abc import Callable

import numpy as np

from oarlock.errors import GraphError
from oarlock.ir import F32, F64, DType, Expr, Value, fits, is_float, require
from oarlock.ops.elementwise import FUNCTIONS, Operand, cast
from oarlock.ops.products import matmul

_TO_FLOAT = "cast the tensor to a float dtype first"


def with_numbers(function: Callable[..., Value], *operands: Operand, computes: bool = True) -> Value:
    """`function` of a value and of numbers, which must keep their meaning in that value's dtype.

    If it `computes` with them, and does not only compare or select, a float does not go with integers.
    A number beyond the range of a float dtype has the function computed in a wider one.
    """
    values = [x for x in operands if isinstance(x, Value)]
    numbers = [x for x in operands if not isinstance(x, Value)]
    if len(values) != 1 or not numbers:
        return function(*operands)
    dtype = values[0].dtype
    for number in numbers:
        if computes and isinstance(number, bool):  # probably from `==`, which compares identity
            raise GraphError(
                f"one operand is Python's {number}", "for `==` and `!=`, use equal and not_equal"
            )
        if not keeps(F64 if is_float(dtype) else dtype, number):
            raise GraphError(f"{dtype} cannot hold {number}", "cast the tensor first")
        if computes and not is_float(dtype) and is_float(np.asarray(number).dtype):
            raise GraphError(f"{number} is a float, and {dtype} is not promoted", _TO_FLOAT)
    wide = next((d for d in (dtype, F32) if all(keeps(d, number) for number in numbers)), F64)
    y = function(*(cast(x, wide) if isinstance(x, Value) else x for x in operands))
    return cast(y, dtype) if y.dtype == wide else y


def keeps(dtype: DType, numbers: object) -> bool:
    """Whether `dtype` holds the numbers, and a lone one does not round to 0. A size needs 32 bits."""
    if isinstance(numbers, Expr):
        return dtype.itemsize >= 4
    array = np.asarray(numbers)
    return fits(array, dtype) and bool(array.ndim or not array or array.astype(dtype))


def _apply(name: str, *operands: Operand) -> Value:
    if name == "matmul":
        return with_numbers(matmul, *operands)
    if name == "divide":
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        require(
            is_float(dtype), f"`/` gives fractions, which {dtype} cannot hold", f"{_TO_FLOAT}, or use `//`"
        )
    if name == "power" and isinstance(base := operands[0], Value) and isinstance(power := operands[1], int):
        require(
            is_float(base.dtype) or power >= 0,
            f"`** {power}` gives fractions, which {base.dtype} cannot hold",
            _TO_FLOAT,
        )
    return with_numbers(FUNCTIONS[name], *operands, computes=not FUNCTIONS[name].compares)


Value.apply = _apply
