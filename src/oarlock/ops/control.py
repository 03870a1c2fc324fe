"""If and while: ops whose regions are graphs, and functions that build them from Python callables.

A callable may use any value of the code around it. Those values become operands of the op and inputs of
its regions. Sizes that differ between branches or iterations get symbols that the op binds.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from typing import TypeAlias

import numpy as np

from oarlock.errors import UNEVEN_TRIPS, InputError, Unsupported
from oarlock.ir import (
    BOOL,
    I64,
    Array,
    Graph,
    Input,
    Node,
    Op,
    Size,
    Symbol,
    TensorType,
    Value,
    next_serial,
    require,
    sizes,
)
from oarlock.ir.caching import cached_property
from oarlock.ir.guards import location
from oarlock.ops.elementwise import cast
from oarlock.ops.indexing import take
from oarlock.ops.reshaping import expand_dims, reshape, squeeze
from oarlock.ops.shapes import known
from oarlock.ops.slicing import flip
from oarlock.ops.sources import constant, size_tensor

Runner: TypeAlias = Callable[[Sequence[Array]], list[Array]]
Values: TypeAlias = Sequence[Value]

_MOST_COPIED_NODES = 32  # of an outer computation on constants, which a region repeats so that it can fold


class Control(Op):
    """The first operand is a condition. The sizes `fresh` in the result types are known once it has run."""

    opaque = True
    arithmetic = False
    types: tuple[TensorType, ...]
    fresh: tuple[Symbol, ...]

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.fresh

    def infer(self, condition: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        require(condition == TensorType(BOOL, ()), "the condition must be one bool")
        return self.types


class If(Control):
    """Runs one of two regions on the operands after the condition."""

    then: Graph
    otherwise: Graph

    def reference(self, then: Runner, otherwise: Runner, condition: Array, *operands: Array) -> list[Array]:
        return (then if condition else otherwise)(operands)


class While(Control):
    """While the condition holds: condition, *state, *emitted = body(*state, *other operands).

    The results are the last state, then each emitted value stacked over all iterations.
    """

    body: Graph
    carried: int  # how many operands are state
    varying: tuple[Symbol, ...]  # the sizes of the state that each iteration binds anew

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        outer = sizes.symbols_of(size for type_ in self.types for size in type_.shape) | self.body.symbols
        return outer.difference(self.fresh, self.varying)

    def reference(self, body: Runner, condition: Array, *operands: Array) -> list[Array]:
        state, others = list(operands[: self.carried]), operands[self.carried :]
        histories: list[list[Array]] = [[] for _ in self.types[self.carried :]]
        while condition:
            condition, *results = body([*state, *others])
            state = results[: self.carried]
            for history, emitted in zip(histories, results[self.carried :], strict=True):
                history.append(emitted)
        return state + list(map(_stacked, histories, self.types[self.carried :]))


def _stacked(history: list[Array], type_: TensorType) -> Array:
    if len({array.shape for array in history}) > 1:
        raise InputError(UNEVEN_TRIPS)
    if history:
        return np.stack(history)
    return np.empty([0, *(size if isinstance(size, int) else 0 for size in type_.shape[1:])], type_.dtype)


def if_else(condition: Value, then: Callable[[], Values], otherwise: Callable[[], Values]) -> list[Value]:
    """The results of one of two branches. If the condition is known now, only its branch is called."""
    condition = _truth(condition)
    if (decided := known(condition)) is not None:
        return list(then() if decided else otherwise())
    closure = _Closure()
    a, b = then(), otherwise()
    _require_alike(a, b, "the branches' results")
    fresh: list[Symbol] = []
    types = tuple(_merged(x.type, y.type, fresh) for x, y in zip(a, b, strict=True))
    captured, (first, second) = closure.close([], then=a, otherwise=b)
    return list(Node(If(types, tuple(fresh), first, second), [condition, *captured]).outputs)


class _Findings:
    """Which axes of a loop's state vary, and the same for the loops in its body.

    They outlast a reading of the enclosing body, or each level of a nest would double the work.
    """

    def __init__(self) -> None:
        self.axes: set[tuple[int, int]] = set()
        self._inner: dict[object, _Findings] = defaultdict(_Findings)
        self._met: Counter[object] = Counter()

    def widened(self, types: Sequence[TensorType]) -> Iterator[TensorType]:
        """The types with a size that equals no other on each axis that is known to vary."""
        for i, type_ in enumerate(types):
            yield type_.with_shape(
                [-1 if (i, axis) in self.axes else n for axis, n in enumerate(type_.shape)]
            )

    @contextmanager
    def reading_body(self) -> Iterator[None]:
        self._met.clear()
        token = _enclosing.set(self)
        try:
            yield
        finally:
            _enclosing.reset(token)

    def of_next_loop(self, state: Values) -> _Findings:
        place = location.get().partition("(")[0]  # without the operands, whose types change
        kind = place, *((x.dtype, x.rank) for x in state)
        self._met[kind] += 1
        return self._inner[kind, self._met[kind]]


_enclosing: ContextVar[_Findings | None] = ContextVar("enclosing loop", default=None)


def loop(
    condition: Value, body: Callable[..., Values], state: Values, trips: Size | None = None
) -> list[Value]:
    """What `While` computes, for body(*state) -> (condition, *state, *emitted).

    `trips` is the number of iterations, where the caller knows it. `body` is called again each time
    that more of the state's sizes turn out to vary.
    """
    varying: list[Symbol] = []
    outer = _enclosing.get()
    findings = outer.of_next_loop(state) if outer else _Findings()
    # An empty axis is there to grow, and the body may well read from it.
    types = [_merged(x.type, x.type.with_shape([n or 1 for n in x.shape]), varying) for x in state]
    types = [_merged(type_, other, varying) for type_, other in zip(types, findings.widened(types))]
    while True:
        closure = _Closure()
        parameters = [Input(f"state_{i}", type_)() for i, type_ in enumerate(types)]
        with findings.reading_body():
            again, *results = body(*parameters)
        _require_alike(state, results[: len(state)], "a loop's state before and after an iteration")
        widened = [_merged(type_, x.type, varying) for type_, x in zip(types, results, strict=False)]
        if widened == types:
            break
        types = widened
    findings.axes = {(i, axis) for i, x in enumerate(types) for axis, n in enumerate(x.shape) if n in varying}
    captured, (region,) = closure.close(parameters, body=[_truth(again), *results])
    inner = {*varying, *region.binders}
    count = Symbol("trips") if trips is None else trips
    fresh = [count] if isinstance(count, Symbol) and trips is None and results[len(state) :] else []

    def outside(size: Size) -> Size:
        if inner.isdisjoint(sizes.symbols_of([size])):
            return size
        fresh.append(Symbol("length"))
        return fresh[-1]

    types += [x.type.with_shape([count, *x.shape]) for x in results[len(state) :]]
    final = tuple(type_.with_shape([outside(size) for size in type_.shape]) for type_ in types)
    op = While(final, tuple(fresh), region, len(state), tuple(varying))
    return list(Node(op, [_truth(condition), *state, *captured]).outputs)


def while_loop(condition: Callable[..., Value], body: Callable[..., Values], state: Values) -> list[Value]:
    """while condition(*state): state = body(*state)."""

    def step(*before: Value) -> Values:
        after = body(*before)
        return [condition(*after), *after]

    return loop(condition(*state), step, state)


def fold(body: Callable[..., Values], state: Values, sequences: Values, reverse: bool = False) -> list[Value]:
    """*state, *emitted = body(*state, *rows) for the rows of `sequences`; emitted rows line up with those."""
    length, carried = sequences[0].shape[0], len(state)
    if length == 1:
        results = body(*state, *(squeeze(x, 0) for x in sequences))
        return [*results[:carried], *(expand_dims(y, 0) for y in results[carried:])]

    def step(i: Value, *before: Value) -> Values:
        row = size_tensor(length - 1) - i if reverse else i
        return [i + 1 < length, i + 1, *body(*before, *(take(x, row) for x in sequences))]

    start = constant(0, I64)
    _, *results = loop(start < length, step, [start, *state], trips=length)
    return [*results[:carried], *(flip(y, 0) if reverse else y for y in results[carried:])]


def _truth(condition: Value) -> Value:
    return reshape(cast(condition, BOOL), ())


def _require_alike(a: Values, b: Values, what: str) -> None:
    require(len(a) == len(b), f"{what} differ in number: {len(a)} and {len(b)}")
    for x, y in zip(a, b, strict=True):
        if (x.dtype, x.rank) != (y.dtype, y.rank):
            raise Unsupported(f"{what} differ in dtype or rank: {x.type} and {y.type}")


def _merged(a: TensorType, b: TensorType, fresh: list[Symbol]) -> TensorType:
    """A type that covers both, with a symbol from or added to `fresh` wherever they differ."""
    shape = list(a.shape)
    for axis, other in enumerate(b.shape):
        if shape[axis] != other and shape[axis] not in fresh:
            fresh.append(Symbol("length"))
            shape[axis] = fresh[-1]
    return a.with_shape(shape)


class _Closure:
    """Tells the nodes made after it, which form regions, from the outer ones that those capture."""

    def __init__(self) -> None:
        self.since = next_serial()

    def close(self, parameters: Values, **regions: Values) -> tuple[list[Value], list[Graph]]:
        """The captured values, and for each named list of outputs a graph of the parameters and those."""
        nodes, captured = self._reach(value for outputs in regions.values() for value in outputs)
        new = {x: Input(f"outer_{i}", x.type)() for i, x in enumerate(captured)}
        inputs = [*parameters, *new.values()]
        binders: dict[Symbol, Node] = {}
        for old in sorted(nodes, key=attrgetter("serial")):
            node = old.with_operands(new)
            new.update(zip(old.outputs, node.outputs, strict=True))
            binders.update(dict.fromkeys(node.op.binds, node))
        return captured, [
            Graph(inputs, [new.get(y, y) for y in outputs], name=name, binders=binders)
            for name, outputs in regions.items()
        ]

    def _reach(self, outputs: Iterable[Value]) -> tuple[set[Node], list[Value]]:
        nodes: set[Node] = set()
        outer: dict[Value, None] = {}
        stack = list(outputs)
        while stack:
            value = stack.pop()
            if value.node.serial < self.since:
                outer[value] = None
            elif value.node not in nodes:
                nodes.add(value.node)
                binders = [symbol.binder for symbol in sorted(value.op.symbols, key=attrgetter("serial"))]
                stack += [
                    *value.node.inputs,
                    *(n.outputs[0] for n in binders if n and n.serial >= self.since),
                ]
        return nodes, [value for value in outer if not _is_made_of_constants(value)]


def _is_made_of_constants(x: Value) -> bool:
    ancestors = [x]
    for value in ancestors:
        if isinstance(value.op, Input) or value.op.opaque or len(ancestors) > _MOST_COPIED_NODES:
            return False
        ancestors += value.node.inputs
    return True
