"""A graph with an input that says at what precision each layer runs, to try many choices in one compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from oarlock import ops
from oarlock.ir import Constant, Graph, Node, Value, regions


def float_layers(graph: Graph) -> list[Node]:
    """The convolutions and products with weights in float32, those in regions included."""
    inner = (
        node
        for outer in graph.nodes
        for region in regions(outer.op).values()
        for node in float_layers(region)
    )
    return [*filter(_is_float_layer, graph.nodes), *inner]


def _is_float_layer(node: Node) -> bool:
    if not isinstance(node.op, ops.MatMul | ops.Convolution):
        return False
    return isinstance(node.inputs[1].op, Constant) and node.output.dtype == "float32"


def with_switches(graph: Graph, places: Callable[[Node], tuple[int, Sequence[str]]], count: int) -> Graph:
    """With a last input of `count` switches, and no state.

    `places` gives a layer's switch, and the `where` of the copy that runs for each setting of that.
    """
    switches = ops.parameter("<switches>", "int8", [count])

    def copy(node: Node, switch: Value, wheres: Sequence[str], setting: int = 0) -> list[Value]:
        def own() -> list[Value]:
            return [Node(node.op, node.inputs, wheres[setting]).output]

        if setting == len(wheres) - 1:
            return own()
        return ops.if_else(ops.equal(switch, setting), own, partial(copy, node, switch, wheres, setting + 1))

    def visit(old: Node, node: Node) -> Sequence[Value] | None:
        if inner := {name: with_switches(g, places, count) for name, g in regions(node.op).items()}:
            return Node(node.op.replace(**inner), [*node.inputs, switches]).outputs
        if not _is_float_layer(node):
            return None
        position, wheres = places(old)
        return copy(node, ops.narrow(switches, 0, position, 1), wheres)

    wider = Graph(
        [*graph.inputs, switches],
        graph.outputs,
        graph.output_names,
        guards=graph.guards,
        binders=graph.binders,
    )
    return wider.rebuild(visit)
