"""Direct convolution, plain or transposed: each output pixel is a row of a product, and each tap a segment."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from oarlock import ops
from oarlock.backends.cpu.dense.anchor import Bindings, Dense, epilogue, is_below, precomputed
from oarlock.backends.cpu.dense.geometry import Geometry, counter, digits
from oarlock.backends.cpu.dense.product import Contraction, Product
from oarlock.backends.cpu.dense.tile import Sums, Tile
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.formulas import walk
from oarlock.backends.kernel import Kernel
from oarlock.backends.program import View
from oarlock.backends.sites import Site
from oarlock.ir import Shape, Size, Symbol, TensorType, Value, ravel, sizes
from oarlock.lang import Ptr, Val, loop

_MOST_PLANAR_CHANNELS = 4  # a picture is read as it is, in any layout
_CHEAP_TAP = 32  # FMAs a pixel below which checking a tap's bounds costs as much as multiplying it
_CHEAP_PIXEL = 256


class DirectConv(Dense):
    """The operands are x, the packed filters [branches, panels, taps * depth * width] and the packed bias."""

    geometry: Geometry
    tile: Tile

    @staticmethod
    def tile_for(isa: Isa, x: Value, g: Geometry) -> Tile:
        return Tile.choose(
            isa, x.dtype, g.pixels, g.depth, g.columns, may_fold=g.depth * g.groups > _MOST_PLANAR_CHANNELS
        )

    @classmethod
    def apply(
        cls, isa: Isa, g: Geometry, result: TensorType, flops: Size, x: Value, w: Value, bias: Value
    ) -> Value:
        tile = cls.tile_for(isa, x, g)
        filters = tile.pack(
            ops.reshape(g.filters(w), [g.branches, sizes.product(g.taps) * g.depth, g.columns])
        )
        biases = tile.pack_bias(ops.reshape(bias, [g.groups, g.columns]))
        return cls(result, flops, g, tile)(x, precomputed(filters, w), precomputed(biases, bias))

    @property
    def algorithm(self) -> str:
        return f"direct {'x'.join(map(str, self.geometry.taps))}, tile {self.tile.rows}x{self.tile.width}"

    def needs_unit_stride(self, position: int) -> bool:
        return position > 0 or self.geometry.depth * self.geometry.groups > _MOST_PLANAR_CHANNELS

    def emit(self, k: Kernel, isa: Isa, site: Site) -> Size:
        g, c = self.geometry, self._contraction(k, site, counter("batch", 1), ())
        if math.prod(
            g.taps
        ) * g.depth * self.tile.vectors < _CHEAP_PIXEL * self.tile.stride and not _is_linear(c, site):
            # Finding a pixel's coordinates by division would take longer than computing it: go line by line.
            lines = self.result.shape[:-2]
            line = counter("line", sizes.product(lines))
            c = self._contraction(k, site, line, digits(line, lines))
        return Product(k, isa, site, c).emit_tasks()

    def emit_row(self, k: Kernel, isa: Isa, site: Site, bindings: Bindings) -> None:
        """One row of one image: `bindings` give the result's first two coordinates."""
        Product(k, isa, site, self._contraction(k, site, counter("batch", 1), tuple(bindings))).emit_all(
            bindings
        )

    def _contraction(self, k: Kernel, site: Site, batch: Symbol, fixed: Shape) -> Contraction:
        """The part of the result whose leading coordinates are `fixed`: either none, or the image and more."""
        g, tile = self.geometry, self.tile
        x, w, bias = site.operands
        located = [axis.locate(at) for axis, at in zip(g.axes, fixed[1:])]
        free = g.axes[len(located) :]
        grid = [1 if fixed else g.batch, *(axis.positions for axis in free)]
        kinds = [*(axis.phases for axis in free), g.groups]
        row, branch = counter("pixel", sizes.product(grid)), counter("branch", sizes.product(kinds))
        segment, column = counter("tap", sizes.product(g.taps)), counter("channel", g.columns)

        image, *positions = digits(row, grid)
        *phases, group = digits(branch, kinds)
        outputs = [axis.output(*place) for axis, *place in zip(free, positions, phases)]
        image = fixed[0] if fixed else image
        positions, phases = [at for at, _ in located] + positions, [phase for _, phase in located] + phases

        skipped = [axis.first_tap(phase) for axis, phase in zip(g.axes, phases)]
        counts = [taps - first for taps, first in zip(g.taps, skipped)]
        taps = [first + tap for first, tap in zip(skipped, digits(segment, counts))]
        coordinates = [axis.input(*place) for axis, *place in zip(g.axes, positions, phases, taps)]
        c = Contraction(
            tile,
            batch,
            branch,
            row,
            segment,
            column,
            segments=sizes.product(counts),
            depth=g.depth,
            longest_depth=g.depth,
            a=x.buffer,
            a_at=x.address([image, *coordinates, group * g.depth]),
            a_bounds=g.input_bounds(coordinates),
            step=x.strides[-1],
            b=w.buffer,
            b_at=w.address([g.branch(phases, group), 0, ravel(taps, g.taps) * g.depth * tile.width]),
            panel_stride=w.strides[1],
            bias=bias.buffer,
            bias_at=bias.address([group, 0, 0]),
            index=(image, *fixed[1:], *outputs, group * g.columns + column),
            index_bounds=[
                (at, axis.outputs) for at, axis in zip(outputs, free) if axis.outputs % axis.phases != 0
            ],
        )
        if g.branches == 1 and segment.limit != 1 and g.depth * tile.vectors < _CHEAP_TAP * tile.stride:
            return replace(c, shortcut=partial(self._interior, k, x, w, image, positions))
        return c

    def _interior(
        self, k: Kernel, x: View, w: View, image: Size, positions: Sequence[Size], at: Bindings, b: Ptr
    ) -> tuple[Val | bool, Callable[[Sums], None]]:
        """A tile that lies in one row and clear of the padding needs no checks, and only one pointer."""
        g, tile, last = self.geometry, self.tile, self.geometry.axes[-1]
        clear: Val | bool = k.index(positions[-1], at) + tile.rows <= k.size(last.positions)
        for i, (axis, position) in enumerate(zip(g.axes, positions), 1):
            farthest = position + (tile.rows - 1 if i == len(g.axes) else 0)
            for end in (axis.input(position, 0, 0), axis.input(farthest, 0, axis.taps - 1)):
                clear = is_below(k.index(end, at), k.size(axis.inputs)) & clear

        def multiply(sums: Sums) -> None:
            line = Symbol("line", 0, sizes.product(g.taps[:-1]))
            coordinates = [
                axis.input(q, 0, tap)
                for axis, q, tap in zip(g.axes, positions, (*digits(line, g.taps[:-1]), 0))
            ]
            pixel, tap_size = k.size(x.strides[-2]), g.depth * tile.width
            with loop(k.size(line.limit)) as outer:
                start = k.pointer(x.buffer) + k.index(
                    x.address([image, *coordinates, 0]), {**at, line: outer}
                )
                # Where a row's taps lie side by side in memory, they are one long run of k.
                joined = last.taps if (last.dilation, *x.strides[-2:]) == (1, g.depth, 1) else 1
                with loop(last.taps // joined) as tap:
                    a = [start + (tap * last.dilation + i * last.stride) * pixel for i in range(tile.rows)]
                    panel = b + (k.size(w.offset) + (outer * last.taps + tap) * tap_size)
                    tile.multiply(sums, a, k.size(x.strides[-1]), panel, joined * g.depth)

        return clear, multiply


def _is_linear(c: Contraction, site: Site) -> bool:
    """Whether the next pixel always lies one stride on, in every tensor that the kernel touches."""
    addresses = [c.a_at, *(size for part in walk(epilogue(site, c.index)) for size in part.sizes)]
    return all(sizes.linear_in(address, c.row) for address in addresses)
