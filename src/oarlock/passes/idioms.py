"""Rules that recognise a function which a file has spelled out in primitives."""

import math

from oarlock import ops
from oarlock.ir import Value, sizes
from oarlock.ops import Reduce
from oarlock.passes.patterns import P, Scalar
from oarlock.passes.rules import Decline, Outcome, rule


def averaged(y: Value) -> tuple[Value, tuple[int, ...]] | None:
    """The x and axes for which y = mean(x, axes), if there are any."""
    if y.op.name not in ("multiply", "divide"):
        return None
    total, by = y.node.inputs
    if not (isinstance(total.op, Reduce) and total.op.combine == "add") or by.rank:
        return None
    (x,), axes = total.node.inputs, total.op.axes
    count = sizes.product(x.shape[axis] for axis in axes)
    if y.op.name == "multiply":
        factor = ops.scalar_of(by)
        is_mean = factor and isinstance(count, int) and math.isclose(factor * count, 1, rel_tol=1e-7)
    else:
        divisor = ops.known(by.node.inputs[0] if isinstance(by.op, ops.Cast) else by)
        is_mean = divisor is not None and divisor.item() == count
    return (x, axes) if is_mean else None


_CENTRED = (P.x - P.mean).named("centred")
_DEVIATION = P.sqrt(P.variance + P.epsilon)


@rule(_CENTRED / _DEVIATION, _CENTRED * (P.one / _DEVIATION), exact=False, shared=True)
def recognize_standardize(
    x: Value, mean: Value, centred: Value, variance: Value, epsilon: Scalar, one: Scalar | None
) -> Outcome:
    """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon) = standardize(x)."""
    first, second = averaged(mean), averaged(variance)
    if not (first and second and first[0] is x and one in (None, 1)):
        return None
    squares, axes = second
    if axes != first[1] or squares.op.name != "multiply" or squares.node.inputs != (centred, centred):
        return Decline("the divisor is not the deviation about that mean")
    return ops.standardize(x, axes, epsilon)


@rule(P.norm(P.flatten(P.x)))
def recognize_group_norm(norm: ops.Standardize, flatten: ops.Reshape, x: Value) -> Outcome:
    """Over [n, groups, the rest] = over [n, groups, channels / groups, *spatial], which suits any layout."""
    if norm.axes != (2,) or len(flatten.shape) != 3 or x.rank < 3 or flatten.shape[0] != x.shape[0]:
        return None
    (batch, channels, *spatial), groups = x.shape, flatten.shape[1]
    if not (isinstance(channels, int) and isinstance(groups, int) and groups and channels % groups == 0):
        return None
    grouped = ops.reshape(x, [batch, groups, channels // groups, *spatial])
    return flatten(ops.standardize(grouped, range(2, grouped.rank), norm.epsilon))


_EXPONENTIALS = P.exp(P.x - P.largest(P.x)).named("e")


@rule(_EXPONENTIALS / P.total(P.e), exact=False)
def recognize_softmax(x: Value, largest: Reduce, total: Reduce) -> Outcome:
    """exp(x - max(x)) / sum(exp(x - max(x))) = softmax(x)."""
    if (largest, total) != (Reduce("maximum", total.axes[:1]), Reduce("add", total.axes[:1])):
        return Decline("it is not a maximum and a sum along one axis")
    return ops.softmax(x, total.axes[0])


@rule(P.y / (P.exp(P.negative(P.x)) + P.one), exact=False)
def recognize_sigmoid(y: Value, x: Value, one: Scalar) -> Outcome:
    """y / (exp(-x) + 1) = y * sigmoid(x)."""
    return y * ops.sigmoid(x) if one == 1 else None


RULES = (recognize_standardize, recognize_group_norm, recognize_softmax, recognize_sigmoid)
