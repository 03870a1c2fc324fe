"""The kernels of an attention site. If the number of queries is open, it gives tasks to just one kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from oarlock.backends.cpu.attention.few_queries import FewQueries
from oarlock.backends.cpu.attention.many_queries import ManyQueries
from oarlock.backends.cpu.attention.op import Attention, Heads
from oarlock.backends.cpu.dense import flushing
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.fusion.sites import Site
from oarlock.ir import F32, Size, sizes
from oarlock.program import Launch, Work

#: A chunk counts a floor from its own largest score. That changes a weight by under 2e-28 with this one.
_NEGLIGIBLE_FLOOR = -64


def is_decoding(site: Site) -> bool:
    """Whether an open number of queries attends to other keys than its own. That number is then often 1."""
    if not (site.anchor and isinstance(site.anchor.op, Attention)):
        return False
    queries, keys = (x.shape[-2] for x in site.operands[:2])
    return not isinstance(queries, int) and queries != keys


def launches(site: Site, isa: Isa) -> Iterator[Launch]:
    def launch(emit: Callable[[Kernel], Size], work: Work, share: Size) -> Launch:
        with Kernel(isa) as k, flushing([site]):
            tasks = emit(k)
        work = replace(work, flops=work.flops * share, traffic_bytes=work.traffic_bytes * share)
        return k.launch(tasks * share, work)

    heads = Heads(site)
    may_be_chunked = heads.op.floor is None or heads.op.floor <= _NEGLIGIBLE_FLOOR
    may_be_few = may_be_chunked and (isinstance(heads.queries, int) or is_decoding(site))
    are_many = sizes.one_if_positive(heads.queries - isa.lanes(F32) // 2) if may_be_few else 1
    if are_many != 0:
        work = site.work("blocks of queries", heads.op.flops)
        yield launch(lambda k: ManyQueries(k, heads).emit(), work, are_many)
    if are_many != 1:
        few = FewQueries(isa, heads, 1 - are_many)
        yield launch(few.emit_chunks, site.work("chunks of keys", heads.op.flops), 1 - are_many)
        work = replace(site.work("joining chunks"), operands=(), traffic_bytes=few.partials.size_bytes)
        yield launch(few.emit_join, work, 1 - are_many)
