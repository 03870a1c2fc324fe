"""Plans, errors and the exchange of arrays."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import oarlock
from oarlock import inference, ops
from oarlock.backends.cuda import backend
from oarlock.driver.cuda.arrays import DeviceArray
from oarlock.errors import InputError
from oarlock.ir import Graph, Symbol, interpret, located
from oarlock.testing import fuzz


def graph_of(function, *shapes, dtype="float32"):
    inputs = [ops.parameter(f"x{n}", dtype, shape) for n, shape in enumerate(shapes)]
    return Graph(inputs, [function(*inputs)])


def on_gpu(function, *shapes, dtype="float32"):
    return oarlock.compile(graph_of(function, *shapes, dtype=dtype), target="cuda")


def resident(array, driver, offset_bytes=0):
    with driver:
        memory = DeviceArray(driver, (array.nbytes + offset_bytes,), np.dtype(np.uint8))
        driver.write(memory.address + offset_bytes, array)
    return DeviceArray(driver, array.shape, array.dtype, memory.address + offset_bytes, memory)


def layers(x):
    """Enough kernels between the first and the last to make a CUDA graph."""
    for weight in np.random.default_rng(0).integers(-1, 2, (6, 8, 8)):
        x = ops.relu(x @ ops.constant(weight, "float32") + 1)
    return x


def test_shapes_take_turns_while_the_arena_grows(driver, rng):
    graph = graph_of(layers, [Symbol("n"), 8])
    model = oarlock.compile(graph, target="cuda")
    batches = [rng.integers(-2, 3, (n, 8)).astype(np.float32) for n in (3, 200, 3, 0, 1, 900, 200, 3)]
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(model, batches))
    for x, y in zip(batches, results, strict=True):
        np.testing.assert_array_equal(y, interpret(graph, [x])[0], strict=True)


def test_a_shape_is_recorded_once_and_a_similar_one_writes_no_kernel(simulator, monkeypatch):
    model = on_gpu(layers, [Symbol("n"), 8])
    for _ in range(2):
        model(np.ones((31, 8), np.float32))
    monkeypatch.setattr(backend, "_write", None)
    model(np.ones((27, 8), np.float32))
    assert simulator.graphs == 2


def test_a_bad_index_is_named_and_the_next_run_works(driver):
    def look_up(i):
        with located("the table"):
            return ops.take(ops.constant(np.arange(10, 15)), i)

    model = on_gpu(look_up, [3], dtype="int64")
    with pytest.raises(InputError, match="the table\n.*out of range"):
        model(np.array([0, 2**32, 1]))
    assert model(np.array([0, -1, 1])).tolist() == [10, 14, 11]


def test_the_first_bad_index_is_named_though_later_kernels_overwrite_it(driver):
    def look_up_twice(x):
        (i,) = ops.if_else(ops.reduce_sum(x) > 0, lambda: [x * 2], lambda: [x])
        with located("the first table"):
            found = ops.take(ops.constant(np.arange(5)), i)
        cleared = ops.Scatter((0,), "multiply")(i, found * 0, ops.constant(np.arange(3)))
        with located("the second table"):
            return ops.take(ops.constant(np.arange(10, 12)), cleared + x)

    model = oarlock.compile(graph_of(look_up_twice, [3], dtype="int64"), target="cuda", passes=[])
    for x, table in ([0, 9, 1], "first"), ([0, 2, 1], "second"):
        with pytest.raises(InputError, match=f"the {table} table\n.*out of range"):
            model(np.array(x))
    assert model(np.array([0, 1, 1])).tolist() == [10, 11, 11]


def test_a_bad_index_in_an_interrupted_run_is_forgotten(driver, monkeypatch):
    model = on_gpu(lambda i: ops.take(ops.constant(np.arange(10, 15)), i), [1], dtype="int64")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(driver, "synchronize", Mock(side_effect=KeyboardInterrupt))
        model(np.array([7]))
    assert model(np.array([2])).tolist() == [12]


def test_a_loop_runs_its_body_on_the_gpu(driver):
    def double_until_large(x):
        return ops.while_loop(lambda x: ops.reduce_sum(x) < 100, lambda x: [x * 2], [x])[0]

    assert on_gpu(double_until_large, [Symbol("n")])(np.ones(4, np.float32)).tolist() == [32] * 4


def test_a_length_may_be_a_formula_of_an_earlier_inputs(driver):
    model = on_gpu(lambda x, y: ops.concat([x, x], 0) + y, [n := Symbol("n")], [2 * n])
    assert model(np.float32([1, 2]), np.float32([10, 20, 30, 40])).tolist() == [11, 22, 31, 42]
    with pytest.raises(InputError, match="axis 0 must be 4"):
        model(np.float32([1, 2]), np.float32([10, 20, 30]))


def test_more_elements_than_an_index_can_count_are_refused(driver):
    model = on_gpu(lambda x: ops.broadcast_to(x, [2**20, *x.shape]), [Symbol("n")])
    with pytest.raises(InputError, match="must not exceed"):
        model(np.ones(2**11, np.float32))


def test_a_profile_has_a_line_for_each_site(driver):
    steps = on_gpu(layers, [4, 8]).profile([np.ones((4, 8), np.float32)], runs=1)
    assert [(step.work.flops, step.seconds > 0) for step in steps] == [(2 * 4 * 8 * 8, True)] * 6


@pytest.mark.parametrize("offset_bytes", [0, 4])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool"])
def test_arrays_that_come_through_dlpack_stay_on_the_gpu(dtype, offset_bytes, driver):
    x = (np.arange(24).reshape(2, 12) % 5).astype(dtype)
    model = on_gpu(lambda x: ops.flip(x, 0), [2, 12], dtype=dtype)
    first, second = (model(resident(array, driver, offset_bytes)) for array in (x, np.zeros_like(x)))
    assert isinstance(second, DeviceArray)
    np.testing.assert_array_equal(np.asarray(model(first)), x, strict=True)


def test_a_capsule_keeps_its_array_alive_and_no_longer(driver):
    array = resident(np.ones(3, np.float32), driver)
    watch, capsule = weakref.ref(array), array.__dlpack__()
    del array
    gc.collect()
    assert watch() is not None
    del capsule
    assert watch() is None


def test_an_array_on_the_gpu_is_checked_like_any_other(driver):
    model = on_gpu(abs, [3])
    with pytest.raises(InputError, match="must be float32, not int32"):
        model(resident(np.ones(3, np.int32), driver))
    with pytest.raises(InputError, match="axis 0 must be 3"):
        model(resident(np.ones(4, np.float32), driver))
    with pytest.raises(InputError, match="host's memory"):
        oarlock.compile(graph_of(abs, [3]))(resident(np.ones(3, np.float32), driver))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_pass_to_and_from_pytorch(dtype):
    import torch

    model = on_gpu(lambda x: x + x, [Symbol("n"), 4], dtype=dtype)
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.arange(16, device="cuda").reshape(4, 4).to(getattr(torch, dtype))
        assert torch.equal(torch.from_dlpack(model(x[1:])), 2 * x[1:])
    with pytest.raises(InputError, match="not row-major"):
        model(x.T)


def test_without_a_gpu_the_error_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = (
        "import oarlock; b = oarlock.NetBuilder('f'); "
        "oarlock.compile(b.build([b.create_input('float32', [1], 'x')]), target='cuda')"
    )
    failure = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'OarlockError: target="cuda"' in failure.stderr
    assert 'or use target="cpu"' in failure.stderr


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 40)) for n in range(400)])
def test_random_graphs(seed, driver):
    fuzz.check(seed, target="cuda")


def test_a_predictor_with_enable_use_gpu(driver, rng, monkeypatch):
    folder, picture = Path(__file__).parents[2] / "examples/upscaler", rng.random((1, 3, 6, 7), np.float32)
    config = inference.Config(str(folder))
    config.enable_use_gpu(100)
    predictor = inference.create_predictor(config)
    predictor.get_input_handle("picture").copy_from_cpu(picture)
    monkeypatch.setattr(driver, "synchronize", waits := Mock(wraps=driver.synchronize))
    predictor.run()
    waits.assert_called_once()
    result = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
    np.testing.assert_allclose(result, oarlock.load(folder)(picture), atol=1e-5)
