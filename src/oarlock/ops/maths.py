"""Elementwise tests and functions that are short compositions of the primitives."""

import math

from oarlock.ir import BOOL, F64, Value, is_float, require
from oarlock.ops.elementwise import (
    Operand,
    as_values,
    bitcast,
    cast,
    equal,
    exp,
    less,
    less_equal,
    log,
    log1p,
    maximum,
    minimum,
    not_equal,
    sign,
    sqrt,
    trunc,
    where,
    widening,
)
from oarlock.ops.reshaping import full


def greater(a: Operand, b: Operand) -> Value:
    return less(*as_values(a, b)[::-1])


def greater_equal(a: Operand, b: Operand) -> Value:
    return less_equal(*as_values(a, b)[::-1])


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def is_inf(x: Value) -> Value:
    return equal(abs(x), math.inf) if is_float(x.dtype) else full(x.shape, False, BOOL)


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf if is_float(x.dtype) else full(x.shape, True, BOOL)


@widening
def isclose(a: Value, b: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Value:
    """|a - b| <= atol + rtol * |b|. An infinity is close only to itself."""
    close = equal(a, b) | (is_finite(b) & (abs(a - b) <= abs(b) * rtol + atol))
    return close | (is_nan(a) & is_nan(b)) if equal_nan else close


def logical_and(a: Value, b: Value) -> Value:
    return cast(a, BOOL) & cast(b, BOOL)


def logical_or(a: Value, b: Value) -> Value:
    return cast(a, BOOL) | cast(b, BOOL)


def logical_xor(a: Value, b: Value) -> Value:
    return cast(a, BOOL) ^ cast(b, BOOL)


def logical_not(x: Value) -> Value:
    return ~cast(x, BOOL)


def logical_right_shift(x: Value, bits: Operand) -> Value:
    """Shifts zeros in, whatever the sign of x."""
    a, b = (bitcast(v, f"u{v.dtype.itemsize}") if v.dtype.kind == "i" else v for v in as_values(x, bits))
    return bitcast(a >> b, x.dtype)


def square(x: Value) -> Value:
    return x * x


def reciprocal(x: Value) -> Value:
    return 1 / x


@widening
def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def log2(x: Value) -> Value:
    return _logarithm(x, 2)


def log10(x: Value) -> Value:
    return _logarithm(x, 10)


def _logarithm(x: Value, base: float) -> Value:
    """In float64, so that a float32 power of the base gets its exact exponent."""
    require(is_float(x.dtype), f"a logarithm takes floats, not {x.type}")
    return cast(log(cast(x, F64)) / math.log(base), x.dtype)


@widening
def logaddexp(a: Value, b: Operand) -> Value:
    """log(exp(a) + exp(b)) without overflow."""
    high, low = maximum(a, b), minimum(b, a)  # in this order, a tie's gradient reaches both
    return where(is_inf(high), high, high + log1p(exp(low - high)))


def round_half_away(x: Value) -> Value:
    """Rounds halves away from zero. floor(x + 0.5) would also round the float just below 0.5 up."""
    whole = trunc(x)
    return where(abs(x - whole) >= 0.5, whole + sign(x), whole)
