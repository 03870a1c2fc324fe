"""Which sites can be worked out one row of an image at a time, and which rows of their operands they read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from oarlock.backends.cpu.conv.depthwise import DepthwiseConv
from oarlock.backends.cpu.conv.direct import DirectConv
from oarlock.backends.cpu.gemm.matmul import PackedMatMul
from oarlock.backends.cpu.indices import counter
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.cpu.loops import nest_kernel
from oarlock.backends.fusion.accesses import loop_index
from oarlock.backends.fusion.sites import Site
from oarlock.backends.loopnest.stores import site_store
from oarlock.ir import Node, Shape, Size, Symbol, Value, row_major_strides, sizes
from oarlock.lang import Index, loop, when
from oarlock.ops import Reduce
from oarlock.program import View

#: Stands for a row of a layer's result. A strip warms up on rows above the image, so it may be negative.
ROW = Symbol.unbounded("row")

_MOST_TAPS = 16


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
class Layer:
    """A site whose result is [*images, ...], with its rows along `row_axis`.

    An image is a picture [row, pixel, channel] for a convolution, and a matrix [row, column] for a product.
    """

    site: Site
    image_rank: int
    row_axis: int

    @classmethod
    def options(cls, site: Site) -> list[Layer]:
        """The ways to split a site into rows. A loop may write channels first, as at a model's outputs."""
        rank, op = site.result.rank, site.anchor and site.anchor.op
        folded = {axis for node in site.nodes if isinstance(node.op, Reduce) for axis in _folded(node)}
        if site.moves or rank < 2 or folded - {-1}:
            return []
        picture = [cls(site, 1, 1)] if rank == 4 else []
        matrix = [cls(site, rank - 2, rank - 2)]
        match op:
            case None:
                return [*picture, *matrix, *([cls(site, 1, 2)] if rank == 4 else [])]
            case DirectConv() | DepthwiseConv():
                return picture
            case PackedMatMul():
                return matrix
        return []

    @property
    def op(self) -> DirectConv | DepthwiseConv | PackedMatMul | None:
        op = self.site.anchor and self.site.anchor.op
        return op if isinstance(op, DirectConv | DepthwiseConv | PackedMatMul) else None

    @property
    def place(self) -> View:
        return self.site.views[self.site.result]

    @property
    def images(self) -> Shape:
        return self.place.shape[: self.image_rank]

    @property
    def rows(self) -> Size:
        return self.place.shape[self.row_axis]

    @property
    def row_stride(self) -> Size:
        return self.place.strides[self.row_axis]

    @property
    def can_be_ring(self) -> bool:
        """Whether its buffer is nothing but its rows, one after another, which it may share with others."""
        leading = (*self.images, self.rows, self.row_stride)
        is_packed = self.place.strides[: self.row_axis + 1] == row_major_strides(leading)[:-1]
        return (
            self.row_axis == self.image_rank
            and is_packed
            and self.place.buffer.count == sizes.product(leading)
            and self.shares_rows(self.place)
        )

    def shares_rows(self, view: View) -> bool:
        """Whether a view of its buffer is the whole of it or some of its channels, as in a concatenation."""
        place = self.place
        if (view.shape[:-1], view.strides) != (place.shape[:-1], place.strides) or view.strides[-1] != 1:
            return False
        return sizes.is_nonnegative(view.offset) and sizes.is_nonnegative(
            view.strides[-2] - view.offset - view.shape[-1]
        )

    def reaches(self, x: Value) -> list[Reach] | None:
        """None unless it reads x only in its own image, and in rows that follow its own."""
        site, view, op, found = self.site, self.site.views[x], self.op, []
        for position, operand in enumerate(site.anchor.inputs if site.anchor and op else ()):
            if operand is not x:
                continue
            if (
                isinstance(op, PackedMatMul)
                and position == len(site.operands) - 1
                and x.shape[:-1] == op.result.shape[:-1]
            ):
                found.append(Reach(ROW, ROW))
            elif isinstance(op, DirectConv | DepthwiseConv) and position == 0:
                found.append(Reach(*op.geometry.axes[0].reach(ROW)))
            else:
                return None
        probe, index = (
            _Probe(view.buffer, view.shape, view.strides, view.offset),
            loop_index(site.result.shape),
        )
        site_store(replace(site, views={**site.views, x: probe}), index)
        for read in probe.indices:
            reach = _reach(read[self.image_rank], index[self.row_axis], index)
            if read[: self.image_rank] != index[: self.image_rank] or reach is None:
                return None
            found.append(reach)
        return None if sizes.symbols_of(end for r in found for end in (r.first, r.last)) - {ROW} else found

    def emit(self, k: Kernel, image: Sequence[Index], begin: Index, end: Index) -> None:
        """Rows [begin, end) of one image."""
        op, place = self.op, {counter("image", size): at for size, at in zip(self.images, image, strict=True)}
        if isinstance(op, DirectConv | DepthwiseConv):
            with loop(begin, end) as row:
                op.emit_row(k, self.site, {**place, counter("row", self.rows): row})
            return
        with when(begin < end):
            if op:
                op.emit_rows(k, self.site, place, begin, end)
            else:
                ranges = {axis: (at, at + 1) for axis, at in enumerate(image)} | {self.row_axis: (begin, end)}
                nest_kernel.emit_box(
                    k, k.isa, self.site, [ranges.get(axis) for axis in range(self.site.result.rank)]
                )


def _folded(node: Node) -> list[int]:
    """The axes that a reduction runs over, counted from the end."""
    return [axis - node.output.rank for axis in node.op.attributes["axes"]]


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
