"""A model's graph, for the commands that look inside."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from oarlock import frontends, ops
from oarlock.errors import NeedsValues
from oarlock.ir import Array, Graph, Node, Value, regions
from oarlock.ir.graph import Visitor
from oarlock.ir.signature import ranks_given
from oarlock.runtime.ports import Port


def read_graph(
    files: frontends.ModelFiles, feeds: Mapping[str, Array], overridable: Sequence[Port] = ()
) -> Graph:
    """The graph as read, with the contents of the `feeds` and the state on which its structure depends."""
    values: dict[str, Array] = {}
    overridden = {port.name: (None,) * len(port.shape) for port in overridable if port.name in feeds}
    while True:
        try:
            graph = frontends.read(files, values or None, overridden)
            if (ranks := ranks_given(graph.signature, feeds)).keys() <= values.keys():
                return graph
            values |= ranks
        except NeedsValues as need:
            feeds = {**ranks_given(need.signature, feeds), **feeds}
            feeds = dict(zip(reversed(need.inputs), reversed(need.state))) | dict(feeds)
            if not values.keys() < {*values, *need.names} <= feeds.keys():
                need.hint = "give them after the model, as NAME=1,2 or NAME=FILE.npy"
                raise
            values |= {name: feeds[name] for name in need.names}


def nodes_within(graph: Graph) -> Iterator[Node]:
    """Every node, those of the regions included."""
    for node in graph.nodes:
        yield node
        for region in regions(node.op).values():
            yield from nodes_within(region)


def draws_numbers(graph: Graph) -> bool:
    return any(isinstance(node.op, ops.Entropy | ops.Seed) for node in nodes_within(graph))


def with_fixed_draws(graph: Graph) -> Graph:
    """The graph with a seed for each random op, so that two runs of it can be compared."""
    return rebuilt_within(
        graph, lambda old, new: [ops.Seed(old.serial)()] if isinstance(new.op, ops.Entropy) else None
    )


def rebuilt_within(graph: Graph, visit: Visitor) -> Graph:
    """`graph.rebuild(visit)`, in the regions too."""

    def enter(old: Node, new: Node) -> Sequence[Value] | None:
        inner = {name: rebuilt_within(region, visit) for name, region in regions(new.op).items()}
        return Node(new.op.replace(**inner), new.inputs, new.where).outputs if inner else visit(old, new)

    return graph.rebuild(enter)
