"""An error about sizes names sizes that work."""

import re

import numpy as np
import pytest

import oarlock
from oarlock.errors import InputError
from tests.cli.support import save_model

HALVED = "MaxPool <kernel_shape = [{0}, {0}], strides = [{0}, {0}], ceil_mode = 1>"
PYRAMID = f"""g (float[1, 1, h, w] x) => (float[1, 1, ?, ?] y) <float[4] twice = {{1, 1, 2, 2}}> {{
    fine = {HALVED.format(4)} (x)  coarse = {HALVED.format(2)} (fine)
    raised = Resize(coarse, , twice)  y = Add(fine, raised)
}}"""
CASES = {  # a graph, the shapes of its inputs, and the hint
    "a feature pyramid": (
        PYRAMID,
        [[1, 1, 35, 76]],
        "x [1, 1, 32, 80] would fit; axis 2 of x takes multiples of 8; axis 3 of x takes multiples of 8",
    ),
    "one side of it": (
        PYRAMID,
        [[1, 1, 31, 17]],
        "x [1, 1, 31, 16] would fit; axis 3 of x takes multiples of 8",
    ),
    "a fixed count": (
        "g (float[h, w] x) => (float[6000] y) <int64[1] s = {6000}> { y = Reshape(x, s) }",
        [[3, 7]],
        "x [3, 2000] would fit",
    ),
    "a least length": (
        "g (float[n] x) => (float[?] y, int64[?] i) <int64[1] k = {900}> { y, i = TopK(x, k) }",
        [[5]],
        "x [900] would fit",
    ),
    "a mask for the past and the present": (
        """g (float[p] a, float[n] b, float[m] mask) => (float[m] y) {
            c = Concat <axis = 0> (a, b)  y = Mul(c, mask) }""",
        [[700], [3], [3]],
        "mask [703] would fit",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_hint_names_shapes_that_run(case, tmp_path):
    graph, shapes, hint = CASES[case]
    model = oarlock.load(save_model(tmp_path, graph))
    feeds = {port.name: np.ones(shape, np.float32) for port, shape in zip(model.inputs, shapes)}
    with pytest.raises(InputError) as caught:
        model.run(feeds)
    assert caught.value.hint == hint
    name, lengths = re.match(r"(\w+) \[(.*?)\]", hint).groups()
    assert model.run(feeds | {name: np.ones([*map(int, lengths.split(","))], np.float32)})[0].size
