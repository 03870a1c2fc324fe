"""Loops that take a vector of elements at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from oarlock import lang
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.cpu.loops.lane_choice import fold_lane
from oarlock.backends.cpu.tasks import Box
from oarlock.backends.loopnest.formulas import Fold, Formula, Memory, Store
from oarlock.backends.loopnest.scope import Scope, accumulate
from oarlock.ir import Size, Symbol, sizes
from oarlock.lang import Index, Val
from oarlock.lang.elementwise import FUNCTIONS

#: A running total is this many registers wide, so that an addition need not wait for the one before it.
ACCUMULATORS = 4


class Stretch(NamedTuple):
    """Part of a loop's range, in steps of `lanes`. If it is `ragged`, its one vector may not be full."""

    begin: Index
    end: Index
    lanes: int
    ragged: bool = False


def known_divisor(size: Size) -> int:
    return math.gcd(*sizes.terms_of(size).values())


class VectorScope(Scope):
    """A scope on a processor whose registers hold `width` of the formula's widest elements."""

    def __init__(self, k: Kernel, width: int, streams: bool = False) -> None:
        super().__init__(k, {})
        #: Whether whole vectors are stored past the caches.
        self.streams = streams
        self.width = width
        self.has_masks = k.isa.has_masks

    def stretches(self, begin: Index, end: Index, registers: int = 1, divisor: int = 1) -> list[Stretch]:
        """Covers a range, whose length is a multiple of `divisor`, with ever narrower vectors."""
        found: list[Stretch] = []
        length = end - begin
        if isinstance(length, int):
            registers = min(registers, 1 << max(length // self.width, 1).bit_length() - 1)
        for lanes in dict.fromkeys((registers * self.width, self.width)):
            if divisor % lanes == 0:
                return [*found, Stretch(begin, end, lanes)]
            stop = end - (length & lanes - 1)
            if not isinstance(length, int) or stop != begin:
                found.append(Stretch(begin, stop, lanes))
            begin, length = stop, length & lanes - 1
        if isinstance(length, int):
            lanes = 1 << (length - 1).bit_length()
            return found + [Stretch(begin, end, lanes, length != lanes)] * (length > 0)
        return [*found, Stretch(begin, end, self.width, True) if self.has_masks else Stretch(begin, end, 1)]

    def _vector_at(self, lane: Symbol, stretch: Stretch, first: Index) -> VectorScope:
        return self.along(lane, first, stretch.lanes, stretch.end - first if stretch.ragged else None)

    @contextmanager
    def looping(self, loops: Sequence[Symbol], box: Box | None = None) -> Iterator[VectorScope]:
        """The scope inside nested loops that each take one value at a time."""
        with ExitStack() as nest:
            scope = self
            for i in loops:
                begin, end = scope._range(i, box or {})
                is_single = isinstance(end, Val) and end.base is begin and end.addend == 1
                scope = scope.inner({i: begin if is_single else nest.enter_context(lang.loop(begin, end))})
            yield scope

    def nested(
        self,
        loops: Sequence[Symbol],
        box: Box,
        lane: Symbol | None,
        body: Callable[[VectorScope], None],
        *,
        registers: int = 1,
        is_aligned: bool = True,
        hoisted: Formula | None = None,
        pending: Sequence[Symbol] = (),
    ) -> None:
        """Nested loops with vectors along `lane`. `body` is written once for each width of vector.

        `is_aligned` says that the box cuts the lane's range only between whole steps. Parts of `hoisted`
        are worked out as early as they can be, given that the `pending` symbols are bound later still.
        """

        def emit(scope: VectorScope, rest: Sequence[Symbol]) -> None:
            if hoisted and (rest or pending):
                scope.hoist(hoisted, [*rest, *pending])
            if not rest:
                body(scope)
            elif (i := rest[0]) is lane:
                divisor = known_divisor(i.limit) if is_aligned or i not in box else 1
                for stretch in scope.stretches(*scope._range(i, box), registers, divisor):
                    with lang.loop(stretch.begin, stretch.end, stretch.lanes, is_hot=True) as first:
                        emit(scope._vector_at(i, stretch, first), rest[1:])
            else:
                with scope.looping([i], box) as inner:
                    emit(inner, rest[1:])

        emit(self, loops)

    def _range(self, i: Symbol, box: Box) -> tuple[Index, Index]:
        return box.get(i) or (0, self.k.index(i.limit, self.bindings))

    def start(self, access: Memory) -> lang.Ptr:
        """A fixed offset is an argument, so that all the parts of a stack or a split share one kernel."""
        offset = sizes.terms_of(access.address).get((), 0)
        origin = self.k.pointer(access.buffer) + (offset and self.k.argument(offset))
        return origin + self.first(access.address - offset)

    def store(self, store: Store) -> None:
        if self.streams and self.lanes == self.width and self.count is None:
            value = lang.splat(lang.cast(self.value(store.operands[0]), store.dtype), self.lanes)
            self.start(store).stream(0, value)
        else:
            super().store(store)

    def fold(self, fold: Fold) -> Val:
        """A fold whose result is a scalar runs vectors along one of its own symbols."""
        lane = None if self.varies(fold.symbols) else fold_lane(fold, self.width)
        if lane is None:
            return super().fold(fold)
        identity = lang.const(fold.identity, fold.dtype)

        def total(scope: VectorScope, others: Sequence[Symbol]) -> Val:
            scope.hoist(fold.body, [*others, lane])
            if not others:
                return scope._fold_row(fold, lane)
            j, *rest = others
            most = sizes.interval(j.limit)[1]
            return accumulate(
                fold, identity, 0, scope.first(j.limit), 1, lambda i: total(scope.inner({j: i}), rest), most
            )

        return total(self.along(None, 0, 1), [j for j in fold.over if j is not lane])

    def _fold_row(self, fold: Fold, lane: Symbol) -> Val:
        stretches = self.stretches(0, self.first(lane.limit), ACCUMULATORS, known_divisor(lane.limit))
        total = lang.const(fold.identity, fold.dtype, stretches[0].lanes)
        longest = sizes.interval(lane.limit)[1]

        def narrowed(x: Val, lanes: int) -> Val:
            while x.lanes > lanes:
                half = x.lanes // 2
                x = FUNCTIONS[fold.combine](lang.take_lanes(x, 0, half), lang.take_lanes(x, half, half))
            return x

        def term(stretch: Stretch, first: Index) -> Val:
            scope = self._vector_at(lane, stretch, first)
            value = lang.splat(scope.value(fold.body), stretch.lanes)
            if scope.count is None:
                return value
            return lang.where(lang.first_lanes(scope.count, value.lanes), value, value.like(fold.identity))

        for stretch in stretches:
            begin, end, lanes, _ = stretch
            total = accumulate(
                fold, narrowed(total, lanes), begin, end, lanes, partial(term, stretch), longest / lanes
            )
            longest = lanes
        return narrowed(total, 1)
