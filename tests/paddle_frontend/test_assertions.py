"""A run in which a model's `assert` fails is refused, wherever the assert stands."""

import numpy as np
import paddle
import pytest
from paddle.static.nn.control_flow import Assert

import oarlock
from oarlock.errors import InputError
from tests.paddle_frontend.oracle import FORMATS, static_program


def checked_double(x):
    Assert(paddle.max(x) < 8)
    return x * 2


def of_a_size(x):
    Assert(paddle.shape(x)[0] < 3)
    return x * 2


def in_a_branch(x):
    return paddle.static.nn.cond(paddle.min(x) < 5, lambda: checked_double(x), lambda: x * 3)


def in_a_loop(x):
    start = paddle.zeros([1], "int64")
    return paddle.static.nn.while_loop(
        lambda i, y: i < 3, lambda i, y: [i + 1, checked_double(y)], [start, x]
    )[1]


# model -> (an input that passes, one that fails)
CASES = {
    checked_double: ([1, 2], [1, 20]),
    of_a_size: ([1, 2], [1, 2, 3]),
    in_a_branch: ([20, 20], [1, 20]),
    in_a_loop: ([1, 1], [1, 2]),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("function", CASES)
def test_an_assert_is_checked(function, format, tmp_path):
    with static_program(format) as (main, _):
        x = paddle.static.data("x", [-1])
        y = function(x)
        executor = paddle.static.Executor(paddle.CPUPlace())
        paddle.static.save_inference_model(
            str(tmp_path / "model"), [x], [y], executor, program=main, skip_prune_program=True
        )
        good, bad = ({"x": np.float32(values)} for values in CASES[function])
        expected = executor.run(main, good, [y])
        with pytest.raises(ValueError, match="AssertOp"):
            executor.run(main, bad, [y])
    model = oarlock.load(tmp_path)
    with pytest.raises(InputError, match="the assert on .* has failed"):
        model.run(bad)
    np.testing.assert_array_equal(model.run(good), expected)
