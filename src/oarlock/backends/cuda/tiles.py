"""How a block multiplies two tiles in shared memory: on the tensor cores, or by each thread's own FMAs."""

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

    A worker, which is a warp on the tensor cores and else a thread, holds `own_m` x `own_n` of the results.
    """

    m: int
    n: int
    k: int
    own_m: int
    own_n: int
    slices: int
    on_tensor_cores: bool

    @classmethod
    def choose(cls, batch: int, m: int, n: int, k: int, dtype: DType, processors: int) -> Tiling:
        """The largest tile that wastes little and still gives every processor a block or two."""
        on_tensor_cores = dtype in (lang.f16, lang.bf16)
        largest = 128 if dtype.itemsize <= 4 and k >= 128 else 64
        sides = [side for side in (128, 64, 32, 16) if side <= largest]
        columns = next((side for side in sides if -n % side <= n / 4), min(power_of_two(n), _SMALLEST_SIDE))
        columns = max(columns, _SMALLEST_SIDE if on_tensor_cores else 4)
        rows = min(
            largest * (2 if columns <= 32 and largest == 64 else 1), power_of_two(max(m, _SMALLEST_SIDE))
        )
        while (
            batch * -(-m // rows) * -(-n // columns) < 1.5 * processors
            and max(rows, columns) > _SMALLEST_SIDE
        ):
            rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)

        area = rows * columns
        if on_tensor_cores:
            own_m, own_n = {16384: (64, 32), 8192: (32, 32), 4096: (32, 32), 2048: (32, 16)}.get(
                area, (16, 16)
            )
            own_m, own_n = min(own_m, rows), min(own_n, columns)
        else:
            own_m, own_n = {16384: (8, 8), 8192: (8, 4)}.get(area, (4, 4))
        crew = area // (own_m * own_n) * (WARP if on_tensor_cores else 1)
        step = 32 if on_tensor_cores else 16 if crew >= 64 else 8
        is_sparse = batch * m * n < 4 * processors * area
        slices = max(min(_THREADS // crew, power_of_two(k / step / 2)) if is_sparse else 1, WARP // crew, 1)
        step = min(step, max(power_of_two(k / slices), 16 if on_tensor_cores else 4))
        while step > 4 and (rows + columns) * step * slices * dtype.itemsize > _STEP_BYTES:
            step //= 2
        return cls(rows, columns, step * slices, own_m, own_n, slices, on_tensor_cores)

    @property
    def threads(self) -> int:
        return (
            self.m // self.own_m * self.n // self.own_n * self.slices * (WARP if self.on_tensor_cores else 1)
        )

    def place(self, thread: Val) -> tuple[Val, Val, Val]:
        """The slice of a thread's worker, and its place down and across the tile."""
        worker, across = thread // (WARP if self.on_tensor_cores else 1), self.n // self.own_n
        down = self.m // self.own_m
        return worker // (across * down), worker // across % down, worker % across

    def __str__(self) -> str:
        unit = "tensor-core" if self.on_tensor_cores else "FMA"
        return f"{unit} tiles {self.m}x{self.n}x{self.k}" + f" in {self.slices} slices" * (self.slices > 1)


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
    def _spread(worker: Val, side: int, own: int, run: int) -> list[Val]:
        """Workers take runs in turn, so that neighbours read neighbouring banks."""
        return [worker * run + (x // run * (side // own * run) + x % run) for x in range(own)]

    @staticmethod
    def _read(tile: Ptr, layout: Layout, places: list[Val], k: Index) -> list[list[Val]]:
        """Four terms from `k` on, for each place."""

        def four(x: Val, k: Index) -> list[Val]:
            vector = tile.load(layout.offset(x, k), 4, aligned=layout.dtype.itemsize <= 4)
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


class WarpSums:
    """Each warp reads 16x16 squares from both tiles, and multiplies them on the tensor cores."""

    def __init__(self, k: GridKernel, tiling: Tiling, a: Layout, b: Layout) -> None:
        self._gpu, self._tiling, self._layouts, self._lane = k.isa, tiling, (a, b), k.thread % WARP
        self.slice, down, across = tiling.place(k.thread)
        self._rows = [down * tiling.own_m + i for i in range(0, tiling.own_m, 16)]
        self._columns = [across * tiling.own_n + j for j in range(0, tiling.own_n, 8)]
        self._sums = [
            [[lang.register(0, lang.f32) for _ in range(4)] for _ in self._columns] for _ in self._rows
        ]

    def _square(self, tile: Ptr, layout: Layout, x: Val, k: Index) -> list[Val]:
        """The 8x8 quarters at (x, k), (x + 8, k), (x, k + 8) and (x + 8, k + 8)."""
        line, x, k = self._lane % 8, x + (self._lane & 8), k + self._lane // 16 * 8
        start = layout.offset(x + line, k) if layout.along_depth else layout.offset(x, k + line)
        return self._gpu.load_matrices(tile + start, transposed=not layout.along_depth)

    def add_product(self, a_tile: Ptr, b_tile: Ptr) -> None:
        share = self._tiling.k // self._tiling.slices
        for step in range(0, share, 16):
            k = self.slice * share + step
            squares = [self._square(b_tile, self._layouts[1], j, k) for j in self._columns[::2]]
            halves = [square[half::2] for square in squares for half in (0, 1)]
            for i, row in zip(self._rows, self._sums, strict=True):
                a = self._square(a_tile, self._layouts[0], i, k)
                for b, sums in zip(halves, row, strict=True):
                    for total, value in zip(sums, self._gpu.mma(a_tile.dtype, a, b, [t.get() for t in sums])):
                        total.set(value)

    def results(self) -> Iterator[tuple[Val, Val, Val]]:
        """A row, a first column and the sums from there on."""
        for i, row in zip(self._rows, self._sums, strict=True):
            for (j, sums), half in itertools.product(zip(self._columns, row, strict=True), (0, 1)):
                pair = lang.concat([total.get() for total in sums[2 * half : 2 * half + 2]])
                yield i + self._lane // 4 + 8 * half, j + self._lane % 4 * 2, pair
