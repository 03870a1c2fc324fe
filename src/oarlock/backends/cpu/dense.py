"""The kernels that do a network's arithmetic: matrix products and every kind of convolution."""

from collections.abc import Callable, Iterator, Sequence

from oarlock.backends.cpu.algorithms import choose_kernels
from oarlock.backends.cpu.anchor import Dense, flushing
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.cpu.strips import rings
from oarlock.backends.cpu.strips.chains import Chain
from oarlock.backends.cpu.strips.partition import group_into_chains
from oarlock.backends.fusion.sites import Site
from oarlock.ir import Node
from oarlock.program import Step, View

__all__ = ["ANCHORS", "choose_kernels", "launches", "needs_unit_stride"]

ANCHORS = (Dense,)


def needs_unit_stride(node: Node, position: int) -> bool:
    return isinstance(node.op, Dense) and node.op.needs_unit_stride(position)


def launches(
    sites: Sequence[Site], isa: Isa, otherwise: Callable[[Site], list[Step]], outputs: Sequence[View]
) -> Iterator[Step]:
    """The steps for `sites`, in order. `otherwise` makes those that are no dense kernel."""
    for part in group_into_chains(sites, outputs, isa):
        if isinstance(part, Chain):
            yield rings.launch(part, isa)
        elif part.anchor and isinstance(op := part.anchor.op, Dense):
            with Kernel(isa) as k, flushing([part]):
                tasks = op.emit(k, part)
            yield k.launch(tasks, part.work(op.algorithm, op.flops))
        else:
            yield from otherwise(part)
