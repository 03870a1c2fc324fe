"""The back end for processors with vector units."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock.importing import importing

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock.backends.cpu.isa import Isa
    from oarlock.ir import Graph
    from oarlock.program import Launch, Program


def compile_graph(
    graph: Graph,
    isa: Isa,
    precision: str = "fp32",
    on_launch: Callable[[Launch], object] = lambda launch: None,
) -> Program:
    """The kernels that compute `graph`. `on_launch` sees each one as soon as it is written."""
    with importing:
        from oarlock.backends.cpu import compiler  # a start from the code cache needs no kernel writer

    return compiler.compile_graph(graph, isa, precision, on_launch)
