"""Nests that read along one loop and write along another, through a tile in shared memory."""

from __future__ import annotations

from oarlock import lang
from oarlock.backends.cuda.facts import Facts, power_of_two
from oarlock.backends.cuda.gpu import Gpu
from oarlock.backends.cuda.kernel import GridKernel, GridLaunch, ThreadScope, store_together, vector_lanes
from oarlock.backends.loopnest.formulas import Load, is_guard, walk
from oarlock.backends.loopnest.nests import Nest, volume
from oarlock.ir import Symbol, sizes
from oarlock.ir.sizes import slope
from oarlock.lang import Index
from oarlock.program import Work

_THREADS = 256
_SIDE = 64
_SHORTEST_SIDE = 8  # below this, the caches make up for strided reads


def crossing_load(nest: Nest, facts: Facts) -> tuple[Load, Symbol] | None:
    """A load that strides along the innermost loop, and the loop along which it is contiguous."""
    if nest.folds or not nest.loops or facts.about(nest.loops[-1].limit) < _SHORTEST_SIDE:
        return None
    for load in walk(nest.store, is_guard):
        if isinstance(load, Load) and slope(load.address, nest.loops[-1]) not in (0, 1, None):
            for i in nest.loops[:-1]:
                if slope(load.address, i) == 1 and facts.about(i.limit) >= _SHORTEST_SIDE:
                    return load, i
    return None


def transpose(nest: Nest, load: Load, i: Symbol, work: Work, gpu: Gpu, facts: Facts) -> GridLaunch:
    """A block reads its tile with vectors along i, and writes it with vectors along j, the innermost loop."""
    j, dtypes = nest.loops[-1], [access.buffer.dtype for access in nest.accesses]
    side = {s: min(_SIDE, power_of_two(facts.about(s.limit))) for s in (i, j)}
    longer = max((i, j), key=side.__getitem__)
    side[longer] = max(side[longer], min(power_of_two(facts.about(longer.limit)), 2048 // min(side.values())))
    lanes = {s: vector_lanes(facts, s, dtypes) for s in (i, j)}
    tiles = {s: Symbol("tile", limit=sizes.ceil_div(s.limit, side[s])) for s in (i, j)}
    grid = [tiles.get(s, s) for s in nest.loops]
    threads = min(_THREADS, side[i] * side[j] // max(lanes.values()))
    pitch = side[i] + max(4 // load.dtype.itemsize, 1)  # a column of the tile then meets every bank

    with GridKernel(gpu, facts, threads) as k:
        origin, tile = k.digits(k.block, grid), k.shared(load.dtype, side[j] * pitch)

        def vectors(along: Symbol, across: Symbol) -> list[tuple[ThreadScope, lang.Val, lang.Ptr]]:
            """This thread's vectors: their scopes, whether they exist, and their places in the tile."""
            found = []
            for first in range(0, side[i] * side[j], threads * lanes[along]):
                position = k.thread * lanes[along] + first
                local = {along: position % side[along], across: position // side[along]}
                at: dict[Symbol, Index] = {s: origin[tiles[s]] * side[s] + local[s] for s in (i, j)}
                exists = k.inside([s.limit - 1 - s for s in (i, j)], at)
                clamped = ThreadScope(
                    k, origin | {across: lang.minimum(at[across], k.size(across.limit - 1))}
                )
                last = k.size(along.limit - lanes[along])
                scope = clamped.along(along, lang.minimum(at[along], last), lanes[along])
                found.append((scope, exists, tile + (local[j] * pitch + local[i])))
            return found

        for value, place in [(scope.value(load), place) for scope, _, place in vectors(i, j)]:
            place.store(0, value)
        gpu.barrier()
        outgoing = vectors(j, i)
        for scope, _, place in outgoing:
            scope.values[load] = lang.concat([place[lane * pitch] for lane in range(lanes[j])])
        store_together(nest.store, [(scope, exists) for scope, exists, _ in outgoing])
    return k.launch(volume(grid), work)
