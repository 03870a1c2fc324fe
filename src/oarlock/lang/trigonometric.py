"""The circular functions and their inverses. Errors are in ULP, for any argument."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from oarlock.lang.arithmetic import fma, maximum, minimum, where
from oarlock.lang.casts import bitcast
from oarlock.lang.control import register, when
from oarlock.lang.floats import INF, NAN, bits_of, copysign, in_double, nearest_integer, polynomial, sqrt
from oarlock.lang.memory import table
from oarlock.lang.types import f32, f64, i32, i64, u64
from oarlock.lang.values import Val, convert
from oarlock.lang.vectors import any_lane

_PI_BITS = 1400
_LIMBS = 6  # 192 bits of 2 / pi: no double is within 2^-62 of a multiple of pi / 2
_LIMB = (1 << 32) - 1
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 9)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(9)]


@cache
def _pi() -> int:
    """pi * 2^_PI_BITS but for its last bits, from Machin's pi = 16 atan(1/5) - 4 atan(1/239)."""

    def atan_of_inverse(n: int) -> int:
        return sum((-1) ** (k // 2) * ((1 << _PI_BITS) // (k * n**k)) for k in range(1, _PI_BITS // 2, 2))

    return 16 * atan_of_inverse(5) - 4 * atan_of_inverse(239)


def _two_over_pi() -> NDArray[np.uint64]:
    """Entry k holds the 64 bits of 2 / pi from the one that weighs 2^(63 - 32k)."""
    digits = (2 << 2 * _PI_BITS) // _pi()
    return np.array([(digits >> _PI_BITS - 32 * k) % (1 << 64) for k in range(40)], u64)


def _reduce_moderate(x: Val) -> tuple[Val, Val]:
    """Cody and Waite: subtracts n pi / 2 in pieces of 33 bits, whose products with n < 2^20 are exact."""
    n, quadrant = nearest_integer(x, 2 / math.pi)
    for k in range(1, 5):
        piece = (_pi() >> _PI_BITS + 2 - 33 * k) % (1 << 33)
        x = fma(n, -piece * 2.0 ** (1 - 33 * k), x)
    return x, quadrant


def _reduce_huge(x: Val) -> tuple[Val, Val]:
    """Payne and Hanek: for x = m 2^e, only a window of 2 / pi's bits matters to x 2 / pi modulo 4."""
    bits = bits_of(x)
    start = maximum(((bits >> 52) & 0x7FF) - 1075 + 62, 0)  # the bit that 2^e gives a weight of 2
    m = bitcast(bits & (1 << 52) - 1 | 1 << 52, u64)
    digits, shift = table(_two_over_pi()), bitcast(32 - (start & 31), u64)
    product, carry, previous = [], m.like(0), m.like(0)
    for k in reversed(range(_LIMBS)):
        limb = (digits.gather((start >> 5) + k) >> shift) & _LIMB
        low = limb * (m & _LIMB)
        column = (low & _LIMB) + previous * (m >> 32) + carry
        product.append(column & _LIMB)
        carry, previous = (column >> 32) + (low >> 32), limb
    top = bitcast(product.pop(), i64)  # two bits of quadrant, then 30 of fraction
    quadrant = (top + (1 << 29)) >> 30
    fraction = convert(convert(top - (quadrant << 30), i32), f64)
    for k in range(1, 5):
        fraction = fma(convert(product.pop(), f64), 2.0 ** (-32 * k), fraction)
    return where(x < INF, fraction * (math.pi * 2.0**-31), NAN), quadrant


def _sine_and_cosine(x: Val) -> tuple[Val, Val]:
    """From Taylor's series on r, where |x| = quadrant * pi / 2 + r and |r| <= pi / 4."""
    reduced = [register(part) for part in _reduce_moderate(abs(x))]
    huge = abs(x) > 2.0**20
    with when(any_lane(huge)):
        for part, value in zip(reduced, _reduce_huge(abs(x)), strict=True):
            part.set(where(huge, value, part.get()))
    r, quadrant = (part.get() for part in reduced)
    sine, cosine = fma(r * r * r, polynomial(r * r, _SINE), r), polynomial(r * r, _COSINE)
    odd = (quadrant & 1) != 0
    sine, cosine = where(odd, cosine, sine), where(odd, sine, cosine)
    flip_sine = ((quadrant & 2) != 0) ^ (bits_of(x) < 0)
    return where(flip_sine, -sine, sine), where(((quadrant + 1) & 2) != 0, -cosine, cosine)


@in_double
def sin(x: Val) -> Val:
    """Within 1 ULP in float32 and 3 in float64."""
    return _sine_and_cosine(x)[0]


@in_double
def cos(x: Val) -> Val:
    """Within 1 ULP in float32 and 3 in float64."""
    return _sine_and_cosine(x)[1]


@in_double
def tan(x: Val) -> Val:
    """Within 1 ULP in float32 and 5 in float64."""
    sine, cosine = _sine_and_cosine(x)
    return sine / cosine


def atan2(y: Val, x: Val) -> Val:
    """Within 4 ULP. Symmetries bring the angle below pi / 8, where Gregory's series is quick."""
    a, b = abs(y), abs(x)
    slope = where(a == b, where(a == 0, a, 1), minimum(a, b) / maximum(a, b))
    upper = slope > math.tan(math.pi / 8)
    t = where(upper, (slope - 1) / (slope + 1), slope)
    series = [(-1) ** k / (2 * k + 1) for k in range(1, 9 if x.dtype == f32 else 20)]
    angle = fma(t * t * t, polynomial(t * t, series), t)
    angle = where(upper, angle + math.pi / 4, angle)
    angle = where(a > b, math.pi / 2 - angle, angle)
    return copysign(where(bits_of(x) < 0, math.pi - angle, angle), y)


def atan(x: Val) -> Val:
    """Within 4 ULP."""
    return atan2(x, x.like(1))


def asin(x: Val) -> Val:
    """Within 5 ULP."""
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Val) -> Val:
    """Within 5 ULP."""
    return atan2(sqrt((1 - x) * (1 + x)), x)
