"""Takes work out of a loop that need not be done on every trip."""

from __future__ import annotations

from collections.abc import Sequence

from oarlock import ops
from oarlock.ir import F16, Constant, Graph, Input, Node, Value
from oarlock.ir.graph import ancestors
from oarlock.passes.patterns import P, Values
from oarlock.passes.rounding import CONTRACTIONS
from oarlock.passes.rules import Outcome, rule

#: These cannot fail on any data, so it is safe to run them ahead of a loop that may make no trip.
_HARMLESS = (Constant, ops.IndexMap, ops.Pointwise, *CONTRACTIONS)


@rule(P.loop(P.condition, *P.operands))
def hoist_products_out_of_loop(loop: ops.While, condition: Value, operands: Values) -> Outcome:
    """A convolution or product of values that no trip changes is done once, before the loop.

    Cheaper ops stay, since they fuse into their readers.
    """
    body, changing = loop.body, {*loop.varying, *loop.body.binders}
    outside = dict(zip(body.inputs[loop.carried :], operands[loop.carried :], strict=True))
    fixed = {*outside}
    for node in body.nodes:
        is_safe = isinstance(node.op, _HARMLESS) and not node.guards and changing.isdisjoint(node.op.symbols)
        if is_safe and fixed.issuperset(node.inputs):
            fixed.add(node.output)
    # A float16 would be rounded on its way into the loop.
    hoisted = [n.output for n in body.nodes if isinstance(n.op, CONTRACTIONS) and n.output in fixed]
    hoisted = [x for x in hoisted if x.dtype != F16]
    if not hoisted:
        return None
    for node in ancestors(hoisted):
        if node.output not in outside:
            outside[node.output] = Node(node.op, [outside[x] for x in node.inputs], node.where).output
    passed = {x: Input(f"hoisted_{i}", x.type)() for i, x in enumerate(hoisted, len(body.inputs))}
    body = _substituted(_with_ends(body, [*body.inputs, *passed.values()], body.outputs), passed)
    return Node(loop.replace(body=body), [condition, *operands, *(outside[x] for x in hoisted)]).outputs


@rule(P.loop(P.condition, *P.operands))
def merge_equal_state(loop: ops.While, condition: Value, operands: Values) -> Outcome:
    """Two parts of the state that start equal, and that each trip sets to one value, are one.

    Paddle carries a tensor twice when a loop assigns to a slice of it.
    """
    body = loop.body
    keys = [
        (operands[i], body.inputs[i].type, body.outputs[1 + i], loop.types[i]) for i in range(loop.carried)
    ]
    spare = next((i for i, key in enumerate(keys) if key in keys[:i]), None)
    if spare is None:
        return None
    kept = keys.index(keys[spare])
    body = _substituted(body, {body.inputs[spare]: body.inputs[kept]})
    body = _with_ends(body, ops.replaced(body.inputs, spare), ops.replaced(body.outputs, 1 + spare))
    merged = loop.replace(types=ops.replaced(loop.types, spare), body=body, carried=loop.carried - 1)
    results = Node(merged, [condition, *ops.replaced(operands, spare)]).outputs
    return *results[:spare], results[kept], *results[spare:]


def _with_ends(body: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    return Graph(inputs, outputs, name=body.name, guards=body.guards, binders=body.binders)


def _substituted(body: Graph, inputs: dict[Value, Value]) -> Graph:
    """The body with some of its values replaced by inputs of its own."""
    return body.rebuild(lambda old, _: [inputs[old.outputs[0]]] if old.outputs[0] in inputs else None)


RULES = (hoist_products_out_of_loop, merge_equal_state)
