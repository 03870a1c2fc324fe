"""How a block multiplies two tiles in shared memory, each thread keeping its own few sums."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from oarlock import lang
from oarlock.backends.cuda.facts import power_of_two
from oarlock.backends.cuda.gpu import VECTOR_BYTES, WARP
from oarlock.backends.cuda.kernel import GridKernel
from oarlock.ir import DType, compute_dtype
from oarlock.lang import Index, Ptr, Val

_THREADS = 256
_SMALLEST_SIDE = 16
_STEP_BYTES = 32 << 10  # two steps' tiles, with their padding, must fit in shared memory
_THREAD_BYTES = 160  # that one thread copies in a step: the addresses of more would not fit in registers


@dataclass(frozen=True)
class Layout:
    """A tile of a factor, `width` rows or columns by `depth`, stored in the order of its memory."""

    width: int
    depth: int
    along_depth: bool
    dtype: DType

    @property
    def line(self) -> int:
        return self.depth if self.along_depth else self.width

    @property
    def pitch(self) -> int:
        """One vector of padding puts neighbouring lines in different banks."""
        return self.line + VECTOR_BYTES // self.dtype.itemsize

    @property
    def count(self) -> int:
        return self.width * self.depth // self.line * self.pitch

    def offset(self, x: Index, k: Index) -> Index:
        return x * self.pitch + k if self.along_depth else k * self.pitch + x


@dataclass(frozen=True)
class Tiling:
    """A block sums m x n results, k terms at a step. `slices` crews of threads each take a part of a step.

    A thread holds `own_m` x `own_n` of the results.
    """

    m: int
    n: int
    k: int
    own_m: int
    own_n: int
    slices: int

    @classmethod
    def choose(cls, batch: int, m: int, n: int, k: int, dtype: DType, processors: int) -> Tiling:
        """The largest tile that wastes little and still gives every processor a block or two."""
        largest = 128 if dtype.itemsize <= 4 and k >= 128 else 64
        sides = [side for side in (128, 64, 32, 16) if side <= largest]
        columns = next((side for side in sides if -n % side <= n / 4), min(power_of_two(n), _SMALLEST_SIDE))
        columns = max(columns, 4)
        rows = min(
            largest * (2 if columns <= 32 and largest == 64 else 1), power_of_two(max(m, _SMALLEST_SIDE))
        )
        while (
            batch * -(-m // rows) * -(-n // columns) < 1.5 * processors
            and max(rows, columns) > _SMALLEST_SIDE
        ):
            rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)

        area = rows * columns
        own_m, own_n = {16384: (8, 8), 8192: (8, 4)}.get(area, (4, 4))
        crew = area // (own_m * own_n)
        step = 16 if crew >= 64 else 8
        is_sparse = batch * m * n < 4 * processors * area
        slices = max(min(_THREADS // crew, power_of_two(k / step / 2)) if is_sparse else 1, WARP // crew, 1)
        step = min(step, max(power_of_two(k / slices), 4))
        most_bytes = min(_STEP_BYTES // slices, _THREAD_BYTES * crew)
        while step > 4 and (rows + columns) * step * dtype.itemsize > most_bytes:
            step //= 2
        return cls(rows, columns, step * slices, own_m, own_n, slices)

    @property
    def threads(self) -> int:
        return self.m // self.own_m * self.n // self.own_n * self.slices

    def place(self, thread: Val) -> tuple[Val, Val, Val]:
        """A thread's slice, and its place down and across the tile."""
        down, across = self.m // self.own_m, self.n // self.own_n
        return thread // (across * down), thread // across % down, thread % across

    def __str__(self) -> str:
        return f"tiles {self.m}x{self.n}x{self.k}" + f" in {self.slices} slices" * (self.slices > 1)


class ThreadSums:
    """Each thread reads vectors of four from both tiles, and keeps an outer product of them."""

    def __init__(self, k: GridKernel, tiling: Tiling, a: Layout, b: Layout) -> None:
        self._tiling, self._layouts = tiling, (a, b)
        self.slice, down, across = tiling.place(k.thread)
        self._rows = self._spread(down, tiling.m, tiling.own_m, 1 if a.along_depth else 4)
        self._columns = self._spread(across, tiling.n, tiling.own_n, 4)
        zero = lang.const(0, compute_dtype(a.dtype))
        self._sums = [[lang.register(zero) for _ in self._columns] for _ in self._rows]

    @staticmethod
    def _spread(thread: Val, side: int, own: int, run: int) -> list[Val]:
        """Threads take runs in turn, so that neighbours read neighbouring banks."""
        return [thread * run + (x // run * (side // own * run) + x % run) for x in range(own)]

    @staticmethod
    def _read(tile: Ptr, layout: Layout, places: list[Val], k: Index) -> list[list[Val]]:
        """Four terms from `k` on, for each place."""

        def four(x: Val, k: Index) -> list[Val]:
            vector = lang.widened(tile.load(layout.offset(x, k), 4, aligned=layout.dtype.itemsize <= 4))
            return [lang.extract(vector, lane) for lane in range(4)]

        if layout.along_depth:
            return [four(x, k) for x in places]
        return [list(terms) for x in places[::4] for terms in zip(*(four(x, k + step) for step in range(4)))]

    def add_product(self, a_tile: Ptr, b_tile: Ptr) -> None:
        share = self._tiling.k // self._tiling.slices
        for step in range(0, share, 4):
            a = self._read(a_tile, self._layouts[0], self._rows, self.slice * share + step)
            b = self._read(b_tile, self._layouts[1], self._columns, self.slice * share + step)
            for term, (i, row) in itertools.product(range(4), enumerate(self._sums)):
                for j, total in enumerate(row):
                    total.set(lang.fma(a[i][term], b[j][term], total.get()))

    def results(self) -> Iterator[tuple[Val, Val, Val]]:
        """A row, a first column and the sums from there on."""
        for i, sums in zip(self._rows, self._sums, strict=True):
            for j in range(0, len(sums), 4):
                yield i, self._columns[j], lang.concat([total.get() for total in sums[j : j + 4]])
