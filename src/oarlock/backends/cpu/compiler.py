"""Hands each site of a graph to the kernel that suits it."""

from __future__ import annotations

from collections.abc import Callable

from oarlock import ops
from oarlock.backends.cpu import dense
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.loops import nest_kernel
from oarlock.backends.cpu.loops.sequential import scan, scatter
from oarlock.backends.cpu.loops.sorting import argsort
from oarlock.backends.fusion.grouping import host_call, schedule
from oarlock.backends.fusion.lowering import lower
from oarlock.backends.fusion.placement import Anchors
from oarlock.backends.fusion.sites import Site
from oarlock.errors import Unsupported
from oarlock.ir import Graph
from oarlock.program import Launch, Program, Step

KERNELS = {ops.Scan: scan, ops.Scatter: scatter, ops.ArgSort: argsort}


def compile_graph(graph: Graph, isa: Isa, precision: str, on_launch: Callable[[Launch], object]) -> Program:
    def steps_of(site: Site) -> list[Step]:
        if site.anchor is None:
            return [*nest_kernel.launches(site, isa)]
        op = site.anchor.op
        if op.on_host:
            return [host_call(site, lambda region: compile_graph(region, isa, precision, on_launch))]
        if type(op) not in KERNELS:
            raise Unsupported(f"there is no kernel for {site.anchor}", where=site.anchor.where)
        return [*KERNELS[type(op)](site, isa)]

    graph = lower(graph, lambda graph: dense.choose_kernels(graph, isa, precision), dense.ANCHORS)
    plan = schedule(graph, Anchors(dense.ANCHORS, dense.needs_unit_stride))
    steps: list[Step] = []
    for step in dense.launches(plan.sites, isa, steps_of, plan.outputs):
        steps.append(step)
        if isinstance(step, Launch):
            on_launch(step)
    return Program(plan.inputs, plan.outputs, tuple(steps), graph.guards)
