"""The back end for processors with vector units."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oarlock.backends.cpu.isa import Isa
    from oarlock.backends.program import Program
    from oarlock.ir import Graph


def compile_graph(graph: Graph, isa: Isa, precision: str = "fp32") -> Program:
    """The kernels that compute `graph`."""
    from oarlock.backends.cpu import compiler  # a start from the code cache needs no kernel writer

    return compiler.compile_graph(graph, isa, precision)
