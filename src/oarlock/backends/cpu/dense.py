"""The op that stands for a dense kernel in a graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from oarlock import lang, ops
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.fusion.sites import Site
from oarlock.ir import Node, Op, Size, TensorType
from oarlock.lang import Val
from oarlock.machine import costs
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

    @property
    def terms(self) -> int:
        """How many products one lane of an instruction sums."""
        return 1

    def cycles(self, isa: Isa) -> Size:
        return costs.arithmetic(isa, self.flops // self.terms)

    def needs_unit_stride(self, position: int) -> bool:
        """Whether the last axis of that operand must be contiguous."""
        return True

    def emit(self, k: Kernel, site: Site) -> Size:
        """Write the whole kernel, and return the number of its tasks."""
        raise NotImplementedError

    def launch(self, site: Site, isa: Isa) -> Launch:
        with Kernel(isa) as k, flushing([site]):
            tasks = self.emit(k, site)
        launch = k.launch(tasks, site.work(self.algorithm, self.flops), self.cycles(isa))
        return replace(launch, result=site.views[site.result].buffer)


def needs_unit_stride(node: Node, position: int) -> bool:
    return isinstance(node.op, Dense) and node.op.needs_unit_stride(position)


def flushing(sites: Iterable[Site]) -> AbstractContextManager[None]:
    """Flushes denormals if no result can tell. Trained weights hold many, which slow some processors."""
    return lang.float_mode(flushes=True) if all(site.may_flush for site in sites) else nullcontext()


def vectors_at_once(site: Site) -> int:
    """How many vectors of sums its epilogue takes together: enough for a vector of bytes, if it has any."""
    return 4 if any(ops.is_byte(node.output.dtype) for node in site.nodes) else 1


def joined(vectors: Sequence[Val], run: int) -> Iterator[tuple[int, Val]]:
    """Each `run` vectors as one, with the position of its first lane."""
    for first in range(0, len(vectors), run):
        some = list(vectors[first : first + run])
        yield first * some[0].lanes, lang.concat(some + some[-1:] if len(some) == 3 else some)
