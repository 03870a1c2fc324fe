"""Which sites can be worked out one row of an image at a time, and which rows of their operands they read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from oarlock.backends.accesses import loop_index
from oarlock.backends.cpu.dense.anchor import epilogue
from oarlock.backends.cpu.dense.depthwise import DepthwiseConv
from oarlock.backends.cpu.dense.direct import DirectConv
from oarlock.backends.program import View
from oarlock.backends.sites import Site
from oarlock.ir import Shape, Size, Symbol, Value, sizes
from oarlock.ops import Reduce

#: Stands for a row of a stage's result. A strip warms up on rows above the image, so it may be negative.
ROW = Symbol.unbounded("row")


@dataclass(frozen=True)
class Reach:
    """Row `ROW` of a result reads the rows from `first` to `last` of an operand."""

    first: Size
    last: Size


@dataclass(frozen=True)
class _Probe(View):
    """Notes the indices at which it is read."""

    indices: list[Shape] = field(default_factory=list, compare=False)

    def address(self, index: Sequence[Size]) -> Size:
        self.indices.append(tuple(index))
        return super().address(index)


@dataclass(frozen=True)
class Stage:
    site: Site
    row_axis: int

    @classmethod
    def options(cls, site: Site) -> list[Stage]:
        """A plain loop may also write channels first, as at a model's outputs."""
        if site.result.rank != 4 or site.moves or any(isinstance(node.op, Reduce) for node in site.nodes):
            return []
        if site.anchor is None:
            return [cls(site, 1), cls(site, 2)]
        return [cls(site, 1)] if isinstance(site.anchor.op, DirectConv | DepthwiseConv) else []

    @property
    def convolution(self) -> DirectConv | DepthwiseConv | None:
        op = self.site.anchor and self.site.anchor.op
        return op if isinstance(op, DirectConv | DepthwiseConv) else None

    @property
    def place(self) -> View:
        return self.site.views[self.site.result]

    @property
    def rows(self) -> Size:
        return self.site.result.shape[self.row_axis]

    def reaches(self, x: Value) -> list[Reach] | None:
        """None unless it reads x[image, row, ...] only in its own image, and in rows that follow its own."""
        site, view = self.site, self.site.views[x]
        found = []
        if site.anchor and (op := self.convolution):
            if x in site.anchor.inputs[1:]:
                return None
            if x is site.anchor.inputs[0]:
                found.append(Reach(*op.geometry.axes[0].reach(ROW)))
        probe = _Probe(view.buffer, view.shape, view.strides, view.offset)
        index = loop_index(site.result.shape)
        epilogue(replace(site, views={**site.views, x: probe}), index)
        for image, row, *_ in probe.indices:
            reach = _reach(row, index[self.row_axis], index)
            if image != index[0] or reach is None:
                return None
            found.append(reach)
        return None if sizes.symbols_of(end for r in found for end in (r.first, r.last)) - {ROW} else found


def _reach(row: Size, own: Size, index: Shape) -> Reach | None:
    """`row` may depend on a pool's taps as well as on `own`, but on no other entry of `index`."""
    symbols = sizes.symbols_of([row])
    taps = symbols - {own}
    if not isinstance(own, Symbol) or own not in symbols or taps.intersection(index) or not _rises(row):
        return None
    first = sizes.substitute(row, {own: ROW, **dict.fromkeys(taps, 0)})
    last = sizes.substitute(row, {own: ROW, **{tap: tap.limit - 1 for tap in taps}})
    return (
        Reach(first, last)
        if all(isinstance(tap.limit, int) and tap.limit < _MOST_TAPS for tap in taps)
        else None
    )


_MOST_TAPS = 16


def _rises(size: Size) -> bool:
    """Whether it is a sum of symbols and of such sums divided by numbers, with positive coefficients."""
    for monomial, coefficient in sizes.terms_of(size).items():
        match monomial:
            case ():
                continue
            case (Symbol(),) if coefficient > 0:
                continue
            case (sizes.FloorDiv(left=left, right=int()),) if coefficient > 0 and _rises(left):
                continue
        return False
    return True
