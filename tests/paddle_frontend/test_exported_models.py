"""Whole models, exported by Paddle with dynamic sizes in both formats, against its predictor."""

import inspect

import numpy as np
import paddle
import pytest

import oarlock
from benchmarks.networks import calibrate
from oarlock import frontends, ir
from tests.paddle_frontend import networks
from tests.paddle_frontend.oracle import FORMATS, assert_same, feed, predictor, relative_error, saving_as


def export(make, inputs, format, folder):
    specs = [paddle.static.InputSpec(shape, dtype, f"x{i}") for i, (shape, dtype) in enumerate(inputs)]
    with saving_as(format):
        paddle.disable_static()
        paddle.seed(0)
        network = make()
        network.eval()
        paddle.jit.save(paddle.jit.to_static(network, specs, full_graph=True), str(folder / "inference"))
    assert frontends.locate(folder).format == format


def tokens(*shape):
    return feed(*shape, dtype="int64", low=0, high=9).array


def floats(*shape):
    return feed(*shape).array


# network -> sets of inputs
RUNS = {
    networks.Encoder: [[tokens(1, 7)], [tokens(3, 20)]],
    networks.Recogniser: [[floats(1, 3, 8, 40)], [floats(3, 3, 8, 21)]],
    networks.Detector: [
        [floats(1, 3, 32, 48), np.int32([[64, 96]])],
        [floats(2, 3, 24, 16), np.int32([[24, 16], [100, 50]])],
    ],
    networks.Decoder: [[floats(1, 5, 8), np.int64([2])], [floats(3, 9, 8), np.int64([50])]],
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", RUNS, ids=lambda kind: kind.__name__)
def test_a_network(kind, format, tmp_path):
    export(kind, kind.inputs, format, tmp_path)
    ours, paddles = oarlock.load(tmp_path), predictor(tmp_path)
    for arrays in RUNS[kind]:
        feeds = {f"x{i}": array for i, array in enumerate(arrays)}
        expected = paddles(feeds)
        assert expected[0].size
        assert_same(ours.run(feeds), expected)


ARCHITECTURES = [name for name, _ in inspect.getmembers(paddle.vision.models, inspect.isfunction)] + ["LeNet"]
QUICK = [("squeezenet1_1", "legacy"), ("resnet18", "pir")]
# The sizes to run at, for the architectures that cannot take any small picture.
SIDES = {"LeNet": [(28, 28), (29, 30)], "alexnet": [(224, 224), (230, 227)], "googlenet": [(224, 224)] * 2}
SIDES["inception_v3"] = [(107, 107), (128, 111)]


@pytest.mark.parametrize(
    ("name", "format"),
    [
        pytest.param(name, format, marks=[] if (name, format) in QUICK else pytest.mark.slow)
        for name in ARCHITECTURES
        for format in FORMATS
    ],
)
def test_a_vision_architecture(name, format, tmp_path, rng):
    """Deep random networks amplify rounding: past 1e-4 the measure is Paddle's own distance from float64."""
    paddle.seed(0)
    network, channels = getattr(paddle.vision.models, name)(num_classes=10), 1 if name == "LeNet" else 3
    first, second = SIDES.get(name, [(64, 64), (71, 96)])
    calibrate(network, rng.standard_normal((4, channels, *first), "float32"))
    if name.startswith("shufflenet"):  # Paddle cannot export its channel shuffle with a dynamic image size
        second, declared = first, [None, channels, *first]
    else:
        declared = [None, channels, None, None]
    export(lambda: network, [(declared, "float32")], format, tmp_path)
    ours, paddles = oarlock.load(tmp_path), predictor(tmp_path)
    for shape in (1, channels, *first), (2, channels, *second):
        x = rng.standard_normal(shape, "float32")
        got, expected = ours.run([x]), paddles({"x0": x})
        if max(map(relative_error, got, expected)) > 1e-4:
            exact = ir.interpret(frontends.read(frontends.locate(tmp_path)), [x], precise=True)
            tuned = predictor(tmp_path, tuned=True)({"x0": x})
            error, plain_error, tuned_error = (
                max(map(relative_error, results, exact)) for results in (got, expected, tuned)
            )
            assert error < min(max(plain_error, tuned_error), 2 * plain_error, 1e-2)
    (tmp_path / "inference.pdiparams").unlink()  # up to 0.5 GB
