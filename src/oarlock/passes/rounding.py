"""Where regrouping arithmetic changes only the last bits of a model's outputs, and where it could do more."""

import numpy as np

from oarlock import ops
from oarlock.ir import Graph, Node, Value, is_float
from oarlock.ops import Pointwise
from oarlock.passes.patterns import Const, array_of
from oarlock.passes.rules import Decline

_STEPS = frozenset({"floor", "ceil", "trunc", "rint", "sign", "floor_divide", "mod", "fmod"})
_APPROXIMATED = frozenset({"sigmoid", "tanh", "erf"})
_LARGEST_FACTOR = 2.0**20
_LARGEST_ADDEND = 256.0  # a pixel's range


def delicate_nodes(graph: Graph) -> set[Node]:
    """The nodes whose last bit a step function may magnify: floor(49 / 49) is 1, but floor(49 * (1/49)) is 0.

    The search ends at sums of products and at approximations, whose last bits no standard fixes.
    """
    delicate: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in delicate or _is_step(node, graph):
            delicate.update(x.node for x in node.inputs if is_float(x.dtype) and _has_one_result(x))
    return delicate


def _has_one_result(x: Value) -> bool:
    is_sum = isinstance(x.op, ops.Convolution | ops.MatMul | ops.Softmax | ops.Standardize)
    return not (is_sum or x.op.name in _APPROXIMATED)


def _is_step(node: Node, graph: Graph) -> bool:
    if not isinstance(node.op, Pointwise):
        return False
    if node.op.name in ("less", "less_equal") and 0 in map(ops.scalar_of, node.inputs):
        # where(x > 0, x, f(x)) is how leaky activations are spelled, and they do not jump.
        users = graph.users.get(node.output, [])
        if users and all(isinstance(u.op, ops.Where) and set(u.inputs) & set(node.inputs) for u in users):
            return False
    return node.op.name in _STEPS or isinstance(node.op, ops.Bitcast) or not is_float(node.output.dtype)


def _magnitude(c: Const) -> float:
    return float(np.abs(array_of(c)).max(initial=0))


def wild_factor(*factors: Const) -> Decline | None:
    """An objection to moving a factor so large or small that a product could then overflow or vanish."""
    if all(1 / _LARGEST_FACTOR <= _magnitude(c) <= _LARGEST_FACTOR for c in factors):
        return None
    return Decline("a factor is too far from 1 to move safely")


def wild_addend(*addends: Const) -> Decline | None:
    """An objection to moving an addend so large that it is likely there to cancel a large offset."""
    if all(_magnitude(c) <= _LARGEST_ADDEND for c in addends):
        return None
    return Decline("an addend is so large that moving it could lose digits")
