"""The work of loading a model and running it once is in proportion to its graph, however deep or wide."""

import cProfile
import pickle
import pstats

import numpy as np
import onnxruntime
import pytest

import oarlock
from oarlock import ir, ops
from oarlock.ir import sizes
from tests.runtime import families
from tests.runtime.models import graph_of

QUICK = {
    families.dilated_residuals: 6,
    families.slices: 12,
    families.strided_slices: 12,
    families.growing_concatenation: 16,
    families.slices_between_filters: 8,
}


def counted(function, *arguments):
    """The result, and how many calls it took."""
    with cProfile.Profile() as profile:
        result = function(*arguments)
    return result, pstats.Stats(profile).total_calls


def expected_of(path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options).run(None, feeds)


def costs(family, size, path):
    feeds = families.write(family, size, path)
    _, cold = counted(oarlock.load, path)
    model, cached = counted(oarlock.load, path)
    outputs, first_run = counted(model.run, feeds)
    for got, expected in zip(outputs, expected_of(path, feeds), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-4, strict=True)
    assert all(len(str(port)) < 4000 for port in model.outputs)
    return {"cold": cold, "cached": cached, "first run": first_run}


@pytest.mark.parametrize(
    ("family", "size"),
    [*QUICK.items(), *(pytest.param(family, 20, marks=pytest.mark.slow) for family in families.FAMILIES)],
    ids=lambda item: getattr(item, "__name__", item),
)
def test_ten_times_the_graph_is_ten_times_the_work(family, size, tmp_path, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path))
    _, small, large = (costs(family, n, tmp_path / f"{n}.onnx") for n in (size + 1, size, 10 * size))
    assert {step: large[step] / small[step] for step in small if large[step] > 14 * small[step]} == {}


def test_a_nest_of_loops_whose_state_grows_is_read_once_more_for_each_level():
    readings = []

    def nest(x, depth):
        def body(state):
            readings.append(depth)
            return [ops.constant(False), ops.pad(nest(state, depth - 1) if depth > 1 else state, [(1, 0)])]

        return ops.loop(ops.constant(True), body, [x])[0]

    model = oarlock.compile(graph_of(lambda x: nest(x, 20), x=[None]))
    assert readings.count(1) == 21
    assert model([7]).tolist() == [0] * 20 + [7]


def nested(n, depth):
    """Each level mentions the one before it three times."""
    for level in range(depth):
        n = n - sizes.minimum(n, level % 5 + 1) + sizes.maximum(n // 2, 3) // 2 + 1
        n = sizes.minimum(n, 1000 + level)
    return n


def test_a_size_may_nest_deeper_than_pythons_stack():
    n = ir.Symbol("n")
    deep = nested(n, 400)
    assert len(str(deep)) < 200
    assert str(deep) == str(nested(ir.Symbol("n"), 400)) != str(nested(n, 399))
    assert sizes.value_at(deep, {n: 77}) == sizes.estimate(deep, 77) == nested(77, 400)

    graph = graph_of(lambda x: ops.full([nested(x.shape[0], 400)], 2, ir.F32), x=[None])
    model = pickle.loads(pickle.dumps(oarlock.compile(graph)))
    assert model(np.ones(77, "f")).tolist() == [2] * nested(77, 400)


def test_a_long_sum_becomes_one_atom_with_the_same_value():
    lengths = [ir.Symbol(f"n{i}") for i in range(100)]
    offsets = sizes.offsets(lengths)
    assert offsets[3] == sum(lengths[:3])
    assert max(len(sizes.terms_of(offset)) for offset in offsets) == 8
    values = {symbol: i for i, symbol in enumerate(lengths)}
    assert [sizes.value_at(offset, values) for offset in offsets] == [sum(range(i)) for i in range(101)]
    assert sizes.is_nonnegative(offsets[-1] - offsets[-10])


def test_a_variant_of_a_deep_graph_is_in_proportion_too():
    def work(layers):
        def network(x, y):
            for _ in range(layers):
                x = -ops.slice_axes(x, [0], [1], [-1])
            return ops.Elementwise("add")(x, y)  # the bare op takes the lengths to be equal

        model = oarlock.compile(graph_of(network, x=[None], y=[None]))
        result, calls = counted(model, np.ones(2 * layers + 1, "f"), np.ones(5, "f"))
        assert result.tolist() == [2] * 5
        return calls

    assert work(200) < 12 * work(20)


@pytest.mark.parametrize("cuts", [(1, 2, 4), (3, 0, 3), (5,) * 200])
def test_slices_off_the_front_have_the_length_of_one(cuts):
    n = length = ir.Symbol("n")
    for cut in cuts:
        length -= sizes.minimum(cut, length)
    assert length == n - sizes.minimum(sum(cuts), n)
