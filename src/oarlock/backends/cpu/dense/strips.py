"""Depth-first execution: a chain of layers runs row by row, and what passes between them stays in L2.

Each stage keeps just the rows that later stages still need, in a ring in the worker's scratch memory. A task
is a row of the last stage. Tasks that follow each other reuse the rings; any other first refills them.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from oarlock import lang
from oarlock.backends.cpu.dense.indices import split_index
from oarlock.backends.cpu.dense.sharing import Tasks, memo
from oarlock.backends.cpu.dense.stages import ROW, Reach, Stage
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.kernel import Kernel
from oarlock.backends.program import Buffer, Launch, View, Work
from oarlock.ir import Size, sizes
from oarlock.lang import Index, loop
from oarlock.ops import replaced

_MATRIX_ROWS = 40


@dataclass(frozen=True)
class Ring(View):
    """A tensor of which only the latest `rows` entries along `axis` exist."""

    axis: int = 0
    rows: int = 1

    def address(self, index: Sequence[Size]) -> Size:
        return super().address(replaced(index, self.axis, index[self.axis] % self.rows))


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
    def height(self) -> int:
        """The rows of the last stage that one step makes."""
        return _MATRIX_ROWS if self.stages[0].row_axis == self.stages[0].site.result.rank - 2 else 1

    def _step(self, step: Index, k: Kernel | None = None) -> list[tuple[Any, Any]]:
        """The first and last row of each stage that a step depends on."""
        firsts, lasts = (self.span(step * self.height + row, k) for row in (0, self.height - 1))
        return [(first, last) for (first, _), (_, last) in zip(firsts, lasts, strict=True)]

    @cached_property
    def _steps(self) -> list[list[tuple[int, int]]]:
        """One period of the pattern in which the stages advance, and the step after it."""
        period = math.prod(_period(reach.last) for reaches in self.links.values() for reach in reaches)
        return [self._step(step) for step in range(period + 1)]

    @cached_property
    def _ring_rows(self) -> dict[Buffer, int]:
        """For each intermediate buffer, the most rows that are alive at once."""
        alive = dict.fromkeys((stage.place.buffer for stage in self.stages[:-1]), 1)
        for before, now in itertools.pairwise(self._steps):
            for (reader, writer), reaches in self.links.items():
                buffer = self.stages[writer].place.buffer
                oldest = min(_at(reach.first, before[reader][1] + 1) for reach in reaches)
                newest = max(
                    last for stage, (_, last) in zip(self.stages, now) if stage.place.buffer is buffer
                )
                alive[buffer] = max(alive[buffer], newest + 1 - oldest)
        return alive

    @cached_property
    def rings(self) -> dict[Buffer, Buffer]:
        """The scratch memory that stands in for each intermediate buffer."""
        strides = {stage.place.buffer: stage.row_stride for stage in self.stages}
        return {b: Buffer(b.dtype, rows * strides[b], private=True) for b, rows in self._ring_rows.items()}

    @cached_property
    def halos(self) -> list[int]:
        """How many rows of each stage two neighbouring steps share."""
        pairs = list(itertools.pairwise(self._steps))
        return [
            max(0, *(before[s][1] + 1 - now[s][0] for before, now in pairs)) for s in range(len(self.stages))
        ]

    @cached_property
    def warm_up(self) -> int:
        """How many steps early a worker must begin, for the rings to hold all that its first step needs."""
        early = 0
        for step, spans in enumerate(self._steps):
            while any(last >= first for (_, last), (first, _) in zip(self._step(step - early - 1), spans)):
                early += 1
        return early

    def launch(self, isa: Isa) -> Launch:
        stages, work, images = [*map(self._on_rings, self.stages)], self._work(), self.stages[-1].images
        steps = sizes.ceil_div(stages[-1].rows, self.height)
        cycles = work.flops // sizes.maximum(sizes.product(images) * steps * 2 * isa.lanes(), 1)
        tasks = Tasks(sizes.product(images), steps, cycles)
        with Kernel(isa) as k:
            resumes_at = memo(k)
            with tasks.runs(k) as (image, begin, end):
                is_warm = (resumes_at[0] == image * k.size(steps) + begin) & (begin > 0)
                resumes_at[0] = image * k.size(steps) + end
                starts = [lang.where(is_warm, 0, lang.maximum(first, 0)) for first, _ in self._step(begin, k)]
                index = split_index(k, image, images)
                with loop(lang.where(is_warm, begin, begin - self.warm_up), end) as step:
                    for stage, start, (_, done), (_, needed) in zip(
                        stages, starts, self._step(step - 1, k), self._step(step, k)
                    ):
                        stage.emit(
                            k,
                            index,
                            lang.maximum(done + 1, start),
                            lang.minimum(needed + 1, k.size(stage.rows)),
                        )
        return k.launch(tasks.count, work)

    def _on_rings(self, stage: Stage) -> Stage:
        def redirected(view: View) -> View:
            if view.buffer not in self.rings:
                return view
            axis, rows = stage.image_rank, self._ring_rows[view.buffer]
            strides = (0,) * axis + view.strides[axis:]
            return Ring(self.rings[view.buffer], view.shape, strides, view.offset, axis, rows)

        views = {x: redirected(view) for x, view in stage.site.views.items()}
        return replace(stage, site=replace(stage.site, views=views))

    def _work(self) -> Work:
        ops = [stage.op for stage in self.stages]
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


def _period(size: Size) -> int:
    """After how many rows a reach has moved on by whole rows."""
    divisions = (
        atom for monomial in sizes.terms_of(size) for atom in monomial if isinstance(atom, sizes.FloorDiv)
    )
    return math.prod(_at(atom.right, 0) * _period(atom.left) for atom in divisions)
