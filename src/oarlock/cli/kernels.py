"""A profile's lines, in the units that people read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from oarlock.ir.sizes import as_int
from oarlock.program import Work
from oarlock.runtime.timing import Timing

FIGURES = ("Step", "ms", "Share", "GFLOP/s", "GB/s")
LABELS = ("Kernel", "Algorithm", "Shapes")


@dataclass(frozen=True)
class KernelTime:
    step: int
    name: str
    algorithm: str
    shapes: str
    where: str
    tasks: int
    calls: int
    ms: float
    share: float
    gflops: float
    gbps: float

    @property
    def figures(self) -> tuple[str, ...]:
        """The cells under FIGURES."""
        return str(self.step), f"{self.ms:.3f}", f"{self.share:.1%}", f"{self.gflops:.0f}", f"{self.gbps:.0f}"

    @property
    def labels(self) -> tuple[str, ...]:
        """The cells under LABELS. A chain of layers in one kernel has a line for each."""
        name = self.name + f" ({self.calls} times)" * (self.calls > 1)
        return name.replace(" > ", "\n> "), self.algorithm.replace(" > ", "\n> "), self.shapes


def shapes_of(work: Work) -> str:
    return f"{', '.join(map(str, work.operands))} -> {work.result or ''}".strip()


def kernel_times(timings: Sequence[Timing]) -> list[KernelTime]:
    """In the order in which they ran."""
    seconds = [max(timing.seconds, 1e-9) for timing in timings]  # an empty launch takes no time at all
    total = sum(seconds)
    return [
        KernelTime(
            step=step,
            name=timing.work.name,
            algorithm=timing.work.algorithm,
            shapes=shapes_of(timing.work),
            where=timing.work.where,
            tasks=timing.tasks,
            calls=timing.calls,
            ms=1e3 * taken,
            share=taken / total,
            gflops=1e-9 * timing.calls * as_int(timing.work.flops) / taken,
            gbps=1e-9 * timing.calls * as_int(timing.work.traffic_bytes) / taken,
        )
        for step, (timing, taken) in enumerate(zip(timings, seconds))
    ]


def slowest_first(kernels: Sequence[KernelTime]) -> list[KernelTime]:
    return sorted(kernels, key=lambda kernel: -kernel.ms)


def by_algorithm(kernels: Sequence[KernelTime]) -> dict[str, list[KernelTime]]:
    """Grouped by the first word of the algorithm's name, the group that takes longest first."""
    groups: dict[str, list[KernelTime]] = {}
    for kernel in kernels:
        groups.setdefault(kernel.algorithm.partition(" ")[0].rstrip(",:"), []).append(kernel)
    return dict(sorted(groups.items(), key=lambda group: -sum(kernel.ms for kernel in group[1])))
