"""Thresholds, zeros, ties, empty windows, degenerate boxes and fractions, against Paddle's executor."""

import numpy as np
import paddle
import pytest

import oarlock
from oarlock import ir, ops
from oarlock.errors import GraphError, Unsupported
from oarlock.frontends.paddle import Block, Operation, Program, Variable, apply_op, to_graph
from tests.paddle_frontend.edge_cases import CLOSE, EXACT, vector
from tests.paddle_frontend.legacy_cases import case
from tests.paddle_frontend.oracle import (
    FORMATS,
    assert_same,
    feed,
    given,
    run_legacy_op,
    save_function,
    single_op,
)

CASES = EXACT | CLOSE
# The rest are compiled only by the slow tests.
COMPILED = [
    "range(0, 0.3, 0.1) in float32",
    "quantize_linear with a zero scale",
    "an average past the end",
    "hard_shrink at its corners",
    "softmax of masked logits on axis 1",
    "multiclass_nms3 of two boxes without area",
    "multiclass_nms that finds nothing",
]


def assert_is_paddles(name, ours, tolerance=1e-5):
    for got, want in zip(ours, run_legacy_op(*CASES[name]), strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_the_graph_means_what_paddle_computes(name):
    graph, arrays = single_op(*CASES[name])
    ir.verify(graph)
    assert_is_paddles(name, ir.interpret(graph, arrays), 0 if name in EXACT else 1e-5)


@pytest.mark.parametrize(
    "name",
    [*COMPILED, *(pytest.param(name, marks=pytest.mark.slow) for name in CASES if name not in COMPILED)],
)
def test_the_compiled_op_computes_it(name):
    graph, arrays = single_op(*CASES[name])
    assert_is_paddles(name, oarlock.compile(graph).run(arrays))


RANGES = {
    "tenths": lambda x: paddle.arange(0, 0.3, 0.1, "float32"),
    "tenths from 1": lambda x: paddle.arange(1, 1.3, 0.1, "float32"),
    "the sum of the steps drifts": lambda x: paddle.arange(0, 100, 0.1, "float32"),
    "fractions for an integer dtype": lambda x: paddle.arange(0.5, 5.5, 1.5, "int64"),
    "a fraction of a size": lambda x: paddle.arange(
        paddle.shape(x)[0].astype("float32") * 0.29, dtype="float32"
    ),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", RANGES)
def test_a_saved_range_counts_in_its_dtype(name, format, tmp_path):
    arrays, expected = save_function(
        lambda x: [RANGES[name](x), x * 2], [feed(-100)], format, tmp_path / "model"
    )
    np.testing.assert_array_equal(oarlock.load(tmp_path).run(arrays)[0], expected[0], strict=True)


def test_a_range_with_a_step_of_zero_is_refused():
    with pytest.raises(GraphError, match="the step is 0"):
        single_op(*case("range", Start=vector(0), End=vector(1), Step=vector(0)), constants=["Step"])


RMS_NORMS = {
    "3.3": ("pd_op.rms_norm", {"0": ["x"], "1": ["w"]}, {"0": ["y"]}, dict(normalized_shape=[3, 4])),
    "older": ("pd_op.rms_norm", {"0": ["x"], "3": ["w"]}, {"0": ["y"]}, dict(begin_norm_axis=1)),
    "3.3, legacy": ("rms_norm", {"x": ["x"], "scale": ["w"]}, {"y": ["y"]}, dict(normalized_shape=[3, 4])),
    "older, legacy": (
        "rms_norm",
        {"x": ["x"], "norm_weight": ["w"]},
        {"out": ["y"]},
        dict(begin_norm_axis=1),
    ),
}


@pytest.mark.parametrize("name", RMS_NORMS)
def test_rms_norm_in_each_of_its_forms(name):
    """Paddle has no CPU kernel of that name, so its layer norm of rows whose mean is 0 stands in."""
    x, weight = feed(2, 3, 2).array, feed(3, 4).array
    x = np.concatenate([x, -x], -1)
    *spelling, attrs = RMS_NORMS[name]
    op = Operation(*spelling, dict(attrs, epsilon=1e-3))
    graph = to_graph(Program(Block([op]), [Variable("x", x.dtype, x.shape)], [("y", "y")]), {"w": weight})
    expected = run_legacy_op(*case("layer_norm", "Y", dict(epsilon=1e-3), X=x, Scale=weight.ravel()))
    assert_same(ir.interpret(graph, [x]), expected)


def test_the_legacy_short_time_transform():
    inputs = dict(X=feed(2, 30).array, Window=feed(8).array)
    attrs = dict(n_fft=8, hop_length=3, normalized=True, onesided=True)
    z = apply_op("stft", {slot: ops.constant(x) for slot, x in inputs.items()}, **attrs)["Out"]
    (expected,) = run_legacy_op("stft", inputs, attrs, ["Out"])
    assert_same(ir.interpret(ir.Graph([], z.parts), []), [expected.real, expected.imag])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (paddle.fft.rfft, "'complex64' is not supported"),
        (lambda x: paddle.sin(paddle.fft.rfft(x)).abs(), "cannot take complex numbers"),
    ],
    ids=["an output", "a sine"],
)
def test_complex_numbers_that_lead_nowhere_are_refused(function, message, tmp_path):
    save_function(function, [feed(2, 8)], "pir", tmp_path / "model")
    with pytest.raises(Unsupported, match=message):
        oarlock.load(tmp_path)


def test_classes_are_drawn_as_often_as_by_paddle(tmp_path):
    def draws(x):
        return paddle.bernoulli(x)[:, 1], paddle.multinomial(x, 2)[:, 1], paddle.multinomial(x, 5, True)[:, 4]

    arrays, expected = save_function(
        draws, [given([[0.1, 0.7, 0, 0.4]] * 9000, "float32")], "pir", tmp_path / "model"
    )
    for ours, theirs in zip(oarlock.load(tmp_path).run(arrays), expected, strict=True):
        shares = (np.bincount(y.astype(int), minlength=4) / y.size for y in (ours, theirs))
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(*shares, atol=0.05)  # seven standard errors
