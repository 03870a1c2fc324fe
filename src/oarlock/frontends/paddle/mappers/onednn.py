"""Tensors of bytes in a model that was quantised for oneDNN, where a scale is the number of codes in a unit.

An op takes codes if its operand's dtype says so. It then gives codes too, unless `force_fp32_output`.
"""

import numpy as np

from oarlock import ops
from oarlock.frontends.paddle.arguments import Floats
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import BF16, F32, DType, Value, require


def real(codes: Value, scale: float, shift: float = 0) -> Value:
    require(scale != 0, "a scale is 0")
    return ops.dequantize(codes, 1 / ops.constant(scale, F32), ops.constant(int(shift), codes.dtype))


def as_codes(y: Value, dtype: DType | str) -> Value:
    return ops.quantize(y, ops.constant(1.0), ops.constant(0, dtype))


def result(y: Value, scale: float, force_fp32_output: bool = False, is_unsigned: bool = False) -> Value:
    return y if force_fp32_output else as_codes(y * scale, "uint8" if is_unsigned else "int8")


def gains(scales: Floats) -> Value:
    """The scales of weights. That of a channel of zeros may be 0 or infinite."""
    return ops.constant([scale if 0 < scale < np.inf else 1 for scale in scales], F32)


def rounded_weights(w: Value, scales: Floats, axis: int) -> Value:
    """Most files have floats, which the kernel quantises."""
    gain = ops.along(gains(scales), axis, w.rank)
    return ops.dequantize(w if ops.is_byte(w.dtype) else as_codes(w * gain, "int8"), 1 / gain)


def rescaled(x: Value, y: Value, scales: Floats, is_product: bool) -> tuple[Value, Value]:
    """Operands whose sum or product counts the result's codes. The scales are x's, y's and the result's."""
    of_x, of_y, of_result = (ops.constant(scale, F32) for scale in scales)
    return ops.dequantize(x, of_result / of_x), ops.dequantize(y, (1 if is_product else of_result) / of_y)


@maps("quantize", out="Output")
def quantize(
    Input: Value,
    *,
    Scale: float = 1,
    Shift: float = 0,
    is_negative_input: bool = False,
    bfloat16: bool = False,
) -> Value:
    require(Scale != 0, "a scale is 0")
    y = Input * Scale + int(Shift) if int(Shift) else Input * Scale
    return (
        ops.cast(y, BF16)
        if bfloat16
        else as_codes(y, "int8" if is_negative_input and not int(Shift) else "uint8")
    )


@maps("dequantize", out="Output")
def dequantize(Input: Value, *, Scale: float = 1, Shift: float = 0) -> Value:
    return real(Input, Scale, Shift) if ops.is_byte(Input.dtype) else ops.cast(Input, F32) / Scale


@maps("requantize", out="Output")
def requantize(
    Input: Value, *, Scale_in: float = 1, Scale_out: float = 1, Shift_in: float = 0, Shift_out: float = 0
) -> Value:
    ratio = float(np.float32(Scale_in / Scale_out))
    if not Shift_in and not Shift_out:
        return as_codes(real(Input, ratio), Input.dtype)
    shift = np.floor(np.clip(Shift_out - Shift_in / ratio, 0, 255) + 0.5)
    return as_codes(real(Input, ratio) + float(shift), "uint8")
