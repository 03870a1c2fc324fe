"""Groups a graph's ops into sites, and puts them in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from oarlock.backends.fusion import views
from oarlock.backends.fusion.accesses import INLINABLE, is_immediate
from oarlock.backends.fusion.placement import Anchors, Fusion, copy_of
from oarlock.backends.fusion.sites import Site
from oarlock.ir import Constant, Graph, Input, Node, Value, regions
from oarlock.passes.rounding import Rounding
from oarlock.program import Buffer, HostCall, Program, View


@dataclass(frozen=True)
class Schedule:
    """Sites that run in order. Each input and output is row-major and fills a buffer of its own."""

    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    sites: tuple[Site, ...]


def schedule(graph: Graph, anchors: Anchors) -> Schedule:
    """The sites of a lowered graph."""
    graph = _with_own_outputs(graph)
    scheduler = _Scheduler(Fusion(graph, anchors), Rounding(graph, anchors.types))
    sites = tuple(site for node in graph.nodes for site in scheduler.visit(node))
    inputs, outputs = (tuple(scheduler.views[x] for x in values) for values in (graph.inputs, graph.outputs))
    return Schedule(inputs, outputs, sites)


def host_call(site: Site, compile_region: Callable[[Graph], Program]) -> HostCall:
    node = site.anchor
    assert node is not None
    outputs = tuple(site.views[value].buffer for value in node.outputs)
    inputs = tuple(map(_constant_if_empty, site.operands))
    return HostCall(node, inputs, outputs, tuple(map(compile_region, regions(node.op).values())))


def _constant_if_empty(view: View) -> View:
    """No kernel ever makes a buffer without elements."""
    if view.buffer.count != 0:
        return view
    return replace(view, buffer=Buffer(view.dtype, 0, np.empty(0, view.dtype)))


def _with_own_outputs(graph: Graph) -> Graph:
    """An output that is an input, a constant or another output becomes a copy."""
    outputs: dict[Value, None] = {}
    for value in graph.outputs:
        is_shared = value in outputs or isinstance(value.op, Input | Constant)
        outputs[copy_of(value) if is_shared else value] = None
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
            self.views[value] = View.allocate(value.type)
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
        for x in self.fusion.anchors.unit_strided(anchor) if anchor else ():
            if not views.has_unit_stride(own[x]):
                own[x] = View.allocate(x.type)
                yield from self._site(copy_of(x), own[x])
        written = {x: self.fusion.places[x] for x in result.node.outputs if x is not result} | {result: place}
        self.views.update(written)
        if result.op.on_host or 0 not in result.shape:
            yield Site(anchor, result, reads, own | written, nodes, self.rounding, moves)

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
