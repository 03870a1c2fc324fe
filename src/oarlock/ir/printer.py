"""Graphs as stable text that diffs well."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.ir.dtypes import SHORT_NAMES
from oarlock.ir.nodes import Constant, Node, Value

if TYPE_CHECKING:
    from oarlock.ir.graph import Graph

_LONGEST_LITERAL = 4


def format_graph(graph: Graph) -> str:
    """One line a node. Constants stand where they are used: in full if they are short, else by type."""
    names: dict[Value, str] = {value: f"%{i}" for i, value in enumerate(graph.inputs)}
    declared = zip(graph.inputs, graph.input_names, strict=True)
    parameters = ", ".join(f"{names[value]} {label!r}: {value.type}" for value, label in declared)
    lines = [f"guard {guard}" for guard in graph.guards]
    for node in graph.nodes[len(graph.inputs) :]:
        if not isinstance(node.op, Constant):
            names.update({value: f"%{len(names) + i}" for i, value in enumerate(node.outputs)})
            lines.append(_format_node(node, names))
    lines.append(f"return {', '.join(_format_value(value, names) for value in graph.outputs)}")
    return "\n".join([f"graph {graph.name!r}({parameters}) {{", textwrap.indent("\n".join(lines), "  "), "}"])


def _format_node(node: Node, names: dict[Value, str]) -> str:
    results = ", ".join(f"{names[value]}: {value.type}" for value in node.outputs)
    operands = [_format_value(value, names) for value in node.inputs]
    attributes = [
        f"{name}={_format_attribute(value)}"
        for name, value in node.op.attributes.items()
        if (name, value) != ("function", node.op.name)  # an elementwise op is named after it
    ]
    return f"{results} = {node.op.name}({', '.join(operands + attributes)})"


def _format_value(value: Value, names: dict[Value, str]) -> str:
    if not isinstance(value.op, Constant):
        return names[value]
    array = value.op.array
    return f"{value.type}{{{', '.join(map(str, array.flat)) if array.size <= _LONGEST_LITERAL else '...'}}}"


def _format_attribute(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_format_attribute, value))}]"
    return SHORT_NAMES[value] if isinstance(value, np.dtype) else str(value)
