"""A stable sort of each row, or of its least elements, on integer keys."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from oarlock import lang, ops
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.cpu.loops.vector_scope import VectorScope
from oarlock.backends.cpu.tasks import Tiling
from oarlock.backends.fusion.sites import Site
from oarlock.backends.loopnest.formulas import Given
from oarlock.backends.loopnest.nests import volume
from oarlock.backends.loopnest.sequential import lines, load, store
from oarlock.ir import I64, Symbol, is_float, sizes
from oarlock.lang import Index, Ptr, Val
from oarlock.program import Buffer, Launch

_KEY_CYCLES = 128  # to take a key through all the merges of a long row
_BLOCK = 16  # keys that are compared with the bar at once
_DIGIT_BITS = 8
_FEWEST_FOR_RADIX = 128  # keys; with fewer, a pass is mostly the work on its counts
_LEAST_KEY, _GREATEST_KEY = -(2**63), 2**63 - 1


def argsort(site: Site, isa: Isa) -> Iterator[Launch]:
    """Candidates gather until there are twice as many as are wanted. Then the better half stays.

    Its last key is the bar that later elements must beat, so a top-k looks at most elements only once.
    """
    op = site.result.op
    assert isinstance(op, ops.ArgSort)
    (x,), y = site.operands, site.views[site.result]
    index, along, free = lines(x.shape, op.axis)
    rank, position = Symbol("rank", limit=op.count), Given(I64)
    tiling = Tiling.of(free, _KEY_CYCLES * along.limit, 1, {})
    room = sizes.minimum(along.limit, 2 * op.count + _BLOCK)

    def key_in(scope: VectorScope) -> Val:
        key = _key(scope.value(load(x, index)))
        return ~key if op.descending else key

    with Kernel(isa) as k, tiling.each_box(k) as box:
        pairs, spare = (k.pointer(Buffer(I64, 2 * room + 2, private=True)) for _ in range(2))
        n, wanted = k.size(along.limit), k.size(op.count)
        with VectorScope(k, 1).looping(free, box) as row:
            held, worst_allowed = lang.register(0), lang.register(_GREATEST_KEY)
            with lang.loop(0, n, _BLOCK) as first:
                end = lang.minimum(first + _BLOCK, n)
                keys = key_in(row.along(along, first, _BLOCK, n - first))
                with lang.when(lang.any_lane(keys <= worst_allowed.get())), lang.loop(first, end) as i:
                    key = key_in(row.inner({along: i}))
                    pairs[2 * held.get()], pairs[2 * held.get() + 1] = key, i
                    held.set(held.get() + lang.cast(key <= worst_allowed.get(), I64))
                with lang.when((held.get() >= 2 * wanted) | (end >= n)):
                    in_order = _sort(pairs, spare, held.get(), k.size(room))
                    with lang.loop(wanted) as i:
                        pairs.store(2 * i, in_order.load(2 * i, 2))
                    held.set(wanted)
                    bar = pairs[2 * lang.maximum(wanted - 1, 0)]
                    worst_allowed.set(lang.maximum(bar, _LEAST_KEY + 1) - 1)
            with row.looping([rank]) as scope:
                scope.values[position] = pairs[2 * scope.bindings[rank] + 1]
                scope.store(store(y, ops.replaced(index, op.axis, rank), position))
    yield k.launch(tiling.count, site.work("sort"), _KEY_CYCLES * volume(free) * room)


def _key(x: Val) -> Val:
    """An int64 in the order of x, in which both zeros are equal and every NaN follows infinity."""
    if not is_float(x.dtype):
        return lang.cast(x, I64) ^ (_LEAST_KEY if x.dtype == np.uint64 else 0)
    signed = np.dtype(f"i{x.dtype.itemsize}")
    bits, infinity = lang.cast(lang.bitcast(x, signed), I64), int(np.array(np.inf, x.dtype).view(signed))
    magnitude = bits & int(np.iinfo(signed).max)
    return lang.where(magnitude > infinity, infinity + 1, lang.where(bits < 0, -magnitude, magnitude))


def _sort(pairs: Ptr, spare: Ptr, n: Val, most: Index) -> Ptr:
    """Sorts n (key, position) pairs, where n is at most `most`. Returns the buffer that they end in."""
    if isinstance(most, int) and most < _FEWEST_FOR_RADIX:
        return _merge_sort(pairs, spare, n)
    in_order = lang.register(pairs)
    with lang.when(n < _FEWEST_FOR_RADIX):
        in_order.set(_merge_sort(pairs, spare, n))
    with lang.otherwise():
        in_order.set(_radix_sort(pairs, spare, n))
    return in_order.get()


def _radix_sort(pairs: Ptr, spare: Ptr, n: Index) -> Ptr:
    """By the digits of each key's distance from the least, lowest first. Close keys take few passes."""
    least, greatest = lang.register(_GREATEST_KEY), lang.register(_LEAST_KEY)
    with lang.loop(n) as i:
        least.set(lang.minimum(least.get(), pairs[2 * i]))
        greatest.set(lang.maximum(greatest.get(), pairs[2 * i]))
    base, origin = 1 << _DIGIT_BITS, least.get()
    source, destination, shift = lang.register(pairs), lang.register(spare), lang.register(0, lang.u64)
    places = lang.stack_array(I64, base)

    def digits_left(key: Val) -> Val:
        return lang.cast(lang.cast(key - origin, lang.u64) >> shift.get(), I64)

    with lang.while_loop(lambda: digits_left(greatest.get()) != 0):
        old, new = source.get(), destination.get()
        with lang.loop(base) as digit:
            places[digit] = 0
        with lang.loop(n) as i:
            places[digits_left(old[2 * i]) % base] += 1
        before = lang.register(0)
        with lang.loop(base) as digit:
            count, places[digit] = places[digit], before.get()
            before.set(before.get() + count)
        with lang.loop(n) as i:
            place = places + digits_left(old[2 * i]) % base
            at = place[0]
            new.store(2 * at, old.load(2 * i, 2))
            place[0] = at + 1
        source.set(new)
        destination.set(old)
        shift.set(shift.get() + _DIGIT_BITS)
    return source.get()


def _merge_sort(pairs: Ptr, spare: Ptr, n: Index) -> Ptr:
    """By merging runs of 1, 2, 4 ..."""
    source, destination, run = lang.register(pairs), lang.register(spare), lang.register(1)
    with lang.while_loop(lambda: run.get() < n):
        old, new, length = source.get(), destination.get(), run.get()
        with lang.loop(0, n, 2 * length) as start:
            middle, end = lang.minimum(start + length, n), lang.minimum(start + 2 * length, n)
            left, right = lang.register(start), lang.register(middle)
            with lang.loop(start, end) as out:
                a, b = left.get(), right.get()
                is_less = old[2 * lang.minimum(b, end - 1)] < old[2 * lang.minimum(a, end - 1)]
                takes_right = (a >= middle) | ((b < end) & is_less)
                new.store(2 * out, old.load(2 * lang.where(takes_right, b, a), 2))
                left.set(lang.where(takes_right, a, a + 1))
                right.set(lang.where(takes_right, b + 1, b))
        source.set(new)
        destination.set(old)
        run.set(2 * length)
    return source.get()
