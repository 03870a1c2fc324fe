"""Chooses which neighbouring sites run depth first, by the traffic that saves and the rows it repeats."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.strips.chains import Chain, Links
from oarlock.backends.cpu.strips.layers import Reach, Stage
from oarlock.backends.fusion.sites import Site
from oarlock.ir import Constant, Size, sizes
from oarlock.program import Buffer, View

_TYPICAL_SIDE = 512  # pixels, for a size that is known only at run time
_MOST_STAGES = 8
_LONGEST_PERIOD = 64
_CYCLES_PER_BYTE = 1 / 6  # to write a tensor beyond L2 and read it back
_LAUNCH_CYCLES = 4000
_L2_SHARE = 0.5
_WARM_UPS = 4  # for each image, by workers that begin in the middle of it
_SHORTEST_SPAN = 16  # with fewer, too many register tiles are partly empty


def group_into_chains(sites: Sequence[Site], outputs: Sequence[View], isa: Isa) -> Iterator[Site | Chain]:
    """The sites in order, with the runs that gain most replaced by chains."""
    users: dict[Buffer, set[int]] = defaultdict(set)
    for position, site in enumerate(sites):
        for view in site.views.values():
            users[view.buffer].add(position)
    for view in outputs:
        users[view.buffer].add(len(sites))

    # best[i]: the most cycles that chains can save from site i on, and the chain that then begins at i.
    best: list[tuple[float, Chain | None]] = [(0, None)] * (len(sites) + 1)
    for first in reversed(range(len(sites))):
        best[first] = (best[first + 1][0], None)
        for chain in _chains_from(sites, first, users, isa):
            saved = _cycles_saved(chain, isa) + best[first + len(chain.stages)][0]
            if saved > best[first][0]:
                best[first] = (saved, chain)
    position = 0
    while position < len(sites):
        chosen = best[position][1]
        yield chosen or sites[position]
        position += len(chosen.stages) if chosen else 1


def _chains_from(
    sites: Sequence[Site], first: int, users: dict[Buffer, set[int]], isa: Isa
) -> Iterator[Chain]:
    """The chains that fit in L2, and whose intermediate results nothing else uses."""
    for head in Stage.options(sites[first]):
        stages, last_user = [head], first
        links: Links = {}
        for position in range(first + 1, min(first + _MOST_STAGES, len(sites))):
            sharers = users[stages[-1].place.buffer]
            last_user = max(last_user, *sharers)
            if not stages[-1].can_be_ring or min(sharers) < first or last_user >= first + _MOST_STAGES:
                break
            linked = ((stage, _links(stages, stage)) for stage in Stage.options(sites[position]))
            stage, added = next(((stage, added) for stage, added in linked if added), (None, None))
            if stage is None or added is None:
                break
            stages, links = [*stages, stage], {**links, **added}
            if last_user == position and _is_closed(stages, links):
                chain = Chain(tuple(stages), links)
                if not _fits(chain, isa):
                    break
                if any(stage.op for stage in stages):
                    yield chain


def _is_closed(stages: Sequence[Stage], links: Links) -> bool:
    """Whether every stage leads to the last one, which alone writes its buffer."""
    *inner, final = stages
    is_own = all(stage.place.buffer is not final.place.buffer for stage in inner)
    return is_own and len({writer for _, writer in links}) == len(inner)


def _links(stages: Sequence[Stage], reader: Stage) -> Links | None:
    """What `reader` takes from each stage before it; None unless it goes through them row by row."""
    links: dict[tuple[int, int], list[Reach]] = defaultdict(list)
    for writer, stage in enumerate(stages):
        if reader.images != stage.images:
            return None
        if reader.place.buffer is stage.place.buffer and not stage.shares_rows(reader.place):
            return None
        for x in reader.site.reads:
            if (view := reader.site.views[x]).buffer is stage.place.buffer:
                reaches = reader.reaches(x) if stage.shares_rows(view) else None
                if not reaches:
                    return None
                links[len(stages), writer] += reaches
    return dict(links)


def _typical(size: Size) -> int:
    return sizes.estimate(size, _TYPICAL_SIDE)


def _row_bytes(stage: Stage) -> int:
    return _typical(sizes.product(stage.place.shape[stage.row_axis + 1 :])) * stage.place.dtype.itemsize


def _fits(chain: Chain, isa: Isa) -> bool:
    """Whether the rings and the weights leave room in L2 for what streams through, and for a wider image."""
    if chain.period > _LONGEST_PERIOD:
        return False
    reads = (x.op for stage in chain.stages for x in stage.site.reads)
    weights = sum(op.array.nbytes for op in reads if isinstance(op, Constant))
    # A few rows of a matrix, however long, are better than all of them.
    rings = sum(_typical(ring.size_bytes) for ring in chain.rings.values()) if chain.height == 1 else 0
    # A tile spans the pixels of a picture's row, or the rows of a matrix.
    is_wide = all(_typical(stage.place.shape[-2]) >= _SHORTEST_SPAN for stage in chain.stages if stage.op)
    return is_wide and weights + rings <= isa.l2_bytes * _L2_SHARE


def _cycles_saved(chain: Chain, isa: Isa) -> float:
    """For one image."""
    saved = 0.0
    for stage, halo in zip(chain.stages[:-1], chain.halos):
        rows = _typical(stage.rows)
        all_rows = max(_typical(sizes.product(stage.images)) * rows, 1)
        row_flops = _typical(stage.op.flops) / all_rows if stage.op else 0
        row_cycles = row_flops / (4 * isa.lanes()) + _row_bytes(stage) / isa.vector_bytes * 4
        saved += rows * _row_bytes(stage) * _CYCLES_PER_BYTE + _LAUNCH_CYCLES - _WARM_UPS * halo * row_cycles
    return saved
