"""Graphs on which other engines went wrong, compiled with every optimisation and compared with NumPy."""

import numpy as np
import pytest

import oarlock
from oarlock import ops
from oarlock.ir import Graph, Symbol
from oarlock.testing import OpConfig, ProgramConfig, TensorConfig, assert_close, check_passes, random_array


def graph_of(build, *arrays):
    inputs = [ops.parameter(f"x{i}", array.dtype, array.shape) for i, array in enumerate(arrays)]
    return Graph(inputs, build(*inputs)), arrays


def run(build, *arrays):
    graph, _ = graph_of(build, *arrays)
    return oarlock.compile(graph).run(dict(zip(graph.input_names, arrays)))


@pytest.fixture
def random(rng):
    return lambda *shape: random_array(rng, shape, "float32")


def test_an_addend_along_the_width_is_not_a_bias(random):
    x, w, addend = random(1, 8, 4, 4), random(8, 8, 2, 2), random(8)
    (y,) = run(lambda x: [ops.conv(x, ops.constant(w), strides=[2, 2], transposed=True) + addend], x)
    assert_close(y, np.einsum("nihw,iopq->nohpwq", x, w, dtype=float).reshape(1, 8, 8, 8) + addend)


def test_a_full_addend_is_not_a_bias(random):
    x, w, addend = random(1, 136, 7, 7), random(136, 34, 1, 1), random(1, 136, 7, 7)
    (y,) = run(lambda x: [ops.conv(x, ops.constant(w), groups=4) + addend], x)
    mixed = np.einsum("gihw,goi->gohw", x.reshape(4, 34, 7, 7), w.reshape(4, 34, 34), dtype=float)
    assert_close(y, mixed.reshape(addend.shape) + addend)


def test_zero_padding_is_not_a_max_pools_padding():
    def build(x):
        return [ops.pool(ops.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), [3, 3], strides=[3, 3])]

    assert run(build, np.full((1, 1, 4, 4), -5, np.float32))[0].tolist() == [[[[0, 0], [0, 0]]]]


def test_an_addend_is_not_added_to_zero_padding():
    def build(x):
        return [ops.conv(x + 1, ops.full([1, 1, 3], 1, "float32"), pads=[(1, 1)])]

    assert_close(run(build, np.zeros((1, 1, 4), np.float32))[0], [[[2, 3, 3, 2]]])


def test_values_that_could_be_fused_away_are_outputs_too(random):
    x = random(3, 20)
    y, a, s = run(lambda x: [x * (s := ops.sigmoid(a := 1.702 * x)), a, s], x)
    sigmoid = 1 / (1 + np.exp(-1.702 * x.astype(float)))
    assert_close(np.stack([y, a, s]), [x * sigmoid, 1.702 * x, sigmoid])


def test_two_convs_share_a_filter_but_not_their_batch_norms(random):
    w = random(4, 3, 3, 3)
    before, shared = w.copy(), ops.constant(w)

    def normalized(x):
        statistics = [ops.constant(array) for array in (random(4), random(4), random(4), random(4) + 2)]
        return ops.batch_norm(ops.conv(x, shared), *statistics, 1e-5)

    program = graph_of(lambda a, b: [normalized(a), normalized(b)], random(1, 3, 6, 6), random(1, 3, 6, 6))
    check_passes(program, remaining=["transpose", "conv", "transpose"] * 2)
    np.testing.assert_array_equal(w, before)


def test_output_padding_survives_import():
    attrs = dict(strides=[2, 2], paddings=[1, 1], output_padding=[1, 1])
    graph, (x,) = ProgramConfig(
        [OpConfig("conv2d_transpose", {"Input": ["x"], "Filter": ["w"]}, {"Output": ["y"]}, attrs)],
        weights={"w": TensorConfig(data_gen=lambda: np.ones((3, 1, 3, 3), np.float32))},
        inputs={"x": TensorConfig([1, 3, 28, 28])},
        outputs=["y"],
    ).build()
    y = oarlock.compile(graph)(x)
    assert y.shape == (1, 1, 56, 56)
    assert_close(y[0, 0, -1, 1::2][:-1], np.convolve(x[0, :, -1].sum(0), [1, 1], "valid"))


@pytest.mark.parametrize("rows", [0, Symbol("rows")], ids=["fixed", "dynamic"])
def test_a_product_of_no_rows_is_empty(rows, random):
    x = ops.parameter("x", "float32", [1, rows, 30])
    assert oarlock.compile(Graph([x], [x @ random(30, 8)]))(random(1, 0, 30)).shape == (1, 0, 8)


@pytest.mark.parametrize("copies", [1, 23])
def test_nan_survives_maxima(copies):
    relu, largest = run(lambda x: [ops.relu(x), ops.reduce_max(x)], np.float32([2, np.nan, -2] * copies))
    np.testing.assert_array_equal(relu, [2, np.nan, 0] * copies)
    assert np.isnan(largest)


def test_nan_survives_an_activation_that_was_rewritten():
    def build(x):
        return [ops.hard_swish(x @ np.ones((1, 1), np.float32))]

    assert_close(
        run(build, np.float32([[np.nan], [np.inf], [-4], [1]]))[0].ravel(), [np.nan, np.inf, 0, 2 / 3]
    )


@pytest.mark.parametrize("folded", [False, True], ids=["computed", "folded"])
def test_integers_stay_exact_and_mod_takes_the_divisors_sign(folded):
    arrays = np.int64([2**40]), np.int32([2**31 - 1]), np.int32([-4])

    def build(*inputs):
        a, b, c = map(ops.constant, arrays) if folded else inputs
        return [ops.divide(a, 11), ops.divide(b, 11), c % 6]

    assert [y.item() for y in run(build, *arrays)] == [99955602525, 195225786, 2]


def spelled_out(x):
    centred = x - ops.mean(x, keepdims=True)
    return centred / ops.sqrt(ops.mean(centred**2, keepdims=True) + 1e-5)


@pytest.mark.parametrize("norm", [lambda x: ops.layer_norm(x, None, None, 0, 1e-5), spelled_out])
def test_layer_norm_of_large_close_numbers(norm):
    (y,) = run(lambda x: [norm(x)], np.float32([80000, 80001, 80002, 80003]))
    assert_close(y, np.array([-1.5, -0.5, 0.5, 1.5]) / np.sqrt(1.25 + 1e-5))


def test_no_state_is_left_between_runs(random):
    def model():
        x = ops.parameter("x", "float32", [Symbol("n"), 3, Symbol("h"), Symbol("w")])
        y = ops.relu(ops.conv(x, ops.constant(random(16, 3, 3, 3)), pads=[(1, 1)] * 2))
        y = y * ops.sigmoid(ops.mean(y, [2, 3], keepdims=True))
        return oarlock.compile(
            Graph([x], [ops.conv(y, ops.constant(random(16, 16, 3, 3)), pads=[(1, 1)] * 2)])
        )

    ours, other, x = model(), model(), random(1, 3, 9, 11)
    first = ours(x)
    ours(np.full((2, 3, 17, 30), np.nan, np.float32))
    other(random(3, 3, 5, 4))
    np.testing.assert_array_equal(ours(x), first)
    for row in ours(np.concatenate([x] * 3)):
        assert_close(row, first[0], 1e-6)
