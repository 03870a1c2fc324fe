"""Constants, shapes, ranges and random numbers."""

from typing import Any

import numpy as np

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.onnx import draws
from oarlock.frontends.onnx.registry import maps, size
from oarlock.frontends.onnx.tensors import as_constant
from oarlock.ir import F32, F64, I32, I64, Array, DType, Shape, Value, compute_dtype, is_float, require, sizes


@maps("Constant")
def constant(**attributes: Any) -> Value:
    ((name, value),) = attributes.items()
    if name.startswith("value_string"):
        raise Unsupported("tensors of STRING are not supported")
    if isinstance(value, np.ndarray):
        return as_constant(value)
    return ops.constant(value, I64 if name.startswith("value_int") else F32)


@maps("ConstantOfShape")
def constant_of_shape(input: Shape, *, value: Array | None = None) -> Value:
    return ops.broadcast_to(ops.constant(np.float32(0) if value is None else value.reshape(())), input)


@maps("Shape")
def shape(data: Value, *, start: int = 0, end: int | None = None) -> Value:
    return ops.size_tensor(data.shape[start:end])


@maps("Size")
def count(data: Value) -> Value:
    return ops.size_tensor(data.type.count)


@maps("EyeLike")
def eye_like(input: Value, *, dtype: DType | None = None, k: int = 0) -> Value:
    rows, columns = input.shape
    return ops.eye(rows, columns, k, dtype or input.dtype)


@maps("Range", "com.microsoft.Range", ignores={"stash_type"})
def arange(start: Value, limit: Value, delta: Value | None = None) -> Value:
    first, end, step = (ops.reshape(x, ()) for x in (start, limit, delta or ops.constant(1, start.dtype)))
    if is_float(first.dtype):
        length = size(
            ops.cast(ops.ceil((ops.cast(end, F64) - ops.cast(first, F64)) / ops.cast(step, F64)), I64)
        )
    else:
        length = size(-((ops.cast(first, I64) - ops.cast(end, I64)) // ops.cast(step, I64)))
    wide = compute_dtype(first.dtype)
    steps = ops.cast(ops.iota(sizes.maximum(length, 0)), wide)
    return ops.cast(steps * ops.cast(step, wide) + ops.cast(first, wide), first.dtype)


@maps("RandomUniform")
def random_uniform(
    *, shape: Shape, dtype: DType = F32, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    require(is_float(dtype), f"random numbers must be floats, not {dtype}")
    return ops.cast(
        ops.random_uniform(shape, compute_dtype(dtype), draws.key(seed)) * (high - low) + low, dtype
    )


@maps("RandomNormal")
def random_normal(
    *, shape: Shape, dtype: DType = F32, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    require(is_float(dtype), f"random numbers must be floats, not {dtype}")
    return ops.cast(ops.random_normal(shape, compute_dtype(dtype), draws.key(seed)) * scale + mean, dtype)


@maps("RandomUniformLike")
def random_uniform_like(input: Value, *, dtype: DType | None = None, **attributes: float) -> Value:
    return random_uniform(shape=input.shape, dtype=dtype or input.dtype, **attributes)


@maps("RandomNormalLike")
def random_normal_like(input: Value, *, dtype: DType | None = None, **attributes: float) -> Value:
    return random_normal(shape=input.shape, dtype=dtype or input.dtype, **attributes)


@maps("Multinomial")
def multinomial(
    input: Value, *, dtype: DType = I32, sample_size: int = 1, seed: float | None = None
) -> Value:
    return ops.cast(ops.random_classes(input, sample_size, draws.key(seed)), dtype)
