"""The calls to the driver, through NVIDIA's bindings. `test_cuda_driver` gives these tests a process."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest

import oarlock
from oarlock import cli, inference, onnxruntime, ops
from oarlock.driver.cuda import nvidia
from oarlock.errors import InputError, OarlockError
from oarlock.ir import Symbol, interpret, located
from oarlock.runtime.dlpack import DLTensor
from tests.cuda import mock_driver
from tests.cuda.test_cuda_runtime import graph_of, layers, resident
from tests.onnx_frontend.harness import parse

MOCK = mock_driver.MockDriver().install()
UPSCALER = str(Path(__file__).parents[2] / "examples/upscaler")
X = np.arange(-12, 12, dtype=np.float32).reshape(3, 8)


@pytest.fixture(autouse=True)
def by_the_drivers_rules():
    nvidia.shared_driver.cache_clear()
    yield
    gc.collect()
    assert not MOCK.faults, MOCK.faults[0]
    assert not MOCK.contexts.stack


def holders(*kinds):
    """The GPUs that have resources of these kinds."""
    return {resource.ordinal for resource in MOCK.resources.copy().values() if resource.kind in kinds}


def negation(target):
    return oarlock.compile(graph_of(lambda x: -x, [3, 8]), target=target)


def test_a_models_life_makes_every_call_and_leaves_nothing():
    model = oarlock.compile(graph := graph_of(layers, [Symbol("n"), 8]), target="cuda")
    for x in (X, X[:0], resident(X, nvidia.shared_driver(0), offset_bytes=4)):
        np.testing.assert_array_equal(np.asarray(model(x)), interpret(graph, [np.asarray(x)])[0])
    del model, x
    gc.collect()
    assert not holders("memory", "module", "graph", "executable")
    assert MOCK.called == set(re.findall(r"cu\.(cu[A-Z]\w+)", Path(nvidia.__file__).read_text()))


def test_two_models_on_two_gpus_take_turns():
    models = {ordinal: negation(f"cuda:{ordinal}") for ordinal in (2, 1)}
    for ordinal in (1, 2, 1):
        np.testing.assert_array_equal(models[ordinal](X), -X)
        y = models[ordinal](resident(X, nvidia.shared_driver(ordinal)))
        capsule = y.__dlpack__()
        assert y.__dlpack_device__() == (2, DLTensor.inside(capsule).device) == (2, ordinal)
        np.testing.assert_array_equal(np.asarray(y), -X)
    assert holders("memory") == holders("module") == {1, 2}
    with pytest.raises(InputError, match="'x0' is on GPU 1, but the model is on GPU 2"):
        models[2](y)


def test_an_input_is_shared_while_its_gpu_is_the_current_one():
    x, seen = resident(X, nvidia.shared_driver(1)), []
    share = x.__dlpack__
    x.__dlpack__ = lambda **options: seen.append(MOCK.current) or share(**options)
    negation("cuda:1")(x)
    assert seen == [1]


def predictor():
    config = inference.Config(UPSCALER)
    config.enable_use_gpu(100, 1)
    return inference.create_predictor(config)


def session(folder):
    path = folder / "model.onnx"
    path.write_bytes(parse("f (float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString())
    return onnxruntime.InferenceSession(path, providers=[("CUDAExecutionProvider", {"device_id": 1})])


WAYS_TO_GPU_1 = {
    "load": lambda folder: oarlock.load(UPSCALER, target="cuda:1"),
    "oarlock.inference": lambda folder: predictor(),
    "oarlock.onnxruntime": session,
}


@pytest.mark.parametrize("way", WAYS_TO_GPU_1)
def test_the_chosen_gpu_gets_the_model(way, tmp_path):
    model = WAYS_TO_GPU_1[way](tmp_path)
    assert model and holders("memory") == {1}


def test_the_command_line_chooses_a_gpu(capsys):
    with pytest.raises(SystemExit):
        cli.main(["run", UPSCALER, "1x3x4x4", "--target", "cuda:3"])
    assert "there is no GPU 3" in capsys.readouterr().err


REFUSALS = {  # the target, what is wrong with its GPU, the calls that fail, and part of the message
    "no such GPU": ("cuda:3", {}, {}, "there is no GPU 3: this process sees 3"),
    "no GPU": ("cuda", {}, {"cuInit": mock_driver.NO_DEVICE}, "no GPU: .*CUDA_ERROR_NO_DEVICE"),
    "too old": ("cuda:1", {mock_driver.MAJOR: 7}, {}, "GPU 1 has compute capability 7.0"),
    "no pools": ("cuda:1", {mock_driver.MEMORY_POOLS: 0}, {}, "GPU 1 has no memory pools"),
    "full": ("cuda:1", {}, {"cuMemAllocFromPoolAsync": mock_driver.OUT_OF_MEMORY}, "GPU 1 is out of memory"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_gpu_that_cannot_be_used_is_refused(case, monkeypatch):
    target, attributes, failures, message = REFUSALS[case]
    monkeypatch.setattr(MOCK, "gpus", [gpu | attributes for gpu in MOCK.gpus])
    monkeypatch.setattr(MOCK, "failures", failures)
    with pytest.raises(OarlockError, match=message):
        negation(target)


def test_a_model_that_compiles_in_its_first_run_is_refused_at_once():
    model = parse("f (float[2, 3] x, int64[?] axes) => (float[] y) { y = Unsqueeze(x, axes) }")
    with pytest.raises(OarlockError, match="there is no GPU 3"):
        oarlock.load(model.SerializeToString(), target="cuda:3", cache_bytes=True)


def test_a_rejected_kernel_is_named_with_the_drivers_log(monkeypatch):
    def last_layer(x):
        with located("the last layer"):
            return ops.exp(x)

    model = oarlock.compile(graph_of(last_layer, [3, 8]), target="cuda")
    with monkeypatch.context() as patch, pytest.raises(OarlockError) as error:
        patch.setattr(MOCK, "log", b"ptxas line 7; error: one\nptxas fatal: two")
        model(X)
    assert str(error.value).splitlines()[:4] == [
        "the last layer",
        "  the kernel exp (loop) cannot be loaded: the CUDA driver reports CUDA_ERROR_INVALID_PTX",
        "    ptxas line 7; error: one",
        "    ptxas fatal: two",
    ]
    np.testing.assert_allclose(model(X), np.exp(X), 1e-6)
