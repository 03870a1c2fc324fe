"""A model's graph as one step of a stream, in which some outputs are the next step's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from oarlock.ir import Graph, Symbol, sizes

#: The names of each state's input and output.
Kept: TypeAlias = Sequence[tuple[str, str]]


def with_common_lengths(graph: Graph, kept: Kept) -> Graph:
    """Lengths that the file names alike and that grow alike become one size, to be worked out once a step."""
    own, eldest, merged = Symbol("own"), dict[object, Symbol](), dict[Symbol, Symbol]()
    for state, result in _positions(graph, kept):
        for before, after in zip(graph.inputs[state].shape, graph.outputs[result].shape, strict=False):
            if isinstance(before, Symbol) and before != after and before in sizes.symbols_of([after]):
                key = before.name, sizes.substitute(after, {before: own})
                if eldest.setdefault(key, before) is not before:
                    merged[before] = eldest[key]
    return graph.substitute(merged) if merged else graph


def foreseeable(graph: Graph, kept: Kept) -> list[tuple[int, int]]:
    """The positions of the states whose next shape follows from the inputs' shapes, so room can be made."""
    pairs = _positions(graph, kept)
    return [
        pair for pair in pairs if sizes.symbols_of(graph.outputs[pair[1]].shape).isdisjoint(graph.binders)
    ]


def _positions(graph: Graph, kept: Kept) -> list[tuple[int, int]]:
    return [(graph.input_names.index(x), graph.output_names.index(y)) for x, y in kept]
