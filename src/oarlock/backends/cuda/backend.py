"""Hands each site of a graph to the GPU kernel that suits it, once the sizes of a run are known."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from oarlock import ops
from oarlock.backends.cuda.depthwise import depthwise, is_depthwise
from oarlock.backends.cuda.facts import Answers, Facts
from oarlock.backends.cuda.gpu import Gpu
from oarlock.backends.cuda.kernel import GridLaunch
from oarlock.backends.cuda.nest_kernel import nest_launches
from oarlock.backends.cuda.product import product_launches
from oarlock.backends.cuda.sequential import argsort, scan, scatter
from oarlock.backends.fusion.grouping import Schedule
from oarlock.backends.fusion.placement import Anchors
from oarlock.backends.fusion.sites import Site
from oarlock.backends.geometry import without_dilated_strides
from oarlock.backends.loopnest.nests import Nest
from oarlock.ir import Graph, Node, Op, Value
from oarlock.program import Launch

_PRODUCTS = (ops.MatMul, ops.Conv, ops.ConvTranspose, ops.ConvFilterGradient)
_KERNELS = {ops.Scan: scan, ops.Scatter: scatter, ops.ArgSort: argsort} | dict.fromkeys(
    _PRODUCTS, product_launches
)


@dataclass(frozen=True)
class SiteLaunch(Launch):
    """A site's place in a program. It names the site's buffers, but its code waits for `launches`."""

    site: Site
    _written: list[tuple[Answers, list[GridLaunch]]] = field(default_factory=list)

    def launches(self, gpu: Gpu, facts: Facts) -> list[GridLaunch]:
        """Kernels that suit these sizes. They may pass results on in buffers of their own."""
        if facts.value(self.tasks) == 0:
            return []
        for answers, launches in self._written:
            if facts.agrees_with(answers):
                return launches
        facts.answers = {}
        launches = list(_write(self.site, gpu, facts))
        self._written.append((facts.answers, launches))
        return launches


def _write(site: Site, gpu: Gpu, facts: Facts) -> Iterator[GridLaunch]:
    if site.anchor is None:
        yield from nest_launches(Nest.of(site), site.work("loop"), gpu, facts)
    elif is_depthwise(site.anchor):
        yield depthwise(site, gpu, facts)
    else:
        yield from _KERNELS[type(site.anchor.op)](site, gpu, facts)


class CudaBackend:
    """Its programs run on any GPU."""

    anchors = Anchors(_PRODUCTS)

    def choose_kernels(self, graph: Graph) -> Graph:
        def visit(_: Node, node: Node) -> list[Value] | None:
            if not isinstance(node.op, ops.ConvTranspose):
                return None
            x, w, bias = node.inputs
            op, x = without_dilated_strides(node.op, x, w)
            return [op(x, w, bias)]

        return graph.rebuild(visit)

    def join(self, plan: Schedule) -> Iterable[Site]:
        return plan.sites

    def runs_on_host(self, op: Op) -> bool:
        return op.on_host

    def launches(self, part: Site) -> Iterable[Launch]:
        buffers = tuple(dict.fromkeys(view.buffer for view in part.views.values()))
        return [SiteLaunch("", buffers, part.result.type.count, 0, part.work("chosen for each shape"), part)]
