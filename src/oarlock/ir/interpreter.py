"""Runs a graph on its ops' NumPy references: the oracle for tests, and the constant folder."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from oarlock.ir.dtypes import F64, Array, DType, compute_dtype, is_float
from oarlock.ir.graph import Graph, regions
from oarlock.ir.guards import located
from oarlock.ir.nodes import Node, Value
from oarlock.ir.signature import as_delivered
from oarlock.ir.sizes import Symbol


def interpret(
    graph: Graph,
    arrays: Sequence[Array],
    *,
    precise: bool = False,
    sizes: Mapping[Symbol, int] | None = None,
    watch: Callable[[Value, Array], None] | None = None,
) -> list[Array]:
    """The graph's outputs. With `precise`, every float is a float64. `watch` sees each value that is made."""
    sizes = dict(sizes or {})
    values = {value: np.asarray(array) for value, array in zip(graph.inputs, arrays, strict=True)}
    for value, array in values.items():
        sizes.update({s: n for s, n in zip(value.shape, array.shape, strict=True) if isinstance(s, Symbol)})
    readers_left = {value: len(users) for value, users in graph.users.items()}
    kept = set(graph.outputs)
    for node in graph.nodes[len(graph.inputs) :]:
        runners = [
            partial(interpret, region, precise=precise, sizes=sizes) for region in regions(node.op).values()
        ]
        results = run_node(node, [values[value] for value in node.inputs], sizes, runners, precise)
        for value, array in zip(node.outputs, results, strict=True):
            values[value] = array
            if watch:
                watch(value, array)
        for value in node.inputs:
            readers_left[value] -= 1
            if not readers_left[value] and value not in kept:
                del values[value]
    return as_delivered(graph.output_names, [values[value] for value in graph.outputs])


def run_node(
    node: Node,
    arrays: Sequence[Array],
    sizes: dict[Symbol, int],
    runners: Sequence[Callable[[Sequence[Array]], list[Array]]] = (),
    precise: bool = False,
) -> list[Array]:
    """One node's results. `runners` run its regions, and the sizes that it binds are added to `sizes`."""
    op = node.op if runners else node.op.substitute(sizes)
    if node.guards and not runners:
        _check_operands(node, arrays, sizes)

    def widened(dtype: DType) -> DType:
        return F64 if precise and is_float(dtype) else dtype

    if op.arithmetic:
        arrays = [array.astype(compute_dtype(widened(array.dtype)), copy=False) for array in arrays]
    with located(node.where), np.errstate(all="ignore"):
        computed: Any = op.reference(*runners, *arrays)
        results = [
            np.asarray(result).astype(widened(value.dtype), copy=False)
            for value, result in zip(
                node.outputs, computed if isinstance(computed, tuple | list) else [computed], strict=True
            )
        ]
    if op.binds:
        sizes.update(op.read_sizes([value.type for value in node.outputs], results))
    return results


def _check_operands(node: Node, arrays: Sequence[Array], sizes: Mapping[Symbol, int]) -> None:
    """Run the shape rule on the real shapes, which raises the op's own error if they do not fit."""
    operands = [
        Value(x.node, x.type.with_shape(array.shape)) for x, array in zip(node.inputs, arrays, strict=True)
    ]
    Node(node.op.substitute(sizes), operands, node.where)
