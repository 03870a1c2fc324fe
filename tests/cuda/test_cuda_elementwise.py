"""Every elementwise function and cast, at the edges of every dtype, in vectors of every width."""

from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest

import oarlock
from oarlock import ops
from oarlock.errors import GraphError
from oarlock.ir import Graph, as_dtype, interpret, is_float
from oarlock.ops.elementwise import FUNCTIONS
from tests.lang.test_lang_elementary import ULPS, assert_within, samples
from tests.ops import rows

DTYPES = [*rows.DTYPES, "uint16", "uint32", "uint64"]
BINARY = (
    "add subtract multiply divide floor_divide mod fmod power atan2 maximum minimum bitwise_and bitwise_or "
    "bitwise_xor left_shift right_shift equal not_equal less less_equal"
).split()
APPROXIMATE = {*ULPS, "atan2", "power"}


def every_function(dtype, count):
    x, y = (ops.parameter(name, dtype, [count]) for name in "xy")
    results = [ops.cast(x, other) for other in DTYPES if other != dtype]
    for name, function in FUNCTIONS.items():
        with suppress(GraphError):  # it does not take this dtype
            results.append(function(x, y) if name in BINARY else function(x))
    assert len(results) > len(DTYPES)
    return Graph([x, y], results)


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if is_float(dtype):
        info = ml_dtypes.finfo(dtype)
        small = 0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1, 1.5, 2.5, 3, 11
        large = 89, 104, 255.5, 710, 65520, 1e9, 2**31, 2**63, info.max, np.inf, np.nan
        with np.errstate(over="ignore"):
            positive = np.array([*small, *large], float).astype(dtype)
        return np.concatenate([positive, -positive])
    info = np.iinfo(dtype)
    around_powers = [2**bits + step for bits in (1, 3, 4, 5, 6, 8, 24, 32) for step in (-1, 0, 1)]
    numbers = info.min, info.min + 1, -129, -7, -1, 0, *around_powers, info.max // 2 + 1, info.max
    return np.array([n for n in numbers if info.min <= n <= info.max], dtype)


@pytest.mark.parametrize("lanes", [4, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 8))])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_function_of_every_pair_of_edges(dtype, lanes, driver):
    numbers = edges(as_dtype(dtype))
    count = (len(numbers) ** 2 // lanes + 1 | 1) * lanes  # which no wider vector divides
    graph, arrays = every_function(dtype, count), [np.resize(x, count) for x in np.meshgrid(numbers, numbers)]
    results = oarlock.compile(graph, target="cuda", passes=[]).run(arrays)
    for y, actual, expected in zip(graph.outputs, results, interpret(graph, arrays), strict=True):
        name = y.node.op.name
        if is_float(y.dtype):
            actual, expected, info = actual.astype(float), expected.astype(float), ml_dtypes.finfo(y.dtype)
        if is_float(y.dtype) and name in APPROXIMATE:
            np.testing.assert_allclose(actual, expected, 4 * float(info.eps), float(info.tiny), err_msg=name)
        else:
            np.testing.assert_array_equal(actual, expected, name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementary_functions_keep_the_bounds_of_the_cpu(dtype, driver, rng):
    numbers = samples(dtype, rng, 1000)
    x = ops.parameter("x", dtype, numbers.shape)
    model = oarlock.compile(Graph([x], [FUNCTIONS[name](x) for name in ULPS]), target="cuda", passes=[])
    for actual, (oracle, *bounds) in zip(model.run([numbers]), ULPS.values(), strict=True):
        assert_within(bounds[dtype == np.float64], actual, oracle, numbers)
