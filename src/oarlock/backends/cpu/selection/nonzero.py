"""The indices of the elements that are not zero: counted chunk by chunk, and then written."""

from __future__ import annotations

from collections.abc import Iterator

from oarlock import lang, ops
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.cpu.selection import compaction
from oarlock.backends.cpu.selection.compaction import first_element, work_of
from oarlock.backends.fusion.sites import Site
from oarlock.ir import I64, sizes
from oarlock.lang import Index, Ptr, Val, loop, register
from oarlock.program import Buffer, Step

_CHUNK = 8192  # elements
_INDEX_CYCLES = 4


def nonzero(site: Site, isa: Isa) -> Iterator[Step]:
    op, (x,), y = site.result.op, site.operands, site.views[site.result]
    assert isinstance(op, ops.NonZero)
    if 0 in x.shape:
        yield compaction.nothing_found(op.count)
        return
    x = yield from compaction.row_major(site, x, isa)
    n = sizes.product(x.shape)
    chunks, read_bytes = sizes.ceil_div(n, _CHUNK), n * x.dtype.itemsize
    counts = Buffer(I64, chunks)

    def elements(k: Kernel, chunk: Index) -> tuple[Ptr, Index, Index]:
        return first_element(k, x), chunk * _CHUNK, lang.minimum((chunk + 1) * _CHUNK, k.size(n))

    with Kernel(isa) as k, loop(k.begin, k.end) as chunk:
        count = register(0)
        with compaction.each_word(*elements(k, chunk), _is_set) as (_, bits):
            count.set(count.get() + lang.count_bits(bits))
        k.pointer(counts)[chunk] = count.get()
    yield k.launch(chunks, work_of(site, "count", read_bytes))

    starts = yield from compaction.add_up(site, isa, op.count, chunks, lambda k, i: k.pointer(counts)[i])
    if not x.shape:
        return

    with Kernel(isa) as k, loop(k.begin, k.end) as chunk:
        column, end = register(k.pointer(starts)[chunk]), k.pointer(starts)[chunk + 1]
        with lang.when(column.get() < end), compaction.each_match(*elements(k, chunk), _is_set) as position:
            rest: Index = position
            for axis in reversed(range(len(x.shape))):
                rest, i = lang.divide_index(rest, k.size(x.shape[axis])) if axis else (0, rest)
                first_element(k, y)[axis * k.size(op.count) + column.get()] = i
            column.set(column.get() + 1)
    yield k.launch(chunks, site.work("indices"), op.count * len(x.shape) * _INDEX_CYCLES)


def _is_set(x: Val) -> Val:
    return x != 0
