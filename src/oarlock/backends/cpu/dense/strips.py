"""Depth-first execution: a chain of layers runs row by row, and what passes between them stays in L2.

Each stage keeps just the rows that later stages still need, in a ring in the worker's scratch memory. A task
is a row of the last stage. Tasks that follow each other reuse the rings; any other first refills them.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from oarlock import lang
from oarlock.backends.cpu import loops
from oarlock.backends.cpu.dense.anchor import Tasks
from oarlock.backends.cpu.dense.geometry import counter
from oarlock.backends.cpu.dense.stages import ROW, Reach, Stage
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.kernel import Kernel
from oarlock.backends.program import Buffer, Launch, View, Work
from oarlock.ir import I64, Size, row_major_strides, sizes
from oarlock.lang import Index, loop

_PERIOD = 48  # rows after which every usual mix of upsampling factors repeats


@dataclass(frozen=True)
class Ring(View):
    """[image, row, ...] of which only the latest `rows` rows exist."""

    rows: int = 1

    def address(self, index: Sequence[Size]) -> Size:
        return super().address([0, index[1] % self.rows, *index[2:]])


@dataclass(frozen=True)
class Chain:
    stages: tuple[Stage, ...]
    #: (reader, writer) -> the rows that the one stage reads of the other.
    links: Mapping[tuple[int, int], Sequence[Reach]]

    def span(self, row: Index, k: Kernel | None = None) -> list[tuple[Index, Index]]:
        """The first and last row of each stage that a row of the last stage depends on."""

        def at(size: Size, value: Index) -> Index:
            return k.index(size, {ROW: value}) if k else _at(size, value)

        spans = {len(self.stages) - 1: (row, row)}
        for writer in reversed(range(len(self.stages) - 1)):
            reads = [
                (spans[r], reach)
                for (r, w), reaches in self.links.items()
                if w == writer
                for reach in reaches
            ]
            spans[writer] = (
                functools.reduce(lang.minimum, [at(reach.first, first) for (first, _), reach in reads]),
                functools.reduce(lang.maximum, [at(reach.last, last) for (_, last), reach in reads]),
            )
        return [spans[stage] for stage in range(len(self.stages))]

    @cached_property
    def _spans(self) -> list[list[tuple[int, int]]]:
        return [self.span(row) for row in range(_PERIOD + 1)]  # type: ignore[misc]

    @cached_property
    def ring_rows(self) -> list[int]:
        """For each stage but the last, the most rows that are alive at once."""
        alive = [1] * (len(self.stages) - 1)
        for before, now in zip(self._spans, self._spans[1:]):
            for (reader, writer), reaches in self.links.items():
                oldest = min(_at(reach.first, before[reader][1] + 1) for reach in reaches)
                alive[writer] = max(alive[writer], now[writer][1] + 1 - oldest)
        return alive

    @cached_property
    def halos(self) -> list[int]:
        """How many rows of each stage two neighbouring rows of the last one share."""
        pairs = list(zip(self._spans, self._spans[1:]))
        return [
            max(0, *(before[s][1] + 1 - now[s][0] for before, now in pairs)) for s in range(len(self.stages))
        ]

    @cached_property
    def warm_up(self) -> int:
        """How many steps before a row a worker must begin, for the rings to hold all that the row needs."""
        steps = 0
        for row, spans in enumerate(self._spans):
            while any(last >= first for (_, last), (first, _) in zip(self.span(row - steps - 1), spans)):
                steps += 1
        return steps

    def launch(self, isa: Isa) -> Launch:
        final, batch = self.stages[-1], self.stages[-1].site.result.shape[0]
        stages, work = self._on_rings(), self._work()
        tasks = Tasks(batch, final.rows, work.flops // sizes.maximum(batch * final.rows * 2 * isa.lanes(), 1))
        with Kernel(isa) as k:
            resumes_at = k.pointer(Buffer(I64, 1, private=True))  # the runtime clears it before each launch
            with tasks.runs(k) as (image, begin, end):
                is_warm = (resumes_at[0] == image * k.size(final.rows) + begin) & (begin > 0)
                resumes_at[0] = image * k.size(final.rows) + end
                starts = [lang.where(is_warm, 0, lang.maximum(first, 0)) for first, _ in self.span(begin, k)]
                with loop(lang.where(is_warm, begin, begin - self.warm_up), end) as step:
                    for stage, start, (_, done), (_, needed) in zip(
                        stages, starts, self.span(step - 1, k), self.span(step, k)
                    ):
                        with loop(
                            lang.maximum(done + 1, start), lang.minimum(needed + 1, k.size(stage.rows))
                        ) as row:
                            _emit_row(k, isa, stage, image, row)
        return k.launch(tasks.count, work)

    def _on_rings(self) -> list[Stage]:
        rings = {}
        for stage, rows in zip(self.stages, self.ring_rows):
            shape = stage.place.shape
            buffer = Buffer(stage.place.dtype, rows * sizes.product(shape[2:]), private=True)
            rings[stage.place] = Ring(buffer, shape, row_major_strides(shape), 0, rows)
        return [
            replace(
                stage,
                site=replace(
                    stage.site, views={x: rings.get(view, view) for x, view in stage.site.views.items()}
                ),
            )
            for stage in self.stages
        ]

    def _work(self) -> Work:
        ops = [stage.convolution for stage in self.stages]
        works = [
            stage.site.work(op.algorithm if op else "loop", op.flops if op else 0)
            for stage, op in zip(self.stages, ops)
        ]
        kept = [self.stages[writer].site.result for link in self.links for writer in link[1:]]
        kept += [stage.site.result for stage in self.stages[:-1]]
        return Work(
            " > ".join(work.name for work in works),
            "strips: " + " > ".join(work.algorithm for work in works),
            works[0].operands,
            works[-1].result,
            sizes.total(work.flops for work in works),
            sizes.total(work.traffic_bytes for work in works)
            - sizes.total(x.type.count * x.dtype.itemsize for x in kept),
            works[0].where,
        )


@functools.lru_cache(maxsize=1 << 14)
def _at(size: Size, row: int) -> int:
    return int(sizes.substitute(size, {ROW: row}))  # type: ignore[arg-type]


def _emit_row(k: Kernel, isa: Isa, stage: Stage, image: Index, row: Index) -> None:
    if op := stage.convolution:
        place = {counter("image", stage.site.result.shape[0]): image, counter("row", stage.rows): row}
        op.emit_row(k, isa, stage.site, place)
    else:
        ranges = {0: (image, image + 1), stage.row_axis: (row, row + 1)}
        loops.emit_box(k, isa, stage.site, [ranges.get(axis) for axis in range(4)])
