"""Real Paddle as the oracle: build and save programs with it, and run them on its plain kernels."""

import sys
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle import inference

from oarlock import frontends, ir, ops
from oarlock.frontends.paddle import apply_op
from tests.paddle_frontend.legacy_api import legacy_api

FORMATS = ["legacy", "pir"]


@dataclass
class Feed:
    """An input array, and the shape that the program declares for it."""

    array: np.ndarray
    declared: list


def feed(*shape, dtype="float32", low=-2.0, high=2.0):
    """Uniform values, the same for the same arguments. A size of -n is n, but declared dynamic."""
    sizes = [abs(size) for size in shape]
    values = np.random.default_rng([*sizes, int(abs(high))]).uniform(low, high, sizes)
    array = np.asarray(values > 0 if dtype == "bool" else values).astype(dtype)
    return Feed(array, [max(size, -1) for size in shape])


def given(values, dtype=None):
    array = np.asarray(values, dtype)
    return Feed(array, list(array.shape))


# What Paddle says about its own ways of tracing and saving, by the module that says it.
_REMARKS = {
    "base.framework": r"The Attr\(force_cpu\)",
    "base.layers.math_op_patch": r".*\s+The behavior of expression",
    "pir.math_op_patch": "Tensor do not have",
    "static.(pir_)?io": "no variable in your model",
    "static.nn.control_flow": "Return results from different branches|In dy2static mode, we attempt",
}


@contextmanager
def saving_as(format):
    with warnings.catch_warnings(), legacy_api() if format == "legacy" else nullcontext():
        for module, message in _REMARKS.items():
            warnings.filterwarnings("ignore", message, module=f"paddle.{module}")
        yield


@contextmanager
def static_program(format):
    with saving_as(format):
        paddle.enable_static()
        try:
            main, startup = paddle.static.Program(), paddle.static.Program()
            with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
                with paddle.static.scope_guard(paddle.static.Scope()):
                    yield main, startup
        finally:
            paddle.disable_static()


def _run(program, arrays, outputs):
    executor = paddle.static.Executor(paddle.CPUPlace())
    return [np.array(y) for y in executor.run(program, feed=arrays, fetch_list=outputs, return_numpy=False)]


def save_function(function, feeds, format, prefix):
    """Save `function` of Paddle tensors as a model. Returns the inputs and what Paddle makes of them."""
    arrays = {f"x{i}": item.array for i, item in enumerate(feeds)}
    with static_program(format) as (main, startup):
        paddle.seed(0)
        inputs = [paddle.static.data(n, item.declared, item.array.dtype) for n, item in zip(arrays, feeds)]
        outputs = paddle.utils.flatten(function(*inputs))
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        paddle.static.save_inference_model(str(prefix), inputs, outputs, executor, program=main)
        return arrays, _run(main, arrays, outputs)


_LINUX_ONLY = "conv2d_transpose_bias", "fused_conv2d", "fused_rms_norm_quant"


def run_legacy_op(op_type, inputs, attrs, outputs, cotangent=None, wrt=()):
    """One op, by its slots and attributes. `outputs` lists slots, once for each tensor in them.

    With the first output's `cotangent`, the gradients of the slots `wrt` follow the outputs.
    """
    arrays = {}

    def declare(array):
        name = f"x{len(arrays)}"
        arrays[name] = array.view("uint16") if array.dtype == ml_dtypes.bfloat16 else array
        return paddle.static.data(name, array.shape, arrays[name].dtype)

    if sys.platform != "linux" and (attrs.get("use_onednn") or op_type in _LINUX_ONLY):
        pytest.skip("only Paddle's build for Linux is known to run this op alone")
    with static_program("legacy") as (main, _):
        block = main.global_block()
        slots = {s: [declare(a) for a in (v if isinstance(v, list) else [v])] for s, v in inputs.items()}
        results = [block.create_var(name=f"y{i}") for i in range(len(outputs))]
        written = {slot: [r for s, r in zip(outputs, results) if s == slot] for slot in outputs}
        for proto in paddle.base.framework.OpProtoHolder.instance().get_op_proto(op_type).outputs:
            if not proto.dispensable:
                written.setdefault(proto.name, [block.create_var(name=f"unused_{proto.name}")])
        if op_type == "batch_norm":
            written.update(
                MeanOut=slots["Mean"],
                VarianceOut=slots["Variance"],
                ReserveSpace=[block.create_var(name="reserve")],
            )
        for slot in wrt:
            slots[slot][0].stop_gradient = False
        op = block.append_op(type=op_type, inputs=slots, outputs=written, attrs=dict(attrs))
        if attrs.get("use_onednn"):  # some ops do not declare it, and get it only from a pass
            op.desc._set_bool_attr("use_onednn", True)
        if wrt:
            results += paddle.static.gradients(
                results[0], [slots[slot][0] for slot in wrt], [declare(cotangent)]
            )
        return _run(main, arrays, results)


def single_op(op_type, inputs, attrs, outputs, constants=()):
    """Our graph of what `run_legacy_op` runs, and the arrays for its inputs."""
    parameters = {}

    def declare(slot, array):
        if slot in constants:
            return ops.constant(array)
        value = ops.parameter(f"x{len(parameters)}", array.dtype, array.shape)
        parameters[value] = array
        return value

    slots = {s: [declare(s, a) for a in (v if isinstance(v, list) else [v])] for s, v in inputs.items()}
    results = apply_op(op_type, slots, **attrs)
    values = paddle.utils.flatten([results[slot] for slot in dict.fromkeys(outputs)])
    return ir.Graph(list(parameters), values), list(parameters.values())


def predictor(folder, tuned=False):
    """A function from inputs to outputs: Paddle Inference, with its passes and oneDNN off unless `tuned`."""
    files = frontends.locate(folder)
    config = inference.Config(str(files.program), str(files.parameters))
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(1)
    config.switch_ir_optim(tuned)
    if not tuned:
        config.disable_mkldnn()
        config.set_optimization_level(0)  # or it would fold variables that the program writes
    engine = inference.create_predictor(config)

    def run(arrays):
        for name in engine.get_input_names():
            engine.get_input_handle(name).copy_from_cpu(np.ascontiguousarray(arrays[name]))
        engine.run()
        return [engine.get_output_handle(name).copy_to_cpu() for name in engine.get_output_names()]

    return run


def assert_same(ours, theirs, tolerance=1e-5):
    """Equal shapes and dtypes; integers exactly, and floats within `tolerance` of the largest."""
    assert [(a.shape, a.dtype) for a in ours] == [(b.shape, b.dtype) for b in theirs]
    for got, want in zip(ours, theirs):
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
        else:
            got, want = got.astype(np.float64), want.astype(np.float64)
            largest = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * largest)


def relative_error(got, want):
    assert got.shape == want.shape
    return np.linalg.norm((got - want).astype(np.float64)) / np.linalg.norm(want.astype(np.float64))
