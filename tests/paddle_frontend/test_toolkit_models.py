"""A detector with its suppression and a table reader with its decoding loop, against Paddle's predictor."""

import numpy as np
import pytest

import oarlock
from benchmarks import zoo
from benchmarks.rows import by_position
from tests.paddle_frontend.oracle import predictor, relative_error

pytestmark = pytest.mark.slow


def test_picodet_finds_what_paddle_finds(rng):
    folder = zoo.path("picodet")
    ours, paddles = oarlock.load(folder), predictor(folder)
    for batch in (1, 2):
        feeds = {
            "image": rng.standard_normal((batch, 3, 320, 320), "float32"),
            "scale_factor": rng.uniform(0.5, 2, (batch, 2)).astype("float32"),
        }
        (table, counts), (expected, expected_counts) = map(by_position, (ours.run(feeds), paddles(feeds)))
        assert counts.tolist() == expected_counts.tolist() == [100] * batch
        np.testing.assert_array_equal(table[:, 0], expected[:, 0])
        assert relative_error(table[:, 1], expected[:, 1]) < 1e-4
        assert relative_error(table[:, 2:], expected[:, 2:]) < 1e-4


def test_slanet_decodes_what_paddle_decodes(rng):
    folder = zoo.path("slanet")
    ours, paddles = oarlock.load(folder), predictor(folder)
    for shape in (1, 3, 256, 256), (2, 3, 72, 100):
        feeds = {"x": rng.standard_normal(shape, "float32")}
        (probabilities,), (expected,) = ours.run(feeds), paddles(feeds)
        np.testing.assert_array_equal(probabilities.argmax(-1), expected.argmax(-1))
        assert relative_error(probabilities, expected) < 1e-4
