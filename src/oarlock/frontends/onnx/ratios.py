"""Shape arithmetic that exporters do in floats, such as floor(height * 0.5), followed exactly as fractions.

A float32 holds sizes and their halves and quarters exactly, up to 2**24. A quotient is rounded, but never
past a whole number, so it may be rounded down or up, and nothing else may be done with it. All other
arithmetic is left to run in floats.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oarlock import ops
from oarlock.ir import F32, F64, Array, Expr, Guard, Size, Symbol, Value, sizes

_MOST_STEPS = 8
_MOST_ELEMENTS = 32
_EXACT_DENOMINATORS = {2**bits for bits in range(9)}
_LARGEST_EXACT = 2**24 - 1


@dataclass(frozen=True)
class Ratio:
    up: Size
    down: Size = 1  # never negative

    def truncated(self) -> Size:
        return sizes.truncating_div(self.up, self.down)


@dataclass
class Assumptions:
    """That the inputs' sizes keep the floats exact. A shape for which they do not is compiled by itself."""

    symbols: frozenset[Symbol]
    guards: list[Guard] = field(default_factory=list)


assumptions: ContextVar[Assumptions] = ContextVar("assumptions")


class _Inexact(Exception):
    """The floats may not hold what the fractions would."""


_ROUNDINGS: dict[str, Callable[[Ratio], Ratio]] = {
    "floor": lambda a: Ratio(sizes.floor_div(a.up, a.down)),
    "ceil": lambda a: Ratio(sizes.ceil_div(a.up, a.down)),
}
_ARITHMETIC: dict[str, Callable[[Ratio, Ratio], Ratio]] = {
    "add": lambda a, b: Ratio(a.up * b.down + b.up * a.down, a.down * b.down),
    "subtract": lambda a, b: Ratio(a.up * b.down - b.up * a.down, a.down * b.down),
    "multiply": lambda a, b: Ratio(a.up * b.up, a.down * b.down),
    "divide": lambda a, b: Ratio(a.up * b.down, a.down * b.up),
}


def ratios_of(x: Value) -> Array | None:
    """The elements of a float tensor as `Ratio`s, if they are symbolic and follow exactly from sizes."""
    try:
        return _follow(x, _MOST_STEPS) if ops.known(x) is None else None
    except _Inexact:
        return None


def constant_ratios(x: Value) -> list[float | None]:
    """For each of `ratios_of(x)`, the float that it is whatever the sizes are, or None."""

    def number(r: Ratio) -> float | None:
        finest = max(_EXACT_DENOMINATORS)
        k = sizes.floor_div(finest * r.up, r.down)
        return k / finest if isinstance(k, int) and finest * r.up == k * r.down else None

    return [] if (ratios := ratios_of(x)) is None else list(map(number, ratios.flat))


def _follow(x: Value, steps: int) -> Array:
    if not steps or x.type.count not in range(_MOST_ELEMENTS):
        raise _Inexact
    if (contents := ops.known(x)) is not None:
        return _each(_ratio, contents.astype(object))
    if x.dtype not in (F32, F64):
        raise _Inexact
    operands = (_follow(operand, steps - 1) for operand in x.node.inputs)
    match x.op:
        case ops.Cast() | ops.IndexMap() | ops.Concat() if not x.op.symbols:
            return next(operands) if isinstance(x.op, ops.Cast) else np.asarray(x.op.reference(*operands))
        case ops.Elementwise(function) if function in _ROUNDINGS:
            return _each(_ROUNDINGS[function], *operands)
        case ops.Elementwise(function) if function in _ARITHMETIC:
            a, b = operands
            if any(r.down not in _EXACT_DENOMINATORS for r in (*a.flat, *b.flat)):
                raise _Inexact
            if function == "divide" and not all(sizes.is_nonnegative(r.up) for r in b.flat):
                raise _Inexact
            return _each(_held, _each(_ARITHMETIC[function], a, b))
    raise _Inexact


def _ratio(number: Size | float) -> Ratio:
    if isinstance(number, Expr | int):
        return _held(Ratio(number))
    if not abs(number) <= _LARGEST_EXACT:
        raise _Inexact
    return Ratio(*number.as_integer_ratio())


def _held(r: Ratio) -> Ratio:
    """r, assuming that a float32 has the bits for its numerator. Factors of two need none."""
    common = math.gcd(*sizes.terms_of(r.up).values())
    is_dyadic = r.down in _EXACT_DENOMINATORS
    bits = r.up // (common & -common) if common and is_dyadic else r.up
    for end in bits, -bits:
        if sizes.is_nonnegative(_LARGEST_EXACT - end):
            continue
        if isinstance(end, int) or not end.symbols <= assumptions.get().symbols:
            raise _Inexact
        assumptions.get().guards.append(Guard(_LARGEST_EXACT, end, False, "a float32 cannot hold a size"))
    return r


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)
