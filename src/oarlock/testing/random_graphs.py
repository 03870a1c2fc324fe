"""Random graphs of many ops, with inputs on which their results are well defined.

Inputs are small whole numbers, so many values are *exact*: every correct evaluation gives the same bits.
Only exact values go into steps that jump, such as comparisons and sorts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from oarlock import ops
from oarlock.ir import (
    BOOL,
    F32,
    F64,
    I64,
    Array,
    DType,
    Graph,
    Value,
    as_dtype,
    is_float,
    sizes,
)
from oarlock.testing.draws import LENGTHS, MOST_ELEMENTS, STORAGE, Draw, Step, need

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
    return d.pick(ops.relu(x), ops.relu6(x), abs(x), x * ops.clip(x + 1, 0, 2))


@step(5, _real, rounds=True)
def _smooth(d: Draw, x: Value) -> Value:
    return d.pick(
        ops.tanh(x), ops.sigmoid(x), ops.gelu(x), ops.hard_swish(x), ops.swish(x), ops.sin(x), x / 3
    )


@step(2, jumps=True)
def _select(d: Draw, x: Value) -> Value:
    y = d.partner(x)
    condition = d.pick(x < y, ops.equal(x, y), x >= y)
    return condition if d.chance(0.2) else ops.where(condition, x, d.partner(x))


@step(1, lambda dtype: dtype.kind in "iu", jumps=True)
def _divide(d: Draw, x: Value) -> Value:
    return d.pick(ops.mod, ops.floor_divide, ops.bitwise_xor)(x, d.partner(x))


@step(3, jumps=True)
def _cast(d: Draw, x: Value) -> Value:
    return ops.cast(x, d.pick(*STORAGE) if x.dtype == F32 else F32)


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
    grown = [d.pick(*LENGTHS) if n == 1 else n for n in (1, *x.shape)]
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
    indices = d.fresh(ops.replaced(shape, axis, d.pick(*LENGTHS)), d.pick(I64, as_dtype("int32")), -n, n - 1)
    gathered = ops.Gather((axis,))(x, indices)
    if d.chance(0.6):
        return gathered
    updates = ops.broadcast_to(d.partner(gathered), gathered.shape)
    return ops.Scatter((axis,), d.pick("assign", "add", "maximum"))(x, updates, indices)


@step(1)
def _compress(d: Draw, x: Value) -> Value:
    """Its result has a size that is known only once the mask has been read."""
    axis = d.axis(x)
    mask = d.fresh((x.shape[axis],), BOOL, constant=False)
    need(mask.shape[0] == x.shape[axis])
    return ops.compress(x, mask, axis)


@step(1, _summable)
def _branch(d: Draw, x: Value) -> Value:
    other = d.partner(x)
    if d.chance(0.5):
        return ops.if_else(d.fresh((), BOOL), lambda: [x + other], lambda: [ops.relu(x)])[0]
    trips = d.fresh((), I64)
    return ops.while_loop(lambda i, _: i < trips, lambda i, y: [i + 1, y + other], [ops.constant(0), x])[1]


@step(1, _real, rounds=True)
def _resize(d: Draw, x: Value) -> Value:
    axis = d.axis(x)
    need(d.number(x.shape[axis]))
    length = d.pick(2 * x.shape[axis], d.pick(*LENGTHS))
    return ops.resize(x, {axis: length}, ops.Interpolation(d.pick("linear", "cubic"), "half_pixel"))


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
    channels = d.number(x.shape[-1])
    need(0 < channels == x.shape[-1])
    groups = d.pick(1, 1, 1, channels, 2 if channels % 2 == 0 else 1)
    outputs = groups * d.pick(*(LENGTHS if groups <= 2 else (1, 1, 2)))
    w, bias = d.fresh((*kernel, channels // groups, outputs), x.dtype), d.fresh((outputs,), x.dtype)
    op = d.pick(ops.Conv, ops.Conv, ops.Conv, ops.ConvTranspose)
    y = op(*ops.window_attributes(x.rank, **window), groups)(x, w * 0.0625, bias)
    need(d.number(y.type.count) * d.number(w.type.count) // outputs <= 100 * MOST_ELEMENTS)
    return y if channels_last else ops.move_axis(y, -1, 1)


@step(4, _summable, rounds=True)
def _multiply(d: Draw, x: Value) -> Value:
    need(x.rank)
    if x.rank > 1 and d.chance(0.3):
        y = x @ ops.swap_axes(ops.broadcast_to(d.partner(x), x.shape), -1, -2)
    else:
        y = x @ d.fresh((x.shape[-1], d.pick(*LENGTHS)), x.dtype)
    return y * 0.125 if is_float(y.dtype) else y


def random_graph(seed: int) -> tuple[Graph, Sequence[Array]]:
    """A graph of up to a dozen steps, and an array for each of its inputs."""
    d = Draw(seed)
    length = d.random.randint(2, 13)
    for _ in range(8 * length):
        if len(d.tensors) < length:
            d.grow(d.pick(*STEPS))
    extra = [d.pick(*d.tensors) for _ in range(d.pick(0, 0, 1, 2))]
    return Graph(list(d.inputs), [t.value for t in (d.tensors[-1], *extra)]), list(d.inputs.values())
