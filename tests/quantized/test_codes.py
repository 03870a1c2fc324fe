"""Quantising, dequantising and tables, compiled, against their references."""

import numpy as np
import pytest

import oarlock
from oarlock import ops
from oarlock.ir import Graph, Symbol, interpret
from tests.dense.harness import check
from tests.quantized.support import codes, on_every_isa
from tests.quantized.test_integer_layers import convolution

ZERO_POINTS = [np.uint8(0), np.uint8(131), np.int8(-3), np.int8(126), np.uint16(40001), np.int16(-5)]


@on_every_isa
def test_ties_go_to_even_before_the_zero_point_is_added_and_the_ends_saturate(isa):
    x = np.float32(
        [*np.arange(-600, 600) / 8, np.nan, np.inf, -np.inf, 1e30, -1e30, 1e-45, 9000.125, -16384.125]
    )
    given = ops.parameter("x", "float32", [Symbol("n")])
    points = [ops.constant(zero) for zero in ZERO_POINTS]
    points += [ops.cast(ops.size_tensor(given.shape[0] % 7), "uint8")]  # which is known only at run time
    outputs = [ops.quantize(given, ops.constant(scale), zero) for zero in points for scale in (0.25, 0.3)]
    graph = Graph([given], [*outputs, ops.quantize(given, ops.constant(0.25), points[2], bits=4)])
    compiled = oarlock.compile(graph, isa=isa).run({"x": x})
    for actual, expected in zip(compiled, interpret(graph, [x]), strict=True):
        np.testing.assert_array_equal(actual, expected)
    ties = [x.tolist().index(n / 8) for n in (1, 3, 5, -1)]
    assert compiled[2][ties].tolist() == [131, 133, 133, 131] and compiled[2][1200] == 0
    assert (compiled[-1].min(), compiled[-1].max()) == (-8, 7)


@on_every_isa
@pytest.mark.parametrize("length", [1, 5, 24, 256, 301])
def test_a_table_maps_every_byte(isa, length, rng):
    table = ops.MapBytes(rng.bytes(256), np.dtype("int8"))
    x = np.resize(rng.permutation(256).astype(np.uint8), (512 // length + 1, length + 1))
    check(lambda x: table(ops.narrow(x, 1, 0, length)), [x], isa=isa)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_codes_are_dequantised_along_an_axis(dtype, rng):
    scales, zeros = (
        ops.constant(2.0 ** rng.integers(-9, 9, 37), "float32"),
        ops.constant(codes(rng, 37, dtype)),
    )
    check(lambda x: ops.dequantize(x, scales, zeros), [codes(rng, (5, 37), dtype)])


@pytest.mark.parametrize(("groups", "columns"), [(3, 1), (1, 65)])
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_lone_code_is_stored_without_touching_its_neighbours(groups, columns, dtype, rng):
    layer, shape = convolution((1, 9, 12, 16 * groups), groups * columns, (3, 3), groups=groups)
    w = ops.constant(codes(rng, shape, "int8"))

    def requantized(x):
        sums = ops.cast(ops.integer_layer(layer, x, None, w, None), "float32")
        return ops.quantize(sums, ops.constant(4096.0), ops.constant(-5, dtype))

    check(requantized, [codes(rng, (1, 9, 12, 16 * groups))])
