"""Which loop to run vectors along: a rough count of the instructions that each choice takes."""

from __future__ import annotations

import math
from dataclasses import dataclass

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
from oarlock.backends.loopnest.nests import Nest, typical
from oarlock.backends.loopnest.scope import SHORT_STRIDE
from oarlock.ir import Symbol, compute_dtype
from oarlock.ir.sizes import slope

_CHEAP = {
    *("add", "subtract", "multiply", "multiply_add", "negative", "abs", "maximum", "minimum", "where"),
    *("less", "less_equal", "equal", "not_equal", "cast", "bitcast"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"),
}
_DEAR = 12  # any other function
_HORIZONTAL = 10  # combining the lanes of a vector
_TRANSPOSED = 4  # a vector's share of a tile's transposition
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
    choices = [_along(nest, lane, width) for lane in reversed(nest.loops)]
    return min([*choices, Vectorization(width)], key=lambda choice: _cost(nest, choice))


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
        if isinstance(p, Load) and _access_cost(p, lane, width) > SHORT_STRIDE
    ]
    for i in others:
        loads = tuple(x for x in strided if slope(x.address, i) == 1 and slope(x.address, lane) is not None)
        if loads and slope(nest.store.address, lane) == 1 and typical(i.limit) > SHORT_STRIDE:
            return Vectorization(min(width, 16), lane, across=i, transposed=loads)
    return Vectorization(width, lane)


def interleaves(access: Memory, lane: Symbol, short: Symbol) -> bool:
    """Whether the two loops together go through memory in order."""
    return slope(access.address, short) == 1 and slope(access.address, lane) == short.limit


def _access_cost(access: Memory, lane: Symbol | None, width: int) -> int:
    stride = slope(access.address, lane) if lane else 0
    if stride in (0, 1):
        return 1
    if isinstance(access, Load) and isinstance(stride, int) and abs(stride) <= SHORT_STRIDE:
        return abs(stride) + 1
    return max(width, SHORT_STRIDE) * (3 if stride is None else 2)


def _step_cost(body: Formula, choice: Vectorization) -> float:
    """One step of the loop around `body`, without the folds in it."""
    cost, lane = 1, choice.lane
    for part in walk(body, is_fold):
        if part in choice.transposed:
            cost += _TRANSPOSED
        elif isinstance(part, Memory):
            short = None if isinstance(part, Load) else choice.unrolled
            is_joined = lane and short and interleaves(part, lane, short)
            cost += _TRANSPOSED if is_joined else _access_cost(part, lane, choice.width)
        elif isinstance(part, Lookup):
            cost += 2 * choice.width if lane in part.operands[0].symbols else 1
        elif isinstance(part, Apply):
            cost += 1 if part.function in _CHEAP else _DEAR
    return cost


def _pass_cost(body: Formula, loops: list[Symbol], choice: Vectorization) -> float:
    steps = (math.ceil(typical(i.limit) / (choice.width if i is choice.lane else 1)) for i in loops)
    return math.prod(steps) * _step_cost(body, choice)


def _own_costs(fold: Fold, width: int) -> dict[Symbol | None, float]:
    """What one result of a fold costs, for each lane that it might choose for itself."""
    costs: dict[Symbol | None, float] = {None: _pass_cost(fold.body, [*fold.over], Vectorization(width))}
    for lane in reversed(fold.over):
        rows = math.prod(typical(j.limit) for j in fold.over if j is not lane)
        costs[lane] = _pass_cost(fold.body, [*fold.over], Vectorization(width, lane)) + rows * _HORIZONTAL
    return costs


def fold_lane(fold: Fold, width: int) -> Symbol | None:
    costs = _own_costs(fold, width)
    return min(costs, key=costs.__getitem__)


def _cost(nest: Nest, choice: Vectorization) -> float:
    cost = _pass_cost(nest.store, [*nest.loops], choice)
    for fold in nest.folds:
        around = [i for i in nest.loops if i in fold.symbols]
        if choice.lane in around:
            cost += _pass_cost(fold.body, [*around, *fold.over], choice)
        else:
            cost += math.prod(typical(i.limit) for i in around) * min(_own_costs(fold, choice.width).values())
    return cost


def element_work(body: Formula) -> int:
    """The instructions for each vector of a contiguous loop, without the folds in it."""
    return int(_step_cost(body, Vectorization(1)))


def is_dear(part: Formula) -> bool:
    """Whether a store and a load cost less than working it out again."""
    return element_work(part) > _DEAR // 2
