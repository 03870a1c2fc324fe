"""The ops that ONNX Runtime's quantiser writes: dequantise, do the plain op, quantise."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.mapping import contents_of
from oarlock.frontends.onnx.mappers import windows
from oarlock.frontends.onnx.mappers.microsoft_fused import plus
from oarlock.frontends.onnx.mappers.quantization import (
    dequantize,
    dynamic_quantize,
    matmul_integer,
    matmul_to_float,
    qlinear_conv,
    quantize,
)
from oarlock.frontends.onnx.registry import maps, registry
from oarlock.ir import F32, Value

_IN_BYTES = 4  # the accuracy level at which activations may be rounded to 8 bits


def _quantized_like(x: Value, y: Value, scale: Value, zero_point: Value | None = None) -> Value:
    return quantize(y, scale, zero_point or ops.constant(0, x.dtype))


def _elementwise(function: Callable[..., Value], arity: int, *operands: Any, **attributes: Any) -> Value:
    """The operands are a tensor, scale and zero point for each argument, then the result's two."""
    arguments = [dequantize(*operands[3 * i : 3 * i + 3]) for i in range(arity)]
    return _quantized_like(operands[0], function(*arguments, **attributes), *operands[3 * arity :])


def _in_layout(
    op: Callable[..., Value], x: Value, *, channels_last: bool = False, **attributes: Any
) -> Value:
    y = op(ops.move_axis(x, -1, 1) if channels_last else x, **attributes)
    return ops.move_axis(y, 1, -1) if channels_last else y


def _softmax(x: Value, *, opset: int, axis: int = -1) -> Value:
    y: Value = registry.find("Softmax", opset).function(x, axis=axis)
    return y


_PLAIN: dict[str, tuple[Callable[..., Value], int]] = {
    "Add": (ops.add, 2),
    "Mul": (ops.multiply, 2),
    "Sigmoid": (ops.sigmoid, 1),
    "LeakyRelu": (lambda x, alpha=0.01: ops.leaky_relu(x, alpha), 1),
    "Softmax": (_softmax, 1),
    "AveragePool": (partial(_in_layout, windows.average_pool), 1),
    "GlobalAveragePool": (partial(_in_layout, windows.global_average_pool), 1),
}
for _name, (_function, _arity) in _PLAIN.items():
    maps(f"com.microsoft.QLinear{_name}")(partial(_elementwise, _function, _arity))


@maps("com.microsoft.QLinearConcat")
def qlinear_concat(Y_scale: Value, Y_zero_point: Value, *inputs: Value, axis: int) -> Value:
    parts = [dequantize(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    return quantize(ops.concat(parts, axis), Y_scale, Y_zero_point)


@maps("com.microsoft.QLinearWhere")
def qlinear_where(condition: Value, *operands: Value) -> Value:
    return _elementwise(partial(ops.where, condition), 2, *operands)


@maps("com.microsoft.QLinearConv", ignores={"kernel_shape"})
def qlinear_conv_in_either_layout(x: Value, *operands: Value, **attributes: Any) -> Value:
    return _in_layout(lambda x, **window: qlinear_conv(x, *operands, **window), x, **attributes)


@maps("com.microsoft.NhwcMaxPool")
def max_pool_channels_last(x: Value, **attributes: Any) -> Value:
    return _in_layout(lambda x: windows.max_pool(x, outputs=1, **attributes)[0], x, channels_last=True)


@maps("com.microsoft.QGemm")
def qgemm(
    A: Value,
    a_scale: Value,
    a_zero_point: Value,
    B: Value,
    b_scale: Value,
    b_zero_point: Value,
    C: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    a, b = ops.transposed_if(transA, A), ops.transposed_if(transB, B)
    y = ops.cast(plus(matmul_integer(a, b, a_zero_point, b_zero_point), C), F32) * (a_scale * b_scale * alpha)
    return _quantized_like(A, y, y_scale, y_zero_point) if y_scale else y


@maps("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    A: Value,
    B: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = matmul_to_float(A, B, a_scale, b_scale, a_zero_point, b_zero_point)
    return plus(ops.cast(y, a_scale.dtype), bias)


@maps("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    A: Value, B: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero_point = dynamic_quantize(A)
    return matmul_integer_to_float(a, B, a_scale, b_scale, a_zero_point, b_zero_point, bias)


@maps("com.microsoft.MatMulNBits")
def matmul_n_bits(
    A: Value,
    B: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    bits: int = 4,
    block_size: int,
    accuracy_level: int = 0,
) -> Value:
    """B[N, blocks, bytes] holds the weights' codes, with a scale and a zero point for each block.

    With `g_idx`, a block is the rows that it gives the same number.
    """
    if bits not in (2, 4, 8):
        raise Unsupported("only 2, 4 or 8 bits are supported")

    def codes(packed: Value, count: int) -> Value:
        """[count, N]."""
        return ops.swap_axes(ops.narrow(ops.reshape(ops.Unpack(bits)(packed), [N, -1]), 1, 0, count), 0, 1)

    def by_block(parameter: Value) -> Value:
        return ops.cast(ops.swap_axes(ops.reshape(parameter, [N, blocks]), 0, 1), F32)

    blocks, a, stored = -(-K // block_size), ops.cast(A, F32), codes(B, K)
    if zero_points and zero_points.dtype != B.dtype:  # they need not be whole numbers
        zeros = by_block(zero_points)
    else:
        zeros = codes(zero_points, blocks) if zero_points else ops.constant(2 ** (bits - 1), B.dtype)
    groups = contents_of(g_idx).reshape(-1)[:K] if g_idx else None
    if groups is not None and np.array_equal(np.sort(groups), np.arange(K) // block_size):
        order = ops.constant(np.argsort(groups, kind="stable"))
        a, stored, groups = ops.take(a, order, -1), ops.take(stored, order), None
    if groups is None and zeros.dtype == B.dtype:
        weights = ops.DequantizeBlocks(0, block_size)(stored, by_block(scales), zeros)
    else:
        block = ops.constant(np.arange(K) // block_size if groups is None else groups)
        zeros = ops.cast(ops.take(zeros, block) if zeros.rank else zeros, F32)
        weights = (ops.cast(stored, F32) - zeros) * ops.take(by_block(scales), block)
    y = (ops.Roundable()(a) if accuracy_level == _IN_BYTES else a) @ weights
    return plus(ops.narrowed(y, A.dtype), bias)
