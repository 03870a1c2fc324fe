"""Which steps run side by side, each on one thread, as the two directions of a recurrent layer do.

A small trip gains nothing from more threads, because they would wait for each other after every launch. And
a loop reads its operand soonest from the cache of the thread that made it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeGuard

from oarlock.ir import Size, sizes
from oarlock.machine.costs import LAUNCH_CYCLES
from oarlock.program import Buffer, Launch, Loop, Step


@dataclass(frozen=True)
class Fork:
    """Launches, or loops with equally many trips, none of which needs another's results."""

    steps: tuple[Launch | Loop, ...]

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for step in self.steps for buffer in step.buffers]

    def cycles(self, threads: Size) -> Size:
        """Those of all its steps, or 0 if it is quicker to share out each launch of one after another."""
        parts = (step.body.steps if isinstance(step, Loop) else [step] for step in self.steps)
        bodies = [[x.work.cycles for x in part if isinstance(x, Launch)] for part in parts]
        trips = [*map(sizes.total, bodies)]
        together = sizes.total(trips)
        in_turn = together + threads * LAUNCH_CYCLES * sum(map(len, bodies))
        gain = in_turn - threads * reduce(sizes.maximum, trips)
        repeats = _trips(first) if isinstance(first := self.steps[0], Loop) else 1
        return sizes.minimum(sizes.maximum(gain, 0), 1) * repeats * together


def with_forks(steps: Sequence[Step]) -> list[Step | Fork]:
    """The steps, with a fork for such loops, and before it one for the launches that feed them."""
    arranged: list[Step | Fork] = []
    for step in _with_loops_together(steps):
        if isinstance(step, Fork):
            count = len(step.steps)
            launches = tuple(x for x in arranged[-count:] if isinstance(x, Launch))
            if len(launches) == count and _feed(launches, step):
                arranged[-count:] = [Fork(launches)]
        arranged.append(step)
    return arranged


def _feed(launches: Sequence[Launch], fork: Fork) -> bool:
    """Whether each makes an operand of its own loop, which no other of them touches."""
    return all(
        x.result in loop.buffers and sum(x.result in other.buffers for other in launches) == 1
        for x, loop in zip(launches, fork.steps, strict=True)
    )


def _with_loops_together(steps: Sequence[Step]) -> Iterator[Step | Fork]:
    """The launches between the loops of a fork go before or after it."""
    loops: list[Loop] = []
    later: list[Step] = []
    read: set[Buffer] = set()  # by the loops
    held: set[Buffer] = set()  # the loops' results, and all that the later launches touch
    for step in (*steps, None):
        touched = {buffer for buffer in step.buffers if buffer.data is None} if step else set()
        if loops and isinstance(step, Launch):
            if touched.isdisjoint(read) and touched.isdisjoint(held):
                yield step
            else:
                later.append(step)
                held |= touched
            continue
        if loops and not (_is_plain(step) and _trips(step) == _trips(loops[0]) and touched.isdisjoint(held)):
            yield Fork(tuple(loops)) if len(loops) > 1 else loops[0]
            yield from later
            loops, later, read, held = [], [], set(), set()
        if _is_plain(step):
            loops.append(step)
            read |= touched
            held.update(result.buffer for result in step.results)
        elif step:
            yield step


def _is_plain(step: Step | None) -> TypeGuard[Loop]:
    """Whether it is a loop of launches whose sizes, and number of trips, are all known before it starts."""
    return (
        isinstance(step, Loop)
        and len(step.results) > step.carried
        and not (step.binds or step.varying)
        and all(isinstance(inner, Launch) for inner in step.body.steps)
    )


def _trips(loop: Loop) -> Size:
    return loop.results[-1].shape[0]
