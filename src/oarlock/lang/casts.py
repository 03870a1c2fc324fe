"""Conversions between dtypes, with integer arithmetic where a processor has no instruction."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from oarlock.lang.calls import intrinsic
from oarlock.lang.emitter import current, target
from oarlock.lang.types import HALVES, DType, bf16, f16, f32, f64, i32, spell, u16, u32
from oarlock.lang.values import Operand, Val, as_val, const, convert, pure, select, splat, unary


def bitcast(x: Val, dtype: DTypeLike) -> Val:
    """The same bits as another dtype. The lanes change if the element size does."""
    dtype = np.dtype(dtype)
    lanes, rest = divmod(x.lanes * x.dtype.itemsize, dtype.itemsize)
    assert rest == 0, f"{x} is not a whole number of {dtype}"
    if spell(dtype, lanes) == x.spelling:
        return Val(x.name, x.depth, dtype, lanes)
    return pure(f"bitcast {x.typed} to {spell(dtype, lanes)}", dtype, lanes, x)


def cast(x: Operand, dtype: DTypeLike) -> Val:
    """The value in another dtype.

    Floats round to nearest even. Float to integer truncates, saturates and sends NaN to 0.
    Integers wrap.
    """
    dtype, x = np.dtype(dtype), as_val(x)
    if x.dtype == dtype:
        return x
    if x.constant is not None and (dtype.kind not in "iu" or x.dtype.kind in "iub"):
        return const(x.constant, dtype, x.lanes)
    if x.dtype in HALVES:
        return cast(_widen(x), dtype)
    if dtype in HALVES:
        exact_in_f32 = x.dtype == f32 or x.dtype.itemsize <= 2
        return _narrow(convert(x, f32) if exact_in_f32 else _round_to_odd(convert(x, f64)), dtype)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        return _saturate(x, dtype)
    return convert(x, dtype)


def widened(x: Val) -> Val:
    """`x` in the dtype that its arithmetic happens in: float32 for float16 and bfloat16."""
    return cast(x, f32) if x.dtype in HALVES else x


def dot_pairs(a: Val, b: Val, total: Val) -> Val:
    """total + a[2i] * b[2i] + a[2i + 1] * b[2i + 1], where each 32-bit lane holds two bfloat16.

    It needs `has_bf16_dot`, and flushes denormals. Arm's rounds its sums to odd.
    """
    native = _native(bf16, 2 * total.lanes)
    pairs = [
        f"{native} {current().pure(f'bitcast {splat(x, total.lanes).typed} to {native}').text}"
        for x in (a, b)
    ]
    is_arm = target().arch == "arm"
    name = "aarch64.neon.bfdot.v4f32.v8bf16" if is_arm else f"x86.avx512bf16.dpbf16ps.{32 * total.lanes}"
    return intrinsic(f"llvm.{name}", (f32, total.lanes), total, *pairs)


def _saturate(x: Val, dtype: DType) -> Val:
    limits = np.iinfo(dtype)
    truncated = unary("fptosi" if dtype.kind == "i" else "fptoui", x, dtype)
    below = select(x != x, truncated.like(0), limits.min)
    return select(x >= float(limits.max + 1), limits.max, select(x > limits.min, truncated, below))


def _round_to_odd(x: Val) -> Val:
    """A float32 that rounds to 16 bits as the float64 `x` does: inexact results end in a 1."""
    nearest = convert(x, f32)
    back, bits = convert(nearest, f64), bitcast(nearest, u32)
    toward_zero = select(abs(back) > abs(x), bits - 1, bits)
    return bitcast(select(back != x, toward_zero | 1, bits), f32)


def _native(dtype: DType, lanes: int) -> str:
    """LLVM's own 16-bit float type, which we use only around a conversion instruction."""
    element = "half" if dtype == f16 else "bfloat"
    return f"<{lanes} x {element}>" if lanes > 1 else element


def _as_bits(instruction: str, dtype: DType, lanes: int) -> Val:
    """The result of an instruction that gives LLVM's own 16-bit floats."""
    floats = current().pure(instruction).text
    return Val(
        *current().pure(f"bitcast {_native(dtype, lanes)} {floats} to {spell(dtype, lanes)}"), dtype, lanes
    )


def _widen(x: Val) -> Val:
    if x.dtype == f16 and target().has_f16c:
        native = _native(f16, x.lanes)
        half = current().pure(f"bitcast {x.typed} to {native}").text
        return pure(f"fpext {native} {half} to {spell(f32, x.lanes)}", f32, x.lanes)
    bits = convert(bitcast(x, u16), u32)
    if x.dtype == bf16:
        return bitcast(bits << 16, f32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + select(magnitude >= 0x7C00, bits.like(224 << 23), 112 << 23)
    subnormal = bitcast(convert(bitcast(magnitude, i32), f32) * 2.0**-24, u32)
    return bitcast(select(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16), f32)


def _narrow(x: Val, dtype: DType) -> Val:
    if target().has_f16c if dtype == f16 else target().arch == "ptx":
        return _as_bits(f"fptrunc {x.typed} to {_native(dtype, x.lanes)}", dtype, x.lanes)
    bits32 = bitcast(x, u32)
    if dtype == bf16:
        rounded = select(x != x, (bits32 >> 16) | 0x40, _shift_to_nearest_even(bits32, 16))
        return bitcast(convert(rounded, u16), bf16)
    magnitude = abs(x)
    normal = _shift_to_nearest_even(bitcast(magnitude, u32) - (112 << 23), 13)
    subnormal = bitcast(magnitude + 0.5, u32) - 0x3F000000  # a float's last bit at 0.5 is 2^-24
    finite = select(magnitude < 2.0**-14, subnormal, normal)
    rounded = select(x != x, 0x7E00, select(magnitude >= 65520.0, 0x7C00, finite))
    return bitcast(convert(rounded | ((bits32 >> 16) & 0x8000), u16), f16)


def _shift_to_nearest_even(bits: Val, count: int) -> Val:
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count
