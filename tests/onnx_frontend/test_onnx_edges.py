"""The edges of each op: named cases with their values, and seeded draws against ONNX Runtime."""

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as state

from tests.onnx_frontend.edges import FAMILIES, LARGEST, Draw, case, f32, i64
from tests.onnx_frontend.harness import assert_same, compiled, interpreted, onnx_runtime, single_op

INF, NAN, MOST = np.inf, np.nan, np.finfo(f32).max
INVALID = (
    state.Fail,
    state.InvalidArgument,
    state.InvalidGraph,
    state.NotImplemented,
    state.RuntimeException,
)


def ones(*shape):
    return np.ones(shape, f32)


square = np.arange(36, dtype=f32).reshape(1, 1, 6, 6)
seven = dict(kernel_shape=[7, 7], strides=[7, 7])
lstm = ones(1, 4, 1), 0 * ones(1, 4, 1)
#: name -> (the op, the end of its last output, flat)
CASES = {
    "a backward slice starts before the first element": (
        case("Slice", f32([5]), i64([-2]), i64([-LARGEST]), i64([0]), i64([-1])),
        [5],
    ),
    "a backward slice to INT_MAX": (
        case("Slice", f32([1, 2]), i64([-1]), i64([LARGEST]), i64([0]), i64([-1])),
        [2, 1],
    ),
    "an LSTM's clip spares its cell": (
        case("LSTM", ones(6, 1, 1), *lstm, clip=1.0, hidden_size=1, outputs=2, open_axes=[0]),
        [0.6887],
    ),
    "an empty sequence ends in zeros": (
        case(
            "LSTM",
            ones(2, 1, 1),
            *lstm,
            None,
            np.int32([0]),
            ones(1, 1, 1),
            hidden_size=1,
            outputs=2,
            open_axes=[0],
        ),
        [0],
    ),
    "the maximum of a window larger than the input": (case("MaxPool", square, **seven), [35]),
    "its average": (case("AveragePool", square, **seven), [17.5]),
    "its average with pads": (
        case("AveragePool", square, count_include_pad=1, opset=17, **seven),
        [630 / 49],
    ),
    "a window that has no place": (case("MaxPool", square, kernel_shape=[1, 7]), []),
    "a clip without bounds": (case("Clip", f32([-INF, INF])), [-MOST, MOST]),
    "0 over a scale of 0": (case("QuantizeLinear", f32([0, 1]), f32(0), np.int8(3)), [-128, 127]),
    "an exponent that the base's dtype lacks": (case("Pow", np.float16([-1]), f32(2049)), [-1]),
    "the hard maximum of nothing": (case("Hardmax", ones(2, 0)), []),
    "resized integers are truncated": (
        case("Resize", np.int8([[-3, 0, 3]]), None, f32([1, 2]), mode="linear"),
        [-3, -2, 0, 0, 2, 3],
    ),
    "a diagonal far outside": (case("Trilu", ones(2, 2), i64(LARGEST)), [0, 0, 0, 0]),
    "the maximum of a region with no samples": (
        case("RoiAlign", square, f32([[2, 2, 2, 2]]), i64([0]), mode="max"),
        [0],
    ),
    "a score of -inf with no threshold": (
        case("NonMaxSuppression", ones(1, 1, 4), f32([[[-INF]]]), i64([1])),
        [0, 0, 0],
    ),
}
#: Where ONNX Runtime gives something else; docs/onnx.md says whom we follow.
OTHERWISE = {
    "NaN is the maximum": (case("ReduceMax", f32([1, NAN, 2])), [NAN]),
    "NaN is at the minimum": (case("ArgMin", f32([1, NAN, 0])), [1]),
    "NaN fills a window": (case("MaxPool", f32([[[1, NAN, 2, 3]]]), kernel_shape=[2]), [NAN, NAN, 3]),
    "the mean of nothing": (case("ReduceMean", ones(0)), [NAN]),
    "resized integers stay flat": (
        case("Resize", np.full((9, 9), 255, np.uint8), None, f32([1.7, 2.3]), mode="linear"),
        [255] * 300,
    ),
    "a cast saturates": (case("Cast", f32([NAN, INF, -300]), to=3), [0, 127, -128]),
    "a crop to the same shape": (
        case(
            "Resize",
            f32([0, 2, 4]),
            f32([0.5, 1]),
            None,
            i64([3]),
            mode="linear",
            coordinate_transformation_mode="tf_crop_and_resize",
        ),
        [2, 3, 4],
    ),
}


@pytest.mark.parametrize("name", CASES | OTHERWISE)
def test_case(name):
    (operands, attributes), expected = (CASES | OTHERWISE)[name]
    model, feeds = single_op(*operands, **attributes), {"x": operands[1]}
    results = compiled(model, feeds)
    np.testing.assert_allclose(results[-1].ravel(), expected, rtol=1e-3)
    if name in CASES:
        assert_same(results, onnx_runtime(model, feeds))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("run", "draws"),
    [(interpreted, 100), pytest.param(compiled, 40, marks=pytest.mark.slow)],
    ids=["interpreted", "compiled"],
)
def test_draws(family, run, draws):
    """Whatever ONNX Runtime takes, we must take. Every other draw has fixed sizes."""
    compared = 0
    for seed in range(draws):
        operands, attributes = FAMILIES[family](Draw(seed))
        model, feeds = (
            single_op(*operands, **{"open_axes": None if seed % 2 else []} | attributes),
            {"x": operands[1]},
        )
        try:
            expected = onnx_runtime(model, feeds)
        except INVALID:
            continue
        try:
            assert_same(run(model, feeds), expected, rtol=1e-4, atol=1e-5)
        except Exception as error:
            error.add_note(f"seed {seed}: {operands} {attributes}")
            raise
        compared += 1
    assert compared > draws / 2
