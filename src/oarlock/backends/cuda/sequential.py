"""Scans, scatters and sorts, in their plainest form: each thread walks a line alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from oarlock import lang, ops
from oarlock.backends.cuda.facts import Facts
from oarlock.backends.cuda.gpu import Gpu
from oarlock.backends.cuda.kernel import GridKernel, GridLaunch, ThreadScope
from oarlock.backends.cuda.nest_kernel import nest_launches
from oarlock.backends.fusion.accesses import loops_of
from oarlock.backends.fusion.sites import Site
from oarlock.backends.loopnest.formulas import Given
from oarlock.backends.loopnest.nests import volume
from oarlock.backends.loopnest.sequential import Updates, copy_nest, lines, load, store
from oarlock.ir import I64, Symbol, compute_dtype, sizes
from oarlock.lang import Val
from oarlock.lang.elementwise import FUNCTIONS

_THREADS = 128


@contextmanager
def _each_thread(k: GridKernel, loops: Sequence[Symbol]) -> Iterator[ThreadScope]:
    position = k.block * _THREADS + k.thread
    with lang.when(position < k.size(volume(loops))):
        yield ThreadScope(k, k.digits(position, loops))


@contextmanager
def _each_step(scope: ThreadScope, loops: Sequence[Symbol]) -> Iterator[ThreadScope]:
    with lang.loop(lang.as_val(scope.k.size(volume(loops)), lang.i32)) as step:
        yield scope.inner(scope.k.digits(step, loops))


def scan(site: Site, gpu: Gpu, facts: Facts) -> Iterator[GridLaunch]:
    op = site.result.op
    assert isinstance(op, ops.Scan)
    (x,), y = site.operands, site.views[site.result]
    index, along, free = lines(x.shape, op.axis)
    so_far = Given(compute_dtype(x.dtype))
    with GridKernel(gpu, facts, _THREADS) as k, _each_thread(k, free) as line:
        total = lang.register(ops.identity_of(op.combine, so_far.dtype), so_far.dtype)
        with _each_step(line, [along]) as scope:
            total.set(FUNCTIONS[op.combine](total.get(), scope.value(load(x, index))))
            scope.values[so_far] = total.get()
            scope.store(store(y, index, so_far))
    yield k.launch(sizes.ceil_div(volume(free), _THREADS), site.work("a thread for each line"))


def scatter(site: Site, gpu: Gpu, facts: Facts) -> Iterator[GridLaunch]:
    """A copy, then the updates. Two that may hit one element are made by one thread, in row-major order."""
    yield from nest_launches(
        copy_nest(site.operands[0], site.views[site.result]), site.work("copy"), gpu, facts
    )
    updates = Updates.of(site)
    with GridKernel(gpu, facts, _THREADS) as k, _each_thread(k, updates.free) as line:
        with _each_step(line, [i for i in updates.loops if i not in updates.free]) as scope:
            found = {s: scope.checked(scope.value(at), s.limit) for s, at in updates.positions.items()}
            with lang.when(k.inside(found, found)):
                scope.inner(found).store(updates.store)
    yield k.launch(sizes.ceil_div(volume(updates.free), _THREADS), site.work("a thread for each line"))


def argsort(site: Site, gpu: Gpu, facts: Facts) -> Iterator[GridLaunch]:
    """An element's place is the number of those that go before it, which is quadratic in the length."""
    op = site.result.op
    assert isinstance(op, ops.ArgSort)
    (x,), y = site.operands, site.views[site.result]
    index, along, _ = lines(x.shape, op.axis)
    position = Given(I64)

    def precedes(a: Val, b: Val) -> Val:
        a, b = (b, a) if op.descending else (a, b)
        return (a < b) | ((a == a) & (b != b))

    with GridKernel(gpu, facts, _THREADS) as k, _each_thread(k, loops_of(index)) as own:
        i, mine = own.bindings[along], lang.widened(own.value(load(x, index)))
        rank = lang.register(0, lang.i32)
        with _each_step(own, [along]) as other:
            theirs = lang.widened(other.value(load(x, index)))
            is_before = lang.where(
                lang.as_val(other.bindings[along] < i), ~precedes(mine, theirs), precedes(theirs, mine)
            )
            rank.set(rank.get() + is_before)
        placed = own.inner({along: rank.get()})
        placed.values[position] = lang.cast(i, I64)
        with lang.when(rank.get() < k.size(op.count)):
            placed.store(store(y, index, position))
    yield k.launch(sizes.ceil_div(sizes.product(x.shape), _THREADS), site.work("ranks by counting"))
