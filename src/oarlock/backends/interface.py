"""What each target's back end provides, and the one loop that makes a program with it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol, TypeAlias, TypeVar

from oarlock.backends.fusion.grouping import Schedule, schedule
from oarlock.backends.fusion.in_place import Pairs
from oarlock.backends.fusion.lowering import lower
from oarlock.backends.fusion.placement import Anchors
from oarlock.backends.fusion.sites import Site
from oarlock.ir import Graph
from oarlock.program import Launch, Program, Step

#: Neighbouring sites that a back end runs as one kernel.
Joined = TypeVar("Joined")
#: (a branch or a loop's body, how many of its inputs are state to be updated in place) -> its program.
CompileRegion: TypeAlias = Callable[[Graph, int], Program]


class Backend(Protocol[Joined]):
    @property
    def anchors(self) -> Anchors:
        """The ops for which it has kernels that take epilogues."""

    def choose_kernels(self, graph: Graph) -> Graph:
        """The graph with each contraction as one of the anchors, or as other ops."""

    def join(self, plan: Schedule) -> Iterable[Site | Joined]:
        """The sites in order, but for those that it joins."""

    def steps(self, part: Site | Joined, compile_region: CompileRegion) -> Iterable[Step]:
        """Those that do a part, in order."""


def compile_graph(
    backend: Backend[Joined],
    graph: Graph,
    carried: int = 0,
    on_launch: Callable[[Launch], object] = lambda launch: None,
    kept: Pairs = (),
) -> Program:
    """The steps that compute `graph`. `on_launch` sees each kernel as soon as it is written."""
    graph = lower(graph, backend.choose_kernels, backend.anchors.types)
    plan = schedule(graph, backend.anchors, carried, kept)
    compile_region = partial(compile_graph, backend, on_launch=on_launch)
    steps: list[Step] = []
    for part in backend.join(plan):
        for step in backend.steps(part, compile_region):
            if isinstance(step, Launch):
                on_launch(step)
            steps.append(step)
    return Program(plan.inputs, plan.outputs, tuple(steps), plan.guards, plan.growths)
