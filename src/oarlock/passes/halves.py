"""Keeps the values between float16 ops in float32, as ONNX Runtime does. Float16 ends at 65,504."""

from __future__ import annotations

from collections.abc import Sequence

from oarlock import ops
from oarlock.ir import F16, F32, Graph, Node, Value, regions
from oarlock.passes.decoders import appends_to_input
from oarlock.passes.rounding import MOVES


def _is_read_on(node: Node, graph: Graph) -> bool:
    """Whether it computes a value for other ops. A lone op rounds once anyway."""
    return bool(node.op.arithmetic and node.inputs and graph.users.get(node.output))


def widen_float16(graph: Graph) -> Graph:
    """The graph that rounds to float16 only at its outputs, casts, caches, branches and loops."""
    unrounded: dict[Value, Value] = {}

    def wide(x: Value) -> Value:
        return unrounded.get(x) or ops.cast(x, F32) if x.dtype == F16 else x

    def visit(old: Node, node: Node) -> Sequence[Value] | None:
        op, has_wide_operand = node.op, not unrounded.keys().isdisjoint(node.inputs)
        if inner := regions(op):
            return Node(op.replace(**{k: widen_float16(g) for k, g in inner.items()}), node.inputs).outputs
        is_cache = appends_to_input(node) and old.output in graph.outputs
        if op.opaque or is_cache or F16 not in (x.dtype for x in (*node.inputs, *node.outputs)):
            return None
        if isinstance(op, ops.Narrow) and op.dtype == F16:
            y = ops.cast(node.inputs[0], F32)
        elif isinstance(op, ops.Cast):
            return [ops.cast(wide(node.inputs[0]), op.dtype)] if has_wide_operand else None
        elif (op.arithmetic or isinstance(op, MOVES)) if has_wide_operand else _is_read_on(old, graph):
            y = op(*map(wide, node.inputs))
        else:
            return None
        if (rounded := ops.cast(y, node.output.dtype)) is not y:
            unrounded[rounded] = y
        return [rounded]

    has_halves = any(regions(n.op) or F16 in (y.dtype for y in n.outputs) for n in graph.nodes)
    return graph.rebuild(visit) if has_halves else graph
