"""Runs one dense op, compiled, beside its float64 reference."""

import os
from unittest import mock

import numpy as np

import oarlock
from oarlock import ops
from oarlock.ir import Graph, Symbol, interpret


def small_integers(rng, shape, dtype="float32"):
    """They add exactly in any order, so no tolerance can hide a lost term."""
    return rng.integers(-4, 5, shape).astype(dtype)


def check(function, arrays, *, dynamic=(), isa=None, algorithm=None, error=5e-6):
    """The axes in `dynamic` of the first array are run-time sizes. Returns the kernels' algorithms."""
    shapes = [list(array.shape) for array in arrays]
    for axis in dynamic:
        shapes[0][axis] = Symbol(f"n{axis}")
    inputs = [ops.parameter(f"x{i}", array.dtype, shapes[i]) for i, array in enumerate(arrays)]
    graph = Graph(inputs, [function(*inputs)])
    model = oarlock.compile(graph, isa=isa)
    (expected,) = interpret(graph, arrays, precise=True)
    actual = model(*arrays)
    algorithms = " | ".join(
        launch.work.algorithm for launch in model.profile(dict(zip(graph.input_names, arrays)))
    )
    assert algorithm is None or algorithm in algorithms
    assert actual.shape == expected.shape
    rounds = "winograd" in algorithms or "paired" in algorithms
    tolerance = error * np.abs(expected).max(initial=0) if rounds else 0
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance)
    for side in ("before", "after"):
        with mock.patch.dict(os.environ, OARLOCK_GUARD_PAGES=side):
            np.testing.assert_array_equal(oarlock.compile(graph, isa=isa)(*arrays), actual)
    return algorithms


def convolution(rng, inputs, outputs, kernel, dtype="float32", nudge=0, step=0.5, **attributes):
    """A channels-last layer. A whole `step` between its weights rules out the algorithms that round."""
    groups = attributes.get("groups", 1)
    channels = (inputs, outputs // groups) if attributes.get("transposed") else (outputs, inputs // groups)
    w = ops.constant(small_integers(rng, (*channels, *kernel), dtype) * step + nudge)
    bias = ops.constant(small_integers(rng, outputs, dtype))
    return lambda x: ops.conv(x, w, bias, **{"channels_last": True, **attributes})


def same(*kernel):
    return [(k // 2, k // 2) for k in kernel]
