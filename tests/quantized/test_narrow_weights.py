"""Float layers on weights of 4 and 8 bits, and on weights that a precision lets us round."""

import numpy as np
import pytest

import oarlock
from oarlock import ops
from oarlock.driver import pipeline
from oarlock.driver.options import Options
from oarlock.ir import Graph, Symbol, interpret
from tests.dense.harness import check, same, small_integers
from tests.quantized.support import codes, in_turn, on_every_isa, on_every_view

BLOCKS = {  # the weights' shape, their bits and dtype, the block, and whether zero points differ
    "four bits": ((96, 64), 4, "uint8", 32, False),
    "signed": ((64, 40), 4, "int8", 16, False),
    "zero points": ((256, 33), 4, "uint8", 128, True),
    "eight bits": ((64, 70), 8, "uint8", 32, True),
    "eight signed bits": ((64, 32), 8, "int8", 32, False),
    "a ragged block": ((75, 20), 4, "uint8", 32, True),
    "short blocks": ((21, 20), 4, "int8", 3, False),
    "one block": ((48, 50), 4, "uint8", 48, True),
    "deeper than the cache": ((16384, 32), 4, "uint8", 64, False),
}


def blocks(rng, shape, bits, dtype, block, has_zero_points):
    """Scales are powers of two, so that all sums are exact."""
    stored, each = codes(rng, shape, dtype) >> 8 - bits, (-(-shape[0] // block), shape[1])
    middle = np.array((dtype == "uint8") << bits - 1, dtype)
    zeros = codes(rng, each, dtype) >> 8 - bits if has_zero_points else middle
    scales = np.float32(2.0) ** rng.integers(-2, 1, each).astype(np.float32)
    return ops.DequantizeBlocks(0, block)(*map(ops.constant, (stored, scales, zeros)))


def stored_bytes(function, shape, precision="fp32"):
    x = ops.parameter("x", "float32", shape)
    program = pipeline.lower(oarlock.passes.optimize(Graph([x], [function(x)])), Options(precision=precision))
    buffers = {argument for launch in program.steps for argument in launch.arguments}
    return sum(buffer.data.nbytes for buffer in buffers if getattr(buffer, "data", None) is not None)


@in_turn(BLOCKS)
@pytest.mark.parametrize("rows", [1, 14])
def test_a_product_with_blocks_is_exact(name, isa, rows, rng):
    w = blocks(rng, *BLOCKS[name])
    x = small_integers(rng, (rows, w.shape[0]))
    if w.type.count <= 4096:  # which would be widened
        w = blocks(rng, (w.shape[0], w.shape[1] + 256), *BLOCKS[name][1:])
    check(lambda x: x @ w, [x], isa=isa, dynamic=[0], algorithm="blocks of")


@in_turn(BLOCKS)
def test_rounded_rows_are_exact_where_each_block_holds_127_steps(name, isa, rng):
    (depth, columns), *_, block, _ = BLOCKS[name]
    w = blocks(rng, (depth, columns + 256), *BLOCKS[name][1:])
    x = small_integers(rng, (15, depth))
    x[:, ::block] = rng.choice([-127, 127], x[:, ::block].shape)
    x[3] = 0
    algorithms = check(lambda x: ops.Roundable()(x) @ w, [x], isa=isa, dynamic=[0])
    assert algorithms.count("int") == (block % isa.lanes() == 0)


@on_every_isa
def test_weights_with_a_scale_for_each_column_are_widened_in_registers(isa, rng):
    def dequantized(shape, axis):
        scales = ops.along(ops.constant(2.0 ** rng.integers(-2, 1, shape[axis]), "float32"), axis, len(shape))
        return ops.dequantize(ops.constant(codes(rng, shape, "int8")), scales)

    w, filters = dequantized((100, 50), 1), dequantized((40, 16, 3, 3), 0)
    check(lambda x: x @ w, [small_integers(rng, (9, 100))], isa=isa, algorithm="8-bit weights")
    layer = dict(pads=same(3, 3), channels_last=True)
    x = small_integers(rng, (1, 6, 11, 16))
    check(lambda x: ops.conv(x, filters, **layer), [x], isa=isa, algorithm="8-bit weights")


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_keep_their_size(bits, rng):
    w = blocks(rng, (512, 512), bits, "uint8", 128, False)
    assert stored_bytes(lambda x: x @ w, (1, 512)) == 512 * 512 * bits // 8 + 4 * 512 * 4


ROUNDED = {  # the input's shape, the weights' and a convolution's attributes
    "a product": ((3, 37, 200), (200, 150), None),
    "a depth that four does not divide": ((90, 131), (131, 190), None),
    "one row": ((1, 512), (512, 512), None),
    "pointwise": ((2, 9, 40, 96), (192, 96, 1, 1), {}),
    "strided and padded": ((1, 20, 33, 20), (160, 20, 3, 3), dict(pads=same(3, 3), strides=(2, 2))),
    "grouped": ((1, 9, 40, 256), (256, 128, 1, 1), dict(groups=2)),
    "transposed": ((1, 9, 20, 128), (128, 128, 2, 2), dict(strides=(2, 2), transposed=True)),
}


def rounded(name, rng, isa=None):
    shape, w_shape, attributes = ROUNDED[name]
    w = ops.constant(rng.standard_normal(w_shape, np.float32))
    x = ops.parameter("x", "float32", [Symbol("n") if shape[0] > 1 else 1, *shape[1:]])
    graph = Graph([x], [x @ w if attributes is None else ops.conv(x, w, channels_last=True, **attributes)])
    return graph, oarlock.compile(graph, precision="int8", isa=isa), rng.standard_normal(shape, np.float32)


@in_turn(ROUNDED)
def test_int8_errs_in_each_row_by_what_eight_bits_allow(name, isa, rng):
    graph, model, x = rounded(name, rng, isa)
    x *= 10.0 ** rng.integers(-9, 9, (*x.shape[:-1], 1))
    (truth,) = interpret(graph, [x], precise=True)
    errors = np.linalg.norm(model(x) - truth, axis=-1) / np.linalg.norm(truth, axis=-1)
    gains = isa.arch == "x86" or isa.has_byte_dot  # plain NEON multiplies floats just as quickly
    assert any("rounding" in launch.work.algorithm for launch in model.profile({"x": x})) == gains
    assert 1e-3 < errors.min() <= errors.max() < 0.03 if gains else errors.max() < 1e-5


@on_every_view
@pytest.mark.parametrize("name", ["pointwise", "strided and padded"])
def test_int8_rounds_a_view_as_it_does_a_copy(name, view, rng):
    shape, w_shape, attributes = ROUNDED[name]
    w, data = ops.constant(rng.standard_normal(w_shape, np.float32)), rng.standard_normal(shape, np.float32)

    def result(view, array):
        x = ops.parameter("x", "float32", array.shape)
        y = ops.conv(view(x), w, channels_last=True, **attributes)
        return oarlock.compile(Graph([x], [y]), precision="int8")(array)

    (copy,) = interpret(Graph([], [view(ops.constant(data))]), [])
    np.testing.assert_array_equal(result(view, data), result(lambda x: x, copy))


@pytest.mark.parametrize("odd", [np.nan, -np.nan, np.inf, -np.inf])
def test_in_int8_zeros_stay_zeros_and_what_is_no_number_stays_in_its_row(odd, rng):
    _, model, x = rounded("a product", rng)
    clean = model(x).copy()
    x[0, 1], x[0, 2, 77] = 0, odd
    y = model(x)
    assert not y[0, 1].any() and not np.isfinite(y[0, 2]).any()
    np.testing.assert_array_equal(np.delete(y, [1, 2], 1), np.delete(clean, [1, 2], 1))
