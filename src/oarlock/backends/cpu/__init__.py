"""The back end for processors with vector units."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock.importing import importing

if TYPE_CHECKING:
    from oarlock.backends.cpu.isa import Isa
    from oarlock.ir import Graph
    from oarlock.program import Program


def compile_graph(graph: Graph, isa: Isa, precision: str = "fp32") -> Program:
    """The kernels that compute `graph`, as LLVM text. The manual's way in to `interface.compile_graph`."""
    with importing:  # a start from the cache needs no kernel writer
        from oarlock.backends import interface
        from oarlock.backends.cpu.backend import CpuBackend

    return interface.compile_graph(CpuBackend(isa, lambda where: precision), graph)
