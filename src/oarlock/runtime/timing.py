"""One line of a profile."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from oarlock.ir import Symbol
from oarlock.ir.sizes import substitute
from oarlock.program import Work


@dataclass(frozen=True)
class Timing:
    """How long all the `calls` of one launch took. Every size in `work` is a number, and is for one call."""

    work: Work
    tasks: int
    seconds: float
    calls: int = 1

    @classmethod
    def of(
        cls, work: Work, sizes: Mapping[Symbol, int], tasks: int, seconds: float, calls: int = 1
    ) -> Timing:
        concrete = replace(
            work,
            operands=tuple(operand.substitute(sizes) for operand in work.operands),
            result=work.result and work.result.substitute(sizes),
            flops=substitute(work.flops, sizes),
            traffic_bytes=substitute(work.traffic_bytes, sizes),
            cycles=substitute(work.cycles, sizes),
        )
        return cls(concrete, tasks, seconds, calls)
