"""Winograd's inner product, which gives a third of a matrix product's work to adders that would be idle.

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

The last two terms depend on the row alone and on the column alone, so they are summed once. A step takes
one such pair and one plain product: three terms for two additions and two FMAs. On Zen 5, which has two
units of each kind, the tile runs at 1.4 times the FMA peak.

Adding a to b is only accurate if they are of one size (Brent, 1970). So the weights' rows and columns are
balanced when they are packed, and each row of activations just before it is used. All the factors are powers
of two. The error is then close to that of the plain sum, if the row has enough mass on terms that the column
does not ignore. A row's mass is the sum of its balanced magnitudes, each counted as at most 1.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock import lang, ops
from oarlock.backends.cpu.gemm.balancing import Balance, column_blocks, used_terms
from oarlock.backends.cpu.gemm.dots import Dot
from oarlock.backends.cpu.gemm.staging import Totals
from oarlock.backends.cpu.gemm.tile import Lookahead, Tile
from oarlock.backends.cpu.isa import Isa
from oarlock.ir import F32, Array, Constant, Size, Value
from oarlock.lang import Index, Ptr, Val, bitcast, fma, loop, register, u32
from oarlock.machine.core import Core
from oarlock.machine.costs import guess
from oarlock.machine.parallel import in_parallel

_MOST_ROWS = 8  # more are no faster, and waste more at the end of a row of pixels
#: Deeper products go in parts, so that a block of balanced rows stays in L2.
DEEPEST = 2304
_ONE_BITS, _EXPONENT_BITS = 0x3F800000, 0x7F800000
#: A row is scaled by at most 2^40, so that small terms beside a huge one survive for the plain products.
_MOST_SCALING_BITS = 40 << 23
_LEAST_MASS = 1 / 128  # of the terms, beyond those that a column ignores


@dataclass(frozen=True)
class PairedTile(Tile):
    """Terms go in triples of vectors. A step pairs a lane of the first two, and takes the third's plainly."""

    depth: int

    @classmethod
    def for_depth(cls, isa: Isa, depth: int) -> Iterator[PairedTile]:
        for vectors in range(2, 5):
            spare = isa.registers - 2 * vectors - 4  # two rows of b, two splats and two sums
            for rows in range(min(_MOST_ROWS, spare // vectors), 1, -1)[:3]:
                yield cls(rows, vectors, isa.lanes(F32), 1, Dot.of_floats(F32), depth)

    @property
    def steps(self) -> int:
        return -(-self.depth // 3)

    @property
    def _terms_size(self) -> int:
        return 3 * self.lanes * -(-self.steps // self.lanes)

    @property
    def row_size(self) -> int:
        """The elements of a balanced row: an odd number of vectors, so that rows spread over the cache."""
        return (self._terms_size // self.lanes + 1 | 1) * self.lanes

    @property
    def loop_bytes(self) -> int:
        return 3 * self.step_bytes

    def cycles_per_step(self, core: Core) -> float:
        """Measured: the units are not quite kept full, and less so with more of the panel to load."""
        products, loads = self.rows * self.vectors * 2 / 3, self.rows + self.vectors
        return max(products / core.fma_pipes, loads / core.load_pipes) * (1 + self.vectors / 25)

    def cycles(self, core: Core, rows: Size, depth: Size, columns: Size) -> float:
        """Each row also takes some, as measured, to be balanced and restored."""
        per_row = (5 * self.depth + guess(columns)) / self.lanes + 25
        return super().cycles(core, rows, depth, columns) + guess(rows) * per_row

    def __str__(self) -> str:
        return f"paired {super().__str__()}"

    def _tail(self) -> tuple[int, list[range]]:
        """How many triples are whole, and the terms left for each vector of the last."""
        whole, rest = divmod(self.depth, 3 * self.lanes)
        length, first = -(-rest // 3), self.depth - rest
        return whole, [range(first + i * length, min(first + (i + 1) * length, self.depth)) for i in range(3)]

    def _order(self) -> Array:
        """[steps, 3]: the terms of each step. `depth` stands for a zero."""
        whole, tail = self._tail()
        body = np.arange(whole * 3 * self.lanes).reshape(whole, 3, self.lanes).swapaxes(1, 2).reshape(-1, 3)
        last = np.array([[*terms, *[self.depth] * (len(tail[0]) - len(terms))] for terms in tail], int)
        return np.vstack([body, last.T])

    def pack_weights(self, b: Value, bias: Value | None) -> list[Value]:
        """The panels, a table for each, and the gain of each term.

        A table's rows are the starting sums of pairs, the scales, the bias, and the mass that a row needs.
        """
        assert isinstance(b.op, Constant)
        balance, columns = Balance(b.op.array), b.op.array.shape[-1]
        signs = np.ones((self.depth, 1), F32)
        signs[self._order()[::2, 0]] = -1  # alternate signs keep the sums of pairs small, even after a ReLU
        panels, starts, used = self._panels(b.op.array, balance.by_column, balance.by_row * signs)
        ignored = np.maximum.reduceat(balance.ignored_terms(used), range(0, columns, self.width), -1)
        least_mass = ignored.repeat(self.width, -1)[..., :columns] + _LEAST_MASS * self.depth
        addends = ops.expand_dims(bias, -2) if bias else ops.full(starts.shape, 0, F32)
        rows = [ops.constant(row, F32) for row in (starts, balance.scales, least_mass)]
        table = ops.concat([*rows[:2], addends, rows[2]], -2)
        return [ops.constant(panels), self.pack(table), ops.constant((balance.gains * signs)[..., 0])]

    def _panels(self, weights: Array, by_column: Array, by_row: Array) -> tuple[Array, Array, Array]:
        """Those of the balanced weights, with each column's starting sum and the terms that it uses."""
        (*batch, _, columns), order = weights.shape, self._order().ravel()
        terms = np.minimum(order, self.depth - 1)
        by_step = np.where((order < self.depth)[:, None], by_row[..., terms, :], 0)
        panels = np.empty((*batch, -(-columns // self.width), len(order), self.width), F32)
        starts, used = np.empty((2, *batch, 1, columns))

        def fill(some: slice) -> None:
            b = np.ascontiguousarray(weights[..., terms, some])
            with np.errstate(all="ignore"):
                b *= by_column[..., some]
                b *= by_step
            starts[..., some] = -np.sum(b[..., 0::3, :] * b[..., 1::3, :], -2, np.float64, keepdims=True)
            used[..., some] = used_terms(b)
            if missing := -b.shape[-1] % self.width:
                b = np.pad(b, [*[(0, 0)] * (b.ndim - 1), (0, missing)])
            parts = b.reshape(*batch, len(order), -1, self.width).swapaxes(-3, -2)
            panels[..., some.start // self.width :, :, :][..., : parts.shape[-3], :, :] = parts

        in_parallel(fill, column_blocks(weights, self.width))
        return panels.reshape(*panels.shape[:-2], -1), starts, used

    @lang.routine
    def balance(self, count: Val, sources: Ptr, gains: Ptr, rows: Ptr, masses: Ptr) -> None:
        """Row i = the one at sources[i] * gains, scaled to a size near 1, for at most `lanes` rows.

        After a row's terms comes what undoes that. Its size is the geometric mean of its largest and its
        average magnitude, which cannot overflow.
        """
        sums, peaks, products = (Totals(dtype, self.lanes) for dtype in (F32, u32, F32))
        scales, inverses = (lang.stack_array(F32, self.lanes) for _ in range(2))
        with loop(count) as i:
            sums[i], peaks[i] = self._magnitudes(lang.pointer_at(sources[i], F32), gains)
        # The bits of a float are nearly its logarithm.
        peak_bits, mean = peaks.combined(lang.maximum), sums.combined(operator.add) * (1 / self.depth)
        size = ((peak_bits >> 1) + (bitcast(abs(mean), u32) >> 1)) & _EXPONENT_BITS
        scaling = lang.clamp(size, _ONE_BITS - _MOST_SCALING_BITS, _ONE_BITS + _MOST_SCALING_BITS)
        scales.store(0, bitcast(2 * _ONE_BITS - scaling, F32))
        inverses.store(0, bitcast(lang.where(peak_bits == 0, 0, scaling), F32))  # zeros give exactly zero
        with loop(count) as i:
            source, row = lang.pointer_at(sources[i], F32), rows + i * self.row_size
            products[i], sums[i] = self._scale(source, gains, scales[i], row)
        balanced_mass = lang.where(size == scaling, sums.combined(operator.add), 0)
        masses.store(0, lang.where(peak_bits == 0, np.inf, balanced_mass))
        scales.store(0, products.combined(operator.add))
        with loop(count) as i:
            end = rows + (i * self.row_size + self._terms_size)
            end[0], end[1] = scales[i], inverses[i]

    def _magnitudes(self, source: Ptr, gains: Ptr) -> tuple[Val, Val]:
        """In each lane, the sum of a row's magnitudes, and the bits of the largest."""
        total, peak = register(0.0, F32, self.lanes), register(0, u32, self.lanes)

        def measure(at: Index, triple: list[Val]) -> None:
            a, b, c = map(abs, triple)
            total.set(total.get() + (a + b + c))
            peak.set(lang.maximum(peak.get(), _greatest(a, b, c)))

        self._for_triples(source, gains, measure)
        return total.get(), peak.get()

    def _scale(self, source: Ptr, gains: Ptr, scale: Val, row: Ptr) -> tuple[Val, Val]:
        """Writes a balanced row. Returns, in each lane, the sum of its pairs' products, and its mass."""
        own, mass = (register(0.0, F32, self.lanes) for _ in range(2))

        def write(at: Index, triple: list[Val]) -> None:
            scaled = [x * scale for x in triple]
            for part, x in enumerate(scaled):
                row.store(at + part * self.lanes, x)
            own.set(fma(scaled[0], scaled[1], own.get()))
            a, b, c = (bitcast(lang.minimum(bitcast(abs(x), u32), _ONE_BITS), F32) for x in scaled)
            mass.set(mass.get() + (a + b + c))

        self._for_triples(source, gains, write)
        return own.get(), mass.get()

    def _for_triples(self, source: Ptr, gains: Ptr, body: Callable[[Index, list[Val]], None]) -> None:
        """A loop over the whole triples of source * gains, then the last, each with its place in a row."""

        def gained(at: Index, count: int) -> Val:
            return source.load(at, self.lanes, count) * gains.load(at, self.lanes, count)

        whole, tail = self._tail()
        with loop(0, 3 * self.lanes * whole, 3 * self.lanes) as at:
            body(at, [gained(at + part * self.lanes, self.lanes) for part in range(3)])
        if tail[0]:
            body(3 * self.lanes * whole, [gained(terms.start, len(terms)) for terms in tail])

    def least_mass(self, table: Ptr) -> Val:
        return table[3 * self.span]

    def multiply_rows(self, height: int, rows: Ptr, b: Ptr, starts: Ptr, spilled: Ptr, *stream: Any) -> None:
        """Spills `starts` plus the paired products of `height` balanced `rows` with the panel at `b`.

        A `stream` is what a `Lookahead` lends.
        """
        sums, ahead = self.start(height, starts), Lookahead(*stream) if stream else None
        with _each_step(self, self.steps, rows, b) as (a, b):
            b0, b1 = self.load_row(b), self.load_row(b + self.span)
            for i, row in enumerate(sums):
                a0, a1 = a[i * self.row_size], a[i * self.row_size + self.lanes]
                for j, total in enumerate(row):
                    total.set(fma(a0 + b1[j], a1 + b0[j], total.get()))
            thirds = [a + (i * self.row_size + 2 * self.lanes) for i in range(height)]
            self.multiply(sums, thirds, 1, b + 2 * self.span, 1)
            if ahead:
                ahead.advance()
        self.spill(sums, spilled)

    def multiply_plainly(self, which: Val, rows: Ptr, b: Ptr, spilled: Ptr) -> None:
        """Likewise from zero and without pairs, for the rows whose bit is set in `which`."""
        plain = Tile(self.rows, self.vectors, self.lanes, 1, self.dot)
        _multiply_plainly(plain, lang.as_val(self.steps), lang.as_val(self.row_size), rows, b, which, spilled)

    def restore(self, totals: Sequence[Val], row: Ptr, table: Ptr, in_pairs: Val) -> list[Val]:
        """The true sums plus bias, from a balanced row's totals with the panel that `table` describes."""
        own, inverse = lang.where(in_pairs, row[self._terms_size], 0), row[self._terms_size + 1]
        scales, biases = self.load_row(table + self.span), self.load_row(table + 2 * self.span)
        return [fma(total - own, scale * inverse, bias) for total, scale, bias in zip(totals, scales, biases)]


@lang.routine
def _multiply_plainly(
    tile: Tile, steps: Val, row_size: Val, rows: Ptr, b: Ptr, which: Val, spilled: Ptr
) -> None:
    """It is seldom needed, so one routine serves all depths."""
    sums = tile.start(tile.rows)
    with _each_step(tile, steps, rows, b) as (a, b):
        for part in range(3):
            terms = [a + part * tile.lanes + i * row_size for i in range(tile.rows)]
            tile.multiply(sums, terms, 1, b + part * tile.span, 1)
    for i, row in enumerate(sums):
        with lang.when(which & (1 << i) != 0):
            tile.spill([row], spilled + i * tile.span)


@contextmanager
def _each_step(tile: Tile, steps: Index, rows: Ptr, b: Ptr) -> Iterator[tuple[Ptr, Ptr]]:
    """A loop that gives a step's first term in the first row, and in the panel.

    It tests at its end: a way round it would have LLVM copy every sum on every step.
    """
    step, panel = register(0), register(b)
    with lang.forever():
        yield (rows + (step.get() + 2 * (step.get() & -tile.lanes))).pinned(), panel.get()
        step.set(step.get() + 1)
        panel.set(panel.get() + 3 * tile.span)
        lang.break_if(step.get() == steps)


def _greatest(*magnitudes: Val) -> Val:
    """As bits, which order like the numbers and put NaN on top."""
    a, b, c = (bitcast(x, u32) for x in magnitudes)
    return lang.maximum(lang.maximum(a, b), c)
