"""Elementwise primitives and their compositions, against Python's own arithmetic."""

import math
import operator

import numpy as np
import pytest

from oarlock import ops
from oarlock.ir import as_dtype, interpret
from oarlock.testing.checks import Case, build_graph, check_gradient, check_output
from tests.ops.rows import DTYPES, FLOATS, INF, NAN, differentiable, each, f32, i64, row


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def softplus(x):
    return math.log1p(math.exp(x))


ANYWHERE, POSITIVE, INSIDE_ONE = (-4, 4), (1.1, 9), (-0.9, 0.9)
# fmt: off
SCALAR_FUNCTIONS = {  # family: the range of its inputs, and each function with its meaning for one number
    "exponential": (ANYWHERE, {
        ops.exp: math.exp, ops.expm1: math.expm1, ops.sinh: math.sinh, ops.cosh: math.cosh,
        ops.tanh: math.tanh, ops.asinh: math.asinh, ops.erf: math.erf, ops.sigmoid: sigmoid,
    }),
    "circular": (INSIDE_ONE, {
        ops.sin: math.sin, ops.cos: math.cos, ops.tan: math.tan, ops.asin: math.asin, ops.acos: math.acos,
        ops.atan: math.atan, ops.atanh: math.atanh,
    }),
    "roots and logarithms": (POSITIVE, {
        ops.sqrt: math.sqrt, ops.cbrt: math.cbrt, ops.rsqrt: lambda x: x**-0.5, ops.log: math.log,
        ops.log1p: math.log1p, ops.log2: math.log2, ops.log10: math.log10, ops.acosh: math.acosh,
        ops.reciprocal: lambda x: 1 / x, ops.square: lambda x: x**2,
    }),
    "signs and rounding": (ANYWHERE, {
        ops.negative: operator.neg, ops.absolute: abs, ops.sign: lambda x: (x > 0) - (x < 0),
        ops.floor: math.floor, ops.ceil: math.ceil, ops.trunc: math.trunc, ops.rint: round,
    }),
    "piecewise activations": ((-8, 8), {
        ops.relu: lambda x: max(x, 0),
        ops.relu6: lambda x: min(max(x, 0), 6),
        ops.hard_sigmoid: lambda x: min(max(x + 3, 0), 6) / 6,
        ops.hard_swish: lambda x: x * min(max(x + 3, 0), 6) / 6,
        lambda x: ops.leaky_relu(x, 0.1): lambda x: max(x, x / 10),
        lambda x: ops.thresholded_relu(x, 1.01, -1): lambda x: x if x > 1.01 else -1,
        lambda x: ops.shrink(x, 1.01, 0.5): lambda x: x - math.copysign(0.5, x) if abs(x) > 1.01 else 0,
    }),
    "smooth activations": (ANYWHERE, {
        ops.swish: lambda x: x * sigmoid(x),
        lambda x: ops.swish(x, 1.7): lambda x: x * sigmoid(1.7 * x),
        ops.gelu: lambda x: x * math.erfc(-x / math.sqrt(2)) / 2,
        lambda x: ops.gelu(x, True): lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
        ops.softplus: softplus,
        lambda x: ops.softplus(x, 3): lambda x: softplus(3 * x) / 3,
        ops.log_sigmoid: lambda x: math.log(sigmoid(x)),
        ops.softsign: lambda x: x / (1 + abs(x)),
        ops.mish: lambda x: x * math.tanh(softplus(x)),
        ops.tanh_shrink: lambda x: x - math.tanh(x),
        lambda x: ops.elu(x, 2): lambda x: x if x > 0 else 2 * math.expm1(x),
        lambda x: ops.celu(x, 2): lambda x: x if x > 0 else 2 * math.expm1(x / 2),
        ops.selu: lambda x: 1.0507009873554805 * (x if x > 0 else 1.6732632423543772 * math.expm1(x)),
    }),
}
BINARY_FUNCTIONS = {
    ops.add: operator.add, ops.subtract: operator.sub, ops.multiply: operator.mul,
    ops.divide: operator.truediv, ops.floor_divide: operator.floordiv, ops.mod: operator.mod,
    ops.fmod: math.fmod, ops.power: math.pow, ops.atan2: math.atan2, ops.maximum: max, ops.minimum: min,
    ops.logaddexp: lambda a, b: math.log(math.exp(a) + math.exp(b)),
}
INTEGER_FUNCTIONS = {
    ops.add: operator.add, ops.subtract: operator.sub, ops.multiply: operator.mul,
    ops.divide: lambda a, b: b and abs(a) // abs(b) * (-1 if a * b < 0 else 1),
    ops.floor_divide: lambda a, b: b and a // b,
    ops.mod: lambda a, b: b and a % b,
    ops.fmod: lambda a, b: b and abs(a) % abs(b) * (-1 if a < 0 else 1),
    ops.maximum: max, ops.minimum: min,
    ops.bitwise_and: operator.and_, ops.bitwise_or: operator.or_, ops.bitwise_xor: operator.xor,
    ops.less: operator.lt, ops.less_equal: operator.le, ops.greater: operator.gt,
    ops.greater_equal: operator.ge, ops.equal: operator.eq, ops.not_equal: operator.ne,
}
# fmt: on


def all_of(table):
    """A build and a truth that apply every function of a table."""
    return (
        lambda builder, *xs: [function(*xs) for function in table],
        lambda *xs: [np.vectorize(meaning, otypes=[float])(*xs) for meaning in table.values()],
    )


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "float16", pytest.param("bfloat16", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("family", SCALAR_FUNCTIONS)
def test_functions_of_one_number(family, dtype):
    interval, table = SCALAR_FUNCTIONS[family]
    build, truth = all_of(table)
    check_output(build, Case([[37]], dtype).arrays(*interval), truth)


@pytest.mark.parametrize("family", SCALAR_FUNCTIONS)
def test_gradients_of_functions_of_one_number(family):
    interval, table = SCALAR_FUNCTIONS[family]
    check_gradient(all_of(table)[0], Case([[37]]).arrays(*interval))


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_two_numbers_broadcast(dtype):
    build, truth = all_of(BINARY_FUNCTIONS)
    check_output(build, Case([[3, 1, 5], [4, 1]], dtype).arrays(0.5, 3), truth)


def test_gradients_of_two_numbers_are_summed_over_broadcast_axes():
    check_gradient(all_of(BINARY_FUNCTIONS)[0], Case([[3, 1, 5], [4, 1]]).arrays(0.5, 3))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_integers_are_exact_and_wrap(dtype):
    info = np.iinfo(dtype)
    edges = [n for n in (info.min, -7, -4, -1, 0, 1, 6, 11, info.max - 1, info.max) if n >= info.min]

    def wrapped(meaning):
        exact = [[meaning(a, b) for b in edges] for a in edges]
        return np.array([[(n - info.min) % 2**info.bits + info.min for n in line] for line in exact], dtype)

    column = np.array(edges, dtype)
    expected = [wrapped(meaning) for meaning in INTEGER_FUNCTIONS.values()]
    check_output(all_of(INTEGER_FUNCTIONS)[0], [column[:, None], column], lambda a, b: expected)


SPECIALS = f32(NAN, INF, -INF, 0, -1.5, 3e38)
BITS = np.array([0, 1, -1, 96, -128], np.int8)
EDGES = {
    "nan goes through relu, max and min": row(
        lambda x: [ops.relu(x), ops.minimum(0, x), ops.clip(x, -1, 1)],
        lambda x: [f32(2, NAN, 0), f32(0, NAN, -2), f32(1, NAN, -1)],
        f32(2, NAN, -2),
        smooth=False,
    ),
    "classes of floats": row(
        lambda x: [ops.is_nan(x), ops.is_inf(x), ops.is_finite(x)],
        lambda x: [np.isnan(x), np.isinf(x), np.isfinite(x)],
        SPECIALS,
        smooth=False,
    ),
    "integers are finite": row(
        lambda x: [ops.is_nan(x), ops.is_inf(x), ops.is_finite(x)], lambda x: [x != x, x != x, x == x], BITS
    ),
    "isclose": row(
        lambda a, b: [ops.isclose(a, b, 0.5, 0.25), ops.isclose(a, b, equal_nan=True)],
        lambda a, b: [np.isclose(a, b, 0.5, 0.25), np.isclose(a, b, equal_nan=True)],
        f32(NAN, INF, -INF, 0, 1, 2)[:, None],
        f32(NAN, INF, -INF, 0, 0.25, 1.000001, 3),
        smooth=False,
    ),
    "activations far from zero": row(
        lambda x: [ops.softplus(x), ops.log_sigmoid(x), ops.elu(x), ops.sigmoid(x)],
        lambda x: [np.logaddexp(x, 0), -np.logaddexp(-x, 0), np.maximum(x, -1), (x > 0) * 1.0],
        f32(-INF, -1e4, -200, 200, 1e4, INF),
        smooth=False,
    ),
    "activations at zero and far from it have slopes": row(
        lambda x: [ops.softplus(x), ops.elu(x), ops.mish(x)],
        lambda x: [np.logaddexp(x, 0), np.where(x > 0, x, np.expm1(x)), x * np.tanh(np.logaddexp(x, 0))],
        f32(-100, 0, 100),
    ),
    "logarithms of powers are whole": row(
        lambda x: [
            ops.floor(ops.log2(2**x)),
            ops.floor(ops.log10(ops.constant(10.0 ** np.arange(11), "float32"))),
        ],
        lambda x: [x, np.arange(11)],
        np.arange(-30, 31, dtype=np.float32),
        smooth=False,
    ),
    "halves": row(
        lambda x: [ops.rint(x), ops.round_half_away(x)],
        lambda x: [f32(-2, 0, 0, 0, 2, 2), f32(-3, -1, 0, 1, 2, 3)],
        f32(-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5),
        smooth=False,
    ),
    "powers of zero and negative numbers": row(lambda x: x**2 + x**0, lambda x: x * x + 1, f32(0, -3, 2)),
    "integer powers": row(
        ops.power, lambda a, b: i64(3**39, 1, 0, -1, 1), i64(3, 0, 2, -1, -1), i64(39, 0, -1, -3, -2)
    ),
    "floats saturate as integers": row(
        lambda x: [ops.cast(x, dtype) for dtype in ("int8", "uint8", "int64", "bool")],
        lambda x: [
            [0, 127, -128, 0, -1, 127],
            [0, 255, 0, 0, 0, 255],
            [0, 2**63 - 1, -(2**63), 0, -1, 2**63 - 1],
            [True, True, True, False, True, True],
        ],
        SPECIALS,
        smooth=False,
    ),
    "bits": row(
        lambda x: [ops.clz(x), ops.popcount(x), ~x, x << 1, x >> 1, ops.logical_right_shift(x, 1)],
        lambda x: [[8, 7, 0, 1, 0], [0, 1, 8, 2, 1], -x - 1, x + x, x // 2, [0, 0, 127, 48, 64]],
        BITS,
    ),
    "logic on any dtype": row(
        lambda a, b: [ops.logical_and(a, b), ops.logical_or(a, b), ops.logical_xor(a, b), ops.logical_not(a)],
        lambda a, b: [np.logical_and(a, b), np.logical_or(a, b), np.logical_xor(a, b), a == 0],
        f32(0, 0.5, NAN)[:, None],
        i64(0, 256),
        smooth=False,
    ),
    "bitcast": row(
        lambda x: ops.bitcast(x, "int32"), lambda x: [[0x3F800000, -(2**31)]], f32(1, -0.0), smooth=False
    ),
    "where": row(lambda a, b: ops.where(a > 0, a, b), lambda a, b: np.where(a > 0, a, b), [3, 4], [2, 1, 4]),
    "a cast between floats": row(lambda x: ops.cast(x * x, "float64"), lambda x: x * x, f32(0.5, 3)),
}


@each(EDGES)
def test_edges(case):
    case.check()


@each(EDGES, differentiable)
def test_gradients_at_edges(case):
    case.check_gradient()


def test_a_precise_run_sees_the_bits_of_the_declared_dtype():
    graph = build_graph(lambda b, x: ops.bitcast(x + x, "int32"), [f32(0.5)])
    assert interpret(graph, [f32(0.5)], precise=True)[0].tolist() == [0x3F800000]


@pytest.mark.parametrize("source", ["bool", "int64", "float16", "float32"])
def test_casts_between_all_dtypes(source):
    x = np.array([0, 1, 2.75, 100]).astype(source)
    check_output(
        lambda b, x: [ops.cast(x, dtype) for dtype in DTYPES],
        [x],
        lambda x: [x.astype(as_dtype(dtype)) for dtype in DTYPES],
    )
