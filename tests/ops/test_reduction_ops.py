"""Reductions, scans, sorting, normalisation and matrix products, against float64 NumPy."""

import numpy as np
import pytest

from oarlock import ops
from oarlock.errors import GraphError
from oarlock.ir import interpret
from oarlock.testing.checks import build_graph, cases, check_gradient, check_output
from tests.ops.rows import FLOATS, INF, NAN, differentiable, each, f32, i64, resizable, row


def standard(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def channels(v):
    return v[:, None]


def reducing(function, truth):
    return row(
        lambda x: [function(x, [0, 2]), function(x, -1, True)],
        lambda x: [truth(x, (0, 2)), truth(x, -1, keepdims=True)],
        [3, 4, 5],
    )


TIES = f32([1, 3, NAN, 3, NAN], [2, -INF, 2, -INF, 0])
ROWS = {
    "sum": reducing(ops.reduce_sum, np.sum),
    "product": reducing(ops.reduce_prod, np.prod),
    "maximum": reducing(ops.reduce_max, np.max),
    "minimum": reducing(ops.reduce_min, np.min),
    "mean": reducing(ops.mean, np.mean),
    "variance": reducing(ops.variance, np.var),
    "logsumexp": reducing(ops.logsumexp, np.logaddexp.reduce),
    "products with zeros": row(
        lambda x: ops.reduce_prod(x, 1), lambda x: x.prod(1), f32([2, 0, 3], [0, 4, 0], [1, 2, 3])
    ),
    "norms": row(
        lambda x: [ops.norm(x, p, 1) for p in (0, 1, 2, 3, INF, -INF)],
        lambda x: [np.linalg.norm(x, p, 1) for p in (0, 1, 2, 3, INF, -INF)],
        [3, 5],
    ),
    "all and any": row(
        lambda x: [ops.reduce_all(x, 1), ops.reduce_any(x, 1)],
        lambda x: [x.all(1), x.any(1)],
        i64([0, 0], [0, 2], [1, 2]),
    ),
    "nan wins": row(
        lambda x: [ops.reduce_max(x, 1), ops.reduce_min(x, 1)],
        lambda x: [x.max(1), x.min(1)],
        TIES,
        smooth=False,
    ),
    "logsumexp of extremes": row(
        lambda x: ops.logsumexp(x, 1),
        lambda x: np.logaddexp.reduce(x, 1),
        f32([1000, 1000], [-INF, -INF], [INF, 0]),
        smooth=False,
    ),
    "the mean of small integers does not overflow": row(
        ops.mean, lambda x: -99, np.array([-100] * 199 + [-1], np.int8), fixed=[0]
    ),
    "sums of int64 are exact": row(ops.reduce_sum, np.sum, i64(2**60, 1, 2)),
    "running sums": row(
        lambda x: [ops.cumsum(x, 1), ops.cumsum(x, 0, exclusive=True), ops.cumsum(x, 1, True, reverse=True)],
        lambda x: [x.cumsum(1), x.cumsum(0) - x, x.sum(1, keepdims=True) - x.cumsum(1)],
        [3, 5],
    ),
    "running products": row(
        lambda x: ops.scan("multiply", x, 1), lambda x: x.cumprod(1), f32([2, 0, 3, 0], [1, 2, 3, 4])
    ),
    "running maxima": row(lambda x: ops.scan("maximum", x, 1), lambda x: np.maximum.accumulate(x, 1), [2, 9]),
    "sort": row(
        lambda x: [ops.sort(x, 0), ops.sort(x, 1, True)], lambda x: [np.sort(x, 0), -np.sort(-x, 1)], [4, 9]
    ),
    "sorting is stable and puts nan last": row(
        lambda x: [ops.argsort(x), ops.argsort(x, descending=True)],
        lambda x: [i64([0, 1, 3, 2, 4], [1, 3, 4, 0, 2]), i64([2, 4, 1, 3, 0], [0, 2, 4, 1, 3])],
        TIES,
        fixed=[0, 1],
        smooth=False,
    ),
    "top k": row(
        lambda x: [*ops.top_k(x, 2), *ops.top_k(x, 1, 0), *ops.top_k(x, 1, largest=False)],
        lambda x: [
            *(-np.sort(-x)[:, [0, 1]], np.argsort(-x)[:, [0, 1]]),
            *(x.max(0, keepdims=True), x.argmax(0, keepdims=True)),
            *(x.min(1, keepdims=True), x.argmin(1, keepdims=True)),
        ],
        [3, 6],
    ),
    "argmax and argmin": row(
        lambda x: [ops.argmax(x, 1), ops.argmin(x, 1), ops.argmax(x, 1, last=True)],
        lambda x: [x.argmax(1), x.argmin(1), x.shape[1] - 1 - x[:, ::-1].argmax(1)],
        TIES,
        smooth=False,
    ),
    "softmax": row(
        lambda x: [ops.softmax(x), ops.softmax(x, 0)], lambda x: [softmax(x, 1), softmax(x, 0)], [3, 19]
    ),
    "log softmax": row(ops.log_softmax, lambda x: np.log(softmax(x, 1)), [3, 5]),
    "log softmax near zero": row(
        lambda x: ops.log_softmax(x) / ops.constant([3.046e-8, 18, 18]),
        lambda x: -np.ones(3),
        f32(0, -18, -18),
        fixed=[0],
        smooth=False,
    ),
    "softmax of large numbers": row(
        lambda x: [ops.softmax(x), ops.log_softmax(x)],
        lambda x: [f32(0.5, 0, 0.5, 0), f32(0, -2000, 0, -INF) - np.log(2)],
        f32(1000, -1000, 1000, -INF),
        fixed=[0],
        smooth=False,
    ),
    "layer norm": row(
        lambda x, s, b: ops.layer_norm(x, s, b, 1, 1e-5),
        lambda x, s, b: standard(x, (1, 2)) * s + b,
        [2, 3, 4],
        [3, 4],
        [4],
    ),
    "layer norm far from zero": row(
        lambda x: ops.layer_norm(x, None, None, 0, 1e-5),
        lambda x: standard(x, 0),
        f32(0, 1, 2, 3) + 80000,
        smooth=False,
    ),
    "rms norm": row(
        lambda x, s: ops.rms_norm(x, s, -1, 1e-5),
        lambda x, s: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * s,
        [2, 5],
        [5],
    ),
    "group norm": row(
        lambda x, s, b: ops.group_norm(x, s, b, 2, 1e-5),
        lambda x, s, b: standard(x.reshape(2, 2, -1), 2).reshape(x.shape) * channels(s) + channels(b),
        [2, 6, 5],
        [6],
        [6],
    ),
    "group norm, channels last": row(
        lambda x: ops.group_norm(x, None, None, 2, 1e-5, -1),
        lambda x: np.concatenate([standard(half, (1, 2)) for half in np.split(x, 2, 2)], 2),
        [2, 5, 6],
        fixed=[2],
    ),
    "instance norm": row(
        lambda x, s: ops.instance_norm(x, s, None, 1e-5),
        lambda x, s: standard(x, 2) * channels(s),
        [2, 3, 5],
        [3],
    ),
    "batch norm": row(
        lambda x, s, b, m, v: ops.batch_norm(x, s, b, m, v, 1e-5),
        lambda x, s, b, m, v: channels(s / np.sqrt(v + 1e-5)) * (x - channels(m)) + channels(b),
        *([2, 3, 5], [3], [3], [3], f32(0.5, 1, 2)),
    ),
    "local response norm": row(
        lambda x: ops.local_response_norm(x, 1, 2, 0.1, 0.75, 2),
        lambda x: x / (2 + 0.1 * (x * x) @ np.triu(np.tril(np.ones([x.shape[1]] * 2), 1), -2)) ** 0.75,
        [2, 6],
    ),
    "matrix product": row(ops.matmul, np.matmul, [5, 7], [7, 19], fixed=[1]),
    "a batch times one matrix": row(ops.matmul, np.matmul, [2, 3, 7], [7, 4], fixed=[2]),
    "batches broadcast": row(ops.matmul, np.matmul, [2, 1, 3, 4], [3, 4, 5]),
    "vector products": row(
        lambda a, v: [a @ v, v @ ops.swap_axes(a, 1, 2), v @ v],
        lambda a, v: [a @ v, a @ v, v @ v],
        [2, 3, 4],
        [4],
    ),
    "an empty product": row(ops.matmul, np.matmul, [1, 0, 30], [30, 8]),
    "an empty sum of products": row(ops.matmul, np.matmul, [3, 0], [0, 2]),
    "integer products are exact": row(ops.matmul, np.matmul, i64([2**31, 1]), i64([2**30 + 1], [1])),
    "einsum": row(
        lambda a, b: ops.einsum("bij,bkj->ik", a, b),
        lambda a, b: np.einsum("bij,bkj->ik", a, b),
        [2, 3, 4],
        [2, 5, 4],
    ),
}


@each(ROWS)
def test_outputs(case):
    case.check()


@each(ROWS, differentiable)
def test_gradients(case):
    case.check_gradient()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each(ROWS, resizable)
def test_sizes_that_turn_out_to_be_0_or_1(case):
    case.check_small_sizes()


@pytest.mark.parametrize("case", cases([[[2, 5000]]], FLOATS), ids=str)
def test_long_sums_accumulate_in_at_least_float32(case):
    check_output(
        lambda b, x: [ops.reduce_sum(x, 1), ops.cumsum(x, 1), ops.softmax(x), x @ ops.transpose(x, [1, 0])],
        case.arrays(0.5, 1),
        lambda x: [x.sum(1), x.cumsum(1), softmax(x, 1), x @ x.T],
    )


@pytest.mark.parametrize("case", cases([[[3, 40]]], ["float16", "float64"]), ids=str)
def test_gradients_in_other_precisions(case):
    check_gradient(
        lambda b, x: ops.softmax(x), case.arrays(), tolerance=4e-3 if case.dtype == "float16" else None
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: ops.argmax(x, 0), "axis 0 is empty"), (lambda x: ops.top_k(x, 2), "too short for k")],
)
def test_there_is_no_best_of_nothing(function, message):
    with pytest.raises(GraphError, match=message):
        interpret(build_graph(lambda b, x: function(x), [f32(1, 2)], [[0]]), [f32()])
