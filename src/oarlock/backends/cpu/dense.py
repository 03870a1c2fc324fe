"""The op that stands for a dense kernel in a graph."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from oarlock import lang
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.fusion.sites import Site
from oarlock.ir import Node, Op, Size, TensorType
from oarlock.program import Launch


class Dense(Op):
    """A convolution or matrix product with its algorithm chosen and its weights packed."""

    result: TensorType
    flops: Size  # of the textbook algorithm

    def infer(self, *operands: TensorType) -> TensorType:
        return self.result

    @property
    def algorithm(self) -> str:
        raise NotImplementedError

    def needs_unit_stride(self, position: int) -> bool:
        """Whether the last axis of that operand must be contiguous."""
        return True

    def emit(self, k: Kernel, site: Site) -> Size:
        """Write the whole kernel, and return the number of its tasks."""
        raise NotImplementedError

    def launch(self, site: Site, isa: Isa) -> Launch:
        with Kernel(isa) as k, flushing([site]):
            tasks = self.emit(k, site)
        launch = k.launch(tasks, site.work(self.algorithm, self.flops))
        return replace(launch, result=site.views[site.result].buffer)


def needs_unit_stride(node: Node, position: int) -> bool:
    return isinstance(node.op, Dense) and node.op.needs_unit_stride(position)


def flushing(sites: Iterable[Site]) -> AbstractContextManager[None]:
    """Flushes denormals if no result can tell. Trained weights hold many, which slow some processors."""
    return lang.float_mode(flushes=True) if all(site.may_flush for site in sites) else nullcontext()
