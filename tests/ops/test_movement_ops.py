"""Ops that reshape, slice, pad, rearrange and index, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock import ops
from oarlock.errors import InputError
from oarlock.ir import interpret
from oarlock.passes.gradients import vjp
from oarlock.testing.checks import Case, build_graph, check_output
from tests.ops.rows import DTYPES, differentiable, each, f32, i64, resizable, row


def assigned(x, index, values, combine=None):
    y = x.copy()
    if combine:
        combine.at(y, index, values)
    else:
        y[index] = values
    return y


def depth_to_space(x, blocks_first):
    n, c, h, w = x.shape
    y = np.empty((n, c // 4, 2 * h, 2 * w))
    for k, (i, j) in enumerate(np.ndindex(2, 2)):
        y[:, :, i::2, j::2] = x[:, k * (c // 4) : (k + 1) * (c // 4)] if blocks_first else x[:, k::4]
    return y


def extending(mode):
    pads = [(2, 1), (0, 9)]
    return row(lambda x: ops.extend(x, pads, mode), lambda x: np.pad(x, pads, mode), [3, 4])


def scattering(combine, ufunc):
    return row(
        lambda x, u, i: ops.scatter(x, i, u, 1, combine),
        lambda x, u, i: assigned(x, np.s_[:, i], u, ufunc),
        [2, 5],
        [2, 4],
        i64(3, 0, -2, 3),
    )


ROWS = {
    "reshape": row(
        lambda x: ops.reshape(x, [-1, 2, x.shape[0]]), lambda x: x.reshape(-1, 2, len(x)), [3, 4], fixed=[1]
    ),
    "flatten": row(lambda x: ops.flatten(x, 1, 2), lambda x: x.reshape(len(x), -1, x.shape[3]), [2, 3, 4, 2]),
    "squeeze and expand": row(
        lambda x: ops.expand_dims(ops.squeeze(x, 1), [0, -1]), lambda x: x[None, :, 0, :, None], [2, 1, 3]
    ),
    "transpose": row(lambda x: ops.transpose(x, [2, 0, 1]), lambda x: x.transpose(2, 0, 1), [2, 3, 19]),
    "move and swap axes": row(
        lambda x: [ops.move_axis(x, 0, -1), ops.swap_axes(x, 0, 2)],
        lambda x: [np.moveaxis(x, 0, -1), x.swapaxes(0, 2)],
        [2, 3, 4],
    ),
    "broadcast": row(
        lambda x: ops.broadcast_to(x, [2, x.shape[0], 5]),
        lambda x: np.broadcast_to(x, [2, len(x), 5]),
        [3, 1],
    ),
    "slice": row(
        lambda x: ops.slice_axes(x, [1, 0], [1, -3], [99, -1], [2, 1]), lambda x: x[-3:-1, 1::2], [4, 7]
    ),
    "slice backwards": row(lambda x: ops.slice_axis(x, 0, -2, None, -3), lambda x: x[-2::-3], [9, 2]),
    "empty slice": row(lambda x: ops.slice_axis(x, 0, 3, 1), lambda x: x[3:1], [4, 2]),
    "slice assignment": row(
        lambda x, u: ops.slice_assign(x, u, [0, 1], [1, -1], [3, None], [1, -2]),
        lambda x, u: assigned(x, np.s_[1:3, ::-2], u),
        [4, 5],
        [3],
    ),
    "flip": row(lambda x: ops.flip(x, [0, -1]), lambda x: x[::-1, :, ::-1], [2, 3, 17]),
    "split": row(lambda x: ops.split(x, 1, [1, 0, 3]), lambda x: np.split(x, [1, 1], 1), [2, 4], fixed=[1]),
    "unstack": row(lambda x: ops.unstack(x, 1), lambda x: list(x.T), [3, 2], fixed=[1]),
    "concat": row(lambda a, b: ops.concat([a, b, a], -1), lambda a, b: np.hstack([a, b, a]), [2, 3], [2, 18]),
    "stack": row(lambda x: ops.stack([x, -x], -1), lambda x: np.stack([x, -x], -1), [2, 3]),
    "pad": row(
        lambda x, fill: ops.pad(x, [(1, 0), (2, 3)], fill),
        lambda x, fill: np.pad(x, [(1, 0), (2, 3)], constant_values=fill),
        [2, 3],
        [],
    ),
    "a negative pad crops": row(
        lambda x: ops.pad(x, [(0, 0), (-1, 2)]),
        lambda x: np.pad(x[:, 1:], [(0, 0), (0, 2)]),
        [2, 3],
        fixed=[1],
    ),
    **{f"{mode} padding": extending(mode) for mode in ("reflect", "edge", "wrap")},
    "reflect at one end and crop the other": row(
        lambda x: ops.extend(x, [(-1, 2)], "reflect"), lambda x: np.pad(x, (0, 2), "reflect")[1:], [5]
    ),
    "repeat": row(lambda x: ops.repeat(x, [2, 3]), lambda x: x.repeat(2, 0).repeat(3, 1), [2, 3]),
    "tile": row(lambda x: ops.tile(x, [2, 3]), lambda x: np.tile(x, [2, 3]), [2, 3]),
    "roll": row(lambda x: ops.roll(x, [7, -1], [0, 1]), lambda x: np.roll(x, [7, -1], [0, 1]), [3, 4]),
    "depth to space": row(
        lambda x: [ops.depth_to_space(x, 2, blocks_first=first) for first in (True, False)],
        lambda x: [depth_to_space(x, first) for first in (True, False)],
        [2, 8, 2, 3],
        fixed=[1],
    ),
    "space to depth undoes it": row(
        lambda x: [
            ops.space_to_depth(ops.depth_to_space(x, 2, **options), 2, **options)
            for options in (dict(blocks_first=True), dict(blocks_first=False, channels_last=True))
        ],
        lambda x: [x, x],
        [2, 8, 3, 8],
        fixed=[1, 3],
    ),
    "channel shuffle": row(
        lambda x: ops.shuffle_channels(x, 2), lambda x: x[:, [0, 3, 1, 4, 2, 5]], [2, 6, 2], fixed=[1]
    ),
    "overlapping windows": row(
        ops.Unfold(1, 3, 2, 3),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 7, 1)[:, ::2, ::3],
        [2, 12],
    ),
    "triangles": row(
        lambda x: [ops.tril(x, -1), ops.triu(x, 2)], lambda x: [np.tril(x, -1), np.triu(x, 2)], [2, 3, 4]
    ),
    "a diagonal chosen at run time": row(ops.triu, np.triu, [3, 4], np.array(-1)),
    "eye": row(lambda x: x * ops.eye(*x.shape, 1, "float32"), lambda x: x * np.eye(*x.shape, 1), [3, 4]),
    "ranges": row(
        lambda x: [
            ops.arange(x.shape[0], -2, -3),
            ops.arange(2, x.shape[0]),
            ops.arange(1, 2, 0.3, "float32"),
        ],
        lambda x: [np.arange(len(x), -2, -3), np.arange(2, len(x)), np.arange(1, 2, 0.3)],
        [7],
        smooth=False,
    ),
    "one hot": row(lambda i: ops.one_hot(i, 3, 0), lambda i: np.arange(3)[:, None] == i, i64(2, 0, -1, 3)),
    "take": row(lambda x, i: ops.take(x, i, 1), lambda x, i: x[:, i], [2, 4, 3], i64([3, -1], [0, 3])),
    "take one": row(ops.take, lambda x, i: x[i], [4, 3], np.array(2, np.int32)),
    "take nothing": row(ops.take, lambda x, i: x[i], [4, 3], i64()),
    "take along an axis, broadcasting": row(
        lambda x, i: ops.take_along_axis(x, i, 1),
        lambda x, i: np.take_along_axis(x, i, 1),
        [1, 4],
        i64([3, 3], [0, 1]),
    ),
    "take elements": row(
        lambda x, i: ops.take_elements(x, i, 1), lambda x, i: x[0, i], [3, 4], i64([3, 0, 3])
    ),
    "gather_nd": row(
        ops.gather_nd, lambda x, i: x[i[..., 0], i[..., 1]], [2, 3, 4], i64([[1, 2], [0, -1], [1, 2]])
    ),
    "gather_nd by batch": row(
        lambda x, i: ops.gather_nd(x, i, 1), lambda x, i: x[[0, 1], i[:, 0]], [2, 3, 4], i64([2], [0])
    ),
    "lookup": row(
        lambda t, i: ops.lookup(t, i, 9), lambda t, i: np.stack([t[1], 0 * t[0], t[1]]), [3, 4], i64(1, 9, 1)
    ),
    "compress": row(
        lambda x, m: ops.compress(x, m, 1), lambda x, m: x[:, m], [2, 3], np.array([True, False, True])
    ),
    "nonzero": row(ops.nonzero, lambda x: np.array(np.nonzero(x)), i64([0, 5], [7, 0], [1, 1])),
    "scatter keeps the last": scattering("assign", None),
    **{
        f"scatter by {name}": scattering(name, getattr(np, name))
        for name in ("add", "multiply", "maximum", "minimum")
    },
    "scatter by multiplying with zero": row(
        lambda x, u, i: ops.scatter(x, i, u, 0, "multiply"),
        lambda x, u, i: assigned(x, i, u, np.multiply),
        f32(2, 3, 0),
        f32(0, 5, 0, 0, 4),
        i64(0, 0, 1, 1, 2),
    ),
    "scatter elements": row(
        lambda x, u, i: ops.scatter_elements(x, i, u, 1, "add"),
        lambda x, u, i: assigned(x, (0, i), u, np.add),
        [3, 4],
        [1, 3],
        i64([3, 0, 3]),
    ),
    "scatter_nd": row(
        lambda x, u, i: ops.scatter_nd(x, i, u),
        lambda x, u, i: assigned(x, tuple(i.T), u),
        [2, 3, 4],
        [2, 4],
        i64([1, 2], [0, -1]),
    ),
}


@each(ROWS)
def test_outputs(case):
    case.check()


@each(ROWS, differentiable)
def test_gradients(case):
    case.check_gradient()


@each(ROWS, resizable)
def test_sizes_that_turn_out_to_be_0_or_1(case):
    case.check_small_sizes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_moves_exactly(dtype):
    def build(builder, x):
        joined = ops.concat([ops.pad(ops.flip(x, 0), [(0, 0), (1, 0)]), x], 1)
        return ops.transpose(ops.take(joined, ops.constant([2, 0, 2])), [1, 0])

    def truth(x):
        return np.hstack([np.pad(x[::-1], [(0, 0), (1, 0)]), x])[[2, 0, 2]].T

    check_output(build, Case([[3, 19]], dtype).arrays(-100, 100), truth, tolerance=0)


BOUNDS = st.none() | st.integers(-7, 7) | st.sampled_from([-(2**63), 2**63 - 1])


@settings(max_examples=200)
@given(st.integers(0, 5), BOUNDS, BOUNDS, st.sampled_from([-3, -2, -1, 1, 2, 7]), st.booleans())
def test_a_slice_and_its_gradient_follow_python(n, start, stop, step, dynamic):
    x = np.arange(1, n + 1, dtype=np.float32)
    graph = build_graph(lambda b, x: ops.slice_axis(x, 0, start, stop, step), [x], [[0] * dynamic])
    part = np.s_[start:stop:step]
    y, dx = interpret(vjp(graph, "x0"), [x, x[part]])
    np.testing.assert_array_equal(y, x[part])
    np.testing.assert_array_equal(dx, assigned(0 * x, part, x[part]))


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_is_an_error(index):
    arrays = [f32(1, 2, 3), i64(index)]
    with pytest.raises(InputError, match="out of range"):
        interpret(build_graph(lambda b, x, i: ops.take(x, i), arrays), arrays)
