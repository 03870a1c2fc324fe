"""A random graph as it grows, with the contents of its values for one set of inputs."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from oarlock import ops
from oarlock.errors import GraphError
from oarlock.ir import (
    BOOL,
    F32,
    F64,
    Array,
    DType,
    Shape,
    Size,
    Symbol,
    Value,
    as_dtype,
    interpret,
    is_float,
    regions,
    run_node,
    sizes,
)

T = TypeVar("T")

LENGTHS = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 15, 16, 16, 17, 24, 32, 33, 48, 64, 70, 130)
STORAGE = tuple(map(as_dtype, "bool int8 uint8 int16 int32 int64 float16 bfloat16 float64".split()))
MOST_ELEMENTS = 150_000
_LARGEST = 256  # whole numbers up to here fit every float type, and sums of their products fit float32


@dataclass(frozen=True)
class Tensor:
    value: Value
    array: Array  # with floats in float64
    is_exact: bool


class Rejected(Exception):
    """The step does not suit the tensor that it was given."""


def need(condition: object) -> None:
    if not condition:
        raise Rejected


class Draw:
    """A graph as it grows."""

    def __init__(self, seed: int) -> None:
        self.random, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self._sizes: dict[Symbol, int] = {}
        self.inputs: dict[Value, Array] = {}
        self._operands: list[Tensor] = []  # of the step being taken
        self._declared = self._first_shape()
        self.fresh(self._declared, F32 if self.chance(0.8) else self.pick(*STORAGE), constant=False)
        self.tensors = self._operands.copy()

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def pick(self, *choices: T) -> T:
        return self.random.choice(choices)

    def axis(self, x: Value) -> int:
        need(x.rank)
        return self.random.randrange(x.rank)

    def axes(self, x: Value) -> list[int]:
        return sorted({self.axis(x) for _ in range(self.pick(1, 1, 2, 3))})

    def number(self, size: Size) -> int:
        return ops.numbers([sizes.substitute(size, self._sizes)])[0]

    def _first_shape(self) -> Shape:
        rank = self.pick(0, 1, 2, 3, 4, 4, 4, 5)
        lengths = [0 if self.chance(0.01) else self.pick(*LENGTHS) for _ in range(rank)]
        while np.prod(lengths) > MOST_ELEMENTS // 4:
            lengths[self.random.randrange(rank)] = self.pick(1, 2, 3)
        share = self.pick(0, 0.6)
        symbols = {axis: Symbol(f"n{axis}") for axis in range(rank) if self.chance(share)}
        self._sizes.update({symbol: lengths[axis] for axis, symbol in symbols.items()})
        return tuple(symbols.get(axis, n) for axis, n in enumerate(lengths))

    def fresh(self, shape: Shape, dtype: DType, low: int = -3, high: int = 3, constant: bool = True) -> Value:
        """A new input or constant. It is 1 long wherever `shape` has a size that an input cannot declare."""
        shape = tuple(n if isinstance(n, int) or n in self._declared else 1 for n in shape)
        lengths = [self.number(n) for n in shape]
        need(np.prod(lengths) <= MOST_ELEMENTS)
        low, high = (0, 1) if dtype == BOOL else (max(low, 0) if dtype.kind == "u" else low, high)
        array = np.asarray(self._numbers.integers(low, high + 1, lengths)).astype(dtype)
        if constant and tuple(lengths) == shape and self.chance(0.7):
            return ops.constant(array)
        value = ops.parameter(f"x{len(self.inputs)}", dtype, shape)
        self.inputs[value] = array
        self._operands.append(Tensor(value, array.astype(F64) if is_float(dtype) else array, True))
        return value

    def partner(self, x: Value) -> Value:
        """Something that broadcasts to `x`: an earlier value if one fits."""

        def fits(y: Value) -> bool:
            pairs = zip(y.shape[::-1], x.shape[::-1], strict=False)
            return y.dtype == x.dtype and y.rank <= x.rank and all(a in (1, b) for a, b in pairs)

        earlier = [t for t in self.tensors if fits(t.value)]
        if earlier and self.chance(0.6):
            self._operands.append(self.pick(*earlier))
            return self._operands[-1].value
        shape = tuple(n if self.chance(0.7) else 1 for n in x.shape)
        return self.fresh(shape[self.random.randint(0, x.rank) * self.chance(0.3) :], x.dtype)

    def grow(self, step: Step) -> None:
        """Applies `step` to a recent tensor, unless it does not fit or its result is too large."""
        x = self.tensors[-1] if self.chance(0.7) else self.pick(*self.tensors)
        self._operands, inputs = [x], dict(self.inputs)
        try:
            need(step.takes(x.value.dtype))
            y = step.build(self, x.value)
            need(y is not x.value and y.rank <= 8)
            is_known = sizes.symbols_of(y.shape) <= self._sizes.keys()
            need(not is_known or self.number(y.type.count) <= MOST_ELEMENTS)
            is_exact = all(t.is_exact for t in self._operands)
            need(is_exact or not step.jumps)
            array = self._evaluate(y)
            need(np.all(np.abs(array.astype(F64)) <= _LARGEST))
        except (Rejected, GraphError):
            self.inputs = inputs
        else:
            self.tensors.append(Tensor(y, array, is_exact and not step.rounds))

    def _evaluate(self, y: Value) -> Array:
        """Runs just the nodes between the step's operands and `y`."""
        arrays = {t.value: t.array for t in self._operands}

        def array_of(value: Value) -> Array:
            if value not in arrays:
                node = value.node
                operands = [array_of(x) for x in node.inputs]
                for guard in node.guards:
                    guard.substitute(self._sizes).check()
                runners = [
                    partial(interpret, g, precise=True, sizes=self._sizes) for g in regions(node.op).values()
                ]
                results = run_node(node, operands, self._sizes, runners, precise=True)
                arrays.update(zip(node.outputs, results, strict=True))
            return arrays[value]

        return array_of(y)


@dataclass(frozen=True)
class Step:
    build: Callable[[Draw, Value], Value]
    takes: Callable[[DType], bool]
    rounds: bool
    jumps: bool
