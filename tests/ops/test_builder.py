"""`NetBuilder`: each method's meaning, run-time sizes, and what its errors say."""

import inspect
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import oarlock
from oarlock.ir import interpret
from oarlock.testing.checks import Case, assert_close, build_graph, cases, check_output
from tests.ops.rows import DTYPES, each, f32, i64, row

BROADCASTS = [  # the input's shape, the result's, and broadcast_axes
    ([1], [1, 2], [1]),
    ([5, 3], [4, 5, 3], [1, 2]),
    ([4, 5, 3], [6, 4, 5, 3], [1, 2, 3]),
    ([5, 4, 3, 2], [6, 5, 4, 3, 2], [1, 2, 3, 4]),
    ([16, 8, 4, 2, 1], [32, 16, 8, 4, 2, 1], [1, 2, 3, 4, 5]),
    ([1], [1, 2], None),
    ([6], [4, 5, 6], None),
    ([1, 1, 1], [4, 5, 3], None),
    ([1, 1, 3], [4, 5, 3], None),
    ([4, 1, 3], [4, 5, 3], None),
    ([64, 2], [64, 2], None),
    ([64, 32, 16], [128, 64, 32, 16], None),
    pytest.param([64, 32, 16, 8], [128, 64, 32, 16, 8], None, marks=pytest.mark.slow),
    ([3], [3, 3], None),
    ([], [], None),
    ([], [2, 3], []),
    ([1, 3], [0, 3], None),
    ([2, 1, 3, 1, 2, 1, 2], [2, 2, 2, 3, 2, 2, 3, 2], None),
]


@pytest.mark.parametrize(("shape", "out_shape", "axes"), BROADCASTS, ids=str)
def test_broadcast_to(shape, out_shape, axes):
    (x,) = Case([shape]).arrays()
    b = oarlock.NetBuilder("broadcast")
    y = b.broadcast_to(b.create_input("float32", shape, "x"), out_shape=out_shape, broadcast_axes=axes)
    result = oarlock.compile(b.build([y]))(x)
    assert result.dtype == x.dtype and np.array_equal(result, np.broadcast_to(x, out_shape))


@pytest.mark.parametrize("case", cases([[[5, 3]]], DTYPES), ids=str)
def test_broadcast_to_in_every_dtype(case):
    check_output(
        lambda b, x: [b.broadcast_to(x, [4, 5, 3], [1, 2]), b.broadcast_to(x, [5, 2, 3, 4], [0, -2])],
        case.arrays(-100, 100),
        lambda x: [np.broadcast_to(x, [4, 5, 3]), np.broadcast_to(x[:, None, :, None], [5, 2, 3, 4])],
        tolerance=0,
    )


# fmt: off
PADDLE_NAMES = {
    "elementwise_add": "add", "elementwise_mul": "multiply", "max": "maximum", "min": "minimum",
    "negative": "neg", "identity": "assign", "is_nan": "isnan", "is_inf": "isinf", "is_finite": "isfinite",
    "left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift",
}
LIKE_PADDLE = [  # methods that Paddle has too, by the inputs that suit them
    ("abs asinh atan ceil cos cosh erf exp floor gelu identity is_finite is_inf is_nan logical_not negative "
     "relu relu6 round sigmoid sign sin sinh tan tanh trunc", Case([[9]]).arrays(-9, 9)),
    ("acos asin atanh", Case([[9]]).arrays()),
    ("acosh log log2 log10 reciprocal rsqrt sqrt", Case([[9]]).arrays(1, 9)),
    ("add elementwise_add subtract multiply elementwise_mul divide max min pow atan2",
     Case([[9], [9]]).arrays(1, 3)),
    ("floor_divide mod remainder logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor equal "
     "not_equal greater_than greater_equal less_than less_equal", [i64(-7, 7, 0, 3), i64(2, -2, 5, 3)]),
    ("left_shift right_shift", [i64(-7, 7), i64(2, 1)]),
    ("bitwise_not", [i64(-7, 7)]),
]
# fmt: on


@pytest.mark.parametrize(
    ("name", "arrays"),
    [pytest.param(name, xs, id=name) for names, xs in LIKE_PADDLE for name in names.split()],
)
def test_an_elementwise_method_means_what_paddles_function_does(name, arrays):
    theirs = PADDLE_NAMES.get(name, name)
    expected = (getattr(paddle, theirs, None) or getattr(F, theirs))(*map(paddle.to_tensor, arrays)).numpy()
    (result,) = interpret(build_graph(lambda b, *xs: getattr(b, name)(*xs), arrays), arrays)
    assert result.dtype == expected.dtype
    assert_close(result, expected)


def method(function, truth, *inputs, **options):
    return row(function, truth, *inputs, builder=True, **options)


def interpolated(x, mode):
    return F.interpolate(paddle.to_tensor(x), [7, 3], mode=mode).numpy()


def paddle_training_batch_norm(x, scale, bias, mean, variance, dy):
    x, scale, bias = (paddle.to_tensor(v, stop_gradient=False) for v in (x, scale, bias))
    running = [paddle.to_tensor(v) for v in (mean, variance)]
    y = F.batch_norm(x, *running, scale, bias, training=True, momentum=0.9)
    return [v.numpy() for v in (y, *running, *paddle.grad(y, [x, scale, bias], paddle.to_tensor(dy)))]


def training_batch_norm(b, x, scale, bias, mean, variance, dy):
    y, batch_mean, batch_variance, *running = b.batchnorm(x, scale, bias, mean, variance, is_test=False)
    return [y, *running, *b.batch_norm_grad(dy, x, scale, batch_mean, batch_variance)]


MODES = ("nearest", "bilinear", "bicubic")
METHODS = {
    "operators": method(
        lambda b, x, y: [
            (2 - x) * -y / 3 + abs(x) ** 2,
            x @ b.transpose(y, [1, 0]),
            (x > y) | ~(x <= 0.5),
            f32(1, 2, 3) * x,
        ],
        lambda x, y: [(2 - x) * -y / 3 + x**2, x @ y.T, (x > y) | (x > 0.5), [1, 2, 3] * x],
        [2, 3],
        [2, 3],
    ),
    "an operand placed by axis": method(
        lambda b, x, y: [b.add(x, y, axis=1), b.subtract(y, x, axis=1), b.max(x, 0.5)],
        lambda x, y: [x + y[:, None], y[:, None] - x, np.maximum(x, 0.5)],
        [2, 3, 3],
        [3],
    ),
    "small helpers": method(
        lambda b, x: [
            b.scale(x, 2, 1),
            b.scale(x, 2, 1, False),
            b.sum([x, x, x]),
            b.dropout_infer(x, 0.25),
            b.clip(x, -1, 0.5),
            b.cbrt(x),
        ],
        lambda x: [2 * x + 1, 2 * x + 2, 3 * x, 0.75 * x, x.clip(-1, 0.5), np.cbrt(x)],
        [5],
    ),
    "select, isclose and cast": method(
        lambda b, x: [b.select(x > 0, x, -1), b.isclose(x, x + 0.1, atol=0.2), b.cast(x, "int32")],
        lambda x: [np.where(x > 0, x, -1), x == x, x.astype(int)],
        [5],
    ),
    "bits": method(
        lambda b, x: [b.clz(x), b.popc(x), b.logical_right_shift(x, 60)],
        lambda x: [[0, 61], [64, 2], [15, 0]],
        i64(-1, 5),
    ),
    "bitcasts between widths": method(
        lambda b, x: [
            b.bitcast_convert(x, "int8"),
            b.bitcast_convert(x, "int64"),
            b.bitcast_convert(x, "int32"),
        ],
        lambda x: [
            x.astype("<f4")[..., None].view("i1"),
            x.astype("<f4").view("<i8")[:, 0],
            x.astype("<f4").view("<i4"),
        ],
        [3, 2],
        fixed=[1],
    ),
    "hand-written gradients": method(
        lambda b, x, y, dy: [b.relu_grad(dy, x), *b.elementwise_add_grad(dy, x, y, 0)],
        lambda x, y, dy: [dy * (x > 0), dy, dy.sum(1)],
        *([2, 3], [2], [2, 3]),
    ),
    "shapes": method(
        lambda b, x: [
            b.reshape(x, [0, -1]),
            b.squeeze(x),
            b.expand_dims(x, [0, 2]),
            b.transpose(x, [2, 0, 1]),
        ],
        lambda x: [x[:, 0], x[:, 0], x[None, :, None], x.transpose(2, 0, 1)],
        [2, 1, 3],
    ),
    "scalars and whole numbers": method(
        lambda b, x, i: [b.softmax(x), b.reduce_sum(x), b.transpose(x, []), b.floor(i), b.round(i)],
        lambda x, i: [1, x, x, i, i],
        [],
        i64(2**60 + 1),
    ),
    "NumPy's integers as attributes": method(
        lambda b, x: [b.split(x, i64(1, 3), np.int64(1))[1], b.top_k(x, np.int64(2))[0]],
        lambda x: [x[:, 1:], -np.sort(-x)[:, :2]],
        [2, 4],
    ),
    "layouts": method(
        lambda b, x: [b.transfer_layout(x), b.transfer_layout(x, "NHWC", "NCHW")],
        lambda x: [x.transpose(0, 2, 3, 1), x.transpose(0, 3, 1, 2)],
        [2, 3, 4, 5],
    ),
    "split and concat": method(
        lambda b, x: [*b.split(x, 2), *b.split(x, [1, -1], 1), b.concat([x, x], 1)],
        lambda x: [x[:2], x[2:], x[:, :1], x[:, 1:], np.hstack([x, x])],
        [4, 3],
    ),
    "slices": method(
        lambda b, x: [
            b.slice(x, [0, 1], [1, -1], [2, None], strides=[1, -2], decrease_axis=[0]),
            b.slice_assign(x, 7, [1], [1], [9]),
        ],
        lambda x: [x[1, ::-2], np.where(np.arange(5) < 1, x, 7)],
        [3, 5],
    ),
    "flip, repeat and pad": method(
        lambda b, x: [b.flip(x, [0]), b.reverse(x, -1), b.repeat(x, 2, 1), b.pad(x, [(1, 0), (0, 2)], 5)],
        lambda x: [x[::-1], x[:, ::-1], x.repeat(2, 1), np.pad(x, [(1, 0), (0, 2)], constant_values=5)],
        [2, 3],
    ),
    "gathers": method(
        lambda b, x, i: [
            b.gather(x, b.reshape(i, [-1]), 1),
            b.gather(x, i, 1),
            b.gather_nd(x, i),
            b.lookup_table(x, i, 1),
        ],
        lambda x, i: [x[:, [2, 1, 0]], np.take_along_axis(x, i, 1), x[[2, 1, 0]], x[[2, 1, 0]] * (i != 1)],
        [3, 4],
        i64([2], [1], [0]),
    ),
    "scatters": method(
        lambda b, x, u, i: [b.scatter_assign(x, u, i), b.scatter_add(x, u, i)],
        lambda x, u, i: [[1, 30, 20], [1, 32, 33]],
        *(f32(1, 2, 3), f32(10, 20, 30), i64(2, 2, 1)),
    ),
    "one hot": method(lambda b, i: b.one_hot(i, 5, -1, 3), lambda i: np.eye(3)[i] * 6 - 1, i64(2, 0)),
    "reductions": method(
        lambda b, x: [
            b.reduce_sum(x),
            b.reduce_mean(x, 0),
            b.reduce_prod(x, [1], True),
            b.reduce_max(x, [0]),
            b.reduce_min(x, -1),
        ],
        lambda x: [x.sum(), x.mean(0), x.prod(1, keepdims=True), x.max(0), x.min(1)],
        [3, 4],
    ),
    "reductions of bools": method(
        lambda b, x: [b.reduce_all(x, [1]), b.reduce_any(x, [0]), b.reduce_sum(x)],
        lambda x: [x.all(1), x.any(0), x.sum()],
        np.array([[True, False], [True, True]]),
    ),
    "orders": method(
        lambda b, x: [
            b.argmax(x, 1),
            b.argmin(x, 0, True),
            b.sort(x, 1, False),
            b.argsort(x, 0, True),
            *b.top_k(x, 2, 1, False),
        ],
        lambda x: [
            x.argmax(1),
            x.argmin(0)[None],
            -np.sort(-x),
            x.argsort(0),
            np.sort(x)[:, :2],
            x.argsort()[:, :2],
        ],
        [3, 4],
    ),
    "products": method(
        lambda b, x, y: [
            b.matmul(x, y, False, True, 2),
            b.mul(x, y, 2, is_infer=True),
            b.mul(x, b.reshape(y, [8, -1])),
        ],
        lambda x, y: [2 * x @ y.T, x @ y.T, x.reshape(3, 8) @ y.reshape(8, 3)],
        [3, 2, 4],
        [6, 4],
    ),
    "softmax and layer norm": method(
        lambda b, x: [b.softmax(x, [0]), b.softmax(x, mode="log"), b.layer_norm(x)],
        lambda x: [
            v.numpy()
            for t in [paddle.to_tensor(x)]
            for v in (F.softmax(t, 0), F.log_softmax(t), F.layer_norm(t, [4]))
        ],
        [3, 4],
    ),
    "resize": method(
        lambda b, x: [b.resize(x, [7, 3], mode) for mode in MODES],
        lambda x: [interpolated(x, mode) for mode in MODES],
        [1, 2, 4, 5],
    ),
    "batch norm at inference": method(
        lambda b, x, *stats: b.batchnorm(x, *stats, epsilon=0, data_layout="NHWC"),
        lambda x, scale, bias, mean, variance: (x - mean) / np.sqrt(variance) * scale + bias,
        *([2, 2, 2, 3], [3], [3], [3], f32(1, 2, 3)),
    ),
    "batch norm in training": method(
        training_batch_norm,
        paddle_training_batch_norm,
        *([2, 3, 4, 5], [3], [3], [3], f32(1, 2, 3), [2, 3, 4, 5]),
    ),
    "constants": method(
        lambda b, x: [
            b.fill_constant(x.shape, 1.5, dtype="float16"),
            b.constant([[1, 2]]),
            b.arange(0, x.shape[0], 2),
        ],
        lambda x: [np.full(5, 1.5), [[1, 2]], [0, 2, 4]],
        [5],
    ),
    "one of Paddle's ops by name": method(
        lambda b, x: b.append_instruction("leaky_relu", {"X": x}, {"alpha": 0.5})["Out"],
        lambda x: np.maximum(x, x / 2),
        [5],
    ),
}


@each(METHODS)
def test_methods(case):
    case.check()


def test_one_model_takes_any_sizes_and_a_name_ties_axes():
    b = oarlock.NetBuilder()
    x, y = b.create_input("float32", ["n", None], "x"), b.create_input("float32", ["n", 1], "y")
    model = oarlock.compile(b.build({"total": b.reduce_sum(x + y, 1)}))
    assert [output.name for output in model.outputs] == ["total"]
    for n, width in [(3, 20), (1, 1), (0, 4), (2, 0)]:
        assert_close(model(np.ones((n, width), "float32"), np.ones((n, 1), "float32")), np.full(n, 2 * width))
    with pytest.raises(oarlock.OarlockError):
        model(np.ones((3, 2), "float32"), np.ones((2, 1), "float32"))


@pytest.mark.parametrize("method", ["reduce_mean", "flip", "argmax"])
def test_a_size_that_broadcasts_at_run_time_is_never_taken_for_the_results(method):
    graph = build_graph(lambda b, x, y: getattr(b, method)(x + y, 0), [f32(0, 0), f32(0, 0)], [[0], [0]])
    model, line = oarlock.compile(graph), f32(1, 2, 6)
    assert np.array_equal(model(line, f32(0)), model(line, f32(0, 0, 0)))
    assert np.array_equal(model(f32(0), line), model(line, f32(0)))


def test_the_callers_arrays_are_copied():
    b, array = oarlock.NetBuilder(), f32(1, 2)
    x = b.create_input("float32", [2])
    graph = b.build([b.constant(array), x + array, b.multiply(x, array)])
    array[:] = 0
    assert np.array_equal(interpret(graph, [f32(1, 1)]), [[1, 2], [2, 3], [1, 2]])


def drawing(seed, dtype="float32"):
    b = oarlock.NetBuilder()
    shape = b.create_input("bool", [None]).shape
    drawn = [
        b.gaussian_random(shape, 1, 2, seed, dtype),
        b.uniform_random(shape, 2, 3, seed, dtype),
        b.randint(shape, -1, 3, seed),
        b.randint(shape, -(2**63), 2**63, seed),
        b.randint(shape, 2**62, 2**62 + 3, seed),
    ]
    return partial(oarlock.compile(b.build(drawn)), np.zeros(10_000, bool))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_random_numbers_have_their_distributions(dtype):
    normal, uniform, whole, any_bits, large = drawing(7, dtype)()
    assert normal.dtype == uniform.dtype == dtype
    assert abs(normal.astype(float).mean() - 1) < 0.1 and abs(normal.astype(float).std() - 2) < 0.1
    assert 2 <= uniform.min() < 2.01 and 2.98 < uniform.max() < 3
    assert set(whole) == {-1, 0, 1, 2} and set(large - 2**62) == {0, 1, 2}
    assert abs((any_bits < 0).mean() - 0.5) < 0.02 and abs((any_bits % 2).mean() - 0.5) < 0.02


def test_random_numbers_are_new_in_every_run_unless_they_have_a_seed():
    unseeded, seeded = drawing(0), drawing(7)
    assert not any(map(np.array_equal, unseeded(), unseeded()))
    assert all(map(np.array_equal, seeded(), seeded())) and all(map(np.array_equal, seeded(), drawing(7)()))
    assert not any(map(np.array_equal, seeded(), drawing(-7)()))


LOSSES = {  # what is done to u: u8[n] or h: f16[n], and what the error must say
    "bytes over a float": (lambda b, u, h: u / 255.0, "`/` gives fractions"),
    "bytes over an integer": (lambda b, u, h: u / 255, "`/` gives fractions"),
    "bytes over bytes": (lambda b, u, h: u / u, "`/` gives fractions"),
    "one over bytes": (lambda b, u, h: b.reciprocal(u), "`/` gives fractions"),
    "divide by a float": (lambda b, u, h: b.divide(u, 255.0), "255.0 is a float"),
    "an array over a float": (lambda b, u, h: b.divide(np.uint8([128]), 255.0), "255.0 is a float"),
    "a complex factor": (lambda b, u, h: h * 1j, "float16 cannot hold 1j"),
    "a factor beyond any float": (lambda b, u, h: h * 10**400, "float16 cannot hold 1000"),
    "a mask from `!=`": (lambda b, u, h: h * (h != 0), "use equal and not_equal"),
    "a mask from `==`": (lambda b, u, h: b.logical_or(h < 0, u == 0), "use equal and not_equal"),
    "times a whole float": (lambda b, u, h: 2.0 * u, "2.0 is a float"),
    "plus a NumPy float": (lambda b, u, h: u + np.float32(1), "1.0 is a float"),
    "minus an array of floats": (lambda b, u, h: b.subtract(u, f32(128)), "is a float"),
    "a product with floats": (lambda b, u, h: b.reshape(u, [-1, 1]) @ f32(2), "is a float"),
    "a float for an exponent": (lambda b, u, h: u**2.0, "2.0 is a float"),
    "a negative exponent": (lambda b, u, h: b.cast(u, "int32") ** -1, "gives fractions"),
    "a fractional scale": (lambda b, u, h: b.scale(u, 1 / 255), "uint8 cannot hold 0.0039"),
    "a negative bias": (lambda b, u, h: b.scale(u, 1, -128), "uint8 cannot hold -128"),
    "a fractional alpha": (lambda b, u, h: b.matmul(u, u, alpha=0.5), "uint8 cannot hold 0.5"),
    "dropout": (lambda b, u, h: b.dropout_infer(u), "uint8 cannot hold 0.5"),
    "a mean": (lambda b, u, h: b.reduce_mean(u), "has fractions"),
    "an average": (lambda b, u, h: b.pool1d(b.reshape(u, [1, 1, -1]), "avg", 2), "fractions"),
    "a comparison": (lambda b, u, h: u < 256, "uint8 cannot hold 256"),
    "a comparison with a size": (lambda b, u, h: u < u.shape[0], "uint8 cannot hold n"),
    "a bound": (lambda b, u, h: b.clip(u, -1, 9), "uint8 cannot hold -1"),
    "a fractional fill": (lambda b, u, h: b.fill_constant([2], 0.5, dtype="int32"), "int32 cannot hold 0.5"),
    "a fill of bools": (lambda b, u, h: b.fill_constant([2], 2, dtype="bool"), "bool cannot hold 2"),
    "NaN as an integer": (lambda b, u, h: b.constant(np.nan, dtype="int64"), "int64 cannot hold nan"),
    "an array that wraps": (lambda b, u, h: b.constant(np.array([-1]), dtype="uint8"), "uint8 cannot hold"),
    "a constant that overflows": (lambda b, u, h: b.constant(1e39), "float32 cannot hold"),
    "a fill that vanishes": (
        lambda b, u, h: b.fill_constant([2], 1e-9, dtype="float16"),
        "cannot hold 1e-09",
    ),
    "a mask that overflows": (lambda b, u, h: b.select(h > 0, h, -1e9), "float16 cannot hold"),
    "a pad that overflows": (lambda b, u, h: b.pad(h, [(1, 1)], 1e5), "float16 cannot hold"),
    "an assignment": (lambda b, u, h: b.slice_assign(h, 1e5, [0], [0], [1]), "float16 cannot hold"),
    "one_hot": (lambda b, u, h: b.one_hot(u, 0.9, 0.1, 4, dtype="int32"), "int32 cannot hold 0.9"),
    "a range of fractions": (lambda b, u, h: b.arange(0, 1, 0.25), "int64 cannot hold"),
    "a range that wraps": (lambda b, u, h: b.arange(0, 257, dtype="uint8"), "uint8 cannot hold"),
    "a range to a size": (lambda b, u, h: b.arange(0, u.shape[0], dtype="uint8"), "uint8 cannot hold n"),
    "whole numbers as floats": (lambda b, u, h: b.randint([2], 0, 5, dtype="float32"), "not a range"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_number_never_loses_its_meaning_to_a_dtype(name):
    action, message = LOSSES[name]
    b = oarlock.NetBuilder()
    with pytest.raises(oarlock.OarlockError, match=message):
        action(b, b.create_input("uint8", ["n"]), b.create_input("float16", ["n"]))


KEPT = {  # what is done to an array of a dtype, and the result
    "a large divisor": (lambda b, x: x / 2.0**20, "float16", [1024], [2.0**-10]),
    "a large factor": (lambda b, x: b.multiply(x, 1e5), "float16", [0, 0.5], [0, 49984]),
    "a small factor": (lambda b, x: b.scale(x, 2.0**-30), "float16", [2**15], [2.0**-15]),
    "a factor beyond float32": (lambda b, x: x * 2.0**130, "float32", [0, 2.0**-100], [0, 2**30]),
    "a bound beyond float16": (lambda b, x: x > 1e5, "float16", [np.inf, 6e4], [True, False]),
    "a bound below float16": (lambda b, x: x < 1e-9, "float16", [0, 1], [True, False]),
    "a size beyond float16": (lambda b, x: x / x.shape[0], "float16", [2**15] * 2**16, [0.5] * 2**16),
    "a whole float as a bound": (lambda b, x: b.clip(x, 1.0, 9.0) >= 9.0, "uint8", [0, 254], [False, True]),
    "floor division": (lambda b, x: x // 2, "int8", [-3, 3], [-2, 1]),
    "all the bytes": (lambda b, x: b.arange(0, 256, dtype="uint8"), "bool", [], list(range(256))),
}


@pytest.mark.parametrize("name", KEPT)
def test_numbers_at_the_edge_of_a_dtype(name):
    action, dtype, x, expected = KEPT[name]
    b = oarlock.NetBuilder()
    assert oarlock.compile(b.build(action(b, b.create_input(dtype, [None]))))(x).tolist() == expected


FEEDS = {  # a dtype, what is fed, and whether that fits
    "a byte too large": ("uint8", [256], False),
    "a negative byte": ("uint8", [np.int64(-1)], False),
    "arrays in a list": ("int8", [np.array(300)], False),
    "a fraction": ("int32", [1.5], False),
    "an integer for a bool": ("bool", [2], False),
    "beyond int64": ("int64", [2**63], False),
    "beyond any integer": ("int64", [2**70], False),
    "beyond float32": ("float32", [1e39], False),
    "beyond float16": ("float16", [70_000], False),
    "text": ("float32", ["1"], False),
    "nothing": ("int64", [], True),
    "infinity": ("float16", [np.inf, 1], True),
    "the ends of int64": ("int64", [-(2**63), 2**63 - 1], True),
    "the end of uint64": ("uint64", [2**64 - 1], True),
    "bytes for integers": ("int32", [np.uint8(200)], True),
}


@pytest.mark.parametrize("name", FEEDS)
def test_a_list_is_fed_as_it_is_or_refused(name):
    dtype, numbers, fits = FEEDS[name]
    b = oarlock.NetBuilder()
    model = oarlock.compile(b.build(b.create_input(dtype, [None], "x")))
    with nullcontext() if fits else pytest.raises(oarlock.OarlockError, match="input 'x'"):
        assert model(numbers).tolist() == numbers


def test_signatures_show_names_and_defaults():
    b = oarlock.NetBuilder()
    assert list(inspect.signature(b.conv2d).parameters)[:4] == ["x", "w", "strides", "paddings"]
    assert inspect.signature(b.add).parameters["axis"].default == -1
    assert list(inspect.signature(b.exp).parameters) == ["x"]


def test_the_manual_lists_every_method():
    manual = (Path(__file__).parents[2] / "docs" / "builder.md").read_text(encoding="utf-8")
    assert not [name for name in dir(oarlock.NetBuilder) if name[0] != "_" and f"`{name}`" not in manual]


def filter_of(b, *shape):
    return b.fill_constant(shape, 1.0)


MISTAKES = {  # what is done to x: f32[2, 6, 5, 5], and what the error must say
    "groups": (lambda b, x: b.conv2d(x, filter_of(b, 5, 3, 3, 3), groups=2), r"conv2d.*groups=2 .* 5 output"),
    "channels": (lambda b, x: b.conv2d(x, filter_of(b, 4, 4, 3, 3)), r"conv2d.*channels.*6 is not 4"),
    "no groups": (lambda b, x: b.conv2d(x, filter_of(b, 4, 6, 3, 3), groups=0), r"conv2d.*groups=0"),
    "stride": (
        lambda b, x: b.conv2d(x, filter_of(b, 4, 6, 3, 3), strides=[0, 1]),
        r"conv2d.*strides \[0, 1\]",
    ),
    "paddings": (
        lambda b, x: b.conv2d(x, filter_of(b, 4, 6, 3, 3), paddings=[1, 1, 1]),
        r"paddings \[1, 1, 1\]",
    ),
    "layout": (lambda b, x: b.conv2d(x, filter_of(b, 4, 6, 3, 3), data_format="CHWN"), r"conv2d.*'CHWN'"),
    "window": (lambda b, x: b.conv2d(x, filter_of(b, 4, 6, 7, 7)), r"conv2d.*5 is less than 7"),
    "output size": (
        lambda b, x: b.conv2d_transpose(x, filter_of(b, 6, 2, 3, 3), strides=2, output_size=[13, 11]),
        r"conv2d_transpose.*output_size \[13, 11\]",
    ),
    "an array for a filter": (lambda b, x: b.conv2d(x, np.ones((4, 6, 3, 3))), r"conv2d.*w must .* ndarray"),
    "broadcast": (lambda b, x: b.broadcast_to(x, [2, 6, 5, 4]), r"broadcast_to.*\[2, 6, 5, 4\]"),
    "broadcast axes": (lambda b, x: b.broadcast_to(x, [2, 6, 5, 5], [0, 1]), r"broadcast_axes=\[0, 1\]"),
    "operands": (lambda b, x: b.add(x, filter_of(b, 4)), r"add.*f32\[4\].*5 is not 4"),
    "dtypes": (lambda b, x: x + b.cast(x, "int32"), r"add.*i32.*dtypes differ"),
    "a fraction of integers": (lambda b, x: b.cast(x, "int8") * 0.5, r"int8 cannot hold 0.5"),
    "a constant out of range": (lambda b, x: b.constant([300], dtype="int8"), r"constant.*300"),
    "a fill out of range": (
        lambda b, x: b.pad(b.cast(x, "int8"), [(1, 1)] * 4, 300),
        r"pad.*cannot hold 300",
    ),
    "integers to exp": (lambda b, x: b.exp(b.cast(x, "int32")), r"exp.*takes float"),
    "axis": (lambda b, x: b.reduce_sum(x, [4]), r"reduce_sum.*axis 4"),
    "reshape": (lambda b, x: b.reshape(x, [7, -1]), r"reshape.*\[7, 42\]"),
    "a fractional size": (lambda b, x: b.reshape(x, [1.5, -1]), r"reshape.*1.5"),
    "split": (lambda b, x: b.split(x, 4, 1), r"split.*do not add up"),
    "squeeze": (lambda b, x: b.squeeze(x, [1]), r"squeeze.*axis 1"),
    "pooling type": (lambda b, x: b.pool2d(x, "min", 2), r"pool2d.*'min'"),
    "a shape that is no list": (lambda b, x: b.reshape(x, 300), r"reshape.*shape=300"),
    "dtype": (lambda b, x: b.create_input("complex64", [1]), r"create_input.*complex64"),
    "size": (lambda b, x: b.create_input("float32", [-2], "z"), r"z.shape\[0\] is -2"),
    "name": (lambda b, x: b.create_input("float32", [1], "x"), r"already an input named 'x'"),
    "another builder's input": (lambda b, x: oarlock.NetBuilder().build([x]), r"build.*'x'.*not an input"),
    "an unknown op": (lambda b, x: b.append_instruction("frobnicate", {"X": x}), r"frobnicate"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_an_error_names_the_op_and_the_value(mistake):
    action, message = MISTAKES[mistake]
    b = oarlock.NetBuilder()
    with pytest.raises(oarlock.OarlockError, match=f"(?s){message}"):
        action(b, b.create_input("float32", [2, 6, 5, 5], "x"))


@pytest.mark.parametrize("use", [lambda x: x if x > 0 else -x, lambda x: 0 < x < 1, lambda x: max(x, -x)])
def test_python_cannot_decide_a_comparison(use):
    with pytest.raises(oarlock.OarlockError, match="no truth value"):
        use(oarlock.NetBuilder("choice").create_input("float32", [3], "x"))
