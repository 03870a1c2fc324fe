"""Winograd's inner product, which gives a third of a matrix product's work to adders that would be idle.

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

The last two terms depend on the row alone and on the column alone, so they are summed once. A step takes
one such pair and one plain product: three terms for two additions and two FMAs. On Zen 5, which has two units
of each kind, the tile runs at 1.4 times the FMA peak.

Adding a to b is only accurate if they are of one size (Brent, 1970). So the weights' rows and columns are
balanced when they are packed, and each row of activations just before it is used. All the factors are powers
of two, and the error is then close to that of the plain sum.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from oarlock import lang, ops
from oarlock.backends.cpu.dense.anchor import CACHE_LINE_BYTES
from oarlock.backends.cpu.dense.tile import Lookahead, Sums, Tile
from oarlock.backends.cpu.isa import Isa
from oarlock.ir import F32, Array, Constant, Size, Value
from oarlock.lang import Index, Ptr, Val, fma, loop, register, when

_MOST_ROWS = 8  # more are no faster, and waste more at the end of a row of pixels
_LEAST_FLATNESS = 0.4  # mean |b| / rms b. It is 0.8 for normal weights, and near 0 for a selection.
_SAMPLED_ROWS, _LARGEST_WEIGHT = 512, 2.0**60
_LEAST_SUM, _MOST_SUM, _RESCUE = 2.0**-100, 2.0**100, 2.0**80  # where sums of squares leave fp32
_RSQRT_BITS, _EXPONENT_BITS = 0x5F6C0000, 0x7F800000


@dataclass(frozen=True)
class PairedTile(Tile):
    """Step k pairs term k with term k + third, and takes term k + 2 * third plainly."""

    depth: int

    @classmethod
    def fitting(cls, isa: Isa, depth: int) -> Iterator[PairedTile]:
        for vectors in range(2, 5):
            spare = isa.registers - 2 * vectors - 4  # two rows of b, two splats and two sums
            for rows in range(min(_MOST_ROWS, spare // vectors), 1, -1):
                yield cls(rows, vectors, isa.lanes(F32), 1, F32, depth)

    @property
    def third(self) -> int:
        return -(-self.depth // 3)

    @property
    def row_size(self) -> int:
        """The elements of a balanced row: an odd number of cache lines, so that rows share no cache set."""
        line = CACHE_LINE_BYTES // F32.itemsize
        return (-(-(3 * self.third + 2) // line) | 1) * line

    @property
    def loop_bytes(self) -> int:
        return 3 * self.step_bytes

    @property
    def cycles_per_step(self) -> float:
        return max(self.rows * self.vectors / 3, (self.rows + self.vectors) / 2) * 1.08

    def cycles(self, rows: Size, depth: Size, columns: Size) -> float:
        per_row = 2.5 * self.depth / self.lanes + 30 + 2 * self.typical(columns) / self.lanes
        return super().cycles(rows, depth, columns) + self.typical(rows) * per_row

    def __str__(self) -> str:
        return f"paired {super().__str__()}"

    def pack_weights(self, b: Value, bias: Value | None) -> list[Value]:
        """The panels; for each its starting sums, scales and bias; and the gain of each term."""
        assert isinstance(b.op, Constant)
        weights, gains, scales = _balanced(b.op.array)
        # Pairs of alternate signs cancel in their sums, even if all activations are positive.
        for signed in (weights, gains):
            signed[..., : self.third : 2, :] *= -1
        *batch, depth, columns = weights.shape
        thirds = np.pad(weights, [*[(0, 0)] * len(batch), (0, 3 * self.third - depth), (0, 0)])
        thirds = thirds.reshape(*batch, 3, self.third, columns)
        starts = -np.sum(thirds[..., 0, :, :] * thirds[..., 1, :, :], -2, np.float64, keepdims=True)
        steps = thirds.swapaxes(-3, -2).reshape(*batch, 3 * self.third, columns)
        addends = ops.expand_dims(bias, -2) if bias else ops.full(scales.shape, 0, F32)
        rows = [ops.constant(starts, F32), ops.constant(scales), addends]
        return [self.pack(ops.constant(steps)), self.pack(ops.concat(rows, -2)), ops.constant(gains[..., 0])]

    def balance(self, source: Ptr, gains: Ptr, row: Ptr) -> None:
        """row = source * gains, scaled to a mean square near 1. After it come the terms that undo all that."""

        def thirds(j: Index, counts: Sequence[int]) -> list[Val]:
            starts = zip(range(0, 3 * self.third, self.third), counts, strict=True)
            return [
                source.load(j + at, self.lanes, n) * gains.load(j + at, self.lanes, n) for at, n in starts
            ]

        def mean_square(factor: Val | None) -> Val:
            sums = [register(0.0, F32, self.lanes) for _ in range(3)]
            for j, counts in self._vectors():
                for total, x in zip(sums, thirds(j, counts), strict=True):
                    x = x if factor is None else x * factor
                    total.set(fma(x, x, total.get()))
            return lang.reduce(sums[0].get() + sums[1].get() + sums[2].get()) * (1 / self.depth)

        square, rescue = register(mean_square(None)), register(1.0, F32)
        with when((square.get() < _LEAST_SUM) | (square.get() > _MOST_SUM)):
            rescue.set(lang.where(square.get() < 1, lang.const(_RESCUE, F32), 1 / _RESCUE))
            square.set(mean_square(rescue.get()))
        bits = (_RSQRT_BITS - (lang.bitcast(square.get(), lang.u32) >> 1)) & _EXPONENT_BITS
        scale = lang.clamp(lang.bitcast(bits, F32) * rescue.get(), 2.0**-126, 2.0**126)

        own = register(0.0, F32, self.lanes)
        for j, counts in self._vectors():
            scaled = [x * scale for x in thirds(j, counts)]
            for part, x in enumerate(scaled):
                row.store(j + part * self.third, x, counts[0])
            own.set(fma(scaled[0], scaled[1], own.get()))
        inverse = lang.where(square.get() == 0, 0, 1 / scale)  # so that a row of zeros gives exactly zero
        row[3 * self.third], row[3 * self.third + 1] = -lang.reduce(own.get()), inverse

    def _vectors(self) -> Iterator[tuple[Index, list[int]]]:
        """A loop along a third, and then its tail. With each position, how many terms each third has there."""
        lengths = [self.third, self.third, self.depth - 2 * self.third]
        whole = lengths[-1] // self.lanes * self.lanes
        with loop(0, whole, self.lanes) as j:
            yield j, [self.lanes] * 3
        for tail in range(whole, self.third, self.lanes):
            yield tail, [min(max(length - tail, 0), self.lanes) for length in lengths]

    def multiply_pairs(self, sums: Sums, a: Ptr, b: Ptr, steps: Index, ahead: Sequence[Lookahead]) -> None:
        """Accumulates `steps` steps of the balanced rows from `a` on."""
        with loop(steps) as k:

            def a_at(i: int, part: int) -> Val:
                return lang.splat(a[k + (i * self.row_size + part * self.third)], self.lanes)

            b0, b1 = (self.load_row(b + (3 * k + part) * self.span) for part in (0, 1))
            for i, row in enumerate(sums):
                a0, a1 = a_at(i, 0), a_at(i, 1)
                for j, total in enumerate(row):
                    total.set(fma(a0 + b1[j], a1 + b0[j], total.get()))
            b2 = self.load_row(b + (3 * k + 2) * self.span)
            for i, row in enumerate(sums):
                a2 = a_at(i, 2)
                for j, total in enumerate(row):
                    total.set(fma(a2, b2[j], total.get()))
            for stream in ahead:
                stream.advance()

    def restore(self, totals: Sequence[Val], row: Ptr, table: Ptr) -> list[Val]:
        """The true sums plus bias, from the totals of a balanced row with the panel that `table` describes."""
        own, inverse = row[3 * self.third], row[3 * self.third + 1]
        columns = zip(
            totals, self.load_row(table + self.span), self.load_row(table + 2 * self.span), strict=True
        )
        return [fma((total + own) * inverse, scale, bias) for total, scale, bias in columns]


def is_flat(weights: Array) -> bool:
    """Whether weights[..., columns] are dense. If a few stand out, plain sums err far less than paired ones."""
    matrix = weights.reshape(-1, weights.shape[-1])
    sample, gains, scales = _balanced(matrix[:: -(-len(matrix) // _SAMPLED_ROWS)])
    live = sample.size * np.mean(scales != 0) * np.mean(gains != 0)
    is_tame = max(-matrix.min(), matrix.max()) < _LARGEST_WEIGHT  # and so finite
    return bool(is_tame and np.abs(sample).sum() > _LEAST_FLATNESS * np.sqrt(np.square(sample).sum() * live))


def _balanced(weights: Array) -> tuple[Array, Array, Array]:
    """b, gains and scales such that weights = gains * b * scales, and b's rows and columns have an rms near 1."""
    with np.errstate(all="ignore"):
        scales = _rms_power_of_two(weights, -2)
        gains = _rms_power_of_two(weights := weights * _reciprocal(scales), -1)
        weights *= _reciprocal(gains)
    return weights, gains, scales


def _rms_power_of_two(x: Array, axis: int) -> Array:
    """The power of two nearest the root mean square, or 0 for zeros and denormals."""
    rms = np.sqrt(np.mean(np.square(x, dtype=np.float64), axis, keepdims=True))
    powers: Array = np.where(rms < 2.0**-125, 0, np.exp2(np.round(np.log2(rms)))).astype(F32)
    return powers


def _reciprocal(x: Array) -> Array:
    return np.where(x == 0, 0, 1 / x)
