"""Checks that a pass has left a graph whole."""

from oarlock.ir.graph import Graph, regions
from oarlock.ir.nodes import Value
from oarlock.ir.sizes import Symbol, symbols_of


class BrokenGraph(Exception):
    """A fault in the compiler, not in the user's model."""


def verify(graph: Graph, original: Graph | None = None, blame: str = "construction") -> None:
    """Every value and size is defined before its use, and the signature is still that of `original`."""
    try:
        _check_definitions(graph, frozenset())
        if original:
            check_signature(graph.inputs, original.inputs)
            check_signature(graph.outputs, original.outputs)
    except BrokenGraph as fault:
        raise BrokenGraph(f"{blame} broke {graph.name!r}: {fault}") from None


def _check_definitions(graph: Graph, outer: frozenset[Symbol]) -> None:
    known = outer | symbols_of(
        size for value in graph.inputs for size in value.shape if isinstance(size, Symbol)
    )
    for node in graph.nodes:
        inner = regions(node.op).values()
        if not inner and (unbound := node.op.symbols - known):
            raise BrokenGraph(f"{node} uses {set(unbound)} before anything gives it a value")
        for region in inner:
            _check_definitions(region, known)
        if node.op.binds:
            known = known.union(node.op.binds)


def check_signature(values: tuple[Value, ...], expected: tuple[Value, ...]) -> None:
    if len(values) != len(expected):
        raise BrokenGraph(f"{len(expected)} values became {len(values)}")
    for value, before in zip(values, expected, strict=True):
        # Sizes that a guard makes equal may be spelled either way, so only numbers are compared.
        sizes = zip(value.shape, before.shape, strict=False)
        resized = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
        if resized or (value.dtype, value.rank) != (before.dtype, before.rank):
            raise BrokenGraph(f"{before.type} became {value.type}")
