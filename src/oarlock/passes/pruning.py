"""Removes the channels that training or pruning has left with a filter of zeros."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from oarlock import ops
from oarlock.ir import Array, Constant, Node, Value
from oarlock.ir.graph import in_order
from oarlock.ops import Conv, Pointwise
from oarlock.passes.patterns import Const, P, array_of
from oarlock.passes.rules import Context, Decline, Outcome, rule
from oarlock.passes.savings import LANES

_LONGEST_ACTIVATION = 32  # nodes


@rule(P.second(P.h, P.w, P.b), exact=False)
def drop_dead_channels(second: Conv, h: Value, w: Const, b: Value, context: Context) -> Outcome:
    """conv(f(conv(x, v, a)), w, b): where v is zero, f(a) is a constant, which joins b."""
    if second.groups > 1 or not (found := _activation(h)):
        return None
    y, steps = found
    first, (x, v, a) = y.op, y.node.inputs
    is_dead = ~array_of(v).any(tuple(range(v.rank - 1)))
    kept = max(math.ceil(np.count_nonzero(~is_dead) / LANES), 1) * LANES  # the kernels compute whole vectors
    if kept >= is_dead.size:
        return None
    reads = Counter([h, *(operand for step in steps for operand in step.inputs)])
    if any(context.readers(value) > reads[value] for value in (y, *(step.output for step in steps))):
        return Decline("the dead channels are also used elsewhere")
    live, dead = map(np.sort, np.split(np.argsort(is_dead, kind="stable"), [kept]))
    constants = _replay(steps, y, ops.reshape(_take(a, dead), [1, -1]))
    if (contents := ops.known(constants)) is None or (second.is_padded and contents.any()):
        return Decline("the dead channels hold a constant that is not added to the zero padding")
    addend = ops.reduce_sum(constants @ _take(w, dead, -2), range(w.rank - 1))
    return second(_replay(steps, y, first(x, _take(v, live), _take(a, live))), _take(w, live, -2), b + addend)


def _activation(h: Value) -> tuple[Value, Sequence[Node]] | None:
    """If `h` is a function of scalars and one dense convolution's result: that result, and the steps."""
    steps: set[Node] = set()
    sources, pending = set(), [h]
    while pending and len(steps) <= _LONGEST_ACTIVATION:
        value = pending.pop()
        if not isinstance(value.op, Pointwise):
            sources |= {value} if value.rank or not isinstance(value.op, Constant) else set()
        elif value.node not in steps:
            steps.add(value.node)
            pending += value.node.inputs
    if pending or len(sources) != 1:
        return None
    (y,) = sources
    if not (isinstance(y.op, ops.Convolution) and y.op.groups == 1):
        return None
    if not all(isinstance(weights.op, Constant) for weights in y.node.inputs[1:]):
        return None
    return y, in_order(steps & {h.node}, lambda step: [x.node for x in step.inputs if x.node in steps])


def _replay(steps: Sequence[Node], y: Value, replacement: Value) -> Value:
    """The last of `steps`, with `replacement` in place of `y`."""
    new = {y: replacement}
    for step in steps:
        new[step.output] = replacement = step.op(*(new.get(x, x) for x in step.inputs))
    return replacement


def _take(c: Const, channels: Array, axis: int = -1) -> Value:
    return ops.constant(array_of(c).take(channels, axis))
