"""`ops.known` works out, while a graph is built, what running it would give."""

import random

import numpy as np
import pytest

from oarlock import ops
from oarlock.ir import Graph, Symbol, interpret, sizes

STEPS = [
    *(ops.add, ops.subtract, ops.multiply, ops.maximum, ops.minimum),
    lambda a, b: ops.divide(a, abs(b) + 1),
    lambda a, b: a // (-abs(b) - 1),
    lambda a, b: a % (abs(b) + 1),
    lambda a, b: ops.where(a < b, a, b + 1),
    lambda a, b: ops.cast(ops.equal(a, b), "int64"),
    lambda a, b: ops.reduce_prod(ops.stack([a, b])),
    lambda a, b: ops.take(ops.cast(ops.cast(ops.stack([a, b]), "int32"), "int64"), ops.constant(-1)),
]


@pytest.mark.parametrize("seed", range(4))
def test_known_contents_are_those_of_a_run(seed):
    rng, x = random.Random(seed), ops.parameter("x", "float32", [Symbol("n"), Symbol("m")])

    def expression(depth):
        if depth == 0:
            return ops.size_tensor(rng.choice([*x.shape, rng.randint(-3, 4)]))
        return rng.choice(STEPS)(expression(depth - 1), expression(rng.randrange(depth)))

    decided = [y for y in (expression(2) for _ in range(60)) if ops.known(y) is not None]
    assert len(decided) > 30
    for shape in [(0, 0), (1, 3), (5, 2)]:
        expected = interpret(Graph([x], decided), [np.zeros(shape, "float32")])
        assert [sizes.substitute(ops.known(y).item(), dict(zip(x.shape, shape))) for y in decided] == expected


def test_sizes_that_are_not_known_are_read_at_run_time():
    shape = ops.parameter("shape", "int64", [2])
    graph = Graph([shape], [ops.full(ops.sizes_of(shape + 1), 7, "int32")])
    assert interpret(graph, [np.array([0, 1])])[0].tolist() == [[7, 7]]
