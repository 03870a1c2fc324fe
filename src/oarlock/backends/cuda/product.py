"""The implicit-GEMM kernel: it gathers tiles of any contraction's factors, multiplies them, and finishes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from oarlock import lang
from oarlock.backends.cuda.contraction import Contraction, Factor, contraction, finish
from oarlock.backends.cuda.facts import Facts, power_of_two
from oarlock.backends.cuda.gpu import VECTOR_BYTES, Gpu
from oarlock.backends.cuda.kernel import (
    GridKernel,
    GridLaunch,
    ThreadScope,
    aligned_lanes,
    batches,
    store_together,
    vector_lanes,
)
from oarlock.backends.cuda.nest_kernel import nest_launches
from oarlock.backends.cuda.tile import Layout, ThreadSums, Tiling
from oarlock.backends.fusion.accesses import loop_index, loops_of, margins_of
from oarlock.backends.fusion.sites import Site
from oarlock.backends.loopnest.formulas import Fold, Given, Load, Memory, Store, walk
from oarlock.backends.loopnest.nests import Nest, volume
from oarlock.ir import Shape, Size, Symbol, compute_dtype, ravel, sizes
from oarlock.ir.sizes import slope
from oarlock.lang import Index, Ptr, Val
from oarlock.program import Buffer, Work

_MOST_SLOTS = 4
_RING_BYTES = 64 << 10  # every supported GPU gives a block 99 KB or more
_STEPS_OF_A_PART = 8  # a sum is split over blocks only if each part has this many steps


def product_launches(site: Site, gpu: Gpu, facts: Facts) -> Iterator[GridLaunch]:
    """One kernel; or, for a few long sums, one that makes partial sums and one that adds them up."""
    assert site.anchor is not None
    c, result = contraction(site), site.anchor.output
    batch, m, n, depth = (facts.about(volume(loops)) for loops in (c.batch, c.rows, c.columns, c.depth))
    tiling = Tiling.choose(batch, m, n, depth, result.dtype, gpu.processors)
    blocks = max(batch * -(-m // tiling.m) * -(-n // tiling.n), 1)
    parts = power_of_two(min(2 * gpu.processors / blocks, depth / tiling.k / _STEPS_OF_A_PART) / 2)
    work = site.work(str(tiling), _flops(c))

    margins = margins_of(c.index, result.shape)
    index = tuple(
        sizes.clamp(i, 0, size - 1) if margins_of([i], (size,)) else i
        for i, size in zip(c.index, result.shape, strict=True)
    )
    total, part = Given(compute_dtype(result.dtype)), Symbol("part", limit=parts)
    if part.limit == 1:
        yield _kernel(c, tiling, part, _Ending(total, finish(site, index, total), margins), work, gpu, facts)
        return
    partial = Buffer(total.dtype, parts * result.type.count)
    store = Store(total.dtype, (total,), (ravel((part, *index), (parts, *result.shape)),), buffer=partial)
    yield _kernel(c, tiling, part, _Ending(total, store, margins), work, gpu, facts)
    index = loop_index(result.shape)
    load = Load(total.dtype, sizes=(ravel((part, *index), (parts, *result.shape)),), buffer=partial)
    whole = Fold(total.dtype, (load,), over=(part,), combine="add", identity=0)
    nest = Nest(tuple(loops_of(index)), finish(site, index, whole)).simplified()
    yield from nest_launches(nest, replace(work, algorithm="sum of parts", flops=0), gpu, facts)


def _flops(c: Contraction) -> Size:
    """Where the depth varies with the batch, this counts the deepest."""
    depth = sizes.substitute(volume(c.depth), dict.fromkeys(c.batch, 0))
    return 2 * volume([*c.batch, *c.rows, *c.columns]) * depth


@dataclass(frozen=True)
class _Ending:
    """`store` takes a finished sum as `total`, wherever no margin is negative."""

    total: Given
    store: Store
    margins: Shape


class _Loader:
    """Copies tiles of a factor into shared memory, with neighbouring threads at neighbouring addresses."""

    def __init__(self, factor: Factor, free: list[Symbol], width: int, c: Contraction, k: int, facts: Facts):
        def stride(loops: list[Symbol]) -> float:
            step = slope(factor.address, loops[-1]) if loops else None
            return abs(facts.about(step)) if step else float("inf")

        self.factor, self.free, self.depth = factor, free, c.depth
        self.layout = Layout(width, k, stride(c.depth) <= stride(free), factor.buffer.dtype)
        self.lanes = 1
        for lane in (c.depth if self.layout.along_depth else free)[-1:]:
            if lane not in sizes.symbols_of(factor.margins):
                widest = min(VECTOR_BYTES // factor.buffer.dtype.itemsize, self.layout.line)
                self.lanes = min(
                    facts.divisor(lane.limit), aligned_lanes(facts, factor.address, lane), widest
                )

    def start(
        self, k: GridKernel, tile: Ptr, at: Mapping[Symbol, Index], x0: Index, k0: Index, end: Index
    ) -> None:
        """Begins to copy the tile at row or column `x0` and term `k0`, with zeros from term `end` on."""
        layout, buffer, lanes = self.layout, self.factor.buffer, self.lanes
        count, size_bytes = layout.width * layout.depth, lanes * buffer.dtype.itemsize
        with lang.when(k.thread * lanes < count if count < k.threads * lanes else True):
            loaded: list[tuple[Ptr, Val]] = []
            for first in range(0, count, k.threads * lanes):
                # Of powers of two, one divides the other: so the two parts never carry into each other.
                inner = k.thread * lanes % layout.line + first % layout.line
                outer = k.thread * lanes // layout.line + first // layout.line
                x, term = (outer, inner) if layout.along_depth else (inner, outer)
                where = k.digits(k0 + term, self.depth, k.digits(x0 + x, self.free, at))
                exists = (x0 + x < k.size(volume(self.free))) & (k0 + term < end)
                valid, offset = (
                    exists & k.inside(self.factor.margins, where),
                    k.index(self.factor.address, where),
                )
                if size_bytes >= 4:
                    k.isa.copy_async(
                        tile + layout.offset(x, term), k.pointer(buffer) + offset, size_bytes, valid
                    )
                else:
                    loaded.append((tile + layout.offset(x, term), k.load_if(valid, buffer, offset, lanes)))
            for place, value in loaded:
                place.store(0, value, aligned=True)


def _kernel(
    c: Contraction, tiling: Tiling, part: Symbol, ending: _Ending, work: Work, gpu: Gpu, facts: Facts
) -> GridLaunch:
    """Copies run `slots - 1` steps ahead of the multiplications, through a ring of tiles."""
    a, b = (
        _Loader(*side, c, tiling.k, facts) for side in ((c.a, c.rows, tiling.m), (c.b, c.columns, tiling.n))
    )
    down = Symbol("down", limit=sizes.ceil_div(volume(c.rows), tiling.m))
    across = Symbol("across", limit=sizes.ceil_div(volume(c.columns), tiling.n))
    grid, dtype = [part, down, *c.batch, across], c.a.buffer.dtype
    slot_size = a.layout.count + b.layout.count
    most_steps = -(-facts.about(volume(c.depth)) // tiling.k)
    slots = max(min(_MOST_SLOTS, _RING_BYTES // (slot_size * dtype.itemsize), most_steps + 1), 2)

    with GridKernel(gpu, facts, tiling.threads) as k:
        at = k.digits(k.block, grid)
        row, column = at[down] * tiling.m, at[across] * tiling.n
        share = sizes.ceil_div(volume(c.depth), tiling.k * part.limit)
        steps, end = lang.as_val(k.index(share, at), lang.i32), k.index(volume(c.depth), at)
        ring = k.shared(dtype, max(min(slots, most_steps), 1) * slot_size)
        sums = ThreadSums(k, tiling, a.layout, b.layout)
        with lang.loop(1 - slots, steps) as step:
            gpu.await_copies(slots - 2)
            gpu.barrier()
            ahead = step + (slots - 1)
            with lang.when(ahead < steps):
                tile = ring + lang.divide_index(ahead, slots)[1] * slot_size
                term = (at[part] * steps + ahead) * tiling.k
                a.start(k, tile, at, row, term, end)
                b.start(k, tile + a.layout.count, at, column, term, end)
            gpu.commit_copies()
            with lang.when(step >= 0):
                tile = ring + lang.divide_index(step, slots)[1] * slot_size
                sums.add_product(tile, tile + a.layout.count)
        _finish(k, c, tiling, sums, ending, at, row, column)
    return k.launch(volume(grid), work)


def _finish(
    k: GridKernel,
    c: Contraction,
    tiling: Tiling,
    sums: ThreadSums,
    ending: _Ending,
    at: Mapping[Symbol, Index],
    row: Index,
    column: Index,
) -> None:
    """The sums pass through shared memory, which adds up the slices and gives each thread whole vectors."""
    pitch, dtype = tiling.n + 4, ending.total.dtype
    results, is_aligned = k.shared(dtype, tiling.slices * tiling.m * pitch), dtype.itemsize <= 4
    k.isa.barrier()
    for i, j, vector in sums.results():
        results.store((sums.slice * tiling.m + i) * pitch + j, vector, aligned=is_aligned)
    k.isa.barrier()

    lane = c.columns[-1] if c.columns and c.columns[-1] not in sizes.symbols_of(ending.margins) else None
    dtypes = [part.buffer.dtype for part in walk(ending.store) if isinstance(part, Memory)]
    lanes = min(vector_lanes(k.facts, lane, dtypes), 4, max(tiling.m * tiling.n // k.threads, 1))
    m, n, rows_at_once = volume(c.rows), volume(c.columns), k.threads * lanes // tiling.n
    i, j = k.thread * lanes // tiling.n, k.thread * lanes % tiling.n
    across = k.digits(lang.minimum(column + j, k.size(n - lanes)), c.columns, at)
    base = ThreadScope(k, across).along(lane, across[lane] if lane else 0, lanes)
    trips, unrolled = batches(max(tiling.m // rows_at_once, 1))
    with lang.when((i < tiling.m) & (column + j < k.size(n))), lang.loop(lang.const(trips, lang.i32)) as trip:
        places = []
        for step in range(unrolled):
            own = i + (trip * unrolled + step) * rows_at_once
            down = k.digits(lang.minimum(row + own, k.size(m - 1)), c.rows)
            scope, start = base.inner(down), results + (own * pitch + j)
            parts = [
                start.load(s * tiling.m * pitch, lanes, aligned=is_aligned) for s in range(tiling.slices)
            ]
            scope.values[ending.total] = sum(parts[1:], parts[0])
            places.append((scope, k.inside(ending.margins, scope.bindings) & (row + own < k.size(m))))
        store_together(ending.store, places)
