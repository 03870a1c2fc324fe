"""Quantised models on the GPU, where their layers are summed exactly in floats."""

import numpy as np
import pytest

import oarlock
from oarlock import frontends, ops
from oarlock.ir import Graph, interpret
from oarlock.ir.distances import relative_error
from tests.quantized import test_onnx_forms as forms
from tests.quantized.onnx_models import Builder

LAYERS = forms.QDQ | forms.ON_CODES | forms.DYNAMIC | forms.WEIGHTS_ONLY | forms.WIDENED | forms.QUANTISERS
LAYERS["rounded rows"] = forms.n_bits(accuracy_level=4)
QUICK = ["a dynamic product", "4 bits with zero points"]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in LAYERS]
)
def test_a_layer_gives_what_the_reference_does(name, driver):
    model = (b := Builder()).model(LAYERS[name](b)).SerializeToString()
    graph = frontends.read(frontends.ModelBytes.of(model, None))
    (actual,), (expected,) = (
        oarlock.compile(graph, target="cuda").run(b.feeds),
        interpret(graph, [*b.feeds.values()]),
    )
    assert relative_error(actual, expected) < 1e-6


def test_ties_and_tables(driver, rng):
    x, table = ops.parameter("x", "float32", [1200]), ops.MapBytes(rng.bytes(256), np.dtype("uint8"))
    step, zero = ops.constant(0.25), ops.constant(-3, "int8")
    codes = [ops.Quantize(-128, 127, ties_away)(x, step, zero) for ties_away in (False, True)]
    graph, ties = Graph([x], [*codes, table(codes[0])]), np.arange(-600, 600, dtype="float32") / 8
    for actual, expected in zip(oarlock.compile(graph, target="cuda").run([ties]), interpret(graph, [ties])):
        np.testing.assert_array_equal(actual, expected)
