"""Finds what an anchor, such as a convolution, can do to each result before it stores it."""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from dataclasses import dataclass

from oarlock import ops
from oarlock.backends.fusion.accesses import loop_index
from oarlock.backends.fusion.views import inverse
from oarlock.ir import Graph, Node, Op, Shape, Symbol, Value, is_float, ravel
from oarlock.ir.sizes import slope

_MOST_OPS = 40  # a kernel holds its epilogue once for each accumulator


@dataclass(frozen=True)
class Epilogue:
    anchor: Node
    #: The anchor's value, then the ops that follow from it. Only the last is used elsewhere.
    values: tuple[Value, ...]
    #: The reshapes and transposes on the way from the first value to the last.
    moves: tuple[Value, ...] = ()


def moved(index: Shape, moves: tuple[Value, ...]) -> Shape:
    """Where the element at `index` stands after `moves`."""
    for value in moves:
        undo = inverse(value)
        assert undo is not None
        index = undo.source(index, value.shape)
    return index


def find_epilogues(graph: Graph, anchors: tuple[type[Op], ...], order: Mapping[Node, int]) -> list[Epilogue]:
    """The longest epilogue of each anchor. Where two meet, as in a residual add, the later anchor goes on."""
    found: list[Epilogue] = []
    claimed: set[Value] = set()
    outputs = set(graph.outputs)
    for node in reversed(graph.nodes):
        if isinstance(node.op, anchors):
            found.append(_grow(node, graph, order, claimed, outputs))
            claimed.update(found[-1].values)
    return found


def _grow(
    anchor: Node, graph: Graph, order: Mapping[Node, int], claimed: set[Value], outputs: set[Value]
) -> Epilogue:
    """Takes in users in the graph's order, and may end wherever no user of an earlier value is left."""
    value = anchor.output
    best = Epilogue(anchor, (value,))
    members: dict[Value, tuple[Value, ...]] = {value: ()}
    waiting: list[int] = []
    has_codes = False
    while value not in outputs and len(members) <= _MOST_OPS:
        for position in {order[user] for user in graph.users.get(value, ())}.difference(waiting):
            heapq.heappush(waiting, position)
        if not waiting:
            break
        node = graph.nodes[heapq.heappop(waiting)]
        moves = _moves_to(node, members)
        if moves is None or node.output in claimed:
            break
        value = node.output
        members[value] = moves
        is_wider = has_codes and is_float(value.dtype) and value not in outputs
        may_end = not waiting and not is_wider and isinstance(node.op, ops.Pointwise)
        if may_end and _keeps_rows(anchor.output, value, moves):
            best = Epilogue(anchor, tuple(members), moves)
            has_codes |= isinstance(node.op, ops.Quantize)
    return best


def _moves_to(node: Node, members: Mapping[Value, tuple[Value, ...]]) -> tuple[Value, ...] | None:
    """The moves that lead to `node`, if each of its elements needs just one of the anchor's."""
    inside = [x for x in node.inputs if x in members]
    moves = members[inside[0]]
    if isinstance(node.op, ops.Reshape | ops.Transpose):
        return (*moves, node.output)
    if isinstance(node.op, ops.Pointwise):
        return moves if all(members[x] == moves and x.shape == node.output.shape for x in inside) else None
    return None


def _keeps_rows(start: Value, end: Value, moves: tuple[Value, ...]) -> bool:
    """Whether neighbours on the anchor's last axis are still neighbours in memory."""
    if not moves:
        return True
    index = loop_index(start.shape)
    lane = index[-1]
    return not isinstance(lane, Symbol) or slope(ravel(moved(index, moves), end.shape), lane) == 1
