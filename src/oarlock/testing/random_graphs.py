"""Random graphs of many ops, with inputs on which their results are well defined.

Inputs are small whole numbers, so many values are *exact*: every correct evaluation gives the same bits.
Only exact values go into steps that jump, such as comparisons and sorts.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock import ops
from oarlock.errors import GraphError
from oarlock.ir import (
    BOOL,
    F32,
    F64,
    I64,
    Array,
    DType,
    Graph,
    Shape,
    Size,
    Symbol,
    Value,
    as_dtype,
    is_float,
    run_node,
    sizes,
)

_LENGTHS = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 15, 16, 16, 17, 24, 32, 33, 48, 64, 70, 130)
_STORAGE = tuple(map(as_dtype, "bool int8 uint8 int16 int32 int64 float16 bfloat16 float64".split()))
_MOST_ELEMENTS = 150_000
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
        self.is_symbolic = self.random.random() < 0.5
        self.sizes: dict[Symbol, int] = {}
        self.inputs: dict[Value, Array] = {}
        self.tensors: list[Tensor] = []
        self._operands: list[Tensor] = []

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def axis(self, x: Value) -> int:
        need(x.rank)
        return self.random.randrange(x.rank)

    def axes(self, x: Value) -> list[int]:
        return sorted({self.axis(x) for _ in range(self.pick(1, 1, 2, 3))})

    def number(self, size: Size) -> int:
        return ops.numbers([sizes.substitute(size, self.sizes)])[0]

    def first_input(self) -> Value:
        lengths = [
            0 if self.chance(0.01) else self.pick(*_LENGTHS) for _ in range(self.pick(0, 1, 2, 3, 4, 4, 4, 5))
        ]
        while np.prod(lengths) > _MOST_ELEMENTS // 4:
            lengths[self.random.randrange(len(lengths))] = self.pick(1, 2, 3)
        shape: list[Size] = []
        for n in lengths:
            shape.append(
                symbol := Symbol(f"n{len(self.sizes)}") if self.is_symbolic and self.chance(0.6) else n
            )
            if isinstance(symbol, Symbol):
                self.sizes[symbol] = n
        return self.fresh(tuple(shape), F32 if self.chance(0.8) else self.pick(*_STORAGE), constant=False)

    def fresh(self, shape: Shape, dtype: DType, low: int = -3, high: int = 3, constant: bool = True) -> Value:
        """A new input or constant. It is 1 long wherever `shape` has a size that an input cannot declare."""
        shape = tuple(n if isinstance(n, int) or n in self.sizes else 1 for n in shape)
        lengths = [self.number(n) for n in shape]
        need(np.prod(lengths) <= _MOST_ELEMENTS)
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
            need(y is not x.value and y.rank <= 8 and self.number(y.type.count) <= _MOST_ELEMENTS)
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
                for guard in node.guards:
                    guard.substitute(self.sizes).check()
                results = run_node(node, [array_of(x) for x in node.inputs], dict(self.sizes), precise=True)
                arrays.update(zip(node.outputs, results, strict=True))
            return arrays[value]

        return array_of(y)


@dataclass(frozen=True)
class Step:
    build: Callable[[Draw, Value], Value]
    takes: Callable[[DType], bool]
    rounds: bool
    jumps: bool


STEPS: list[Step] = []


def step(
    weight: int, takes: Callable[[DType], bool] = lambda _: True, rounds: bool = False, jumps: bool = False
) -> Callable[[Callable[[Draw, Value], Value]], None]:
    return lambda build: STEPS.extend([Step(build, takes, rounds, jumps)] * weight)


def _number(dtype: DType) -> bool:
    return dtype != BOOL


def _real(dtype: DType) -> bool:
    return dtype in (F32, F64)


def _summable(dtype: DType) -> bool:
    return _real(dtype) or dtype.kind in "iu"


@step(10, _number)
def _arithmetic(d: Draw, x: Value) -> Value:
    function = d.pick(ops.add, ops.add, ops.subtract, ops.multiply, ops.maximum, ops.minimum)
    return function(*d.random.sample([x, d.partner(x)], 2))


@step(4, _number)
def _piecewise(d: Draw, x: Value) -> Value:
    return d.pick(ops.relu, ops.relu6, abs, lambda x: x * ops.clip(x + 1, 0, 2))(x)


@step(5, _real, rounds=True)
def _smooth(d: Draw, x: Value) -> Value:
    return d.pick(ops.tanh, ops.sigmoid, ops.gelu, ops.hard_swish, ops.swish, ops.sin, lambda x: x / 3)(x)


@step(2, jumps=True)
def _select(d: Draw, x: Value) -> Value:
    condition = d.pick(ops.less, ops.equal, ops.greater_equal)(x, d.partner(x))
    return condition if d.chance(0.2) else ops.where(condition, x, d.partner(x))


@step(1, lambda dtype: dtype.kind in "iu", jumps=True)
def _divide(d: Draw, x: Value) -> Value:
    return d.pick(ops.mod, ops.floor_divide, ops.bitwise_xor)(x, d.partner(x))


@step(3, jumps=True)
def _cast(d: Draw, x: Value) -> Value:
    return ops.cast(x, d.pick(*_STORAGE) if x.dtype == F32 else F32)


@step(1, _number)
def _add_position(d: Draw, x: Value) -> Value:
    axis = d.axis(x)
    need(d.number(x.shape[axis]) < 100)
    return x + ops.cast(d.pick(ops.positions(x.shape, axis), ops.size_tensor(x.shape[axis])), x.dtype)


@step(5)
def _transpose(d: Draw, x: Value) -> Value:
    return ops.transpose(x, d.random.sample(range(x.rank), x.rank))


@step(5)
def _reshape(d: Draw, x: Value) -> Value:
    if not x.rank or d.chance(0.2):
        return ops.expand_dims(x, d.random.randint(0, x.rank))
    first = d.axis(x)
    last = min(first + d.pick(1, 2, 2, 3), x.rank)
    count, factor = sizes.product(x.shape[first:last]), d.pick(1, 1, 2, 3, 4, 8)
    parts = d.random.sample([count // factor, factor], 2) if factor > 1 else [count]
    return ops.reshape(x, [*x.shape[:first], *parts, *x.shape[last:]])


@step(4)
def _slice(d: Draw, x: Value) -> Value:
    start, stop = d.pick(None, None, 1, 2, -3), d.pick(None, None, -1, 16)
    y = ops.slice_axis(x, d.axis(x), start, stop, d.pick(1, 1, 1, 2, 3, 5, -1, -2))
    need(d.number(y.type.count) or d.chance(0.1))
    return y


@step(3)
def _stretch(d: Draw, x: Value) -> Value:
    factors = [d.pick(1, 1, 2, 3) for _ in x.shape]
    grown = [d.pick(*_LENGTHS) if n == 1 else n for n in (1, *x.shape)]
    return d.pick(ops.repeat(x, factors), ops.tile(x, factors), ops.broadcast_to(x, grown))


@step(2)
def _pad(d: Draw, x: Value) -> Value:
    pads = [(d.pick(0, 0, 1, 3), d.pick(0, 0, 1, 2)) for _ in x.shape]
    return ops.pad(x, pads, d.fresh((), x.dtype))


@step(4)
def _concat(d: Draw, x: Value) -> Value:
    axis, parts = d.axis(x), [x]
    for _ in range(d.pick(1, 1, 2, 5)):
        part = ops.broadcast_to(d.partner(x), x.shape)
        parts.append(ops.slice_axis(part, axis, d.pick(None, None, 1), d.pick(None, None, 3)))
    return ops.concat(d.random.sample(parts, len(parts)), axis)


@step(5, _summable)
def _reduce(d: Draw, x: Value) -> Value:
    return ops.reduce(d.pick("add", "add", "maximum", "minimum"), x, d.axes(x), keepdims=d.chance(0.7))


@step(5, _real, rounds=True)
def _normalize(d: Draw, x: Value) -> Value:
    axes = d.axes(x)
    mean = ops.mean(x, axes, keepdims=True)
    return d.pick(ops.softmax(x, axes[-1]), ops.standardize(x, axes, 0.5), mean, x * ops.sigmoid(mean))


@step(2, _number, jumps=True)
def _order(d: Draw, x: Value) -> Value:
    axis = d.axis(x)
    return d.pick(ops.argmax(x, axis), ops.argsort(x, axis, d.chance(0.5)), ops.sort(x, axis))


@step(1, _summable)
def _scan(d: Draw, x: Value) -> Value:
    return ops.scan(d.pick("add", "maximum"), x, d.axis(x), reverse=d.chance(0.3))


@step(3, _summable)
def _index(d: Draw, x: Value) -> Value:
    axis = d.axis(x)
    need(n := d.number(x.shape[axis]))
    shape = [size if d.chance(0.4) else 1 for size in x.shape]
    indices = d.fresh(ops.replaced(shape, axis, d.pick(*_LENGTHS)), d.pick(I64, as_dtype("int32")), -n, n - 1)
    gathered = ops.Gather((axis,))(x, indices)
    if d.chance(0.6):
        return gathered
    updates = ops.broadcast_to(d.partner(gathered), gathered.shape)
    return ops.Scatter((axis,), d.pick("assign", "add", "maximum"))(x, updates, indices)


def _window(d: Draw, x: Value) -> tuple[list[int], dict[str, Any]]:
    need(3 <= x.rank <= 5)
    spatial, size = range(x.rank - 2), d.pick(1, 2, 3, 3, 5)
    kernel = [size if d.chance(0.8) else d.pick(1, 2, 3) for _ in spatial]
    return kernel, {
        "strides": [d.pick(1, 1, 1, 2) for _ in spatial],
        "pads": [(d.random.randint(0, k // 2), d.random.randint(0, k // 2)) for k in kernel],
        "dilations": [1 + d.chance(0.1) for _ in spatial],
    }


@step(3, _real, rounds=True)
def _pool(d: Draw, x: Value) -> Value:
    kernel, window = _window(d, x)
    return ops.pool(x, kernel, average=d.chance(0.5), channels_last=d.chance(0.7), **window)


@step(10, _real, rounds=True)
def _convolve(d: Draw, x: Value) -> Value:
    kernel, window = _window(d, x)
    x = x if (channels_last := d.chance(0.7)) else ops.move_axis(x, 1, -1)
    need(isinstance(channels := x.shape[-1], int) and channels)
    groups = d.pick(1, 1, 1, channels, 2 if channels % 2 == 0 else 1)
    outputs = groups * d.pick(*(_LENGTHS if groups <= 2 else (1, 1, 2)))
    w, bias = d.fresh((*kernel, channels // groups, outputs), x.dtype), d.fresh((outputs,), x.dtype)
    op = d.pick(ops.Conv, ops.Conv, ops.Conv, ops.ConvTranspose)
    y = op(*ops.window_attributes(x.rank, **window), groups)(x, w * 0.0625, bias)
    need(d.number(y.type.count) * d.number(w.type.count) // outputs <= 100 * _MOST_ELEMENTS)
    return y if channels_last else ops.move_axis(y, -1, 1)


@step(4, _summable, rounds=True)
def _multiply(d: Draw, x: Value) -> Value:
    need(x.rank)
    if x.rank > 1 and d.chance(0.3):
        y = x @ ops.swap_axes(ops.broadcast_to(d.partner(x), x.shape), -1, -2)
    else:
        y = x @ d.fresh((x.shape[-1], d.pick(*_LENGTHS)), x.dtype)
    return y * 0.125 if is_float(y.dtype) else y


def random_graph(seed: int) -> tuple[Graph, Sequence[Array]]:
    """A graph of up to a dozen steps, and an array for each of its inputs."""
    d = Draw(seed)
    x = d.first_input()
    d.tensors.append(Tensor(x, d.inputs[x].astype(F64) if is_float(x.dtype) else d.inputs[x], True))
    length = d.random.randint(2, 13)
    for _ in range(8 * length):
        if len(d.tensors) < length:
            d.grow(d.pick(*STEPS))
    extra = [d.pick(*d.tensors) for _ in range(d.pick(0, 0, 1, 2))]
    return Graph(list(d.inputs), [t.value for t in (d.tensors[-1], *extra)]), list(d.inputs.values())
