"""Matrix products, and the filter gradient of a convolution, which is one over pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from oarlock import ops
from oarlock.backends.cpu.dense import Dense
from oarlock.backends.cpu.gemm.contraction import Contraction, Reading, panel_depth
from oarlock.backends.cpu.gemm.dots import Dot
from oarlock.backends.cpu.gemm.emitters import emitter_for
from oarlock.backends.cpu.gemm.product import Product
from oarlock.backends.cpu.gemm.tile import Tile
from oarlock.backends.cpu.gemm.weights import best_tile, pack
from oarlock.backends.cpu.indices import Bindings, counter, digits
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.fusion.sites import Site
from oarlock.ir import Shape, Size, Symbol, TensorType, Value, sizes
from oarlock.lang import Index


class PackedMatMul(Dense):
    """The operands are the packed weights b and a[..., rows, depth].

    In that order b is made first, so that a's producer runs just before the product and may share its strips.
    """

    tile: Tile

    @staticmethod
    def rows_of(result: TensorType, b: Value) -> Size:
        """How many rows meet each of b's matrices."""
        return sizes.product(result.shape[_batch_rank(result, b.shape) : -1])

    @classmethod
    def tile_for(cls, isa: Isa, dot: Dot, result: TensorType, b: Value, paired: bool = False) -> Tile:
        (depth, columns), rows = b.shape[-2:], cls.rows_of(result, b)
        if rows == 1 and (whole := Tile.for_whole_row(isa, dot, depth, columns)):
            return whole
        return best_tile(isa, dot, rows, depth, columns, run=depth, paired=paired)

    @classmethod
    def apply(cls, tile: Tile, result: TensorType, a: Value, b: Value, bias: Value | None = None) -> Value:
        depth = b.shape[-2]  # a number, if a guard makes a's equal to it
        return cls.on_panels(tile, result, ops.reshape(a, [*a.shape[:-1], depth]), pack(tile, b, bias))

    @classmethod
    def on_panels(cls, tile: Tile, result: TensorType, a: Value, weights: Sequence[Value]) -> Value:
        return cls(result, 2 * result.count * a.shape[-1], tile)(*weights, a)

    @property
    def terms(self) -> int:
        return self.tile.dot.terms

    @property
    def name(self) -> str:
        return "matmul"

    @property
    def algorithm(self) -> str:
        return str(self.tile)

    def emit(self, k: Kernel, site: Site) -> Size:
        leading, split = self.result.shape[:-1], _batch_rank(self.result, site.operands[0].shape)
        batch = counter("batch", sizes.product(leading[:split]))
        row = counter("row", sizes.product(leading[split:]))
        index = (*digits(batch, leading[:split]), *digits(row, leading[split:]))
        contraction = self._contraction(k.isa, site, batch, row, index)
        is_free = not isinstance(row.limit, int)
        return emitter_for(k, site, replace(contraction, may_be_one_row=is_free)).emit_tasks()

    def emit_rows(self, k: Kernel, site: Site, matrix: Bindings, begin: Index, end: Index) -> None:
        """Rows [begin, end) of the one matrix whose leading coordinates are bound."""
        first, count = counter("first", self.result.shape[-2]), counter("count", self.result.shape[-2] + 1)
        row = counter("row", count)
        contraction = self._contraction(k.isa, site, counter("batch", 1), row, (*matrix, first + row))
        emitter_for(k, site, contraction).emit_all({**matrix, first: begin, count: end - begin})

    def _contraction(self, isa: Isa, site: Site, batch: Symbol, row: Symbol, index: Shape) -> Contraction:
        tile, (*weights, a) = self.tile, site.operands
        depth = a.shape[-1]
        pieces = sizes.maximum(sizes.ceil_div(depth, panel_depth(isa, tile)), 1)
        piece = tile.depth_for(sizes.ceil_div(depth, pieces))
        pieces = sizes.ceil_div(depth, piece) if isinstance(depth, int) else pieces
        segment, column = counter("piece", pieces), counter("column", self.result.shape[-1])
        reading = Reading(
            {segment: pieces},
            a_at=a.address([*ops.broadcast_index(index, a.shape[:-1]), segment * piece]),
            b_row=segment * piece,
            depth=piece if piece * pieces == depth else sizes.minimum(piece, depth - segment * piece),
            longest_depth=piece,
        )
        branch, matrix = counter("branch", 1), ops.broadcast_index(index[:-1], weights[0].shape[:-2])
        return Contraction(
            tile, batch, branch, row, column, a.buffer, weights, matrix, reading, (*index, column)
        )


def _batch_rank(result: TensorType, b: Shape) -> int:
    """How many leading axes choose among b's matrices. The rest only add rows."""
    varying = [axis for axis, size in enumerate(b[:-2], result.rank - len(b)) if size != 1]
    return max(varying, default=-1) + 1


class FilterGradient(Dense):
    """A row is one tap of one input channel, and a segment is one line of the cotangent's pixels.

    The operands are the padded x and the packed dy[groups, panels, pixels * width].
    """

    window: ops.ConvFilterGradient
    pixels: Shape
    tile: Tile

    @classmethod
    def apply(cls, isa: Isa, op: ops.ConvFilterGradient, result: TensorType, x: Value, dy: Value) -> Value:
        pixels, columns = dy.shape[:-1], dy.shape[-1] // op.groups
        rows, depth = sizes.product(result.shape[:-1]), sizes.product(pixels)
        tile = best_tile(isa, Dot.of_floats(x.dtype), rows, depth, columns, run=1)
        grouped = ops.transpose(ops.reshape(dy, [depth, op.groups, columns]), [1, 0, 2])
        padded = ops.pad(x, [(0, 0), *op.pads, (0, 0)])
        return cls(result, 2 * result.count * depth, op, pixels, tile)(padded, tile.pack(grouped))

    @property
    def algorithm(self) -> str:
        return str(self.tile)

    def emit(self, k: Kernel, site: Site) -> Size:
        op, (x, dy) = self.window, site.operands
        *rows, outputs = self.result.shape
        *lines, length = self.pixels
        group, row = counter("group", op.groups), counter("row", sizes.product(rows))
        line, column = counter("line", sizes.product(lines)), counter("column", outputs // op.groups)
        *taps, channel = digits(row, rows)
        image, *positions = digits(line, lines)
        axes = zip([*positions, 0], taps, op.strides, op.dilations, strict=True)
        coordinates = [position * stride + tap * dilation for position, tap, stride, dilation in axes]
        reading = Reading(
            {line: line.limit},
            a_at=x.address([image, *coordinates, group * rows[-1] + channel]),
            b_row=line * length,
            depth=length,
            longest_depth=length,
            step=x.strides[-2] * op.strides[-1],
        )
        index, branch = (*taps, channel, group * column.limit + column), counter("branch", 1)
        contraction = Contraction(
            self.tile, group, branch, row, column, x.buffer, [dy], (group,), reading, index
        )
        return Product(k, site, contraction).emit_tasks()
