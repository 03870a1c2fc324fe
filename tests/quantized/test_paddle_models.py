"""Networks that Paddle's own tools have quantised give Paddle's answers, with integers in every layer."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import _C_ops

import oarlock
from oarlock import frontends, ir, ops, passes
from oarlock.ir.distances import relative_error
from tests.environments import environment, pip_install, run
from tests.paddle_frontend.oracle import feed, save_function, saving_as
from tests.quantized import paddle_tools
from tests.quantized.paddle_tools import Attending, Convolutional


def assert_runs_in_integers(folder, x, expected, tolerance=1e-6):
    graph = passes.optimize(frontends.read(frontends.locate(folder)))
    weighted = [
        node.op
        for node in graph.nodes
        if node.op.dense and any(isinstance(w.op, ir.Constant) and w.rank > 1 for w in node.inputs)
    ]
    assert len(weighted) >= 6 and all(isinstance(op, ops.IntegerLayer) for op in weighted)
    model = oarlock.load(folder)
    algorithms = " ".join(launch.work.algorithm for launch in model.profile({"x": x}))
    assert "int" in algorithms and "winograd" not in algorithms
    assert relative_error(model(x), expected) < tolerance


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
def test_a_network_from_paddle_3(tmp_path):
    """Against the network before it was saved, since Paddle misreads the file."""
    with saving_as("pir"):
        network = paddle_tools.in_training(Convolutional, tmp_path, "PTQ")
    x = paddle_tools.samples(Convolutional.shape, 5)[-1]
    assert_runs_in_integers(tmp_path, x, network(paddle.to_tensor(x)).numpy())


def test_the_fake_quantisers_are_read_from_pir(tmp_path):
    def faked(x, scale):
        whole, largest = _C_ops.fake_channel_wise_quantize_abs_max(x, 8, 1, 0, False)
        stored = (x, scale, None, None, 0.9, 8, True, 1)
        return [
            _C_ops.fake_channel_wise_dequantize_max_abs(whole, [largest], [8], 0, 1),
            _C_ops.fake_dequantize_max_abs(*_C_ops.fake_quantize_abs_max(x, 6, 0), 31.0),
            _C_ops.fake_quantize_dequantize_abs_max(x, 8, 1)[0],
            _C_ops.fake_channel_wise_quantize_dequantize_abs_max(x, 8, 1, 1)[0],
            _C_ops.fake_quantize_moving_average_abs_max(*stored)[0],
            _C_ops.fake_quantize_dequantize_moving_average_abs_max(*stored)[0],
            _C_ops.fake_quantize_range_abs_max(x, scale, None, 100, 8, True, 1)[0],
        ]

    arrays, expected = save_function(faked, [feed(4, 9), feed(1, low=1)], "pir", tmp_path / "model")
    graph = frontends.read(frontends.locate(tmp_path))
    np.testing.assert_array_equal(ir.interpret(graph, list(arrays.values())), expected)


@pytest.fixture(scope="module")
def from_paddle_2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle 2")
    python = environment(folder / "environment")
    pip_install(python, "paddlepaddle==2.6.2", "numpy<2", "setuptools")
    run(python, Path(paddle_tools.__file__), folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Convolutional, Attending])
@pytest.mark.parametrize("form", [*paddle_tools.IN_TRAINING, *paddle_tools.AFTER_TRAINING, "oneDNN"])
def test_a_network_from_paddle_2(form, kind, from_paddle_2):
    folder = from_paddle_2 / kind.__name__ / form
    assert_runs_in_integers(folder, *np.load(folder / "run.npz").values())


@pytest.mark.slow
def test_filters_that_were_stored_as_bytes_for_onednn_keep_their_scales(from_paddle_2):
    """Paddle 2.6 writes this form, but its kernels no longer read it. It also rounds the biases."""
    home = from_paddle_2 / "Convolutional"
    x, y = np.load(home / "oneDNN" / "run.npz").values()
    rounding = relative_error(y, np.load(home / "float" / "run.npz")["y"])
    assert_runs_in_integers(home / "oneDNN with bytes", x, y, rounding / 2)


@pytest.mark.slow
def test_weights_alone_may_be_quantised(from_paddle_2):
    home = from_paddle_2 / "Convolutional" / "weights"
    x, y = np.load(home / "test_model" / "run.npz").values()
    assert relative_error(oarlock.load(home / "quantized_model")(x), y) < 1e-6
