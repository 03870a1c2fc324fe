"""Resizing, and arithmetic on shapes in floats, round as ONNX Runtime's do, on fixed and on free sizes."""

import itertools

import numpy as np
import pytest

from oarlock import ir, ops
from oarlock.driver import pipeline
from oarlock.frontends.onnx import translate
from tests.onnx_frontend.harness import assert_same, loaded, onnx_runtime, parse, single_op

f32 = np.float32
COORDINATES = [
    "asymmetric",
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "tf_half_pixel_for_nn",
    "align_corners",
    "tf_crop_and_resize",
]
FILTERS = {
    **{
        rounding: dict(nearest_mode=rounding)
        for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    },
    "linear": dict(mode="linear"),
    "cubic": dict(mode="cubic"),
}
SCALES = [0.1, 0.3, 1 / 3, 0.6, 0.7, 224 / 706, 1.01, 1.1, 1.2, 10 / 3, 3, 7, 41]


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, f32)


def check(x, *operands, free, **attributes):
    """A position that is off by its last bit moves a result by over 1e-5 on an axis of a few hundred."""
    model = single_op("Resize", x, *operands, open_axes=None if free else [], **attributes)
    expected = onnx_runtime(model, {"x": x})
    for precise in False, True:
        results = ir.interpret(translate(model), [x], precise=precise)
        assert_same([y.astype(x.dtype) for y in results], expected, rtol=0, atol=6e-6)


@pytest.mark.parametrize(("coordinates", "filter"), list(itertools.product(COORDINATES, FILTERS)))
def test_positions(coordinates, filter, rng):
    roi = f32([0, -0.1, 1, 0.9] if coordinates == "tf_crop_and_resize" else [])
    attributes = FILTERS[filter] | dict(coordinate_transformation_mode=coordinates)
    attributes["opset"] = 11 if coordinates == "tf_half_pixel_for_nn" else 19
    for free, scale in zip(itertools.cycle([False, True]), rng.permutation(SCALES)[:6]):
        x, length = noise(2, 6 * rng.integers(2, 60)), rng.choice([1, 38 * rng.integers(1, 20)])
        check(x, roi, f32([1, scale + 0.1 * bool(roi.size)]), free=free, **attributes)
        check(x, roi, f32([]), np.int64([2, length]), free=free, **attributes)


CASES = {
    "a scale just under the quotient": ((1, 706), [None, f32([1, 224 / 706])], {}),
    "a scale just under a tenth": ((10, 10), [None, f32([0.7, 0.9])], {}),
    "a product that float32 rounds up": ((1, 3), [None, f32([1, 10 / 3])], {}),
    "no length changes": ((5, 5), [None, f32([1.1, 1.19])], dict(mode="linear")),
    "one length changes": ((5, 5), [None, f32([2, 1.19])], dict(mode="linear")),
    "no taps outside": ((9, 300), [None, f32([1.3, 0.7])], dict(mode="cubic", exclude_outside=1)),
    "nothing is left": ((2, 3), [None, f32([1, 0.1])], dict(mode="linear")),
    "opset 10 shrinks": ((30, 90), [f32([0.3, 0.6])], dict(opset=10)),
    "opset 10 grows": ((30, 90), [f32([1.1, 1.2])], dict(opset=10)),
    **{
        f"{mode} antialias {name}": ((23, 40), operands, dict(mode=mode, antialias=1, exclude_outside=1))
        for mode in ("linear", "cubic")
        for name, operands in dict(
            scales=[None, f32([0.3, 1.7])], sizes=[None, None, np.int64([50, 7])]
        ).items()
    },
    **{
        f"{policy} {shape}": (shape, [None, None, np.int64([7, 13])], dict(keep_aspect_ratio_policy=policy))
        for policy in ("not_larger", "not_smaller")
        for shape in [(10, 15), (10, 5), (6, 9), (25, 10), (22, 33), (46, 23), (45, 18)]
    },
}


@pytest.mark.parametrize("free", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, free):
    shape, operands, attributes = CASES[name]
    check(noise(*shape), *operands, free=free, **attributes)


def shape_model(body, result="float"):
    return parse(
        f"""g (float[1, n] x) => ({result}[] y)
        <float a = {{0.7}}, float b = {{3}}, float c = {{0.5}}, float d = {{1000.5}}, float e = {{224}},
         float[1] one = {{1}}, float[2] scales = {{1, 0.7}}, float[2] more = {{1, 1.1}},
         int64[2] sizes = {{1, 608}}, int64 zero = {{0}}, int64 step = {{1}}>
        {{ s = Shape <start = 1> (x)  f = Cast <to = 1> (s)  {body} }}"""
    )


COUNT = "k = Cast <to = 7> (r)  m = Squeeze (k)  y = Range (zero, m, step)"
FREE = {
    "scale": 'y = Resize (x, "", scales)',
    "scale that may change nothing": 'y = Resize <mode = "cubic"> (x, "", more)',
    "size": """y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
        (x, "", "", sizes)""",
    "size, linear": 'y = Resize <mode = "linear"> (x, "", "", sizes)',
    "scale as a quotient": 'q = Div (e, f)  z = Concat <axis = 0> (one, q)  y = Resize (x, "", z)',
    "floor(n * 0.7)": f"p = Mul (f, a)  r = Floor (p)  {COUNT}",
    "ceil(n / 3)": f"p = Div (f, b)  r = Ceil (p)  {COUNT}",
    "n / 0.7": f"r = Div (f, a)  {COUNT}",
    "n * (224 / n)": f"q = Div (e, f)  r = Mul (f, q)  {COUNT}",
}


@pytest.mark.parametrize("name", FREE)
def test_one_compilation_serves_every_length(name, monkeypatch):
    proto = shape_model(FREE[name], "int64" if COUNT in FREE[name] else "float")
    with loaded(proto) as model:
        monkeypatch.delattr(pipeline, "build")
        for n in 1, 5, 7, 10, 21, 41, 48, 90, 608, 706:
            feeds = {"x": noise(1, n)}
            assert_same(model.run(feeds), onnx_runtime(proto, feeds), atol=6e-6)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_copy_on_a_free_size_keeps_every_number(mode):
    x = f32([[0.1, np.inf, 1 / 3, np.nan, 7]])
    graph = translate(shape_model(f'y = Resize <mode = "{mode}"> (x, "", more)'))
    np.testing.assert_array_equal(ir.interpret(graph, [x])[0], x)


@pytest.mark.parametrize("product", ["Mul (f, d)", "Mul (f, f)"])
def test_a_size_that_float32_cannot_hold_is_rounded(product):
    proto = shape_model(f"p = {product}  y = Cast <to = 7> (p)", "int64")
    with loaded(proto) as model:
        for n in 101, 20_003:
            feeds = {"x": noise(1, n)}
            assert_same(model.run(feeds), onnx_runtime(proto, feeds))


@pytest.mark.parametrize("factor", [2, 3, 7, 32])
@pytest.mark.parametrize("coordinates", COORDINATES[1:4])
def test_nearest_by_a_whole_factor_is_a_repeat(coordinates, factor):
    model = single_op(
        "Resize", noise(2, 3), None, f32([1, factor]), coordinate_transformation_mode=coordinates
    )
    assert [node.op for node in translate(model).nodes[1:]] == [ops.Repeat((1, factor))]
