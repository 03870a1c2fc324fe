"""Random stacks of dense layers whose operands and results are views, against the interpreter in float64.

The layers are wide enough for every algorithm, which those of the random graphs seldom are.
"""

import random

import numpy as np
import pytest

import oarlock
from oarlock import ops
from oarlock.backends.cpu.isa import host_isas
from oarlock.driver.shapes import with_typical_sizes
from oarlock.errors import GraphError
from oarlock.ir import Graph, Symbol, interpret, require, sizes

WIDTHS = (1, 3, 4, 8, 16, 17, 24, 32, 48, 64, 96, 130, 256)
TOLERANCES = {"fp32": 2e-5, "bf16": 3e-2, "int8": 6e-2}


class Stack:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.inputs, self.lengths = {}, {}
        self.is_fixed, self.is_product = self.chance(0.4), self.chance(0.35)

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def length(self, *choices):
        """A free one is also the length of an input of its own, since a view may hide it."""
        if self.is_fixed:
            return self.pick(*choices)
        self.lengths[n := Symbol(f"n{len(self.lengths)}")] = self.pick(*choices)
        self.given([n], "float32")
        return n

    def array(self, shape, dtype):
        shape = [sizes.value_at(n, self.lengths) for n in shape]
        require(min(shape) >= 0, "a size is negative")
        if dtype == "float32":
            return self.numbers.standard_normal(shape, np.float32)
        return self.numbers.integers(0, 256, shape).astype(dtype)

    def given(self, shape, dtype):
        x = ops.parameter(f"x{len(self.inputs)}", dtype, shape)
        self.inputs[x] = self.array(shape, dtype)
        return x

    def view(self, shape, dtype="float32", depth=2):
        """An input of this shape, as a view of a view of one that has another."""
        if not depth:
            return self.given(shape, dtype)
        axis, axes = self.random.randrange(len(shape)), self.random.sample(range(len(shape)), len(shape))
        n = shape[axis]
        match self.pick("plain", "flip", "turn", "repeat", "slice", "slice"):
            case "flip":
                return ops.flip(self.view(shape, dtype, depth - 1), axes[:2])
            case "turn":
                turned = self.view([shape[a] for a in axes], dtype, depth - 1)
                return ops.transpose(turned, ops.inverse_permutation(axes))
            case "repeat":
                return ops.broadcast_to(self.view(ops.replaced(shape, axis, 1), dtype, depth - 1), shape)
            case "slice" if isinstance(n, int):
                start, step = self.pick(0, 1, 5), self.pick(1, 1, 2)
                whole = self.view(ops.replaced(shape, axis, start + n * step + 2), dtype, depth - 1)
                return ops.narrow(whole, axis, start, n, step)
        return self.view(shape, dtype, depth - 1)

    def weights(self, shape, terms, dtype="float32"):
        """Given at run time, or constant and then perhaps quantised."""
        if self.chance(0.25) or sizes.symbols_of(shape):
            return self.view(shape, dtype)
        if dtype != "float32":
            return ops.constant(self.array(shape, dtype))
        if len(shape) == 1 or self.chance(0.8):
            return ops.constant(self.array(shape, dtype) * terms**-0.5)
        bits, block = self.pick(4, 8), self.pick(16, 32)
        codes, step = ops.constant(self.array(shape, "int8") >> 8 - bits), 2.0 ** (2 - bits) * terms**-0.5
        if len(shape) > 2 or self.chance(0.4):
            return ops.dequantize(codes, ops.constant(self.array(shape[-1:], dtype) * step))
        scales = ops.constant(self.array([-(-shape[0] // block), shape[1]], dtype) * step)
        return ops.DequantizeBlocks(0, block)(codes, scales, ops.constant(0, "int8"))

    def afterwards(self, y, x):
        """An epilogue, or a view for the next layer to read or for this one to write into."""
        axis = self.random.randrange(y.rank)
        return self.pick(
            lambda: y,
            lambda: ops.relu(y),
            lambda: ops.relu(y + self.view(y.shape)),
            lambda: y + x if y.shape == x.shape else y,
            lambda: y + ops.flip(x, [axis]) if y.shape == x.shape else y,
            lambda: y * self.view(ops.replaced([1] * y.rank, axis, y.shape[axis])),
            lambda: ops.flip(y, [axis]),
            lambda: ops.slice_axis(y, axis, self.pick(None, 1), None, self.pick(1, 2, -1, -2)),
            lambda: ops.swap_axes(y, max(y.rank - 3, 0), y.rank - 2),
            lambda: ops.repeat(y, ops.replaced([1] * y.rank, axis, 2)),
            lambda: ops.concat(self.random.sample([y, self.view(y.shape)], 2), axis),
        )()

    def layer(self, x):
        """A product or a convolution, and the shape of its weights."""
        channels, outputs = x.shape[-1], self.pick(*WIDTHS, x.shape[-1], x.shape[-1])
        if self.is_product:
            return ops.MatMul(), [*x.shape[: (x.rank - 2) * self.chance(0.2)], channels, outputs]
        groups = self.pick(1, 1, 1, channels, channels // 4 if channels % 4 == 0 else 1)
        outputs = outputs if groups == 1 else channels * self.pick(1, 1, 1, 2)
        kernel = [self.pick(1, 1, 2, 3, 3, 3, 5)] * (x.rank - 2)
        strides, dilations = [self.pick(1, 1, 1, 2)] * len(kernel), [1 + self.chance(0.1)] * len(kernel)
        pads = [(k // 2, self.pick(k // 2, k // 2, 0)) for k in kernel]
        kind = ops.ConvTranspose if self.chance(0.2) else ops.Conv
        conv = kind(*ops.window_attributes(x.rank, strides, pads, dilations), groups)
        return conv, [*kernel, channels // groups, outputs]

    def layers(self):
        rank = self.pick(2, 3, 4) if self.is_product else self.pick(3, 4, 4, 4, 4, 5)
        sides = [self.length(*(3, 5, 9) if rank == 5 else (1, 7, 18, 33, 41)) for _ in range(rank - 2)]
        channels = self.pick(*WIDTHS, 256, 256) if self.is_product else self.pick(*WIDTHS)
        shape = [self.length(1, 1, 2, 50 if rank == 2 else 3), *sides, channels]
        if self.chance(0.25):
            layer, w = self.layer(x := self.view(shape, self.pick("uint8", "int8")))
            zero = ops.constant(self.pick(0, 7), x.dtype)
            sums = ops.integer_layer(layer, x, zero, self.weights(w, 1, "int8"), None)
            return self.afterwards(y := ops.cast(sums, "float32"), y)
        x = self.view(shape)
        for _ in range(self.pick(1, 2, 3)):
            if not isinstance(x.shape[-1], int) or not 0 < x.shape[-1] <= 300:
                break
            layer, w = self.layer(x)
            bias = [] if self.is_product else [self.weights(w[-1:], 1)]
            terms = w[-2] if self.is_product else np.prod(w[:-1]).item()
            x = self.afterwards(layer(x, self.weights(w, terms), *bias), x)
        return x

    def attention(self):
        leading = [self.length(1, 2), self.pick(1, 3, 4)]
        depth, width = self.pick(8, 20, 64), self.pick(5, 32)
        queries, keys = self.length(1, 1, 3, 9, 40), self.length(1, 17, 100, 200)
        matrices = (queries, depth), (depth, keys), (keys, width)
        q, k, v = (self.view([*leading, *matrix]) for matrix in matrices)
        scores = q @ k * depth**-0.5
        if self.chance(0.6):
            scores += self.view([n if self.chance(0.7) else 1 for n in scores.shape])
        return self.afterwards(ops.softmax(scores) @ v, q)


def check(seed, target="cpu"):
    s = Stack(seed)
    try:
        y = s.attention() if s.chance(0.15) else s.layers()
        graph, arrays = Graph(list(s.inputs), [y]), list(s.inputs.values())
        for guard in graph.guards:
            guard.substitute(s.lengths).check()
    except GraphError:  # a window is longer than what the views have left
        return
    precision = s.pick("fp32", "fp32", "fp32", "bf16", "int8") if target == "cpu" else "fp32"
    if precision == "fp32" and s.chance(0.25) and "maximum" not in str(graph):  # a tie moves ReLU's gradient
        graph = oarlock.vjp(graph, [x.op.label for x in s.inputs if x.dtype == "float32"])
        arrays.append(s.array(y.shape, "float32"))
    if s.chance(0.5):
        typical = [(x.op.label, (s.pick(1, 2, 7, 300),)) for x in s.inputs if x.rank == 1]
        graph = with_typical_sizes(graph, tuple(typical))
    isa = s.pick(host_isas()[0], *host_isas())
    model = oarlock.compile(graph, precision=precision, target=target, isa=isa, passes=s.pick(None, []))
    for actual, expected in zip(model.run(arrays), interpret(graph, arrays, precise=True), strict=True):
        assert actual.shape == expected.shape
        size = max(np.linalg.norm(expected), 0.1 * expected.size**0.5)  # terms of about 1 may cancel
        assert np.linalg.norm(actual - expected) <= TOLERANCES[precision] * size, f"{seed} on {isa}\n{graph}"


@pytest.mark.parametrize("seed", range(30))
def test_dense_layers_take_views(seed, guard_pages):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["before", "after", ""])
def test_many_stacks(side, monkeypatch):
    monkeypatch.setenv("OARLOCK_GUARD_PAGES", side)
    for seed in range(1000, 1500):
        check(seed)
