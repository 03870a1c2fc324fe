"""Tensors of more than 2^31 elements index correctly. These need about 20 GB of memory."""

import numpy as np
import pytest

import oarlock
from benchmarks import zoo
from oarlock import ops
from tests.runtime.models import graph_of, in_new_process, picture, resident_bytes

pytestmark = pytest.mark.slow

ROWS, COLUMNS = 2**16 + 3, 2**15 + 1
PLACES = ([0, 5, ROWS - 2, ROWS - 1], [0, COLUMNS - 1, 7, COLUMNS - 1])  # the last two lie past 2^31

OPS = {  # what is compiled, and the same in NumPy
    "elementwise": (lambda x: x * 3, lambda x: x * 3),
    "transpose": (lambda x: ops.transpose(x, (1, 0)), lambda x: x.T),
    "flip": (lambda x: ops.flip(x, 0), lambda x: x[::-1]),
    "row maxima": (lambda x: ops.reduce_max(x, [1]), lambda x: x.max(1)),
    "column maxima": (lambda x: ops.reduce_max(x, [0]), lambda x: x.max(0)),
    "argmax": (lambda x: ops.argmax(ops.reshape(x, [-1]), 0), np.argmax),
    "gather": (lambda x: ops.take(x, ops.constant(np.int32(PLACES[0]))), lambda x: x[PLACES[0]]),
}


@pytest.mark.parametrize("op", OPS)
def test_bytes(op):
    x = np.zeros((ROWS, COLUMNS), np.uint8)
    x[PLACES] = 1, 2, 3, 4
    build, numpy = OPS[op]
    y, expected = oarlock.compile(graph_of(build, x=("uint8", [None, None])))(x), numpy(x)
    if op == "transpose":  # comparing in that order would take minutes
        assert (y[PLACES[::-1]].tolist(), np.count_nonzero(y)) == ([1, 2, 3, 4], 4)
    else:
        assert np.array_equal(y, expected)


def conv(w, **options):
    return lambda x: ops.conv(x, ops.constant(np.ones(w, "f")), channels_last=True, **options)


DENSE = {
    "matmul": lambda x: x @ np.ones((32, 2), "f"),
    "1x1 convolution": conv((2, 32, 1, 1)),
    "3x3 convolution": conv((16, 32, 3, 3), pads=[(1, 1)] * 2),
    "strided depthwise": conv((32, 1, 3, 3), groups=32, strides=[2, 2], pads=[(1, 1)] * 2),
}


@pytest.mark.parametrize("op", DENSE)
def test_the_far_corner_of_a_huge_picture_is_like_that_of_a_small_one(op, rng):
    model = oarlock.compile(graph_of(DENSE[op], x=[1, None, None, 32]))
    small, huge = np.zeros((1, 16, 16, 32), "f"), np.zeros((1, 8208, 8208, 32), "f")
    small[:, -8:, -8:] = huge[:, -8:, -8:] = rng.integers(1, 9, (8, 8, 32))
    assert huge.size > 2**31
    np.testing.assert_allclose(model(huge)[:, -6:, -6:], model(small)[:, -6:, -6:], rtol=1e-4, atol=0.05)


def stream(path, height_range, width_range, step):
    model, rng = oarlock.load(path), np.random.default_rng(0)
    pixels = picture(700, 700).ravel()
    for run in range(2000):
        height, width = (
            step * rng.integers(low // step, high // step + 1) for low, high in (height_range, width_range)
        )
        model(pixels[: 3 * height * width].reshape(1, 3, height, width))
        if run == 300:
            settled = resident_bytes()
    assert resident_bytes() - settled < 15e6


@pytest.mark.parametrize(
    ("name", "sizes"), [("v4-det", [(32, 640), (32, 640), 32]), ("v4-rec", [(48, 48), (16, 1600), 1])]
)
def test_a_real_models_memory_stays_level_over_two_thousand_shapes(name, sizes):
    in_new_process(stream, str(zoo.path(name)), *sizes, timeout=600)
