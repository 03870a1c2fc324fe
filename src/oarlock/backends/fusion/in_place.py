"""Results that take over an operand's memory: scatters, and the state of a loop or a stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from oarlock import ops
from oarlock.backends.fusion import views
from oarlock.backends.fusion.sites import Site
from oarlock.ir import Graph, Symbol, Value, row_major_strides, sizes
from oarlock.program import Buffer, Growth, View

#: For each state, the positions of its input and of the output that takes that one's place.
Pairs: TypeAlias = Sequence[tuple[int, int]]


def state_places(graph: Graph, pairs: Pairs, shares_capacity: bool) -> tuple[dict[Value, View], list[Growth]]:
    """One buffer for each state that the graph leaves as it is, or appends to.

    The axis that grows has a capacity, so that the elements already there stay where they are. With
    `shares_capacity`, states of one length have the same.
    """
    places: dict[Value, View] = {}
    growths, capacities = [], dict[object, Symbol]()
    for state, result in pairs:
        x, y = graph.inputs[state], graph.outputs[result]
        longer = y.node.inputs[0] if _overwrites_concat(graph, y) else y
        if y is x:
            places[x] = View.allocate(x.type)
        elif isinstance(longer.op, ops.Concat) and longer.node.inputs[0] is x:
            if not isinstance(length := x.shape[axis := longer.op.axis], Symbol):
                continue
            key = (length, y.shape[axis]) if shares_capacity else state
            growths.append(Growth(state, axis, capacities.setdefault(key, Symbol("capacity"))))
            room = ops.replaced(x.shape, axis, capacities[key])
            buffer, strides = Buffer(x.dtype, sizes.product(room)), row_major_strides(room)
            places |= {value: View(buffer, value.shape, strides) for value in (x, longer, y)}
    return places, growths


def _overwrites_concat(graph: Graph, y: Value) -> bool:
    """Whether it scatters into a concatenation, and nothing else needs that or its first part."""
    if not (isinstance(y.op, ops.Scatter) and isinstance((longer := y.node.inputs[0]).op, ops.Concat)):
        return False
    return all(len(graph.users[x]) == 1 and x not in graph.outputs for x in (longer, longer.node.inputs[0]))


def scatter_in_place(
    sites: Sequence[Site], inputs: Sequence[View], outputs: Sequence[View], carried: int
) -> dict[Buffer, Buffer]:
    """New names for buffers, under which a scatter needs no copy of an operand that nothing reads later."""
    first: dict[Buffer, Site] = {}
    last: dict[Buffer, Site] = {}
    for site in sites:
        for view in site.views.values():
            first.setdefault(view.buffer, site)
            last[view.buffer] = site
    results = {view.buffer for view in outputs}
    read_only = results.union(view.buffer for view in inputs[carried:])
    successors = {x.buffer: y.buffer for x, y in zip(inputs[:carried], outputs[1:])}

    origins: dict[Buffer, Buffer] = {}
    for site in sites:
        if not isinstance(site.result.op, ops.Scatter):
            continue
        (x, *others), y = site.operands, site.views[site.result]
        origin = origins.get(x.buffer, x.buffer)
        is_free = last[x.buffer] is site and x.buffer not in read_only and x.buffer.data is None
        is_alone = first[y.buffer] is site and all(other.buffer is not x.buffer for other in others)
        keeps_its_role = y.buffer not in results or successors.get(origin, y.buffer) is y.buffer
        if is_free and is_alone and keeps_its_role and views.fills_buffer(x) and views.fills_buffer(y):
            origins[y.buffer] = origin
    # An output keeps its name, unless it is a state's.
    names = {origin: y for y, origin in origins.items() if y in results and origin not in successors}
    return names | {y: names.get(origin, origin) for y, origin in origins.items()}


def renamed(view: View, names: Mapping[Buffer, Buffer]) -> View:
    return replace(view, buffer=names[view.buffer]) if view.buffer in names else view
