"""No size or count of detections makes a valid model fail or compile again. Paddle is the oracle."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import oarlock
from tests.paddle_frontend.oracle import FORMATS, Feed, assert_same, feed, save_function


def free(values, dtype="float32"):
    array = np.asarray(values, dtype)
    return Feed(array, [-1] * array.ndim)


def collect(x, item, position, axis):
    """A loop over the rows of x that writes item(i) to a tensor array at position(i)."""

    def body(i, array):
        return i + 1, paddle.tensor.array_write(item(i), position(i), array)

    start, count = paddle.zeros([1], "int64"), paddle.shape(x)[:1].astype("int64")
    array = paddle.tensor.array_write(item(start), start, paddle.tensor.create_array("float32"))
    _, array = paddle.static.nn.while_loop(lambda i, _: i < count, body, [start, array])
    return paddle.tensor.manipulation.tensor_array_to_tensor(array, axis)[0]


def doubled_twice(x):
    start = [paddle.zeros([1], "int64"), x * 1]
    return paddle.static.nn.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y + y), start)[1]


def to_longer_side(x):
    scale = 16 / paddle.shape(x)[2:].max().astype("float32")
    return F.interpolate(x, scale_factor=paddle.stack([scale, scale]), mode="bilinear")


HITS = [[free(x)] for x in ([-1, 2, -3], [1, 2, 3], [4], [-1, -2])]
PAIRS = [[feed(-a, -2), feed(-b, -2)] for a, b in [(3, 3), (1, 4), (4, 1)]]
PICTURES = [[feed(-1, 2, -h, -w)] for h, w in [(5, 7), (1, 3), (1, 1)]]
MATRICES = [[feed(-3, -4)], [feed(-1, -2)]]

#: A function of Paddle's tensors, and the inputs of several runs.
CASES = {
    "a squeeze of the hits": (lambda x: paddle.nonzero(x > 0).squeeze(), HITS),
    "a squeeze of an axis that may not be 1": (lambda x: x.squeeze(2) * 2, PICTURES),
    "a stack of what was squeezed": (lambda x: paddle.stack([x.squeeze([2, 3])] * 2).flatten(), PICTURES),
    "a loop on what was squeezed": (lambda x: doubled_twice(x.squeeze(2)), PICTURES),
    "one hit broadcasts": (lambda x: paddle.masked_select(x, x > 0) + x, HITS[:3]),
    "either length is 1": (lambda a, b: [a * b, a > b], PAIRS),
    "an expansion": (lambda a, b: a.expand(paddle.shape(b)), PAIRS[:2]),
    "a division by the last row": (lambda x: x / x[:, :, -1:], PICTURES),
    "a scale from the shape": (to_longer_side, PICTURES),
    "a step from the shape": (
        lambda x: paddle.strided_slice(x, [1], [0], [9], paddle.shape(x)[:1]),
        MATRICES,
    ),
    "columns joined by a loop": (
        lambda x: collect(x, lambda i: x[:, :2] + i.astype(x.dtype), lambda i: i, 1),
        MATRICES,
    ),
    "items written over": (lambda x: collect(x, lambda i: x[: i[0] % 2 + 1], lambda i: i // 3, 0), MATRICES),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("case", CASES)
def test_one_compilation_serves_every_run(case, format, tmp_path, builds):
    function, runs = CASES[case]
    results = [save_function(function, feeds, format, tmp_path / "model") for feeds in runs]
    model = oarlock.load(tmp_path)
    for arrays, expected in results:
        assert_same(model.run(arrays), expected)
    assert builds == [{}]
