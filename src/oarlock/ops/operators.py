"""Gives Python's operators on values their meaning."""

from oarlock.ir import Value
from oarlock.ops.elementwise import FUNCTIONS, Operand
from oarlock.ops.products import matmul


def _apply(function: str, *operands: Operand) -> Value:
    return matmul(*operands) if function == "matmul" else FUNCTIONS[function](*operands)


Value.apply = _apply
