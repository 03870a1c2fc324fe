"""Graphs that between them reach every GPU kernel, each with the algorithm that it is there for."""

import itertools
from dataclasses import dataclass

import numpy as np

import oarlock
from oarlock import ops
from oarlock.backends.cuda.backend import CudaBackend, SiteLaunch
from oarlock.backends.cuda.facts import Facts
from oarlock.backends.interface import compile_graph
from oarlock.ir import Graph, Symbol, as_dtype, interpret, is_float
from oarlock.runtime.ports import bind_sizes
from oarlock.testing.checks import assert_close

#: How many processors a GPU must seem to have for each case to reach its algorithm.
PROCESSORS = 2


@dataclass
class Case:
    """Inputs are small integers, so sums are exact in any order. Their first `free` axes are symbolic."""

    function: object
    shapes: list
    algorithm: str = ""
    free: int = 1
    exact: bool = True

    def build(self, dtype):
        rng = np.random.default_rng(0)
        arrays = [rng.integers(-3, 4, shape).astype(as_dtype(dtype)) for shape in self.shapes]
        first, *others = self.shapes
        shapes = [[Symbol("n") if axis < self.free and n > 1 else n for axis, n in enumerate(first)], *others]
        inputs = [ops.parameter(f"x{n}", dtype, shape) for n, shape in enumerate(shapes)]
        return Graph(inputs, [self.function(*inputs)]), arrays

    def check(self, dtype="float32", passes=()):
        graph, arrays = self.build(dtype)
        model = oarlock.compile(graph, target="cuda", passes=passes)
        (expected,) = interpret(graph, arrays)
        if self.exact or not is_float(expected.dtype):
            np.testing.assert_array_equal(model(*arrays), expected, strict=True)
        else:
            assert_close(model(*arrays), expected)
        return model, arrays


def launches(graph, shapes, gpu):
    """The kernels that the graph gets for inputs of these shapes, up to its first step on the host."""
    facts = Facts(bind_sizes(graph.input_names, [x.shape for x in graph.inputs], shapes))
    sites = itertools.takewhile(
        lambda step: isinstance(step, SiteLaunch), compile_graph(CudaBackend(), graph).steps
    )
    return [launch for site in sites for launch in site.launches(gpu, facts)]


def conv(transposed=False, channels_last=True, **options):
    """Bias and ReLU follow, so that every row has an epilogue."""
    options |= dict(transposed=transposed, channels_last=channels_last)
    return lambda x, w, bias: ops.relu(ops.conv(x, w, bias, **options))


def window(kind, *attributes):
    """The op itself, whose filter is in memory as the passes leave it."""
    return lambda *operands: kind(*attributes)(*operands)


def flip(x):
    return ops.swap_axes(x, -1, -2)


SAME, NONE = ((1, 1), (1, 1)), ((0, 0), (0, 0))
PRODUCTS = {
    "largest tile": Case(ops.matmul, [(260, 136), (136, 248)], "128x128"),
    "tall tile": Case(ops.matmul, [(400, 128), (128, 64)], "128x64"),
    "wide tile": Case(ops.matmul, [(64, 128), (128, 384)], "64x128"),
    "tile for short sums": Case(ops.matmul, [(130, 40), (40, 120)], "64x64"),
    "odd sizes": Case(ops.matmul, [(37, 19), (19, 23)]),
    "one element": Case(ops.matmul, [(1, 1), (1, 1)]),
    "empty sum": Case(ops.matmul, [(3, 0), (0, 5)]),
    "slices of the sum": Case(ops.matmul, [(9, 256), (256, 16)], "slices"),
    "parts of the sum": Case(ops.matmul, [(3, 8200), (8200, 8)], "sum of parts"),
    "both transposed": Case(lambda a, b: flip(a) @ flip(b), [(40, 72), (48, 40)], free=0),
    "broadcast batches": Case(lambda a, b, c: a @ b + c, [(2, 1, 9, 16), (3, 16, 8), (9, 1)]),
    "3x3": Case(window(ops.Conv, (1, 1), SAME, (1, 1), 1), [(2, 9, 11, 16), (3, 3, 16, 24), (24,)], free=3),
    "3x3, largest tile": Case(
        window(ops.Conv, (1, 1), SAME, (1, 1), 1), [(2, 12, 13, 16), (3, 3, 16, 128), (128,)], "128x128", 3
    ),
    "channels first": Case(
        conv(channels_last=False, strides=(2, 2), pads=SAME), [(2, 3, 12, 15), (16, 3, 3, 3), (16,)]
    ),
    "groups, dilated": Case(
        conv(groups=2, dilations=(2, 1), pads=((3, 0), (-1, 2))), [(1, 7, 8, 8), (12, 4, 2, 3), (12,)]
    ),
    "three dimensions": Case(conv(), [(1, 4, 5, 6, 4), (5, 4, 2, 2, 3), (5,)], free=4),
    "transposed, whole phases": Case(
        window(ops.ConvTranspose, (2, 2), SAME, (1, 1), 1), [(2, 5, 6, 8), (4, 4, 8, 8), (8,)], free=3
    ),
    "transposed, uneven phases": Case(
        conv(True, strides=(2, 3), pads=((1, 0), (0, -2))), [(2, 5, 4, 8), (8, 12, 3, 2), (12,)], free=3
    ),
    "transposed, dilated groups": Case(
        conv(True, False, strides=(4, 2), dilations=(2, 3), groups=2), [(1, 4, 3, 5), (4, 3, 3, 2), (6,)]
    ),
    "filter gradient": Case(
        window(ops.ConvFilterGradient, (2, 1), SAME, (1, 1), 2, (3, 3)),
        [(2, 9, 8, 16), (2, 5, 8, 16)],
        free=0,
    ),
    "depthwise": Case(
        window(ops.Conv, (2, 1), ((2, 2), (2, 2)), (1, 1), 24),
        [(2, 23, 31, 24), (5, 5, 1, 24), (24,)],
        "runs of 4",
        3,
    ),
    "depthwise, shorter runs": Case(
        window(ops.Conv, (1, 1), SAME, (1, 1), 16), [(1, 23, 31, 16), (3, 3, 1, 16), (16,)], "runs of 2", 0
    ),
    "depthwise, odd channels": Case(
        conv(groups=5, strides=(1, 2), pads=SAME), [(1, 6, 7, 5), (5, 1, 3, 3), (5,)], "runs of 1"
    ),
}


def indices(x, length):
    return ops.cast(x, "int64") % length - 1


LOOPS = {
    "broadcast": Case(lambda x: ops.broadcast_to(x, [64, *x.shape]), [(40, 32)], "4 vectors"),
    "odd elementwise": Case(lambda x, y: ops.maximum(x * y, y), [(7, 3, 5), (3, 1)], free=1),
    "scalar": Case(lambda x: -x, [()]),
    "layout transfer": Case(lambda x: ops.transpose(x, [0, 2, 3, 1]), [(2, 72, 10, 14)], "transpose", 4),
    "odd transpose": Case(lambda x, y: flip(x) + y, [(67, 9), (67,)], "transpose"),
    "pad and concat": Case(lambda x: ops.concat([ops.pad(x, [(1, 0), (2, 2)], 7)] * 2, 1), [(5, 12)]),
    "upsample": Case(lambda x: ops.repeat(x, [1, 2, 2, 1]), [(2, 3, 5, 8)], free=3),
    "gather": Case(lambda x, i: ops.take(x, indices(i, 5), 1), [(4, 6, 8), (3, 2)]),
    "max pool": Case(
        lambda x: ops.pool(x, (3, 3), strides=(2, 2), pads=SAME, channels_last=True), [(2, 7, 9, 8)], free=3
    ),
    "row maxima": Case(lambda x: ops.reduce_max(x, 1), [(11, 300)], "teams"),
    "column sums": Case(lambda x: ops.reduce_sum(x, [1, 2]), [(3, 9, 13, 24)], "teams", 3),
    "one long sum": Case(ops.reduce_sum, [(50, 3001)], "then teams", 2),
    "long column sums": Case(lambda x: ops.reduce_sum(x, 0), [(20000, 8)], "then teams"),
    "scan": Case(lambda x: ops.cumsum(x, 1), [(3, 9, 2)], "each line"),
    "sort": Case(lambda x: ops.argsort(x, 1, descending=True), [(2, 40, 3)], "ranks"),
    "scatter": Case(
        lambda x, u, i: ops.Scatter((0,), "add")(x, u, indices(i, 4)), [(5, 6), (9, 6), (9, 1)], "each line"
    ),
    "a size from data": Case(lambda x: ops.nonzero(x + x) * 2, [(4, 5)]),
}
FLOAT_LOOPS = {
    "softmax": Case(ops.softmax, [(5, 333)], "teams", exact=False),
    "softmax of huge products": Case(lambda x: ops.softmax(x * 1.1e20 * 0.37), [(3, 40)], exact=False),
    "short softmax": Case(ops.softmax, [(70, 2)], exact=False),
    "softmax across rows": Case(lambda x: ops.softmax(x, 1), [(2, 40, 12)], "teams", exact=False),
    "layer norm": Case(lambda x: ops.standardize(x + 100, -1, 1e-5), [(2, 7, 120)], "teams", exact=False),
    "elementary functions": Case(lambda x: ops.sin(ops.exp(x * 3)) + ops.tanh(x), [(6, 4)], exact=False),
    "resize": Case(
        lambda x: ops.resize(x, {1: 9, 2: 5}, ops.Interpolation("linear")), [(2, 4, 7, 4)], exact=False
    ),
}
CASES = PRODUCTS | LOOPS | FLOAT_LOOPS
