"""Rules that give activations their cheapest form: as epilogues they cost something for every element."""

import math

from oarlock import ops
from oarlock.ir import Constant, Value
from oarlock.passes.patterns import Const, P, Scalar, array_of
from oarlock.passes.rounding import wild_factor
from oarlock.passes.rules import Context, Decline, Outcome, rule
from oarlock.passes.weights import absorbs_factor

_RAMPS = (P.x * P.slope + P.offset, P.x + P.offset)


def _keeps_factor(x: Value, context: Context) -> Decline | None:
    """An objection unless weights can scale the `x` of x * gate(x) for free."""
    if context.readers(x) > 2 or not absorbs_factor(x):
        return Decline("no weights can take the factor before it")
    return None


@rule(*(P.x * P.minimum(P.maximum(ramp, P.low), P.high) for ramp in _RAMPS), exact=False)
def centre_hard_swish(
    x: Value, slope: Scalar | None, offset: Scalar, low: Scalar, high: Scalar, context: Context
) -> Outcome:
    """x * clip(a * x + h, 0, 2 * h) = (z * clip(z, -1, 1) + z) * (h * h / a), where z = x * (a / h).

    That is three instructions, as z comes straight from the weights. The last factor joins what follows.
    """
    slope = 1 if slope is None else slope
    if not (low == 0 and high == 2 * offset and 0 < offset < math.inf and 0 < slope < math.inf):
        return Decline("the ramp is not centred on zero")
    if objection := _keeps_factor(x, context):
        return objection
    z = x * (factor := ops.constant(slope / offset, x.dtype))
    return wild_factor(factor) or (z * ops.clip(z, -1, 1) + z) * (offset * offset / slope)


_ERF = P.erf(P.x * P.k)


@rule(P.x * (_ERF + P.h), P.x * (_ERF * P.s + P.h), exact=False)
def centre_gelu(x: Value, k: Const, s: Scalar | None, h: Scalar, context: Context) -> Outcome:
    """x * (erf(x * k) * h + h) = (z * erf(z) + z) * (h / k), where z = x * k comes from the weights."""
    if k.rank or h != (1 if s is None else s):
        return None
    return _keeps_factor(x, context) or wild_factor(k) or ((z := x * k) * ops.erf(z) + z) * (h / k)


@rule(P.x * P.s * P.y, exact=False)
def scale_last(x: Value, s: Const, y: Value) -> Outcome:
    """(x * s) * y = (x * y) * s, where the next weights or the next addition can take s."""
    if isinstance(y.op, Constant) or x.shape != y.shape or s.rank:
        return None
    return wild_factor(s) or x * y * s


@rule(P.maximum(P.x, P.low) * P.s, exact=False)
def scale_before_relu(x: Value, low: Scalar, s: Const, context: Context) -> Outcome:
    """max(x, 0) * s = max(x * s, 0) for s > 0, where weights can take s."""
    if low != 0 or context.readers(x) > 1 or not absorbs_factor(x) or s.type.count not in (1, *s.shape[-1:]):
        return None
    if not (array_of(s) > 0).all():
        return Decline("a factor is not positive")
    return wild_factor(s) or ops.relu(x * s)


RULES = (centre_hard_swish, centre_gelu, scale_last, scale_before_relu)
