"""Groups a graph's ops into sites, and puts them in order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from oarlock import ops
from oarlock.backends.fusion import in_place, views
from oarlock.backends.fusion.accesses import INLINABLE, is_immediate
from oarlock.backends.fusion.in_place import Pairs
from oarlock.backends.fusion.placement import Anchors, Fusion, copy_of
from oarlock.backends.fusion.sites import Site
from oarlock.ir import Constant, Graph, Guard, Input, Node, Value
from oarlock.passes.rounding import Rounding
from oarlock.program import Growth, View


@dataclass(frozen=True)
class Schedule:
    """Sites that run in order. Each input and output is row-major and fills a buffer of its own."""

    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    sites: tuple[Site, ...]
    guards: tuple[Guard, ...]
    growths: tuple[Growth, ...]


def schedule(graph: Graph, anchors: Anchors, carried: int = 0, kept: Pairs = ()) -> Schedule:
    """The sites of a lowered graph.

    If it is a loop's body, its first `carried` inputs are the state. If it is a stream's step, `kept` is.
    """
    pairs = kept or [(state, 1 + state) for state in range(carried)]
    graph = _with_own_outputs(graph, pairs)
    places, growths = in_place.state_places(graph, pairs, shares_capacity=bool(kept))
    scheduler = _Scheduler(Fusion(graph, anchors, places), Rounding(graph, anchors.types))
    sites = [site for node in graph.nodes for site in scheduler.visit(node)]
    inputs, outputs = ([scheduler.views[x] for x in values] for values in (graph.inputs, graph.outputs))
    if names := in_place.scatter_in_place(sites, inputs, outputs, carried):
        outputs = [in_place.renamed(view, names) for view in outputs]
        sites = [replace(s, views={x: in_place.renamed(v, names) for x, v in s.views.items()}) for s in sites]
    return Schedule(tuple(inputs), tuple(outputs), tuple(sites), graph.guards, tuple(growths))


def _with_own_outputs(graph: Graph, pairs: Pairs) -> Graph:
    """An output that is an input, a constant or another output becomes a copy, but for unchanged state."""
    unchanged = {result for state, result in pairs if graph.outputs[result] is graph.inputs[state]}
    outputs: dict[Value, None] = {}
    for i, value in enumerate(graph.outputs):
        is_shared = value in outputs or isinstance(value.op, Input | Constant)
        outputs[copy_of(value) if is_shared and i not in unchanged else value] = None
    if tuple(outputs) == graph.outputs:
        return graph
    return Graph(graph.inputs, list(outputs), guards=graph.guards, binders=graph.binders)


class _Scheduler:
    """Follows the decisions of `Fusion` in the graph's order."""

    def __init__(self, fusion: Fusion, rounding: Rounding) -> None:
        self.fusion, self.rounding = fusion, rounding
        self.views: dict[Value, View] = {}

    def visit(self, node: Node) -> Iterator[Site]:
        """The sites that are due once `node` is reached."""
        fusion, op, value = self.fusion, node.op, node.outputs[0]
        if isinstance(op, Input):
            self.views[value] = fusion.places.get(value) or View.allocate(value.type)
        elif isinstance(op, Constant):
            self.views[value] = View.allocate(value.type, np.asarray(op.array, order="C"))
        elif value in fusion.assembled:
            for copy in fusion.copies[value]:
                yield from self._site(copy, fusion.places[copy])
            self.views[value] = fusion.places[value]
        elif value in fusion.viewed:
            if view := views.mapped(op, self.views[node.inputs[0]], value.shape):
                self.views[value] = view
            else:
                yield from self._site(value, View.allocate(value.type))
        elif epilogue := fusion.epilogues.get(value):
            yield from self._site(value, fusion.places[value], epilogue.anchor, epilogue.moves)
        elif value in fusion.places:
            yield from self._site(value, fusion.places[value], None if isinstance(op, INLINABLE) else node)

    def _site(
        self, result: Value, place: View, anchor: Node | None = None, moves: tuple[Value, ...] = ()
    ) -> Iterator[Site]:
        nodes, reads = self._cone(result, anchor)
        own = {x: self.views[x] for x in reads}
        for x in self._misplaced(anchor, own) if anchor else ():
            own[x] = View.allocate(x.type)
            yield from self._site(copy_of(x), own[x])
        written = {x: self.fusion.places[x] for x in result.node.outputs if x is not result} | {result: place}
        self.views.update(written)
        if result.op.opaque or 0 not in result.shape:
            yield Site(anchor, result, reads, own | written, nodes, self.rounding, moves)

    def _misplaced(self, anchor: Node, places: Mapping[Value, View]) -> list[Value]:
        """The operands whose strides the anchor cannot take."""
        if isinstance(anchor.op, ops.Control):
            return [x for x in dict.fromkeys(anchor.inputs) if not views.is_row_major(places[x])]
        strided = dict.fromkeys(self.fusion.anchors.unit_strided(anchor))
        return [x for x in strided if not views.has_unit_stride(places[x])]

    def _cone(self, result: Value, anchor: Node | None) -> tuple[tuple[Node, ...], tuple[Value, ...]]:
        """The nodes between `result` and memory, and the values in memory that they read."""
        nodes, stack = {result.node: None}, [result.node]
        reads = dict.fromkeys(anchor.inputs if anchor else ())
        while stack:
            for x in stack.pop().inputs:
                if x in self.views:
                    reads.update({} if is_immediate(x) else {x: None})
                elif x.node not in nodes:
                    nodes[x.node] = None
                    stack.append(x.node)
        return tuple(sorted(nodes, key=lambda node: node.serial)), tuple(reads)
