"""Which loop to run vectors along: the one that takes the fewest cycles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from oarlock.backends.cpu.isa import Isa
from oarlock.backends.loopnest.formulas import (
    Apply,
    Fold,
    Formula,
    Literal,
    Load,
    Lookup,
    Memory,
    is_fold,
    is_guard,
    walk,
)
from oarlock.backends.loopnest.nests import Nest
from oarlock.backends.loopnest.scope import SHORT_STRIDE
from oarlock.ir import Size, Symbol, compute_dtype, sizes
from oarlock.ir.sizes import slope
from oarlock.machine import costs
from oarlock.machine.costs import guess

Measure: TypeAlias = Callable[[Size], Size]

_TRANSPOSED_CYCLES = 4  # a vector's share of a tile's transposition
_REMEMBERED_CYCLES = 6  # of a part that is better stored and loaded than worked out twice
_MOST_INTERLEAVED = 8


@dataclass(frozen=True)
class Vectorization:
    """How a nest uses vectors of `width` elements."""

    width: int
    lane: Symbol | None = None
    #: A short loop that is written out inside the lane's, since its elements lie between the lanes'.
    unrolled: Symbol | None = None
    #: A loop along which the `transposed` loads are contiguous. They are read in square tiles.
    across: Symbol | None = None
    transposed: tuple[Load, ...] = ()


def vectorize(nest: Nest, isa: Isa) -> Vectorization:
    """The cheapest choice; of equals, the innermost loop."""
    computed = (compute_dtype(part.dtype) if isinstance(part, Apply) else part.dtype for part in nest.parts)
    moved = (access.dtype for access in nest.accesses)
    width = min(isa.lanes(dtype) for dtype in (moved if _only_moves(nest) else computed))
    # All lanes of a vector must go round a fold equally often, which those of partial totals do not.
    uneven = sizes.symbols_of(j.limit for fold in nest.folds for j in fold.over)
    choices = [_along(nest, lane, width) for lane in reversed(nest.loops) if lane not in uneven]
    return min([*choices, Vectorization(width)], key=lambda choice: guess(nest_cycles(nest, choice, guess)))


def _only_moves(nest: Nest) -> bool:
    return not any(isinstance(part, Apply | Fold | Literal) for part in nest.parts)


def _along(nest: Nest, lane: Symbol, width: int) -> Vectorization:
    if nest.folds:
        return Vectorization(width, lane)
    others = [i for i in reversed(nest.loops) if i is not lane]
    for i in others:
        if isinstance(i.limit, int) and i.limit <= _MOST_INTERLEAVED:
            candidates = nest.accesses if i.limit <= SHORT_STRIDE else [nest.store]
            if any(interleaves(access, lane, i) for access in candidates):
                return Vectorization(width, lane, unrolled=i)
    strided = [
        p
        for p in walk(nest.store, is_guard)
        if isinstance(p, Load) and _access_cycles(p, lane, width) > SHORT_STRIDE
    ]
    for i in others:
        loads = tuple(x for x in strided if slope(x.address, i) == 1 and slope(x.address, lane) is not None)
        if loads and slope(nest.store.address, lane) == 1 and guess(i.limit) > SHORT_STRIDE:
            return Vectorization(min(width, 16), lane, across=i, transposed=loads)
    return Vectorization(width, lane)


def interleaves(access: Memory, lane: Symbol, short: Symbol) -> bool:
    """Whether the two loops together go through memory in order."""
    return slope(access.address, short) == 1 and slope(access.address, lane) == short.limit


def _access_cycles(access: Memory, lane: Symbol | None, width: int) -> int:
    stride = slope(access.address, lane) if lane else 0
    if stride in (0, 1):
        return 1
    if isinstance(access, Load) and isinstance(stride, int) and abs(stride) <= SHORT_STRIDE:
        return abs(stride) + 1
    return max(width, SHORT_STRIDE) * (3 if stride is None else 2)


def _step_cycles(body: Formula, choice: Vectorization) -> int:
    """One step of the loop around `body`, without the folds in it."""
    cycles, lane = 1, choice.lane
    for part in walk(body, is_fold):
        if part in choice.transposed:
            cycles += _TRANSPOSED_CYCLES
        elif isinstance(part, Memory):
            short = None if isinstance(part, Load) else choice.unrolled
            is_joined = lane and short and interleaves(part, lane, short)
            cycles += _TRANSPOSED_CYCLES if is_joined else _access_cycles(part, lane, choice.width)
        elif isinstance(part, Lookup):
            cycles += 2 * choice.width if lane in part.operands[0].symbols else 1
        elif isinstance(part, Apply):
            cycles += costs.function(part.function, part.operands[0].dtype)
    return cycles


def _pass_cycles(body: Formula, loops: Sequence[Symbol], choice: Vectorization, length: Measure) -> Size:
    steps = (sizes.ceil_div(length(i.limit), choice.width if i is choice.lane else 1) for i in loops)
    return sizes.product(steps) * _step_cycles(body, choice)


def _fold_cycles(fold: Fold, choice: Vectorization, length: Measure) -> Size:
    """Of one result of a fold, with any vectors along one of its own symbols."""
    rows = sizes.product(length(j.limit) for j in fold.over if j is not choice.lane) if choice.lane else 0
    return _pass_cycles(fold.body, fold.over, choice, length) + rows * costs.HORIZONTAL_CYCLES


def fold_lane(fold: Fold, width: int) -> Symbol | None:
    lanes = [None, *reversed(fold.over)]
    return min(lanes, key=lambda lane: guess(_fold_cycles(fold, Vectorization(width, lane), guess)))


def nest_cycles(nest: Nest, choice: Vectorization, length: Measure) -> Size:
    """Of a whole nest, in which `length` says how many values a loop with some limit has."""
    cycles = _pass_cycles(nest.store, nest.loops, choice, length)
    for fold in nest.folds:
        around = [i for i in nest.loops if i in fold.symbols]
        if choice.lane in around:
            cycles += _pass_cycles(fold.body, [*around, *fold.over], choice, length)
        else:
            own = Vectorization(choice.width, fold_lane(fold, choice.width))
            cycles += sizes.product(length(i.limit) for i in around) * _fold_cycles(fold, own, length)
    return cycles


def vector_cycles(body: Formula) -> int:
    """Of each vector of a contiguous loop, without the folds in it."""
    return _step_cycles(body, Vectorization(1))


def is_dear(part: Formula) -> bool:
    """Whether a store and a load cost less than working it out again."""
    return vector_cycles(part) > _REMEMBERED_CYCLES
