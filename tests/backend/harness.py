"""Compiles a function of arrays as it stands, with no pass, and compares it with the interpreter."""

import numpy as np

import oarlock
from oarlock import ops
from oarlock.backends.cpu import compile_graph
from oarlock.backends.cpu.isa import host_isa
from oarlock.ir import Graph, Symbol, interpret, is_float


def whole_numbers(rng, shape, dtype="float32"):
    """They add exactly in any order, so no tolerance can hide a lost term."""
    dtype = np.dtype(dtype)
    return np.asarray(
        rng.integers(0 if dtype.kind in "ub" else -4, 2 if dtype.kind == "b" else 5, shape), dtype
    )


def graph_of(function, arrays, symbolic=False):
    """With `symbolic`, each length above 4 is known only at run time, and equal lengths are one symbol."""
    symbols = {}
    inputs = []
    for i, array in enumerate(arrays):
        shape = [symbols.setdefault(n, Symbol(f"n{n}")) if symbolic and n > 4 else n for n in array.shape]
        inputs.append(ops.parameter(f"x{i}", array.dtype, shape))
    outputs = function(*inputs)
    return Graph(inputs, outputs if isinstance(outputs, list) else [outputs])


def run(graph, arrays, **options):
    model = oarlock.compile(graph, passes=[], **options)
    return model.run(dict(zip(graph.input_names, arrays, strict=True)))


def check(function, arrays, *, symbolic=False, isa=None, error=0):
    """`error` is a share of the largest result."""
    graph = graph_of(function, arrays, symbolic)
    results = run(graph, arrays, isa=isa)
    for result, expected in zip(results, interpret(graph, arrays, precise=bool(error)), strict=True):
        assert result.shape == expected.shape
        if is_float(result.dtype):
            result, expected = result.astype(np.float64), expected.astype(np.float64)
            largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
            np.testing.assert_allclose(result, expected, rtol=0, atol=error * largest)
        else:
            np.testing.assert_array_equal(result, expected, strict=True)
    return results


def program_of(function, shapes, symbolic=False):
    arrays = [np.broadcast_to(np.float32(0), shape) for shape in shapes]
    return compile_graph(graph_of(function, arrays, symbolic), host_isa())
