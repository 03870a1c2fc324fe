"""Models that are given as bytes run as their files do, and leave nothing on disk."""

import pickle
import sys

import numpy as np
import psutil
import pytest
from onnx import numpy_helper

import oarlock
from benchmarks import zoo
from oarlock import frontends
from oarlock.driver import pipeline
from tests.onnx_frontend.harness import parse
from tests.onnx_frontend.test_onnx_files import WEIGHTS, save_with_external_data
from tests.runtime.models import UPSCALER, affine, picture

MATRIX = np.random.default_rng(0).integers(-8, 9, (1024, 512)).astype(np.float32)  # enough to be mapped
ROWS = np.ones((2, 1024), np.float32)


def secret():
    """Its structure depends on an input, so each variant is compiled during a run."""
    model = parse(
        "g (float[n, 1024] x, int64[1] axes) => (float[?, ?] y) { p = MatMul(x, w) y = ReduceSum(p, axes) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(MATRIX, "w"))
    return model.SerializeToString()


def assert_runs(model, axis):
    np.testing.assert_array_equal(model(ROWS, [axis]), (ROWS @ MATRIX).sum(axis, keepdims=True))


@pytest.mark.parametrize("format", ["pir", pytest.param("legacy", marks=pytest.mark.slow)])
def test_paddles_bytes_run_as_its_files(format):
    files = frontends.locate(UPSCALER if format == "pir" else zoo.path("cls"))
    model = oarlock.load(files.program.read_bytes(), parameters=files.parameters.read_bytes())
    np.testing.assert_array_equal(model(picture(48, 64)), oarlock.load(files.program)(picture(48, 64)))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's count of written bytes")
def test_nothing_is_written(tmp_path, monkeypatch, caplog):
    affine()  # the evaluator is the process's own
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    caplog.set_level("ERROR", "oarlock")
    before = psutil.Process().io_counters().write_chars
    model = oarlock.load(secret())
    for axis in 0, 1:
        assert_runs(model, axis)
    assert psutil.Process().io_counters().write_chars == before
    assert not list(tmp_path.rglob("*.oarlock*"))


def test_the_caller_may_allow_the_cache(monkeypatch):
    assert_runs(oarlock.load(secret(), cache_bytes=True), 0)
    monkeypatch.setattr(pipeline, "lower", None)
    assert_runs(oarlock.load(secret(), cache_bytes=True), 0)


def test_the_buffer_may_be_wiped_and_the_model_pickled():
    buffer = bytearray(secret())
    model = oarlock.load(memoryview(buffer))
    buffer[:] = bytes(len(buffer))
    assert_runs(pickle.loads(pickle.dumps(model)), 1)


def test_external_data_is_given_by_its_location(tmp_path, monkeypatch):
    program = save_with_external_data(tmp_path / "model.onnx", "w.bin").read_bytes()
    for weights in WEIGHTS, -WEIGHTS:
        model = oarlock.load(program, parameters={"w.bin": weights.tobytes()}, cache_bytes=True)
        np.testing.assert_array_equal(model([1] * 6), weights)
    monkeypatch.chdir(tmp_path)
    WEIGHTS.tofile("w.bin")
    with pytest.raises(oarlock.OarlockError, match="'w.bin' is missing"):
        oarlock.load(program)


PROGRAM, PARAMETERS = ((UPSCALER / f"inference.{suffix}").read_bytes() for suffix in ("json", "pdiparams"))
REFUSED = {  # the model, the keywords, and part of the message
    "nothing": (b"", {}, "do not begin as a model does"),
    "still encrypted": (bytes(range(255, 0, -1)), {}, "decrypted"),
    "a path as bytes": (b"model.onnx", {}, "do not begin as a model does"),
    "a web page": (b"<html>Not found", {}, "HTML"),
    "cut-off ONNX": (secret()[:5000], {}, "cut off"),
    "no parameters": (PROGRAM, {}, "is missing"),
    "cut-off parameters": (PROGRAM, dict(parameters=PARAMETERS[:-9]), "cut off"),
    "parameters by path": (PROGRAM, dict(parameters="inference.pdiparams"), "must be too"),
    "a program by path": (UPSCALER, dict(parameters=PARAMETERS), "must be too"),
    "external data without a name": (secret(), dict(parameters=b"1234"), "each external file's name"),
    "a GPU": (secret(), dict(target="cuda"), "cache_bytes=True"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_wrong_bytes_are_refused(case):
    model, keywords, message = REFUSED[case]
    with pytest.raises(oarlock.OarlockError, match=message):
        oarlock.load(model, **keywords)
