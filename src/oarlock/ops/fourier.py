"""Complex tensors as pairs of real ones, and their Fourier transforms as products with matrices."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from oarlock.ir import F64, DType, Size, Value, sizes
from oarlock.ops.elementwise import cast, cos, equal, multiply, not_equal, sin, where
from oarlock.ops.products import matmul
from oarlock.ops.reshaping import expand_dims, flatten, full_like, reshape, swap_axes
from oarlock.ops.slicing import narrow, pad_axis
from oarlock.ops.sources import iota

_LONGEST_DIRECT = 512  # a longer transform is split into two, if its length has factors


@dataclass(frozen=True)
class Complex:
    real: Value
    imaginary: Value | None = None  # None if it is 0

    @property
    def parts(self) -> tuple[Value, Value]:
        return self.real, self.imaginary or full_like(self.real, 0)

    def map(self, linear: Callable[[Value], Value]) -> Complex:
        return Complex(linear(self.real), self.imaginary and linear(self.imaginary))

    def conjugate(self) -> Complex:
        return Complex(self.real, self.imaginary and -self.imaginary)

    def times(self, other: Complex, product: Callable[[Value, Value], Value]) -> Complex:
        """Extends a product of real tensors."""
        if not self.imaginary:
            return other.map(lambda part: product(self.real, part))
        if not other.imaginary:
            return self.map(lambda part: product(part, other.real))
        (a, b), (c, d) = self.parts, other.parts
        return Complex(product(a, c) - product(b, d), product(a, d) + product(b, c))


def _roots(rows: Size, columns: Size, n: Size, inverse: bool, dtype: DType) -> Complex:
    """The nth root of unity to the power of row * column."""
    power = expand_dims(iota(rows), 1) * iota(columns)
    angle = cast(power % n, F64) * (2 * math.pi if inverse else -2 * math.pi) / n
    # sin(pi) must be 0, or rounding would choose between phases of pi and -pi at the highest frequency.
    return Complex(cast(cos(angle), dtype), cast(where(equal(2 * power % n, 0), 0, sin(angle)), dtype))


def _factor(n: Size) -> int:
    """The factor by which to split a transform, or 1. What remains of an even length is even."""
    if not isinstance(n, int) or n <= _LONGEST_DIRECT:
        return 1
    odd_or_half = n if n % 2 else n // 2
    return next(a for a in range(min(math.isqrt(n), _LONGEST_DIRECT), 0, -1) if odd_or_half % a == 0)


def fourier(x: Complex, n: Size, count: Size, inverse: bool = False) -> Complex:
    """The first `count` frequencies of the last axis, which is cut or padded to n. Nothing is scaled."""
    given, dtype = sizes.minimum(x.real.shape[-1], n), x.real.dtype
    x = x.map(lambda part: narrow(part, -1, 0, given))
    if (a := _factor(n)) == 1:
        return x.times(_roots(given, count, n, inverse, dtype), matmul)
    # Cooley and Tukey: time is j * b + l, and frequency is k + a * m.
    b, batch = n // a, x.real.shape[:-1]
    x = x.map(
        lambda part: swap_axes(reshape(pad_axis(part, part.rank - 1, 0, n - given), [*batch, a, b]), -1, -2)
    )
    x = fourier(x, a, a, inverse).times(_roots(b, a, n, inverse, dtype), multiply)
    y = fourier(x.map(lambda part: swap_axes(part, -1, -2)), b, sizes.ceil_div(count, a), inverse)
    return y.map(lambda part: narrow(flatten(swap_axes(part, -1, -2), -2), -1, 0, count))


def fourier_to_real(x: Complex, n: Size, inverse: bool = True) -> Value:
    """`fourier` of the first half of a spectrum whose second half is its conjugate."""
    given = sizes.minimum(x.real.shape[-1], n // 2 + 1)
    uses = cast(not_equal(2 * iota(given) % n, 0), x.real.dtype) + 1
    return fourier(x.map(lambda part: narrow(part, -1, 0, given) * uses), n, n, inverse).real
