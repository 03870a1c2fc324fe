"""Convolution and pooling through the builder: outputs and gradients against Paddle itself."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import oarlock
from oarlock import ops
from oarlock.ir import interpret
from oarlock.testing.checks import Case, assert_close, build_graph, cases, check_gradient, check_output
from tests.ops.rows import FLOATS, NAN, differentiable, each, f32, row

PADDLE_NAMES = {"strides": "stride", "paddings": "padding", "dilations": "dilation"}


def paddle_conv(x, w, bias=None, *, transposed=False, padding_algorithm="EXPLICIT", **attributes):
    options = {PADDLE_NAMES.get(name, name): value for name, value in attributes.items()}
    if padding_algorithm != "EXPLICIT":
        options["padding"] = padding_algorithm
    return getattr(F, f"conv{x.ndim - 2}d" + "_transpose" * transposed)(x, w, bias, **options)


def our_conv(builder, x, w, bias=None, *, transposed=False, **attributes):
    return (builder.conv2d_transpose if transposed else builder.conv2d)(x, w, bias=bias, **attributes)


def in_paddle(function, **attributes):
    return lambda *arrays: function(*map(paddle.to_tensor, arrays), **attributes).numpy()


def check_against_paddle_with_gradients(build, function, arrays, dynamic=()):
    graph = build_graph(build, arrays, dynamic)
    tensors = [paddle.to_tensor(x.astype("float64"), stop_gradient=False) for x in arrays]
    y = function(*tensors)
    dy = np.random.default_rng(1).uniform(-1, 1, y.shape).astype(arrays[0].dtype)
    expected = [y, *paddle.grad(y, tensors, paddle.to_tensor(dy.astype("float64")))]
    backward = oarlock.vjp(graph, graph.input_names)
    for results in (interpret(backward, [*arrays, dy]), oarlock.compile(backward)(*arrays, dy)):
        for name, got, wanted in zip(backward.output_names, results, expected, strict=True):
            assert_close(got, wanted.numpy(), what=name)


def up(*shapes, **attributes):
    return Case(shapes, attributes=dict(attributes, transposed=True))


def down(*shapes, **attributes):
    return Case(shapes, attributes=attributes)


SMALL = [2, 3, 5, 5], [3, 6, 3, 3]
CONVOLUTIONS = {
    "transposed": up(*SMALL),
    "transposed, bias": up(*SMALL, [6], paddings=[1, 1]),
    "transposed, padded": up([2, 3, 10, 10], [3, 6, 3, 3], paddings=[1, 1]),
    "transposed, strided": up([2, 3, 6, 6], [3, 6, 3, 3], paddings=[1, 1], strides=[2, 2]),
    "transposed, uneven pads": up(*SMALL, paddings=[0, 0, 1, 2]),
    "transposed, same": up(*SMALL, padding_algorithm="SAME"),
    "transposed, same and strided": up([1, 3, 7, 6], [3, 2, 3, 3], strides=[2, 2], padding_algorithm="SAME"),
    "transposed, valid": up(*SMALL, paddings=[1, 1], padding_algorithm="VALID"),
    "transposed, valid, NHWC": up(
        [2, 5, 5, 3], [3, 6, 3, 3], paddings=[1, 1], padding_algorithm="VALID", data_format="NHWC"
    ),
    "transposed, dilated": up(
        [4, 3, 8, 7], [3, 6, 4, 3], strides=[2, 1], dilations=[1, 2], paddings=[1, 3, 2, 1]
    ),
    "transposed, groups": up([2, 4, 5, 5], [4, 3, 3, 3], paddings=[1, 1], groups=2),
    "transposed, groups, NHWC": up([2, 5, 5, 4], [4, 3, 3, 3], paddings=[1, 1], groups=2, data_format="NHWC"),
    "transposed, output padding": up(*SMALL, strides=[2, 3], paddings=[1, 0], output_padding=[1, 2]),
    "transposed, output size": up(*SMALL, strides=[2, 3], output_size=[12, 16]),
    "transposed, stride past the filter": up([1, 2, 3, 3], [2, 2, 2, 1], [2], strides=[3, 2]),
    "transposed, 1-D": up([2, 4, 9], [4, 3, 4], [3], strides=[2], paddings=[1]),
    "transposed, 3-D": up([1, 4, 3, 4, 3], [4, 2, 2, 3, 2], strides=[2, 1, 2], paddings=[0, 1, 1], groups=2),
    "plain": down([3, 16, 32, 32], [16, 16, 3, 3]),
    "plain, NHWC": down([3, 32, 32, 16], [16, 16, 3, 3], data_format="NHWC"),
    "pointwise": down([2, 19, 4, 5], [7, 19, 1, 1], [7]),
    "a stride that leaves rows unread": down(
        [2, 3, 9, 8], [5, 3, 2, 3], strides=[3, 2], paddings=[0, 0, 2, 1]
    ),
    "pads wider than the filter": down([1, 2, 4, 4], [3, 2, 1, 2], paddings=[2, 3]),
    "same ignores dilations": down(
        [1, 3, 7, 6], [4, 3, 3, 4], strides=[2, 1], dilations=[2, 2], padding_algorithm="SAME"
    ),
    "dilated groups": down([2, 6, 9, 9], [4, 3, 3, 3], [4], dilations=[2, 1], paddings=[1, 1], groups=2),
    "depthwise": down([2, 18, 7, 7], [18, 1, 3, 3], strides=[2, 2], paddings=[1, 1], groups=18),
    "depthwise, two filters a channel": down([1, 3, 6, 6], [6, 1, 3, 3], groups=3),
    "1-D": down([2, 11, 4], [5, 4, 3], [5], strides=[2], paddings=[2], dilations=[2], data_format="NLC"),
    "3-D": down([1, 3, 4, 5, 6], [4, 3, 2, 3, 3], [4], strides=[1, 2, 1], paddings=[1, 0, 1]),
}
TYPICAL = ["plain", "plain, NHWC", "transposed, groups", "transposed, 1-D", "3-D"]
OTHER_DTYPES = [
    pytest.param(name, dtype, marks=() if name in TYPICAL else pytest.mark.slow)
    for name in CONVOLUTIONS
    for dtype in FLOATS
    if dtype != "float32"
]


def batch_and_spatial(case):
    rank = len(case.shapes[0])
    channels = rank - 1 if case.attributes.get("data_format", "NCHW").endswith("C") else 1
    return [set(range(rank)) - {channels}]


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_and_its_gradients_with_a_run_time_filter(name):
    case = CONVOLUTIONS[name]
    check_against_paddle_with_gradients(
        lambda *operands: our_conv(*operands, **case.attributes),
        lambda *tensors: paddle_conv(*tensors, **case.attributes),
        case.arrays(),
        batch_and_spatial(case),
    )


@pytest.mark.parametrize(("name", "dtype"), [*((name, "float32") for name in CONVOLUTIONS), *OTHER_DTYPES])
def test_convolution_with_a_constant_filter(name, dtype):
    case = CONVOLUTIONS[name]
    x, *weights = Case(case.shapes, dtype).arrays()
    check_output(
        lambda b, x: our_conv(b, x, *map(b.constant, weights), **case.attributes),
        [x],
        lambda x: in_paddle(paddle_conv, **case.attributes)(x, *(w.astype("float64") for w in weights)),
    )


@pytest.mark.parametrize(("name", "dtype"), OTHER_DTYPES)
def test_convolution_with_a_run_time_filter_in_other_precisions(name, dtype):
    case = CONVOLUTIONS[name]
    check_output(
        lambda *operands: our_conv(*operands, **case.attributes),
        Case(case.shapes, dtype).arrays(),
        in_paddle(paddle_conv, **case.attributes),
    )


@pytest.mark.parametrize("name", ["dilated groups", "transposed, output padding"])
def test_second_derivatives_of_convolution(name):
    case = CONVOLUTIONS[name]

    def gradients(builder, x, w):
        y = our_conv(builder, x, w, **case.attributes)
        return ops.pull_back([y], [y], [x, w])

    check_gradient(gradients, case.arrays()[:2])


def test_the_builders_backward_convolutions_are_paddles_gradients():
    def build(b, x, w, dy):
        window = dict(strides=2, paddings=1, groups=2)
        return [
            b.conv(w, dy, conv_type="backward_data", output_shape=x.shape, **window),
            b.conv(x, dy, conv_type="backward_filter", output_shape=w.shape, **window),
        ]

    def truth(x, w, dy):
        x, w = (paddle.to_tensor(v, stop_gradient=False) for v in (x, w))
        y = F.conv2d(x, w, stride=2, padding=1, groups=2)
        return [gradient.numpy() for gradient in paddle.grad(y, [x, w], paddle.to_tensor(dy))]

    check_output(build, Case([[2, 4, 6, 7], [6, 2, 3, 3], [2, 6, 3, 4]]).arrays(), truth)


POOLS = {  # the builder's attributes, and the same in Paddle
    "max": (dict(kernel_size=2, stride=2), lambda x: F.max_pool2d(x, 2, 2)),
    "max, overlapping": (
        dict(kernel_size=[3, 2], stride=[2, 1], padding=1),
        lambda x: F.max_pool2d(x, [3, 2], [2, 1], 1),
    ),
    "max, ceil": (
        dict(kernel_size=2, stride=2, ceil_mode=True),
        lambda x: F.max_pool2d(x, 2, 2, ceil_mode=True),
    ),
    "max, adaptive": (dict(kernel_size=[3, 4], adaptive=True), lambda x: F.adaptive_max_pool2d(x, [3, 4])),
    "avg": (dict(kernel_size=3, stride=2, padding=1), lambda x: F.avg_pool2d(x, 3, 2, 1)),
    "avg, with gaps": (dict(kernel_size=2, stride=3), lambda x: F.avg_pool2d(x, 2, 3)),
    "avg, counting pads": (
        dict(kernel_size=3, stride=2, padding=1, exclusive=False),
        lambda x: F.avg_pool2d(x, 3, 2, 1, exclusive=False),
    ),
    "avg, same, NHWC": (
        dict(kernel_size=2, stride=2, padding_algorithm="SAME", data_format="NHWC"),
        lambda x: F.avg_pool2d(x, 2, 2, "SAME", data_format="NHWC"),
    ),
    "avg, adaptive": (dict(kernel_size=[4, 5], adaptive=True), lambda x: F.adaptive_avg_pool2d(x, [4, 5])),
    "avg, global": (dict(kernel_size=1, global_pooling=True), lambda x: F.adaptive_avg_pool2d(x, 1)),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling_and_its_gradient(name):
    attributes, function = POOLS[name]
    check_against_paddle_with_gradients(
        lambda b, x: b.pool2d(x, name[:3], **attributes), function, Case([[2, 3, 7, 8]]).arrays(), [[0, 2]]
    )


@pytest.mark.parametrize("case", cases([[[2, 3, 9]], [[1, 2, 4, 5, 6]]], ["float32", "float16"]), ids=str)
def test_pooling_in_other_dimensions(case):
    dimensions = len(case.shapes[0]) - 2
    functions = [getattr(F, f"{kind}_pool{dimensions}d") for kind in ("max", "avg")]
    check_output(
        lambda b, x: [b.pool2d(x, kind, 3, 2, 1) for kind in ("max", "avg")],
        case.arrays(),
        lambda x: [function(paddle.to_tensor(x), 3, 2, 1).numpy() for function in functions],
    )


def test_the_first_of_tied_maxima_gets_the_gradient_as_in_paddle():
    check_against_paddle_with_gradients(
        lambda b, x: b.pool2d(x, "max", 3, 2, 1),
        lambda x: F.max_pool2d(x, 3, 2, 1),
        [np.zeros((1, 2, 5, 6), "float32")],
    )


def paddle_indices(x):
    return F.max_pool2d(paddle.to_tensor(x), 3, 2, 1, return_mask=True)[1].numpy()


ROWS = {
    "indices of maxima": row(
        lambda x: [
            ops.max_pool_indices(x, [3, 3], strides=[2, 2], pads=[(1, 1)] * 2, column_major=columns)
            for columns in (False, True)
        ],
        lambda x: [paddle_indices(x), paddle_indices(x) % 6 * 5 + paddle_indices(x) // 6],
        [2, 3, 5, 6],
        smooth=False,
    ),
    "dilated sums": row(
        lambda x: ops.sum_pool(x, [2], strides=[2], dilations=[3]),
        lambda x: (x[..., :-3] + x[..., 3:])[..., ::2],
        [1, 2, 9],
    ),
    "padding is no maximum": row(
        lambda x: ops.pool(x, [2], pads=[(1, 1)]), lambda x: [[[[-1, -1, -2, -3]]]], f32([[-1, -2, -3]])
    ),
    "nan is a maximum": row(
        lambda x: ops.pool(x, [2]), lambda x: [[[[NAN, NAN, 3]]]], f32([[1, NAN, 2, 3]]), smooth=False
    ),
    "adaptive windows that divide evenly": row(
        lambda x: ops.adaptive_pool(x, [2], average=True),
        lambda x: x.reshape(1, 2, 2, 3).mean(3),
        [1, 2, 6],
        fixed=[2],
    ),
    "averages of small integers do not overflow": row(
        lambda x: [ops.pool(x, [3], average=True, pads=[(1, 1)]), ops.adaptive_pool(x, [3], average=True)],
        lambda x: [x, x[..., :3]],
        np.full((1, 1, 4), 100, np.int8),
    ),
    "a convolution of no channels is its bias": row(
        ops.conv, lambda x, w, bias: bias[:, None] + np.zeros((1, 2, 3)), [1, 0, 4], [2, 0, 2], [2], fixed=[1]
    ),
    "a convolution of no pictures": row(ops.conv, lambda x, w: np.zeros((0, 2, 3)), [0, 3, 4], [2, 3, 2]),
    "resizing": row(
        lambda b, x: b.resize(x, [3, 7]),
        lambda x: F.interpolate(paddle.to_tensor(x), [3, 7], mode="bilinear").numpy(),
        [1, 2, 4, 5],
        builder=True,
    ),
    "the builder's pool gradient": row(
        lambda b, x, dy: b.pool2d_grad(x, x, dy, "avg", 2, 2),
        lambda x, dy: dy.repeat(2, 2).repeat(2, 3) / 4,
        [1, 2, 4, 6],
        [1, 2, 2, 3],
        builder=True,
    ),
}


@each(ROWS)
def test_outputs(case):
    case.check()


@each(ROWS, differentiable)
def test_gradients(case):
    case.check_gradient()


@settings(max_examples=100)
@given(*[st.integers(1, most) for most in (12, 4, 4, 2)], st.integers(0, 3), st.booleans())
def test_ceil_pads_round_the_number_of_windows_up(n, k, stride, dilation, pad, keep_empty):
    extent = dilation * (k - 1) + 1
    assume(pad < extent <= n + 2 * pad)
    starts = range(-pad, n + pad - extent + stride, stride)
    pads = ops.ceil_pads((n,), [k], [stride], [(pad, pad)], [dilation], keep_empty)
    y = ops.pool(
        ops.parameter("x", "float32", [1, 1, n]), [k], strides=[stride], pads=pads, dilations=[dilation]
    )
    assert y.shape[2] == sum(keep_empty or start < n for start in starts)
