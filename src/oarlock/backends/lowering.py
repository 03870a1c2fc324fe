"""Rewrites a graph in the ops that a back end has kernels for."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from oarlock import ops
from oarlock.ir import Graph, Node, Op, Value, compute_dtype


def lower(graph: Graph, choose_kernels: Callable[[Graph], Graph], anchors: tuple[type[Op], ...]) -> Graph:
    """Composite ops give way to their definitions, but the target first picks out what it does better."""
    graph = _expanded(
        choose_kernels(graph), lambda n: None if isinstance(n.op, anchors) else n.op.lower(*n.inputs)
    )
    if any(
        isinstance(node.op, ops.MatMul | ops.Convolution | ops.ConvFilterGradient) for node in graph.nodes
    ):
        graph = choose_kernels(graph)
    return _expanded(graph, _widened_scatter)


def _expanded(graph: Graph, definition: Callable[[Node], Value | None]) -> Graph:
    def visit(_: Node, node: Node) -> Sequence[Value] | None:
        value = definition(node)
        return None if value is None else [value]

    while any(definition(node) is not None for node in graph.nodes):
        graph = graph.rebuild(visit)
    return graph


def _widened_scatter(node: Node) -> Value | None:
    """A scatter keeps its running totals in its result, where half precision would round each step."""
    if not isinstance(node.op, ops.Scatter) or node.op.combine not in ("add", "multiply"):
        return None
    x, updates, *indices = node.inputs
    if (wide := compute_dtype(x.dtype)) == x.dtype:
        return None
    return ops.cast(node.op(ops.cast(x, wide), ops.cast(updates, wide), *indices), x.dtype)
