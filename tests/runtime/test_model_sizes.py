"""New shapes, sizes that come from data, control flow, and the rare shapes that need a variant."""

import pickle

import numpy as np
import onnx
import pytest

import oarlock
from oarlock import ir, ops
from oarlock.driver import pipeline
from oarlock.errors import InputError
from tests.runtime.models import counting_loop, graph_of, network_graph, picture


def test_a_new_shape_compiles_nothing(builds):
    graph = network_graph()
    model = oarlock.compile(graph)
    for x in (picture(5, 7), picture(1, 1), picture(64, 33, batch=3), picture(4, 4, batch=0)):
        np.testing.assert_allclose(model(x), ir.interpret(graph, [x], precise=True)[0], rtol=1e-3, atol=1e-4)
    assert builds == [{}]


def test_a_size_of_one_broadcasts_and_so_does_its_gradient(builds):
    graph = graph_of(lambda a, b: a * b, a=[None], b=[None])
    model, gradient = oarlock.compile(graph), oarlock.compile(oarlock.vjp(graph, wrt=["b"]))
    for n in (4, 1, 19):
        a = np.arange(n, dtype="f")
        np.testing.assert_array_equal(model(a, a), a * a)
        np.testing.assert_array_equal(model([2], a), 2 * a)
        np.testing.assert_array_equal(gradient(a, [2], a)[-1], [a @ a])
    assert builds == [{}, {}]


def test_a_level_of_a_pyramid_broadcasts(builds):
    def pyramid(x):
        fine = ops.conv(x, ops.constant(np.ones((2, 2, 1), "f")))
        return ops.mean(fine + ops.repeat(ops.slice_axis(x, 2, None, None, 2), [1, 1, 2]))

    model = oarlock.compile(graph_of(pyramid, x=[None, 2, None]))
    assert [model(np.ones((3, 2, length), "f")) for length in (4, 1)] == [3, 3]
    assert builds == [{}]


def test_sizes_that_cannot_fit_are_refused_without_compiling_and_remembered(builds, monkeypatch):
    model = oarlock.compile(graph_of(lambda a, b: a + b, a=["n", None], b=["n", None]))
    monkeypatch.delattr(pipeline, "lower")
    for _ in range(2):
        with pytest.raises(InputError, match=r"cannot take a .*f32\[1, 2\].*broadcast to \[1, 3\]"):
            model(np.ones((1, 2), "f"), np.ones((1, 3), "f"))
    assert builds == [{}, {"a": (None, 2), "b": (None, 3)}, {"a": (1, 2), "b": (1, 3)}]


def test_later_ops_see_the_broadcast_size(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 18]>
        mean (float[N] a, float[M] b) => (float[1] y) { sum = Add(a, b) y = ReduceMean(sum) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "mean.onnx")
    model = oarlock.load(tmp_path)
    assert model([1], [2, 4, 6, 8]) == model([2, 4, 6, 8], [1]) == 6


def test_a_bare_op_refuses_a_size_of_one_that_later_ops_took_for_the_results():
    graph = graph_of(lambda a, b: ops.mean(ops.Elementwise("add")(a, b)), a=[None], b=[None])
    with pytest.raises(InputError, match="declare the axis with size 1"):
        oarlock.compile(graph)([1], [2, 4])


def test_a_size_of_one_that_cannot_broadcast_gets_the_ops_own_error():
    model = oarlock.compile(graph_of(lambda a, b: ops.concat([a, b], 1), a=[None, 2], b=[None, 2]))
    with pytest.raises(InputError, match="cannot take a \\[1, 2\\], b \\[3, 2\\]: concat"):
        model(np.ones((1, 2), "f"), np.ones((3, 2), "f"))


def positives(x):
    kept = ops.compress(x, x > 0, 0)
    return [kept * 2, ops.size_tensor(kept.shape[0])]


def shorten_if_negative(x):
    return ops.if_else(
        ops.reduce_any(x < 0, [0]), lambda: [ops.slice_axes(x, [0], [1], [99])], lambda: [x * x]
    )


def double_until_long(x):
    def grow(state):
        return [ops.concat([state, x + 1], 0)]

    return ops.while_loop(lambda state: ops.size_tensor(state.shape[0]) < 7, grow, [x])


DYNAMIC = {
    "a length that depends on data": positives,
    "branches of different lengths": shorten_if_negative,
    "a loop whose state grows": double_until_long,
    "an input returned twice": lambda x: [x, x],
}


@pytest.mark.parametrize("case", DYNAMIC)
def test_host_steps_and_their_pickles_agree_with_the_interpreter(case):
    graph = graph_of(DYNAMIC[case], x=[None])
    model = oarlock.compile(graph)
    for runnable in (model, pickle.loads(pickle.dumps(model))):
        for x in map(np.float32, ([1, -2, 3], [-1], [4, 5, 6, 7, 8, 9, 10, 11])):
            outputs = runnable.run({"x": x})
            for got, expected in zip(outputs, ir.interpret(graph, [x]), strict=True):
                np.testing.assert_array_equal(got, expected, strict=True)
                assert not any(np.shares_memory(got, other) for other in [x, *outputs] if other is not got)


def test_a_loop_may_run_any_number_of_times():
    model = oarlock.compile(counting_loop())
    assert [model(limit) for limit in (-1, 0, 1000)] == [0, 1, 1001]


def test_a_size_read_from_data_is_checked():
    model = oarlock.compile(
        graph_of(lambda x, s: ops.reshape(x, ops.sizes_of(s)) + 1, x=[6], s=("int64", [2]))
    )
    x = np.zeros(6, "f")
    for shape in ([4, 2], [-2, -3], [2**62, 4]):
        with pytest.raises(InputError):
            model(x, shape)
    assert model(x, [2, 3]).shape == (2, 3)


def test_a_structure_that_depends_on_values_is_compiled_once_for_each(tmp_path, builds):
    text = """<ir_version: 8, opset_import: ["" : 18], metadata_props: ["author": "someone"]>
        sum (float[N, 3] x, int64[1] axes) => (float[A, B] y) { y = ReduceSum(x, axes) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "sum.onnx")
    model = oarlock.load(tmp_path)
    assert [port.name for port in model.inputs + model.outputs] == ["x", "axes", "y"]
    assert model.metadata == {"author": "someone"}
    for rows, axis in [(2, 0), (2, 1), (5, 0), (4, 1)]:
        x = np.ones((rows, 3), "f")
        np.testing.assert_array_equal(model(x, [axis]), x.sum(axis, keepdims=True))
    assert len(builds) == 3  # the attempt at load, and one for each axis


def test_a_profile_has_a_line_for_each_step():
    timings = oarlock.compile(graph_of(positives, x=[None])).profile({"x": np.ones(9, "f")}, runs=3)
    assert {"count", "indices"} <= {timing.work.algorithm for timing in timings}
    assert all(operand.is_static for timing in timings for operand in timing.work.operands)
