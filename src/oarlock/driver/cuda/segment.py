"""Sites that run without the host, and the plan that each new shape gets for them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from oarlock.backends.cuda.backend import SiteLaunch
from oarlock.backends.cuda.facts import Facts
from oarlock.backends.cuda.kernel import ERROR_WORD, MOST_ELEMENTS, GridLaunch
from oarlock.driver.bounded import Bounded
from oarlock.driver.cuda.arrays import DeviceArray
from oarlock.driver.cuda.device import Cuda
from oarlock.driver.cuda.failures import Failures
from oarlock.driver.cuda.nvidia import Call
from oarlock.driver.cuda.stretches import Stretch
from oarlock.errors import NEGATIVE_SIZE, InputError
from oarlock.ir import Shape, Symbol
from oarlock.program import Buffer, aligned, arena
from oarlock.runtime.guards import check_guards
from oarlock.runtime.timing import Timing

Sizes: TypeAlias = dict[Symbol, int]
#: What each buffer that outlives a stretch holds at present.
Tensors: TypeAlias = dict[Buffer, Any]

_MOST_PLANS = 64
_SHORTEST_GRAPH = 3  # fewer kernels start sooner one by one
_TIMED_REPEATS = 32


@dataclass
class Plan:
    """What follows from the sizes, for an arena at one address."""

    arena_bytes: int
    arena_address: int
    born: list[tuple[Buffer, tuple[int, ...]]]
    sites: list[list[tuple[GridLaunch, Call]]]
    #: The words that hold the address of a buffer which differs from run to run.
    blanks: list[tuple[Call, int, Buffer]]
    #: A CUDA graph for each stretch of calls without blanks, and a launch for each of the others.
    steps: list[Callable[[], None]]
    failures: Failures


class Segment:
    def __init__(self, stretch: Stretch, shapes: Mapping[Buffer, Shape], cuda: Cuda) -> None:
        self._stretch, self._shapes, self._cuda = stretch, shapes, cuda
        self._slots = arena.slots(stretch.lives)
        cuda.keep(stretch.launches)
        self._plans: Bounded[Any, Plan] = Bounded(_MOST_PLANS)

    def run(self, tensors: Tensors, sizes: Sizes, timings: list[Timing] | None) -> None:
        driver, key = self._cuda.driver, tuple(sizes.items())
        with driver:
            plan = self._plans.get(key)
            if plan is None or plan.arena_address != self._cuda.arena(plan.arena_bytes):
                plan = self._plans.remember(key, self._plan(sizes))
            for buffer, shape in plan.born:
                tensors[buffer] = DeviceArray(driver, shape, buffer.dtype)
            for call, position, buffer in plan.blanks:
                call.words[position] = tensors[buffer].address
            with plan.failures.reported():
                for step in plan.steps if timings is None else ():
                    step()
                if timings is not None:
                    timings += [self._time(site, sizes) for site in plan.sites]
                driver.synchronize()

    def _plan(self, sizes: Sizes) -> Plan:
        check_guards(self._stretch.guards, sizes)
        cuda, facts, shared = self._cuda, Facts(sizes), set(self._stretch.shared)
        born = [(b, tuple(map(facts.value, self._shapes.get(b, [b.count])))) for b in self._stretch.born]
        if any(length < 0 for _, shape in born for length in shape):
            raise InputError(f"{NEGATIVE_SIZE}: {[shape for _, shape in born]}")
        written = (
            s.launches(cuda.driver.gpu, facts) for s in self._stretch.steps if isinstance(s, SiteLaunch)
        )
        sites = [[launch for launch in site if facts.value(launch.tasks) > 0] for site in written]
        offsets, arena_bytes = self._offsets(sites, facts)
        cuda.load(itertools.chain(*sites))
        arena_address, failures = cuda.arena(arena_bytes), Failures(itertools.chain(*sites), cuda)
        blanks: list[tuple[Call, int, Buffer]] = []

        def word(launch: GridLaunch, argument: Any) -> int:
            if not isinstance(argument, Buffer):
                return facts.value(argument)
            if argument is ERROR_WORD:
                return failures.address(launch)
            if argument in cuda.residents:
                return cuda.residents[argument].address
            return 0 if argument in shared else arena_address + offsets[argument]

        def call_of(launch: GridLaunch) -> tuple[GridLaunch, Call]:
            kernel = cuda.kernels[launch.code, launch.scratch_bytes]
            words = [word(launch, argument) for argument in launch.arguments]
            call = Call(
                kernel, facts.value(launch.tasks), launch.threads, facts.value(launch.scratch_bytes), words
            )
            for at, argument in enumerate(launch.arguments):
                if isinstance(argument, Buffer) and argument in shared:
                    blanks.append((call, at, argument))
            return launch, call

        called = [[*map(call_of, site)] for site in sites if site]
        steps = self._steps([call for site in called for _, call in site], {call for call, _, _ in blanks})
        return Plan(arena_bytes, arena_address, born, called, blanks, steps, failures)

    def _offsets(self, sites: list[list[GridLaunch]], facts: Facts) -> tuple[dict[Buffer, int], int]:
        """Places in the arena, and its size. What a site keeps to itself lies above the temporaries."""
        offsets, temporary_bytes = dict[Buffer, int](), 0
        for slot in self._slots:
            offsets.update(dict.fromkeys(slot, temporary_bytes))
            temporary_bytes += aligned(max(0, *(facts.value(buffer.size_bytes) for buffer in slot)))
        size_bytes = temporary_bytes
        for site in sites:
            top = temporary_bytes
            for launch in site:
                buffers = [x for x in launch.arguments if isinstance(x, Buffer) and x is not ERROR_WORD]
                if any(
                    abs(facts.value(n)) > MOST_ELEMENTS
                    for n in (*launch.indices, *(b.count for b in buffers))
                ):
                    message = f"on a GPU, a tensor or an index must not exceed {MOST_ELEMENTS:,} elements"
                    raise InputError(message, "use a smaller input or batch", launch.work.where)
                for buffer in buffers:
                    if not (
                        buffer in offsets or buffer in self._cuda.residents or buffer in self._stretch.shared
                    ):
                        offsets[buffer], top = top, top + aligned(facts.value(buffer.size_bytes))
            size_bytes = max(size_bytes, top)
        return offsets, size_bytes

    def _steps(self, calls: list[Call], with_blanks: set[Call]) -> list[Callable[[], None]]:
        driver, steps = self._cuda.driver, []
        for has_blanks, group in itertools.groupby(calls, with_blanks.__contains__):
            stretch = list(group)
            if has_blanks or len(stretch) < _SHORTEST_GRAPH:
                steps += [driver.launcher(call) for call in stretch]
            else:
                steps.append(driver.record(stretch))
        return steps

    def _time(self, site: list[tuple[GridLaunch, Call]], sizes: Sizes) -> Timing:
        """A site is too brief for a clock, so it runs many times in a row, with its operands in the cache."""
        driver, (launch, first) = self._cuda.driver, site[0]
        replay = driver.record([call for _, call in site] * _TIMED_REPEATS)
        for _ in ("warm up", "measure"):
            start = time.perf_counter()
            replay()
            driver.synchronize()
        seconds = (time.perf_counter() - start) / _TIMED_REPEATS
        work = replace(launch.work, algorithm=", then ".join(launch.work.algorithm for launch, _ in site))
        return Timing.of(work, sizes, first.blocks, seconds)
