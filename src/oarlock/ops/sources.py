"""Ops without operands: inputs, constants, and tensors made of sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.ir import (
    F32,
    F64,
    I64,
    Array,
    Constant,
    DType,
    DTypeLike,
    Expr,
    Input,
    Op,
    Shape,
    Size,
    TensorType,
    Value,
    as_dtype,
    require_at_least,
)
from oarlock.ops.axes import as_shape, fixed, numbers


class SizeTensor(Op):
    """A small integer tensor whose elements are symbolic sizes, in row-major order."""

    elements: Shape
    type: TensorType

    def infer(self) -> TensorType:
        return self.type

    def reference(self) -> Array:
        return np.array(self.elements, object).reshape(numbers(self.type.shape))


class Iota(Op):
    """0, 1, ..., length - 1, as int64."""

    length: Size

    def infer(self) -> TensorType:
        require_at_least(self.length, 0, "a length cannot be negative")
        return TensorType(I64, (self.length,))

    def reference(self) -> Array:
        return np.arange(fixed(self.length, "the length"), dtype=I64)


def parameter(name: str, dtype: DTypeLike, shape: Sequence[Size]) -> Value:
    return Input(name, TensorType(as_dtype(dtype), as_shape(shape)))()


def constant(contents: Any, dtype: DTypeLike | None = None) -> Value:
    """Python floats default to float32. The array is not copied, so the caller must not change it."""
    array = np.asarray(contents)
    if dtype is None:
        dtype = F32 if array.dtype == F64 and not hasattr(contents, "dtype") else array.dtype
    with np.errstate(over="ignore"):
        return Constant(array.astype(as_dtype(dtype), copy=False))()


def size_tensor(sizes: Size | Sequence[Size] | Array, dtype: DType = I64) -> Value:
    """Sizes as a tensor of the same structure: a constant if they are all numbers."""
    array = np.array(sizes, object)
    if not any(isinstance(size, Expr) for size in array.flat):
        return constant(array.astype(I64), dtype)
    elements = tuple(size if isinstance(size, Expr) else int(size) for size in array.flat)
    return SizeTensor(elements, TensorType(dtype, array.shape))()


def iota(length: Size) -> Value:
    return Iota(*as_shape([length]))()
