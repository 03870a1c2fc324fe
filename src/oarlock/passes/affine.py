"""Rules that bring chains of constant factors and addends to the form x * s + b, which is one instruction."""

import numpy as np

from oarlock import ops
from oarlock.ir import Constant, Value
from oarlock.passes.patterns import Const, P, array_of
from oarlock.passes.rounding import wild_factor
from oarlock.passes.rules import Context, Decline, Outcome, rule
from oarlock.passes.savings import elements


def _outer_product(a: Const, b: Const) -> Decline | None:
    if np.broadcast(array_of(a), array_of(b)).size > max(elements(a), elements(b)):
        return Decline("the constants vary along different axes")
    return None


@rule(P.x / P.c, exact=False)
def divide_by_multiplying(x: Value, c: Const) -> Outcome:
    """x / c = x * (1 / c)."""
    magnitudes = np.abs(array_of(c))
    if not ((magnitudes > 2.0**-100) & (magnitudes < 2.0**100)).all():
        return Decline("the divisor's reciprocal is not an ordinary number")
    return x * (1 / c)


@rule(P.x * P.a * P.b, exact=False)
def merge_factors(x: Value, a: Const, b: Const) -> Outcome:
    """(x * a) * b = x * (a * b)."""
    return wild_factor(a, b) or _outer_product(a, b) or x * (a * b)


@rule((P.x + P.a).named("inner") + P.b, exact=False)
def merge_addends(x: Value, a: Const, inner: Value, b: Const, context: Context) -> Outcome:
    """(x + a) + b = x + (a + b)."""
    return context.objection_to_regrouping(inner) or _outer_product(a, b) or x + (a + b)


@rule((P.x + P.a).named("inner") * P.s, exact=False)
def multiply_before_adding(x: Value, a: Const, inner: Value, s: Const, context: Context) -> Outcome:
    """(x + a) * s = x * s + a * s."""
    return context.objection_to_regrouping(inner) or wild_factor(s) or _outer_product(a, s) or x * s + a * s


@rule(P.x + P.x * P.g, exact=False)
def merge_shortcut_into_gate(x: Value, g: Value) -> Outcome:
    """x + x * g = x * (g + 1)."""
    return x * (g + 1) if elements(g) < elements(x) else None


@rule(P.x * P.g * P.s, exact=False)
def scale_the_gate(x: Value, g: Value, s: Const) -> Outcome:
    """(x * g) * s = x * (g * s), where g is the smaller."""
    if elements(g) >= elements(x) or isinstance(g.op, Constant):
        return None
    if elements(scaled := g * s) > elements(g):
        return Decline("the factor varies along an axis that the gate does not")
    return wild_factor(s) or x * scaled


@rule(P.matmul(P.x * P.s, P.y), P.matmul(P.x, P.y * P.s), exact=False)
def scale_after_product(matmul: ops.MatMul, x: Value, s: Const, y: Value) -> Outcome:
    """(x * s) @ y = x @ (y * s) = (x @ y) * s: an epilogue, and the one form of attention's scaling."""
    if s.rank or isinstance(x.op, Constant) or isinstance(y.op, Constant):
        return None
    return wild_factor(s) or matmul(x, y) * s


RULES = (
    merge_factors,
    merge_addends,
    multiply_before_adding,
    merge_shortcut_into_gate,
    scale_the_gate,
)
