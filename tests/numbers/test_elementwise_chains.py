"""Elementwise arithmetic gives the bits of NumPy's, op by op, on the values where rounding shows."""

import random

import numpy as np
import pytest

import oarlock
from oarlock import ops
from oarlock.backends.cpu.isa import host_isas
from oarlock.ir import Graph, Symbol, interpret
from tests.numbers.chains import (
    CHAINS_PER_SEED,
    NAMED,
    assert_op_by_op,
    check_chains,
    check_named_chains,
    edge_values,
)


@pytest.mark.parametrize("isa", host_isas(), ids=str)
@pytest.mark.parametrize("passes", [None, []], ids=["optimised", "no passes"])
def test_the_named_chains(passes, isa):
    check_named_chains(isa=isa, passes=passes)


@pytest.mark.parametrize(
    "seed", [*range(18), *(pytest.param(n, marks=pytest.mark.slow) for n in range(18, 150))]
)
def test_random_chains(seed):
    assert check_chains(seed, isa=host_isas()[seed % len(host_isas())]) == CHAINS_PER_SEED


def learned(rng, *shape):
    return ops.constant(rng.standard_normal(shape, np.float32))


@pytest.mark.parametrize("isa", host_isas(), ids=str)
@pytest.mark.parametrize("name", NAMED)
def test_a_chain_between_dense_layers(name, isa, rng):
    """The first layer saturates at the chain's edge value, and the second sums copies of one result."""
    chain, value, right = NAMED[name]
    x, w = ops.parameter("x", "float32", [9, 32]), np.abs(rng.standard_normal((32, 32), np.float32))
    w[0] *= -1e-3
    y = chain(ops.minimum(x @ w, value))
    graph = Graph([x], [y, y @ learned(rng, 32, 32)])
    np.testing.assert_allclose(
        oarlock.compile(graph, isa=isa)(np.full((9, 32), 1e3, "f"))[0], right, rtol=1e-6
    )


BEFORE_A_LAYER = {  # each is exactly 0 at 255
    "a mask": lambda x: 1 - x / 255,
    "a mask with a large factor": lambda x: (1 - x / 255) * -1e9,
    "a mean": lambda x: (x - 255) / 58.4,
    "a root": lambda x: ops.sqrt(1 - x / 255),
}


@pytest.mark.parametrize("name", BEFORE_A_LAYER)
def test_an_exact_zero_reaches_a_dense_layer(name, rng):
    x = ops.parameter("x", "float32", [1, 3, 8, 8])
    graph = Graph([x], [ops.conv(BEFORE_A_LAYER[name](x), learned(rng, 16, 3, 3, 3))])
    assert not oarlock.compile(graph)(np.full(x.shape, 255, "f")).any()


AFTER_A_BOX_FILTER = {
    "a step": lambda y: ops.floor(y / 41),
    "a cancellation": lambda y: 9 - y / 41,
    "a root": lambda y: ops.sqrt(9 - y / 41),
    "a guard": lambda y: ops.log(369 - y + 1e-8),
}


@pytest.mark.parametrize("name", AFTER_A_BOX_FILTER)
def test_the_exact_sums_of_a_hand_made_filter_stay_exact(name):
    x = ops.parameter("x", "float32", [1, 1, 8, 8])
    graph = Graph([x], [AFTER_A_BOX_FILTER[name](ops.conv(x, ops.constant(np.ones((8, 1, 3, 3), "f"))))])
    array = np.full(x.shape, 41, "f")
    np.testing.assert_allclose(oarlock.compile(graph)(array), interpret(graph, [array])[0], rtol=1e-6)


def test_equal_nodes_are_rewritten_only_for_the_reader_that_allows_it(rng):
    x = ops.parameter("x", "float32", [2, 4])
    graph = Graph([x], [(x / 41) @ learned(rng, 4, 4), ops.floor(x / 41)])
    assert (oarlock.compile(graph)(np.full((2, 4), 41, "f"))[1] == 1).all()


def test_a_branch_does_not_know_who_reads_its_result(rng):
    x, flag = ops.parameter("x", "float32", [2, 4]), ops.parameter("flag", "bool", [])
    w = learned(rng, 4, 4)
    (y,) = ops.if_else(flag, lambda: [ops.clip(x @ w, 41, 41) / 41], lambda: [x])
    assert (oarlock.compile(Graph([x, flag], [ops.floor(y)]))(np.ones((2, 4), "f"), True) == 1).all()


@pytest.mark.parametrize("isa", host_isas(), ids=str)
@pytest.mark.parametrize("threads", [1, 2])
def test_denormals_survive_beside_dense_kernels(threads, isa, rng):
    x, tiny = ops.parameter("x", "float32", [400, 64]), ops.parameter("tiny", "float32", [400, 64])
    hidden = ops.relu(x @ learned(rng, 64, 64)) @ learned(rng, 64, 64)
    outputs = [hidden + tiny, ops.log(ops.relu(x @ learned(rng, 64, 64)) + 1e-40), tiny * 0.5, tiny > 0]
    model = oarlock.compile(Graph([x, tiny], outputs), threads=threads, isa=isa)
    results = model(np.zeros(x.shape, "f"), np.full(x.shape, 1e-40, "f"))
    for y, right in zip(results, [1e-40, -92.1034, 5e-41, True], strict=True):
        np.testing.assert_allclose(y, right, rtol=1e-4)


HALF_OVERFLOWS = {  # of x = [[300, 0], [0, 1]], whose square is beyond float16
    "attention": lambda x: ops.softmax(x @ ops.transpose(x, [1, 0]) * 0.125),
    "a square": lambda x: ops.sqrt(x * x),
    "through a move": lambda x: ops.concat([ops.transpose(x * x, [1, 0]), x], 0) / 300,
    "a norm": lambda x: x / ops.sqrt(ops.reduce_sum(x * x, 1, keepdims=True)),
    "between composite ops": lambda x: ops.log_softmax(ops.gelu(x * x)) / 300,
    "a mean": lambda x: ops.sqrt(ops.mean(x * x * 2, 1)),
}


@pytest.mark.parametrize("passes", [None, []], ids=["optimised", "no passes"])
@pytest.mark.parametrize("name", HALF_OVERFLOWS)
def test_float16_does_not_overflow_between_ops(name, passes):
    x, array = ops.parameter("x", "float16", [2, 2]), np.float16([[300, 0], [0, 1]])
    graph = Graph([x], [HALF_OVERFLOWS[name](x)])
    y = oarlock.compile(graph, passes=passes)(array)
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, interpret(graph, [array], precise=True)[0], rtol=1e-3, atol=1e-7)


def test_a_cast_to_float16_rounds():
    x = ops.parameter("x", "float32", [3])
    half = ops.cast(x, "float16")
    results = oarlock.compile(Graph([x], [ops.cast(half, "float32"), half * 0.5]))(np.float32([1e5, 2049, 1]))
    assert [y.tolist() for y in results] == [[np.inf, 2048, 1], [np.inf, 1024, 0.5]]


def test_bfloat16_is_rounded_after_every_op():
    x = ops.parameter("x", "bfloat16", [Symbol("n")])
    graph = Graph([x], [ops.floor(x * 0.7 - 7), x + 256 - 256, x / 3 * 3 - x])
    arrays = [edge_values(random.Random(0), 200).astype(x.dtype)]
    assert_op_by_op(graph, arrays, oarlock.compile(graph).run(arrays))
