"""A layer like an earlier one takes that one's kernel, and a layer that only seems alike does not."""

import numpy as np
import pytest

import oarlock
from oarlock import ir, lang, ops
from tests.runtime.models import graph_of

RNG = np.random.default_rng(0)
X = RNG.integers(-3, 4, (5, 32)).astype("f")
A, B = RNG.integers(-1, 2, (2, 32, 32)).astype("f")

PAIRS = {
    "other weights": lambda x: [x @ A, x @ B],
    "another number": lambda x: [ops.maximum(x @ A, 1), ops.maximum(x @ B, 2)],
    "another sign of zero": lambda x: [1 / ((x @ A) * 0.0), 1 / ((x @ B) * -0.0)],
    "another op": lambda x: [ops.maximum(x @ A, x), ops.minimum(x @ B, x)],
    "swapped operands": lambda x: [x @ A - x, x - x @ B],
    "another stride": lambda x: [x @ A, ops.flip(x, [0]) @ B],
    "another axis": lambda x: [ops.reduce_sum(x * A[0], [0]), ops.reduce_sum(x * B[0], [1])],
}


@pytest.mark.parametrize("pair", PAIRS)
def test_each_of_two_similar_layers_gives_its_own_result(pair):
    graph = graph_of(PAIRS[pair], x=[5, 32])
    for actual, expected in zip(oarlock.compile(graph)(X), ir.interpret(graph, [X]), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_layers_that_differ_in_a_free_size_keep_their_own():
    graph = graph_of(lambda x, y: [ops.reduce_sum(z @ A, [0]) for z in (x, y)], x=[None, 32], y=[None, 32])
    inputs = X, np.tile(X, (900, 1))
    for actual, z in zip(oarlock.compile(graph)(*inputs), inputs, strict=True):
        np.testing.assert_array_equal(actual, (z @ A).sum(0))


def test_a_repeated_layer_is_written_once(monkeypatch):
    def kernels_written(count):
        graph = graph_of(lambda x: [x @ (A + i) for i in range(count)], x=[5, 32])
        texts.clear()
        oarlock.compile(graph)
        return len(texts)

    texts, text = [], lang.Module.text
    monkeypatch.setattr(lang.Module, "text", lambda module: texts.append(module) or text(module))
    kernels_written(1)  # the runtime's own code
    assert kernels_written(6) == kernels_written(1) == 1
