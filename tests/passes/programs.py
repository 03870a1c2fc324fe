"""Small graphs with random contents, for the scans and cases of the rewrite rules."""

import functools

import numpy as np

from oarlock import ops
from oarlock.ir import Graph, Input, Symbol, Value
from oarlock.testing import random_array


class Maker:
    """Makes inputs and weights. With `dynamic`, axes of the inputs are run-time sizes."""

    def __init__(self, dynamic):
        self.rng = np.random.default_rng(0)
        self.dynamic = dynamic
        self.arrays = {}
        self.symbols = {}

    def feed(self, array, fixed=()):
        """Axes that are `fixed` or of length 1 stay numbers. Equal lengths share a symbol."""
        fixed = {axis % array.ndim for axis in fixed}
        shape = [
            self.symbols.setdefault(n, Symbol(f"n{n}"))
            if self.dynamic and n != 1 and axis not in fixed
            else n
            for axis, n in enumerate(array.shape)
        ]
        x = ops.parameter(f"x{len(self.arrays)}", array.dtype, shape)
        self.arrays[x] = array
        return x

    def input(self, *shape, dtype="float32", fixed=(-1,)):
        return self.feed(random_array(self.rng, shape, dtype, -4, 4), fixed if shape else ())

    def hidden(self, *shape):
        """A dense layer's activation. Arithmetic between one and a `reader` may be regrouped."""
        return ops.tanh(self.input(*shape) @ self.weight(shape[-1], shape[-1]))

    def reader(self, y):
        """A dense layer, behind an activation so that nothing folds into its weights."""
        return ops.tanh(y) @ self.weight(y.shape[-1], 8)

    def weight(self, *shape, dtype="float32"):
        return ops.constant(random_array(self.rng, shape, dtype))

    def conv(self, x, outputs, k=1, *, groups=1, stride=1, pad=0, dilation=1, bias=True, transposed=False):
        """A channels-last convolution with new weights."""
        n = x.rank - 2
        w = self.weight(*[k] * n, x.shape[-1] // groups, outputs, dtype=x.dtype)
        b = self.weight(outputs, dtype=x.dtype) if bias else ops.full([outputs], 0, x.dtype)
        pads = (pad if isinstance(pad, tuple) else (pad, pad),) * n
        op = ops.ConvTranspose if transposed else ops.Conv
        return op((stride,) * n, pads, (dilation,) * n, groups)(x, w, b)

    def layer(self, x, outputs, k=1, **attributes):
        """A channels-first convolution that keeps the size, wrapped in transposes as files give it."""
        return ops.move_axis(self.conv(ops.move_axis(x, 1, -1), outputs, k, pad=k // 2, **attributes), -1, 1)


def program(build):
    """Turn build(maker, **arguments) -> outputs into a function that returns a graph and its arrays.

    `exposed` makes one of the values in between an output too, which no rewrite may then lose.
    """

    @functools.wraps(build)
    def make(dynamic=False, exposed=None, **arguments):
        maker = Maker(dynamic)
        outputs = build(maker, **arguments)
        graph = Graph(list(maker.arrays), [outputs] if isinstance(outputs, Value) else outputs)
        if exposed is not None:
            inner = [node.outputs[0] for node in graph.nodes if node.inputs or isinstance(node.op, Input)]
            graph = Graph(graph.inputs, [*graph.outputs, inner[-1 - exposed % len(inner)]])
        return graph, list(maker.arrays.values())

    return make
