"""Chooses which neighbouring sites run depth first, by the traffic that saves and the rows it repeats."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from oarlock.backends.cpu.dense.stages import Reach, Stage
from oarlock.backends.cpu.dense.strips import Chain
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.program import Buffer, View
from oarlock.backends.sites import Site
from oarlock.ir import Constant, Size, sizes

_TYPICAL_SIDE = int(os.environ.get("OARLOCK_SIDE", 512))  # pixels, for a size that is known only at run time
_MOST_STAGES = int(os.environ.get("OARLOCK_STAGES", 8))
_CYCLES_PER_BYTE = 1 / 6  # to write a tensor beyond L2 and read it back
_LAUNCH_CYCLES = 4000
_WARM_UPS = int(
    os.environ.get("OARLOCK_WARM", 4)
)  # for each image, by workers that begin in the middle of it
_SHORTEST_ROW = 16  # pixels: in shorter rows, too many register tiles are partly empty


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
        for chain in _chains_from(sites, first, users):
            if not _fits(chain, isa):
                break
            saved = _cycles_saved(chain, isa) + best[first + len(chain.stages)][0]
            if saved > best[first][0]:
                best[first] = (saved, chain)
    position = 0
    while position < len(sites):
        chosen = best[position][1]
        yield chosen or sites[position]
        position += len(chosen.stages) if chosen else 1


def _chains_from(sites: Sequence[Site], first: int, users: dict[Buffer, set[int]]) -> Iterator[Chain]:
    """Ever longer chains whose intermediate results nothing else uses."""
    stages = Stage.options(sites[first])[:1]
    links: dict[tuple[int, int], Sequence[Reach]] = {}
    last_user = first
    for position in range(first + 1, min(first + _MOST_STAGES, len(sites))):
        if not stages or stages[-1].row_axis != 1 or min(users[stages[-1].place.buffer]) < position - 1:
            return
        last_user = max(last_user, *users[stages[-1].place.buffer])
        linked = ((stage, _links(stages, stage)) for stage in Stage.options(sites[position]))
        stage, added = next(((stage, added) for stage, added in linked if added), (None, None))
        if stage is None or added is None:
            return
        stages, links = [*stages, stage], links | added
        if last_user == position and any(stage.convolution for stage in stages):
            yield Chain(tuple(stages), links)


def _links(stages: Sequence[Stage], reader: Stage) -> dict[tuple[int, int], Sequence[Reach]] | None:
    """What `reader` takes from each stage before it; None unless it follows on from the last, row by row."""
    links: dict[tuple[int, int], list[Reach]] = defaultdict(list)
    for writer, stage in enumerate(stages):
        if reader.place.buffer is stage.place.buffer:
            return None
        for x in reader.site.reads:
            if reader.site.views[x].buffer is stage.place.buffer:
                reaches = reader.reaches(x) if reader.site.views[x] == stage.place else None
                if not reaches:
                    return None
                links[len(stages), writer] += reaches
    follows = (len(stages), len(stages) - 1) in links and reader.place.shape[0] == stages[0].place.shape[0]
    return dict(links) if follows else None


def _typical(size: Size) -> int:
    return int(sizes.substitute(size, dict.fromkeys(sizes.symbols_of([size]), _TYPICAL_SIDE)))  # type: ignore[arg-type]


def _row_bytes(stage: Stage) -> int:
    return _typical(sizes.product(stage.place.shape[2:])) * stage.place.dtype.itemsize


def _fits(chain: Chain, isa: Isa) -> bool:
    """Whether the rings and the weights leave room in L2 for what streams through, and for a wider image."""
    weights = sum(
        x.op.array.nbytes for stage in chain.stages for x in stage.site.reads if isinstance(x.op, Constant)
    )
    rings = sum(rows * _row_bytes(stage) for stage, rows in zip(chain.stages, chain.ring_rows))
    is_wide = all(
        _typical(stage.place.shape[2]) >= _SHORTEST_ROW for stage in chain.stages if stage.convolution
    )
    return is_wide and weights + rings <= isa.l2_bytes // 2


def _cycles_saved(chain: Chain, isa: Isa) -> float:
    """For one image."""
    saved = 0.0
    for stage, halo in zip(chain.stages[:-1], chain.halos):
        rows, op = _typical(stage.rows), stage.convolution
        flops = _typical(op.flops // (stage.place.shape[0] * stage.rows)) if op else 0
        row_cycles = flops / (4 * isa.lanes()) + _row_bytes(stage) / isa.vector_bytes * 4
        saved += rows * _row_bytes(stage) * _CYCLES_PER_BYTE + _LAUNCH_CYCLES - _WARM_UPS * halo * row_cycles
    return saved
