"""`vjp` on whole graphs, and the checks that the other tests rely on."""

import runpy
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import oarlock
from oarlock import ops
from oarlock.ir import Op, interpret
from oarlock.testing.checks import Case, assert_close, build_graph, check_gradient, check_output
from tests.ops.rows import f32, i64


def test_a_conv_nets_gradients_are_paddles():
    arrays = Case([[4, 3, 10, 10], [8, 3, 3, 3], [8], [8, 4, 2, 2], [4, 5]]).arrays()
    labels = i64(0, 4, 2, 2)

    def ours(b, x, w1, b1, w2, w3):
        y = b.pool2d(b.relu(b.conv2d(x, w1, paddings=1, bias=b1)), "max", 2, 2)
        y = b.reduce_mean(b.gelu(b.conv2d_transpose(y, w2, strides=2)), [2, 3])
        return -b.reduce_mean(b.gather(b.softmax(y @ w3, mode="log"), b.constant(labels[:, None]), 1))

    x, w1, b1, w2, w3 = tensors = [paddle.to_tensor(a.astype("float64"), stop_gradient=False) for a in arrays]
    y = F.max_pool2d(F.relu(F.conv2d(x, w1, b1, padding=1)), 2, 2)
    loss = F.cross_entropy(
        F.gelu(F.conv2d_transpose(y, w2, stride=2)).mean([2, 3]) @ w3, paddle.to_tensor(labels)
    )

    graph = build_graph(ours, arrays, [[2, 3]])
    results = oarlock.compile(oarlock.vjp(graph, graph.input_names))(*arrays, np.array(1, "float32"))
    for got, wanted in zip(results, [loss, *paddle.grad(loss, tensors)], strict=True):
        assert_close(got, wanted.numpy())


def test_the_example_learns_to_read_digits():
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "train_convnet.py")
    assert example["train"](200) > 0.9


def test_names_and_order_of_the_gradient_graph():
    b = oarlock.NetBuilder()
    x, _, y = (b.create_input("float32", ["n"], name) for name in ("x", "unused", "y"))
    backward = oarlock.vjp(b.build({"z": x * y, "best": b.argmax(x, 0), "same": x}), wrt=["y", "unused", "x"])
    assert backward.input_names == ("x", "unused", "y", "z@GRAD", "best@GRAD", "same@GRAD")
    assert backward.output_names == ("z", "best", "same", "y@GRAD", "unused@GRAD", "x@GRAD")
    *_, dy, dunused, dx = oarlock.compile(backward)(f32(2), f32(9), f32(3), f32(10), np.array(0), f32(1))
    assert (dy, dunused, dx) == (20, 0, 31)


def test_a_gradients_gradient():
    b = oarlock.NetBuilder()
    twice = oarlock.vjp(oarlock.vjp(b.build({"y": b.create_input("float32", [1], "x") ** 3}), "x"), "x")
    assert len(set(twice.input_names)) == 4 and len(set(twice.output_names)) == 3
    assert interpret(twice, [f32(2), f32(1), f32(0), f32(1)]) == [8, 12, 12]


def test_one_gradient_graph_serves_every_size():
    w = Case([[4, 2, 3, 3]]).arrays()[0]

    def build(b, x):
        return b.pool2d(b.conv2d(x, b.constant(w), strides=2, paddings=1), "avg", 2, ceil_mode=True, stride=2)

    shapes = [1, 2, 9, 12], [3, 2, 4, 3], [0, 2, 5, 5]
    model = oarlock.compile(oarlock.vjp(build_graph(build, Case(shapes[:1]).arrays(), [[0, 2, 3]]), "x0"))
    for x in Case(shapes).arrays():
        fixed = build_graph(build, [x])
        dy = np.ones(fixed.outputs[0].shape, "float32")
        assert_close(model(x, dy)[1], interpret(oarlock.vjp(fixed, "x0"), [x, dy])[1])
    with pytest.raises(oarlock.OarlockError):
        model(Case(shapes).arrays()[0], np.ones((1, 4, 2, 2), "float32"))


def test_a_size_that_broadcasts_only_at_run_time_sums_its_gradient():
    graph = build_graph(lambda b, x, y: b.reduce_sum(x + y), [f32(1, 2), f32(1, 2)], [[0], [0]])
    assert oarlock.compile(graph)(f32(1), f32(1, 2, 3)) == 9
    backward = oarlock.compile(oarlock.vjp(graph, "x0"))
    assert_close(backward(f32(1), f32(1, 2, 3), 1.0)[1], f32(3))
    assert_close(backward(f32(1, 2, 3), f32(1), 1.0)[1], f32(1, 1, 1))


class Cube(Op):
    def infer(self, x):
        return x

    def reference(self, x):
        return x**3

    def lower(self, x):
        return x * x * x


def test_an_op_without_a_rule_is_differentiated_through_its_lowering():
    graph = build_graph(lambda b, x: Cube()(x + x), [f32(1)])
    assert interpret(oarlock.vjp(graph, "x0"), [f32(1), f32(1)]) == [8, 24]


@pytest.mark.parametrize(
    ("wrt", "message"), [(["z"], "'z' is not an input"), (["x1"], "only floats"), (["x0", "x0"], "twice")]
)
def test_wrt_must_name_float_inputs(wrt, message):
    with pytest.raises(oarlock.OarlockError, match=message):
        oarlock.vjp(build_graph(lambda b, x, i: b.gather(x, i), [f32(1), i64(0)]), wrt)


def test_a_loop_is_refused():
    def doubling(b, x):
        return ops.while_loop(lambda v: v < 100, lambda v: [v * 2], [x])

    with pytest.raises(oarlock.OarlockError, match="while has no gradient"):
        oarlock.vjp(build_graph(doubling, [np.array(1, "float32")]), "x0")


def test_the_gradient_check_catches_a_wrong_rule(monkeypatch):
    monkeypatch.setattr(ops.Elementwise, "gradient", lambda self, dy, y, x: [dy * y * 1.001])
    with pytest.raises(AssertionError, match="finite differences"):
        check_gradient(lambda b, x: b.exp(x), [f32(0.5, 1)])


@pytest.mark.parametrize("truth", [lambda x: x * 1.0001, lambda x: x[:1], lambda x: x * np.nan])
def test_the_output_check_catches_a_wrong_result(truth):
    with pytest.raises(AssertionError, match="reference output_0"):
        check_output(lambda b, x: b.abs(x), [f32(1, 1)], truth)
