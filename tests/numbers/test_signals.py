"""A Fourier transform leaves noise where terms cancel, because published models divide by it."""

import numpy as np
import onnx
import pytest

import oarlock
from benchmarks import zoo

PHASE = """
<ir_version: 10, opset_import: ["" : 20]>
phase (float[1, n, 1] x, float[20] window) => (float[1, frames, 11] y) {
    step = Constant <value = int64 {5}> ()
    spectrum = STFT (x, step, window)
    re, im = Split <axis = 3, num_outputs = 2> (spectrum)
    ratio = Div (im, re)
    y = Atan (ratio)
}
"""


def test_the_phase_of_a_smooth_signal_is_finite(tmp_path):
    onnx.save(onnx.parser.parse_model(PHASE), tmp_path / "phase.onnx")
    model, hann = oarlock.load(tmp_path / "phase.onnx"), np.hanning(21)[:20].astype("f")
    for level in 1, 0.25, -0.0123:
        for window in hann, np.ones_like(hann):
            assert np.isfinite(model(np.full((1, 100, 1), level, "f"), window)).all()


@pytest.mark.slow
def test_kokoro_gives_finite_sound():
    model = oarlock.load(zoo.path("kokoro"))
    for seed in range(44):
        rng = np.random.default_rng(seed)
        tokens = np.int64([[0, *rng.integers(1, 170, rng.integers(3, 12)), 0]])
        voice = (rng.standard_normal((1, 256), "f") * rng.choice([0.1, 0.3, 1])).astype("f")
        assert np.isfinite(model(tokens, voice, np.float32([1]))).all(), seed
