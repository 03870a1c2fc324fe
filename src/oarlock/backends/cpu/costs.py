"""What a convolution costs by each algorithm. It is a model, so the choice is the same on every run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock.backends.cpu.gemm.tile import Tile
from oarlock.backends.cpu.winograd.patches import Patches
from oarlock.backends.geometry import Geometry

_MEMORY_BYTES_PER_CYCLE = 7  # weights that one core can draw from memory
_TRANSFORM_CYCLES = 4  # to take one vector at one point into or out of the Winograd domain
_TAP_CYCLES = 2  # to find what one tap of one pixel reads
_WINOGRAD_MARGIN = 1.1  # it must win clearly, since it rounds more and cannot join a strip
_TYPICAL_LAYER = 1 << 24  # pixels x inputs x outputs: networks widen as they shrink the image
_FEWEST_PIXELS = 64


@dataclass(frozen=True)
class Algorithm:
    """Winograd's with `patches`, and direct convolution without."""

    geometry: Geometry
    tile: Tile
    patches: Patches | None = None

    def cycles(self, is_packed: bool) -> float:
        """For one branch on one core. Filters that arrive at run time must be packed on every run."""
        g, tile = self.geometry, self.tile
        rows = self.patches.count if self.patches else g.pixels
        if isinstance(rows, int):
            count, counted = float(rows), rows
        else:  # a guess cannot say how full the last tile is
            count, counted = self._typical_rows(self.patches.outputs if self.patches else [1]), tile.rows
        if self.patches:
            terms: float = math.prod(self.patches.points)
            vectors = -(-g.depth // tile.lanes) + -(-g.columns // tile.lanes) + 2
            per_row = terms * (
                tile.cycles(counted, g.depth, g.columns) / counted + vectors * _TRANSFORM_CYCLES
            )
            per_row *= _WINOGRAD_MARGIN
        else:
            terms = math.prod(axis.kernel / axis.phases for axis in g.axes)
            per_row = tile.cycles(counted, round(terms * g.depth), g.columns) / counted + terms * _TAP_CYCLES
        arithmetic = count * per_row
        memory = terms * g.depth * g.columns * tile.operand.itemsize / _MEMORY_BYTES_PER_CYCLE
        return max(arithmetic, memory) + min(arithmetic, memory) / 4 if is_packed else arithmetic + 2 * memory

    def _typical_rows(self, outputs: Sequence[int]) -> float:
        """A guess for an image whose size is not yet known. The last patch on each axis is partly empty.

        Sides tend to be multiples of powers of two, so patches of such sizes waste less.
        """
        pixels = max(_TYPICAL_LAYER / (self.geometry.depth * self.geometry.columns), _FEWEST_PIXELS)
        side: float = pixels ** (1 / len(outputs))
        return math.prod((side + (m - 1) / (4 if m.bit_count() == 1 else 1)) / m for m in outputs)
