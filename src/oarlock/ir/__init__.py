"""The intermediate representation: dtypes, symbolic sizes, and one typed SSA graph."""

from oarlock.ir.dtypes import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I32,
    I64,
    Array,
    DType,
    DTypeLike,
    as_dtype,
    compute_dtype,
    fits,
    is_float,
    is_integer,
    value_range,
)
from oarlock.ir.graph import Graph, regions
from oarlock.ir.guards import Guard, located, require, require_at_least, require_equal
from oarlock.ir.interpreter import interpret, run_node
from oarlock.ir.nodes import Constant, Input, Node, Op, Value, next_serial
from oarlock.ir.sizes import Expr, Shape, Size, Symbol
from oarlock.ir.types import TensorType, ravel, row_major_strides, unravel
from oarlock.ir.verifier import verify

__all__ = [
    "BF16",
    "BOOL",
    "F16",
    "F32",
    "F64",
    "I32",
    "I64",
    "Array",
    "Constant",
    "DType",
    "DTypeLike",
    "Expr",
    "Graph",
    "Guard",
    "Input",
    "Node",
    "Op",
    "Shape",
    "Size",
    "Symbol",
    "TensorType",
    "Value",
    "as_dtype",
    "compute_dtype",
    "fits",
    "interpret",
    "is_float",
    "is_integer",
    "located",
    "next_serial",
    "ravel",
    "regions",
    "require",
    "require_at_least",
    "require_equal",
    "row_major_strides",
    "run_node",
    "unravel",
    "value_range",
    "verify",
]
