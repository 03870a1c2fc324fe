"""What each target's back end provides, and the one loop that makes a program with it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol, TypeVar

from oarlock.backends.fusion.grouping import Schedule, host_call, schedule
from oarlock.backends.fusion.lowering import lower
from oarlock.backends.fusion.placement import Anchors
from oarlock.backends.fusion.sites import Site
from oarlock.ir import Graph, Op
from oarlock.program import Launch, Program, Step

#: Neighbouring sites that a back end runs as one kernel.
Joined = TypeVar("Joined")


class Backend(Protocol[Joined]):
    @property
    def anchors(self) -> Anchors:
        """The ops for which it has kernels that take epilogues."""

    def choose_kernels(self, graph: Graph) -> Graph:
        """The graph with each contraction as one of the anchors, or as other ops."""

    def join(self, plan: Schedule) -> Iterable[Site | Joined]:
        """The sites in order, but for those that it joins."""

    def runs_on_host(self, op: Op) -> bool:
        """Whether it leaves the op to Python."""

    def launches(self, part: Site | Joined) -> Iterable[Step]:
        """The kernels that do a part, in order."""


def compile_graph(
    backend: Backend[Joined], graph: Graph, on_launch: Callable[[Launch], object] = lambda launch: None
) -> Program:
    """The steps that compute `graph`. `on_launch` sees each kernel as soon as it is written."""
    graph = lower(graph, backend.choose_kernels, backend.anchors.types)
    plan = schedule(graph, backend.anchors)
    steps: list[Step] = []
    for part in backend.join(plan):
        if isinstance(part, Site) and part.anchor and backend.runs_on_host(part.anchor.op):
            steps.append(host_call(part, partial(compile_graph, backend, on_launch=on_launch)))
            continue
        for step in backend.launches(part):
            if isinstance(step, Launch):
                on_launch(step)
            steps.append(step)
    return Program(plan.inputs, plan.outputs, tuple(steps), graph.guards)
