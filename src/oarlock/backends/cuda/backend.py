"""Hands each site of a graph to the GPU kernel that suits it, once the sizes of a run are known."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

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
from oarlock.backends.interface import CompileRegion
from oarlock.backends.loopnest.nests import Nest
from oarlock.ir import Graph, Node, Value, regions
from oarlock.program import Buffer, HostCall, Launch, Step, View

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


def _constant_if_empty(view: View) -> View:
    """No kernel ever makes a buffer without elements."""
    if view.buffer.count != 0:
        return view
    return replace(view, buffer=Buffer(view.dtype, 0, np.empty(0, view.dtype)))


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

    def steps(self, part: Site, compile_region: CompileRegion) -> Iterable[Step]:
        if (node := part.anchor) and node.op.opaque:
            inputs, outputs = (
                map(_constant_if_empty, part.operands),
                (part.views[y].buffer for y in node.outputs),
            )
            programs = (compile_region(region, 0) for region in regions(node.op).values())
            return [HostCall(node, tuple(inputs), tuple(outputs), tuple(programs))]
        buffers = tuple(dict.fromkeys(view.buffer for view in part.views.values()))
        return [SiteLaunch("", buffers, part.result.type.count, 0, part.work("chosen for each shape"), part)]
