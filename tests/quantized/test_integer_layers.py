"""Layers of bytes give the same exact sums on every instruction set."""

import numpy as np
import pytest

from oarlock import ops
from tests.dense.harness import check, same
from tests.quantized.support import ISAS, codes, in_turn, on_every_isa, on_every_view

PRODUCTS = {  # the shapes of a and b
    "whole tiles": ((48, 64), (64, 96)),
    "a depth that four does not divide": ((13, 15), (15, 33)),
    "a depth of one": ((5, 1), (1, 7)),
    "one row": ((1, 132), (132, 130)),
    "one column": ((37, 64), (64, 1)),
    "an empty sum": ((5, 0), (0, 7)),
    "deeper than the cache": ((13, 20001), (20001, 40)),
    "batches": ((2, 3, 7, 12), (2, 3, 12, 20)),
    "broadcast batches": ((2, 1, 7, 12), (3, 12, 5)),
}

CONVOLUTIONS = {  # the input's shape, the outputs, the kernel, and what else differs from a plain one
    "pointwise": ((2, 5, 9, 24), 40, (1, 1), {}),
    "padded": ((1, 7, 23, 16), 24, (3, 3), dict(pads=same(3, 3))),
    "a picture's three channels": ((1, 15, 41, 3), 16, (3, 3), dict(pads=same(3, 3), strides=(2, 2))),
    "patches": ((1, 16, 24, 3), 20, (4, 4), dict(strides=(4, 4))),
    "one channel": ((1, 9, 30, 1), 1, (3, 3), dict(pads=same(3, 3))),
    "dilated, with uneven pads": ((1, 9, 17, 6), 7, (3, 2), dict(pads=[(2, 0), (1, 3)], dilations=(2, 3))),
    "deeper than the cache": ((1, 4, 4, 1024), 64, (3, 3), dict(pads=same(3, 3))),
    "a signal": ((2, 50, 8), 12, (5,), dict(pads=same(5))),
    "a volume": ((1, 4, 5, 6, 4), 8, (3, 3, 3), dict(pads=same(3, 3, 3))),
    "groups of four": ((1, 6, 11, 32), 32, (3, 3), dict(pads=same(3, 3), groups=8)),
    "groups of five": ((1, 6, 11, 10), 14, (3, 3), dict(pads=same(3, 3), groups=2)),
    "depthwise": ((2, 7, 29, 72), 72, (3, 3), dict(pads=same(3, 3), groups=72)),
    "depthwise, strided": ((1, 11, 37, 20), 20, (5, 5), dict(pads=same(5, 5), groups=20, strides=(2, 2))),
    "depthwise, large": ((1, 9, 25, 16), 16, (7, 7), dict(pads=same(7, 7), groups=16)),
    "depthwise, dilated": ((1, 9, 25, 16), 16, (3, 3), dict(pads=same(5, 5), groups=16, dilations=(2, 2))),
    "depthwise, few channels": ((1, 5, 12, 3), 6, (3, 3), dict(pads=same(3, 3), groups=3)),
    "depthwise, long": ((1, 60, 8), 8, (41,), dict(pads=same(41), groups=8)),
    "transposed": ((1, 5, 9, 8), 24, (2, 2), dict(strides=(2, 2), transposed=True)),
    "transposed, uneven": ((1, 5, 9, 8), 12, (3, 3), dict(strides=(2, 2), pads=same(3, 3), transposed=True)),
    "transposed to one channel": ((1, 5, 9, 24), 1, (4, 4), dict(strides=(2, 2), transposed=True)),
    "transposed, unstrided": ((1, 5, 9, 8), 12, (3, 3), dict(transposed=True)),
    "transposed, depthwise": ((1, 5, 9, 16), 16, (3, 3), dict(strides=(2, 2), groups=16, transposed=True)),
    "transposed, dilated": ((1, 4, 5, 4), 6, (2, 2), dict(strides=(2, 2), dilations=(3, 3), transposed=True)),
}

FORMS = {  # the dtypes of x and w, x's zero point (None if it comes at run time), and whether w has any
    "signed": ("int8", "int8", -7, False),
    "unsigned weights": ("uint8", "uint8", 200, True),
    "a zero point at run time": ("uint8", "int8", None, False),
    "both at run time": ("int8", "uint8", None, True),
}


def convolution(shape, outputs, kernel, *, groups=1, transposed=False, **window):
    kind = ops.ConvTranspose if transposed else ops.Conv
    window = dict.fromkeys(["strides", "pads", "dilations"]) | window
    return kind(*ops.window_attributes(len(shape), **window), groups), (*kernel, shape[-1] // groups, outputs)


def check_layer(rng, layer, x_shape, w_shape, form=("uint8", "int8", 131, False), **options):
    x_dtype, w_dtype, zero, has_zero_points = form
    w = ops.constant(codes(rng, w_shape, w_dtype))
    w_zero = ops.constant(codes(rng, w_shape[-1:], w_dtype)) if has_zero_points else None

    def sums(x, given):
        return ops.integer_layer(layer, x, given if zero is None else ops.constant(zero, x_dtype), w, w_zero)

    return check(sums, [codes(rng, x_shape, x_dtype), codes(rng, (), x_dtype)], **options)


@in_turn(PRODUCTS)
def test_a_product_is_exact(name, isa, rng):
    a, b = PRODUCTS[name]
    check_layer(rng, ops.MatMul(), a, b, isa=isa, dynamic=range(len(a) - 1) if len(b) == 2 else ())


@in_turn(CONVOLUTIONS)
def test_a_convolution_is_exact(name, isa, rng):
    shape, outputs, kernel, attributes = CONVOLUTIONS[name]
    layer, w = convolution(shape, outputs, kernel, **attributes)
    check_layer(rng, layer, shape, w, isa=isa, dynamic=range(len(shape) - 1))


@in_turn(FORMS)
def test_every_form_of_zero_point_is_exact(name, isa, rng):
    check_layer(rng, ops.MatMul(), (9, 22), (22, 35), FORMS[name], isa=isa)
    for row in ("groups of five", "depthwise, strided", "transposed, uneven"):
        shape, outputs, kernel, attributes = CONVOLUTIONS[row]
        layer, w = convolution(shape, outputs, kernel, **attributes)
        check_layer(rng, layer, shape, w, FORMS[name], isa=isa)


@pytest.mark.parametrize("dynamic", [(), (0, 1)])
def test_both_operands_may_come_at_run_time_with_a_zero_point_for_each_row_and_column(dynamic, rng):
    def sums(a, a_zero, b, b_zero):
        return ops.integer_layer(ops.MatMul(), a, a_zero, b, b_zero)

    check(sums, [codes(rng, shape) for shape in [(7, 10), (7, 1), (10, 9), (9,)]], dynamic=dynamic)


@on_every_isa
def test_the_sums_take_integer_instructions(isa, rng):
    operand = "int8" if isa.has_byte_dot else "int16 8-bit weights"
    check_layer(rng, ops.MatMul(), (16, 32), (32, 32), isa=isa, algorithm=f"{operand} tile")


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 150))]
)
def test_random_convolutions_with_a_requantising_epilogue(seed):
    rng = np.random.default_rng(seed)
    groups, depth = [
        (1, rng.integers(1, 70)),
        (rng.integers(2, 90), 1),
        (rng.integers(2, 9), rng.integers(2, 9)),
    ][seed % 3]
    outputs = int(groups * (rng.integers(1, 70) if groups == 1 else rng.choice([depth, depth, 2 * depth])))
    kernel, strides, dilations = (tuple(rng.integers(1, most, 2).tolist()) for most in (8, 4, 3))
    shape = (int(rng.integers(1, 3)), *rng.integers(13, 40, 2).tolist(), int(groups * depth))
    pads = [tuple(pair) for pair in rng.integers(0, 4, (2, 2)).tolist()]
    attributes = dict(strides=strides, dilations=dilations, pads=pads, transposed=rng.random() < 0.2)
    layer, w_shape = convolution(shape, outputs, kernel, groups=int(groups), **attributes)
    w, zero = ops.constant(codes(rng, w_shape, "int8")), ops.constant(codes(rng, ()))
    table = ops.MapBytes(rng.bytes(256), np.dtype("uint8"))

    def requantized(x):
        sums = ops.cast(ops.integer_layer(layer, x, zero, w, None) >> 4, "float32")
        return table(ops.quantize(sums, ops.constant(64.0), ops.constant(101, "uint8")))

    check(requantized, [codes(rng, shape)], isa=ISAS[seed % len(ISAS)], dynamic=range(seed % 4))


@on_every_view
@pytest.mark.parametrize("name", ["padded", "a picture's three channels", "depthwise, strided"])
def test_the_input_may_be_a_view(name, view, rng):
    shape, outputs, kernel, attributes = CONVOLUTIONS[name]
    layer, w_shape = convolution(shape, outputs, kernel, **attributes)
    w, zero = ops.constant(codes(rng, w_shape, "int8")), ops.constant(131, "uint8")
    check(lambda x: ops.integer_layer(layer, view(x), zero, w, None), [codes(rng, shape)], dynamic=[2])


@pytest.mark.parametrize("name", ["padded", "groups of four", "depthwise, strided", "transposed, depthwise"])
def test_the_filter_may_be_a_view_that_arrives_at_run_time(name, rng):
    shape, outputs, kernel, attributes = CONVOLUTIONS[name]
    layer, w_shape = convolution(shape, outputs, kernel, **attributes)
    arrays = [codes(rng, shape), codes(rng, w_shape, "int8")]
    check(lambda x, w: ops.integer_layer(layer, x, None, ops.flip(w, [0, 1]), None), arrays)
