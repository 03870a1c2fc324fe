"""How the layers of a chain advance together, and how many of their rows are alive at once."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from oarlock import lang
from oarlock.backends.cpu.strips.layers import ROW, Layer, Reach
from oarlock.ir import Size, sizes
from oarlock.ir.caching import cached_property
from oarlock.program import Buffer

#: (reader, writer) -> the rows that the one layer reads of the other.
Links: TypeAlias = Mapping[tuple[int, int], Sequence[Reach]]

_MATRIX_ROWS = 40


class Span(NamedTuple):
    """Rows from `first` to `last`: numbers while a chain is planned, and a kernel's values when it runs."""

    first: Any
    last: Any


@functools.lru_cache(maxsize=1 << 14)
def _at(size: Size, row: int) -> int:
    return sizes.value_at(size, {ROW: row})


@dataclass(frozen=True)
class Chain:
    """Each step makes the next rows of the last layer, and whatever those need of the others."""

    layers: tuple[Layer, ...]
    links: Links

    @cached_property
    def height(self) -> int:
        """The rows of the last layer in one step."""
        head = self.layers[0]
        return _MATRIX_ROWS if head.row_axis == head.site.result.rank - 2 else 1

    def spans(self, step: Any, at: Callable[[Size, Any], Any] = _at) -> list[Span]:
        """The rows of each layer that a step depends on. `at` evaluates the end of a reach at a row."""
        spans = {len(self.layers) - 1: Span(step * self.height, (step + 1) * self.height - 1)}
        for layer in reversed(range(len(self.layers) - 1)):
            reads = [
                Span(at(reach.first, spans[reader].first), at(reach.last, spans[reader].last))
                for (reader, writer), reaches in self.links.items()
                for reach in reaches
                if writer == layer
            ]
            firsts, lasts = zip(*reads)
            spans[layer] = Span(functools.reduce(lang.minimum, firsts), functools.reduce(lang.maximum, lasts))
        return [spans[layer] for layer in range(len(self.layers))]

    @cached_property
    def period(self) -> int:
        """After how many steps the pattern repeats. Upsampling makes it longer than one."""
        by_reader = dict.fromkeys(range(len(self.layers)), 1)
        for (reader, _), reaches in self.links.items():
            by_reader[reader] = math.lcm(by_reader[reader], *(_period(reach.last) for reach in reaches))
        return math.prod(by_reader.values())

    @cached_property
    def _neighbours(self) -> list[tuple[list[Span], list[Span]]]:
        """The spans of each step in a period, with those of the step after it."""
        return list(itertools.pairwise(map(self.spans, range(self.period + 1))))

    @cached_property
    def ring_rows(self) -> dict[Buffer, int]:
        """For each intermediate buffer, the most rows that are alive at once."""
        buffers = [layer.place.buffer for layer in self.layers]
        alive = dict.fromkeys(buffers[:-1], 1)
        for before, now in self._neighbours:
            for (reader, writer), reaches in self.links.items():
                oldest = min(_at(reach.first, before[reader].last + 1) for reach in reaches)
                newest = max(span.last for span, buffer in zip(now, buffers) if buffer is buffers[writer])
                alive[buffers[writer]] = max(alive[buffers[writer]], newest + 1 - oldest)
        return alive

    @cached_property
    def rings(self) -> dict[Buffer, Buffer]:
        """The scratch memory that stands in for each intermediate buffer."""
        strides = {layer.place.buffer: layer.row_stride for layer in self.layers}
        return {b: Buffer(b.dtype, rows * strides[b], private=True) for b, rows in self.ring_rows.items()}

    @cached_property
    def halos(self) -> list[int]:
        """How many rows of each layer two neighbouring steps share."""
        shared = [[a.last + 1 - b.first for a, b in zip(before, now)] for before, now in self._neighbours]
        return [max(0, *rows) for rows in zip(*shared)]

    @cached_property
    def warm_up(self) -> int:
        """How many steps early a worker must begin, for the rings to hold all that its first step needs."""
        early = 0
        for step, (spans, _) in enumerate(self._neighbours):
            while any(done.last >= span.first for done, span in zip(self.spans(step - early - 1), spans)):
                early += 1
        return early


def _period(size: Size) -> int:
    """After how many rows a reach has moved on by whole rows."""
    atoms = itertools.chain.from_iterable(sizes.terms_of(size))
    return math.prod(_at(x.right, 0) * _period(x.left) for x in atoms if isinstance(x, sizes.FloorDiv))
