"""Ops that make a tensor from attributes and sizes."""

import numpy as np

from oarlock import ops
from oarlock.frontends.paddle.arguments import Elements, Ints, Scalar, as_tensor
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import F32, F64, I32, I64, DType, Shape, Size, Value, compute_dtype, is_float, require, sizes

_SHAPE_TENSORS = "ShapeTensor ShapeTensorList"
#: The attributes that held `values` before Paddle 2.6.
LISTED_VALUES = "fp16_values fp32_values fp64_values int32_values int64_values bool_values"


@maps(
    "fill_constant empty",
    "full zeros(); full_(output); full_with_tensor(ValueTensor, shape); empty(shape)",
    ignores="output",
    shape=_SHAPE_TENSORS,
)
def fill_constant(
    ValueTensor: Value | None = None,
    *,
    shape: Shape = (),
    value: Scalar = 0,
    str_value: str = "",
    dtype: DType = F32,
) -> Value:
    """`str_value` holds what the float32 attribute `value` cannot."""
    if str_value:
        value = int(str_value) if str_value.removeprefix("-").isdigit() else float(str_value)
    fill = value if ValueTensor is None else ops.reshape(ValueTensor, ())
    return ops.broadcast_to(as_tensor(fill, dtype), shape)


@maps("fill_constant_batch_size_like", "full_batch_size_like(Input)")
def fill_like_batch(
    Input: Value,
    *,
    shape: Ints,
    value: Scalar = 0,
    str_value: str = "",
    dtype: DType = F32,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Value:
    batched = ops.replaced(shape, output_dim_idx, Input.shape[input_dim_idx])
    return fill_constant(shape=batched, value=value, str_value=str_value, dtype=dtype)


@maps("fill_any_like fill_any fill_zeros_like", "full_like fill(X, value); empty_like zeros_like(X)")
def fill_like(X: Value, *, value: Scalar = 0, dtype: DType | None = None) -> Value:
    return fill_constant(shape=X.shape, value=value, dtype=X.dtype if dtype is None else dtype)


@maps("full_int_array", "full_int_array()")
def integers(*, value: Ints, dtype: DType = I64) -> Value:
    return ops.constant(np.array(value, I64), dtype)


@maps("assign_value", "assign_value(); assign_value_(output)", ignores="output", values=LISTED_VALUES)
def assign_value(*, shape: Ints, dtype: DType, values: Elements = ()) -> Value:
    return ops.constant(np.reshape(values, shape), dtype)


@maps("shape", "shape(Input)")
def shape32(Input: Value) -> Value:
    return ops.size_tensor(Input.shape, I32)


@maps("shape64", "shape64(Input)", out="out", Input="input")
def shape64(Input: Value) -> Value:
    return ops.size_tensor(Input.shape)


@maps("size", "numel(Input)")
def size(Input: Value) -> Value:
    return ops.size_tensor(Input.type.count)


@maps("is_empty", "is_empty(X)")
def is_empty(X: Value) -> Value:
    return ops.equal(size(X), 0)


@maps("range", "arange(Start, End, Step)")
def arange(Start: Value, End: Value, Step: Value, *, dtype: DType | None = None) -> Value:
    """Paddle counts in the result's dtype, and adds the step to each element to get the next."""
    dtype = Start.dtype if dtype is None else dtype
    bounds = [ops.cast(ops.reshape(bound, ()), dtype) for bound in (Start, End, Step)]
    start, end, step = map(_as_integer, bounds)
    require(ops.known(bounds[2]) != 0, "the step is 0")
    if start and end and step:
        count = -((start - end) // step)
    else:
        count = ops.cast(ops.ceil((bounds[1] - bounds[0]) / bounds[2]), I64)
    (length,) = ops.sizes_of(ops.maximum(count, 0))
    if start and step:
        return ops.cast(start + ops.iota(length) * step, dtype)
    return ops.cumsum(ops.where(ops.equal(ops.iota(length), 0), bounds[0], bounds[2]), 0)


def _as_integer(bound: Value) -> Value | None:
    """The scalar as int64 if it is known to be a whole number: so the length of a range stays symbolic."""
    contents = ops.known(bound)
    if not is_float(bound.dtype) or (contents is not None and float(contents).is_integer()):
        return ops.cast(bound, I64)
    while is_float(bound.dtype) and isinstance(bound.op, ops.Reshape | ops.Broadcast | ops.Cast):
        bound = bound.node.inputs[0]
    return None if is_float(bound.dtype) else ops.cast(ops.reshape(bound, ()), I64)


@maps("linspace", "linspace(Start, Stop, Num)")
def linspace(Start: Scalar, Stop: Scalar, Num: Size, *, dtype: DType = F32) -> Value:
    """The first half counts up from the start and the second down from the stop, so both ends are exact."""
    real = compute_dtype(dtype) if is_float(dtype) else F64
    start, stop = (ops.cast(as_tensor(end, dtype), real) for end in (Start, Stop))
    step = (stop - start) / sizes.maximum(Num - 1, 1)
    i = ops.iota(Num)
    up, down = start + step * ops.cast(i, real), stop - step * ops.cast(-i + (Num - 1), real)
    return ops.cast(ops.where(i < sizes.maximum(Num // 2, 1), up, down), dtype)


@maps("eye", "eye(num_rows, num_columns)")
def eye(*, num_rows: Size, num_columns: Size = -1, dtype: DType = F32) -> Value:
    return ops.eye(num_rows, num_rows if num_columns == -1 else num_columns, 0, dtype)


@maps("one_hot_v2", "one_hot(X, depth)", depth="depth_tensor")
def one_hot(X: Value, *, depth: Size, dtype: DType = F32) -> Value:
    return ops.cast(ops.one_hot(X, depth), dtype)


@maps("one_hot")
def one_hot_of_column(X: Value, *, depth: Size, dtype: DType = F32) -> Value:
    return one_hot(ops.squeeze(X, -1), depth=depth, dtype=dtype)


@maps("sequence_mask", "sequence_mask(X, maxlen)", out="Y", maxlen="MaxLenTensor")
def sequence_mask(X: Value, *, out_dtype: DType, maxlen: Size = -1) -> Value:
    if maxlen == -1:
        (maxlen,) = ops.sizes_of(ops.maximum(ops.reduce_max(ops.cast(X, I64)), 0))
    lengths = X if is_float(X.dtype) else ops.cast(X, I64)
    return ops.cast(ops.cast(ops.iota(maxlen), lengths.dtype) < ops.expand_dims(lengths, -1), out_dtype)


@maps("gaussian_random", "gaussian(shape)", shape=_SHAPE_TENSORS)
def gaussian(*, shape: Shape, mean: float = 0, std: float = 1, seed: int = 0, dtype: DType = F32) -> Value:
    """The random ops draw from Paddle's distributions, but not its numbers. A seed of 0 is no seed."""
    return ops.random_normal(shape, dtype, seed or None, mean, std)


@maps("uniform_random", "uniform(shape, min, max)", shape=_SHAPE_TENSORS)
def uniform(
    *, shape: Shape, min: Scalar = -1, max: Scalar = 1, seed: int = 0, diag_num: int = 0, dtype: DType = F32
) -> Value:
    require(not diag_num, f"diag_num={diag_num} is not supported")
    if isinstance(min, Value) or isinstance(max, Value):
        low, high = as_tensor(min, dtype), as_tensor(max, dtype)
        return low + ops.random_uniform(shape, dtype, seed or None) * (high - low)
    return ops.random_uniform(shape, dtype, seed or None, min, max)


@maps("randint", "randint(shape)", shape=_SHAPE_TENSORS)
def randint(*, shape: Shape, low: int, high: int, seed: int = 0, dtype: DType = I64) -> Value:
    return ops.random_integers(shape, dtype, seed or None, low, high)


@maps("bernoulli", "bernoulli(X)")
def bernoulli(X: Value) -> Value:
    return ops.cast(ops.random_uniform(X.shape, X.dtype) < X, X.dtype)


@maps("multinomial", "multinomial(X, num_samples)")
def multinomial(X: Value, *, num_samples: Size = 1, replacement: bool = False) -> Value:
    """Without replacement, the classes come in the order of exponential clocks that run at their weights."""
    weights = ops.cast(ops.expand_dims(X, 0) if X.rank == 1 else X, F64)
    if replacement:
        drawn = ops.random_classes(ops.log(weights), num_samples)
    else:
        drawn = ops.argsort(
            -ops.log1p(-ops.random_uniform(weights.shape, F64)) / weights, 1, count=num_samples
        )
    return ops.reshape(drawn, [*X.shape[:-1], num_samples])
