"""Groups a graph into sites, and hands each to the kernel that suits it once the sizes of a run are known."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from oarlock import ops
from oarlock.backends.cuda.depthwise import depthwise, is_depthwise
from oarlock.backends.cuda.facts import Answers, Facts
from oarlock.backends.cuda.gpu import Gpu
from oarlock.backends.cuda.kernel import GridLaunch
from oarlock.backends.cuda.nest_kernel import nest_launches
from oarlock.backends.cuda.product import product_launches
from oarlock.backends.cuda.sequential import argsort, scan, scatter
from oarlock.backends.fusion.grouping import host_call, schedule
from oarlock.backends.fusion.lowering import lower
from oarlock.backends.fusion.placement import Anchors
from oarlock.backends.fusion.sites import Site
from oarlock.backends.loopnest.nests import Nest
from oarlock.ir import Graph
from oarlock.program import Launch, Program, Step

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


def compile_graph(graph: Graph) -> Program:
    """The steps that compute `graph`, on any GPU."""

    def step(site: Site) -> Step:
        if site.anchor and site.anchor.op.on_host:
            return host_call(site, compile_graph)
        buffers = tuple(dict.fromkeys(view.buffer for view in site.views.values()))
        return SiteLaunch("", buffers, site.result.type.count, 0, site.work("chosen for each shape"), site)

    graph = lower(graph, lambda graph: graph, _PRODUCTS)
    plan = schedule(graph, Anchors(_PRODUCTS))
    return Program(plan.inputs, plan.outputs, tuple(map(step, plan.sites)), graph.guards)
