"""Chains of elementwise ops whose results are known to the last bit, named and random."""

import random

import numpy as np

import oarlock
from oarlock import ops
from oarlock.ir import Graph, Symbol, interpret

NAMED = {  # the chain, a value, and the right result there
    "a guarding epsilon": (lambda p: ops.log(1 - p + 1e-8), 1, -18.420681),
    "a guarded divisor": (lambda p: 1 / (p + -1 + 1e-8), 1, 1e8),
    "a root of zero": (lambda x: ops.sqrt(1 - x / 255), 255, 0),
    "a large factor": (lambda x: (1 - x / 255) * -1e9, 255, 0),
    "a cancellation": (lambda x: x / 41 + -1, 41, 0),
    "a fused step": (lambda x: ops.floor(x * 0.7 - 7), 10, 0),
    "a distributed factor": (lambda x: ops.sqrt((x - 3) * 0.1), 3, 0),
    "merged factors": (lambda x: ops.floor(x / 41 * 41), 1, 0),
    "equal products": (lambda x: x * 0.3 + -(x * 0.3), 7, 0),
    "digits pushed out": (lambda x: x + 12582912 - 12582912, 2.25, 2),
    "a denormal guard": (lambda x: ops.log(x + 1e-40), 0, -92.10341),
    "a denormal product": (lambda x: x * 1e-20 * 1e-20 * 1e30, 1, 0.99999461e-10),
}

EDGES = [0, 1, -1, 2, 3, -3, 6, 10, 41, 49, 127.5, 255, 0.1, 0.5, 0.7, 1e-8, 1e-20, 1e-40, 1e9, 3e38]
CHAINS_PER_SEED = 12
_BINARY = [ops.add, ops.add, ops.subtract, ops.multiply, ops.multiply, ops.divide, ops.maximum, ops.minimum]
_UNARY = [
    *(ops.negative, abs, ops.sqrt, ops.floor, ops.ceil, ops.rint, ops.sign, ops.square, ops.reciprocal),
    *(ops.relu, ops.relu6, ops.hard_sigmoid, ops.hard_swish, ops.softsign),
    lambda x: ops.leaky_relu(x, 0.1),
    lambda x: ops.where(x > 0, x, 5),
    lambda x: ops.cast(ops.cast(x, "int32"), x.dtype),
]
_SATURATED = [  # of values that are far from zero
    ops.sigmoid,
    ops.tanh,
    ops.erf,
    ops.relu6,
    ops.hard_sigmoid,
    lambda x: ops.clip(x, 0, 255),
    lambda x: ops.clip(x, 41, 49),
]


def check_named_chains(**options):
    inputs = [ops.parameter(name, "float32", [Symbol("n")]) for name in NAMED]
    chains, values, rights = zip(*NAMED.values())
    graph = Graph(inputs, [chain(x) for chain, x in zip(chains, inputs)])
    results = oarlock.compile(graph, **options).run([np.full(19, value, "f") for value in values])
    for name, y, right in zip(NAMED, results, rights, strict=True):
        np.testing.assert_allclose(y, right, rtol=1e-6, err_msg=name)


def edge_values(draw, count):
    return np.array([draw.choice([*EDGES, np.inf, np.nan, draw.uniform(-9, 9)]) for _ in range(count)])


def _chain(draw, starts):
    values = [*starts]
    for _ in range(draw.randint(2, 7)):
        x = values[-1] if draw.random() < 0.8 else draw.choice(values)
        if draw.random() < 0.25:
            values.append(draw.choice(_UNARY)(x))
            continue
        operands = [x, draw.choice(EDGES) if draw.random() < 0.75 else draw.choice(values)]
        values.append(draw.choice(_BINARY)(*operands[:: draw.choice([1, 1, -1])]))
    return values[-1]


def check_chains(seed, **options):
    """Some start from inputs, and some from a dense layer's saturated activation. Returns their number."""
    draw, dtype = random.Random(seed), "float64" if seed % 5 == 4 else "float32"
    x, y, signs = (ops.parameter(name, dtype, [Symbol("n"), 16]) for name in ("x", "y", "signs"))
    w = (np.eye(16) + np.random.default_rng(seed).uniform(-0.01, 0.01, (16, 16))).astype(dtype)
    outputs = [
        _chain(draw, [y, x] if chain % 2 else [x, draw.choice(_SATURATED)(signs @ (w * (1 + chain / 7)))])
        for chain in range(CHAINS_PER_SEED)
    ]
    a, b = (edge_values(draw, 37 * 16).reshape(37, 16).astype(dtype) for _ in range(2))
    b[::3] = a[::3]
    graph, arrays = Graph([x, y, signs], outputs), [a, b, np.where(b > 2, 1e4, -1e4).astype(dtype)]
    results = oarlock.compile(graph, passes=[] if seed % 4 == 3 else None, **options).run(arrays)
    assert_op_by_op(graph, arrays, results)
    return len(results)


def assert_op_by_op(graph, arrays, results):
    """Which of 0 and -0 is the greater is not defined, so elements where that is asked are left out."""
    for output, result in zip(graph.outputs, results, strict=True):
        chain, seen = Graph(graph.inputs, [output]), dict(zip(graph.inputs, arrays))
        (expected,) = interpret(chain, arrays, watch=seen.__setitem__)
        is_defined = np.ones(expected.shape, bool)
        for node in chain.nodes:
            if node.op.name in ("maximum", "minimum"):
                a, b = (seen[x] for x in node.inputs)
                is_defined &= (a != 0) | (b != 0) | (np.signbit(a) == np.signbit(b))
        actual, wanted = (y[is_defined].astype(np.float64) for y in (result, expected))
        np.testing.assert_array_equal(actual, wanted, err_msg=str(chain))
