"""The chain rule: joins the gradients of single ops into the gradient of a computation."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

from oarlock.errors import Unsupported
from oarlock.ir import Node, Value, is_float, located
from oarlock.ops.reduction import sum_to
from oarlock.ops.reshaping import full_like


def pull_back(outputs: Sequence[Value], cotangents: Sequence[Value], wrt: Sequence[Value]) -> list[Value]:
    """The gradient of the sum of `outputs * cotangents` with respect to each of `wrt`.

    An op's `gradient` may leave a cotangent in the shape to which its operand was broadcast: this sums it.
    """
    active, nodes = set(wrt), []
    for node in _nodes_between(wrt, outputs):
        if not active.isdisjoint(node.inputs):
            active.update(y for y in node.outputs if is_float(y.dtype))
            nodes.append(node)

    totals: dict[Value, Value] = {}

    def accumulate(values: Sequence[Value], parts: Sequence[Value | None]) -> None:
        for x, dx in zip(values, parts, strict=True):
            if dx is not None and x in active:
                dx = sum_to(dx, x.shape)
                totals[x] = totals[x] + dx if x in totals else dx

    accumulate(outputs, cotangents)
    for node in reversed(nodes):
        if any(y in totals for y in node.outputs):
            with located(f"the gradient of {node.where or node.op.name}"):
                accumulate(*_step_back(node, totals))
    return [totals[x] if x in totals else full_like(x, 0) for x in wrt]


def _step_back(node: Node, totals: dict[Value, Value]) -> tuple[Sequence[Value], Sequence[Value | None]]:
    """The node's operands and their cotangents: by the op's own rule, or else through its lowering."""
    if len(node.outputs) == 1:
        y = node.output
        if (cotangents := node.op.gradient(totals[y], y, *node.inputs)) is not None:
            return node.inputs, cotangents
        if (lowered := node.op.lower(*node.inputs)) is not None:
            operands = [x for x in dict.fromkeys(node.inputs) if is_float(x.dtype)]
            return operands, pull_back([lowered], [totals[y]], operands)
    raise Unsupported(f"{node.op.name} has no gradient", "leave the inputs that reach it out of `wrt`")


def _nodes_between(inputs: Iterable[Value], outputs: Iterable[Value]) -> list[Node]:
    """What `outputs` need when `inputs` are given, in the order in which it was made."""
    given, nodes, stack = set(inputs), set(), list(outputs)
    while stack:
        value = stack.pop()
        if value not in given and value.node not in nodes:
            nodes.add(value.node)
            stack += value.node.inputs
    return sorted(nodes, key=attrgetter("serial"))
