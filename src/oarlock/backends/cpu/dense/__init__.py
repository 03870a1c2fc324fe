"""The kernels that do a network's arithmetic: matrix products and every kind of convolution."""

from collections.abc import Callable, Iterator, Sequence

from oarlock.backends.cpu.dense import strips
from oarlock.backends.cpu.dense.anchor import Dense, flushing
from oarlock.backends.cpu.dense.chaining import group_into_chains
from oarlock.backends.cpu.dense.chains import Chain
from oarlock.backends.cpu.dense.choice import choose_kernels
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.kernel import Kernel
from oarlock.backends.program import Step, View
from oarlock.backends.sites import Site
from oarlock.ir import Node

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
            yield strips.launch(part, isa)
        elif part.anchor and isinstance(op := part.anchor.op, Dense):
            with Kernel(isa) as k, flushing([part]):
                tasks = op.emit(k, part)
            yield k.launch(tasks, part.work(op.algorithm, op.flops))
        else:
            yield from otherwise(part)
