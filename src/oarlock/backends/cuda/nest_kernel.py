"""Loop nests on a grid: a thread for each element, or a team of threads for each long reduction."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from oarlock import lang
from oarlock.backends.cuda.facts import Facts, power_of_two
from oarlock.backends.cuda.gpu import Gpu
from oarlock.backends.cuda.kernel import GridKernel, GridLaunch, ThreadScope, store_together, vector_lanes
from oarlock.backends.cuda.transposition import crossing_load, transpose
from oarlock.backends.loopnest.formulas import Apply, Fold, Load, is_guard, walk
from oarlock.backends.loopnest.nests import Nest, volume
from oarlock.ir import Symbol, sizes
from oarlock.ir.sizes import slope
from oarlock.lang import Index, Val
from oarlock.lang.elementwise import FUNCTIONS
from oarlock.program import Work

_THREADS = 256
_MOST_THREADS = 512  # in a block; 1024 would leave each too few registers
_BUSY_THREADS = 1024  # a processor needs about this many to hide the latency of memory
_SHORT_FOLD = 16  # terms that one thread may as well add up alone
_LONG_SHARE = 32  # a thread's terms, beyond which an idle GPU is worth a second kernel
_NEIGHBOURS = 8  # teams that sit side by side, so that together they read whole cache lines


def nest_launches(nest: Nest, work: Work, gpu: Gpu, facts: Facts) -> Iterator[GridLaunch]:
    shared_out = [fold for fold in _outer_folds(nest) if facts.about(volume(fold.over)) > _SHORT_FOLD]
    if shared_out or nest.row:
        yield from _reduction(nest, work, gpu, facts)
    elif crossing := crossing_load(nest, facts):
        yield transpose(nest, *crossing, replace(work, algorithm="shared-memory transpose"), gpu, facts)
    else:
        yield _elementwise(nest, work, gpu, facts)


def _lanes(nest: Nest, lane: Symbol | None, facts: Facts) -> int:
    computed = [part.dtype for part in nest.parts if isinstance(part, Apply)]
    return vector_lanes(facts, lane, [*computed, *(access.buffer.dtype for access in nest.accesses)])


def _elementwise(nest: Nest, work: Work, gpu: Gpu, facts: Facts) -> GridLaunch:
    """Neighbouring threads take neighbouring vectors, and several each if there are plenty."""
    lane, count = nest.loops[-1] if nest.loops else None, volume(nest.loops)
    lanes = _lanes(nest, lane, facts)
    is_plenty = facts.about(count) >= 8 * lanes * _BUSY_THREADS * gpu.processors
    unrolled = 4 if is_plenty and len(nest.parts) < 32 and not nest.folds else 1
    with GridKernel(gpu, facts, _THREADS) as k:
        places = []
        for step in range(unrolled):
            position = ((k.block * unrolled + step) * _THREADS + k.thread) * lanes
            at = k.digits(lang.minimum(position, k.size(count - lanes)), nest.loops)
            scope = ThreadScope(k, at).along(lane, at[lane] if lane else 0, lanes)
            places.append((scope, position < k.size(count)))
        store_together(nest.store, places)
    work = replace(work, algorithm=work.algorithm + f", {unrolled} vectors a thread" * (unrolled > 1))
    return k.launch(sizes.ceil_div(count, _THREADS * unrolled * lanes), work)


def _outer_folds(nest: Nest) -> list[Fold]:
    """The folds that are done once for each step of the outer loops, those that others need first."""
    inner = {symbol for part in nest.parts for symbol in part.over}
    unguarded = (part for part in walk(nest.store, is_guard) if isinstance(part, Fold))
    folds = [fold for fold in unguarded if inner.isdisjoint(fold.symbols)]
    return sorted(folds, key=lambda fold: len(list(walk(fold))))


@dataclass(frozen=True)
class _Teams:
    """A block as `count` teams of `size` threads. A team shares the terms of its folds, and its row."""

    size: int
    count: int
    #: Whether consecutive terms are neighbours in memory. If not, consecutive results are.
    along_terms: bool

    def place(self, thread: Val) -> tuple[Val, Val]:
        """The thread's team, and its rank in that team."""
        if self.along_terms:
            return thread // self.size, thread % self.size
        return thread % self.count, thread // self.count

    def combine(self, k: GridKernel, fold: Fold, own: Val) -> Val:
        """The total of the whole team, for every member: a tree in shared memory."""
        if self.size == 1:
            return own
        rank, spacing = self.place(k.thread)[1], own.lanes * (1 if self.along_terms else self.count)
        slot = k.shared(own.dtype, k.threads * own.lanes) + k.thread * own.lanes
        slot.store(0, own)
        for level in reversed(range(self.size.bit_length() - 1)):
            k.isa.barrier()
            with lang.when(rank < 1 << level):
                slot.store(
                    0, FUNCTIONS[fold.combine](*(slot.load(at, own.lanes) for at in (0, spacing << level)))
                )
        k.isa.barrier()
        total = slot.load(-rank * spacing, own.lanes)
        k.isa.barrier()
        return total


def _reduction(
    nest: Nest, work: Work, gpu: Gpu, facts: Facts, may_split: bool = True
) -> Iterator[GridLaunch]:
    folds, outer = _outer_folds(nest), tuple(i for i in nest.loops if i not in nest.row)
    over = max([nest.row, *(fold.over for fold in folds)], key=lambda loops: facts.about(volume(loops)))
    reads = [part.address for fold in folds for part in walk(fold) if isinstance(part, Load)]
    along_terms = not outer or any(slope(address, over[-1]) == 1 for address in reads)
    lanes = _lanes(nest, (over if along_terms else outer)[-1], facts)
    terms = facts.about(volume(over)) / (lanes if along_terms else 1)  # both count vectors
    results = max(facts.about(volume(outer)), 1) / (1 if along_terms else lanes)

    busy = _BUSY_THREADS * gpu.processors
    wanted = max(busy / results, min(terms / 4, 32 * along_terms), terms / 1024)
    neighbours = 1 if along_terms else min(_NEIGHBOURS, power_of_two(results))
    size = min(power_of_two(min(wanted, terms)), _MOST_THREADS // neighbours)
    if (
        may_split
        and len(folds) == 1
        and not nest.row
        and terms / size > _LONG_SHARE
        and results * size < busy
    ):
        chunks = power_of_two(min(busy / (results * size), terms / size / 4))
        symbol = max(over, key=lambda symbol: facts.about(symbol.limit))
        step = sizes.maximum(sizes.ceil_div(symbol.limit, chunks * 16), 1) * 16
        for part in nest.in_two_parts(folds[0], symbol, step):
            yield from _reduction(part, work, gpu, facts, may_split=False)
        return
    teams = _Teams(size, max(_THREADS // size, neighbours), along_terms)
    yield _team_kernel(nest, outer, teams, replace(work, algorithm=f"teams of {size}"), gpu, facts)


def _team_kernel(
    nest: Nest, outer: tuple[Symbol, ...], teams: _Teams, work: Work, gpu: Gpu, facts: Facts
) -> GridLaunch:
    """Teams past the end repeat the last result, because every thread must reach the barriers."""
    count, lanes = volume(outer), 1 if teams.along_terms else _lanes(nest, outer[-1], facts)
    with GridKernel(gpu, facts, teams.size * teams.count) as k:
        team, rank = teams.place(k.thread)
        position = (k.block * teams.count + team) * lanes
        scope = ThreadScope(k, k.digits(lang.minimum(position, k.size(count - lanes)), outer))
        if not teams.along_terms:
            scope = scope.along(outer[-1], scope.bindings[outer[-1]], lanes)

        def width(loops: tuple[Symbol, ...]) -> int:
            return _lanes(nest, loops[-1], facts) if teams.along_terms and loops else 1

        @contextmanager
        def share_of(loops: tuple[Symbol, ...]) -> Iterator[ThreadScope]:
            """The scope inside a loop over this member's steps of `loops`."""
            stop: Index = k.index(volume(loops), scope.bindings)
            with lang.loop(rank * width(loops), stop, teams.size * width(loops)) as step:
                at = k.digits(step, loops, scope.bindings)
                inner = scope.inner({symbol: at[symbol] for symbol in loops})
                yield inner.along(loops[-1], at[loops[-1]], width(loops)) if width(loops) > 1 else inner

        for fold in _outer_folds(nest):
            scope.hoist(fold.body, fold.over)
            combine, own_lanes = FUNCTIONS[fold.combine], lanes if scope.varies(fold.symbols) else 1
            total = lang.register(fold.identity, fold.dtype, own_lanes * width(fold.over))
            with share_of(fold.over) as inner:
                total.set(combine(total.get(), inner.value(fold.body)))
            own = lang.reduce(total.get(), combine) if teams.along_terms else total.get()
            scope.values[fold] = teams.combine(k, fold, own)
        with lang.when(position < k.size(count)):
            scope.hoist(nest.store, nest.row)
            with share_of(nest.row) as inner:
                inner.store(nest.store)
    return k.launch(sizes.ceil_div(count, teams.count * lanes), work)
