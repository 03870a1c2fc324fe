"""`oarlock.onnxruntime`: each small program gives the same under it as under ONNX Runtime."""

import queue
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state

import oarlock
from oarlock import onnxruntime as ours
from oarlock.onnxruntime import errors
from tests.onnx_frontend.test_onnx_files import WEIGHTS, save_with_external_data
from tests.runtime.models import UPSCALER, in_new_process

HEAD = """<ir_version: 10, opset_import: ["" : 18], producer_name: "mill", domain: "acme", model_version: 3,
    doc_string: "About it", metadata_props: ["character": "a b"]>"""
MODELS = {
    "plain": """g (float[batch, ?, 2] x, int64 k) => (float["batch + 0", ?, ?] y, int64 z, float[] same)
        { y = Add(x, x)  z = Neg(k)  same = Neg(x) }""",
    "overridable": "g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }",
    "wrapped": """g (seq(float[n]) parts, optional(int32[2]) maybe) => (seq(float[n]) items, bool is_there)
        { items = Identity(parts)  is_there = OptionalHasElement(maybe) }""",
    "narrow": """g (float16[n] x, uint8[n] u) => (double[n] y, bool[n] b)
        { y = Cast <to = 11> (x)  b = Cast <to = 9> (u) }""",
}
X, K = np.arange(6, dtype=np.float32).reshape(1, 3, 2), np.array(5)
FEED = {"x": X, "k": K}


def model_bytes(name):
    return onnx.parser.parse_model(HEAD + MODELS[name]).SerializeToString()


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """ONNX Runtime and Oarlock, each with a session for each model."""
    folder = tmp_path_factory.mktemp("models")
    for name in MODELS:
        (folder / f"{name}.onnx").write_bytes(model_bytes(name))

    def engine(ort, errors):
        options = ort.SessionOptions()
        options.log_severity_level = 4
        sessions = {name: ort.InferenceSession(folder / f"{name}.onnx", options) for name in MODELS}
        return SimpleNamespace(ort=ort, errors=errors, folder=folder, **sessions)

    return engine(onnxruntime, onnxruntime_pybind11_state), engine(ours, errors)


def plain(x):
    if isinstance(x, list | tuple):
        return [*map(plain, x)]
    return (x.dtype, x.shape, x.tolist()) if isinstance(x, np.ndarray) else x


def attributes(x, names):
    return {name: getattr(x, name) for name in names.split()}


def edges(session):
    parts = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[attributes(x, "name type shape") for x in part] for part in parts]


def defaults(options):
    values = {name: getattr(options, name) for name in dir(options) if not name.startswith("_")}
    return {name: getattr(x, "name", x) for name, x in values.items() if not callable(x)}


def with_options(e, model="plain", **values):
    options = e.ort.SessionOptions()
    for name, value in values.items():
        setattr(options, name, value)
    return e.ort.InferenceSession(str(e.folder / f"{model}.onnx"), sess_options=options)


def configured(e):
    options = e.ort.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = np.int64(1), 0
    options.graph_optimization_level = e.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("batch", 1)
    session = e.ort.InferenceSession(model_bytes("plain"), options, ["CPUExecutionProvider"], [{}])
    options.intra_op_num_threads = 2
    kept = session.get_session_options()
    spinning = kept.get_session_config_entry("session.intra_op.allow_spinning")
    return (
        defaults(kept),
        spinning,
        session.get_inputs()[0].shape,
        session._model_path,
        session.run(None, FEED),
    )


def bound(e, y=None):
    """Outputs in another order than the file's, one of them in the caller's memory."""
    x, y = X.copy(), np.zeros_like(X) if y is None else y
    binding = e.plain.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("k", K)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    x += 1
    e.plain.run_with_iobinding(binding)
    first = binding.copy_outputs_to_cpu()
    x += 1
    e.plain.run_with_iobinding(binding)
    return first, y, [value.numpy() for value in binding.get_outputs()]


def bound_in_place(e):
    """The output is the next run's input."""
    value, binding = e.ort.OrtValue.ortvalue_from_numpy(X.copy()), e.ort.IOBinding(e.plain)
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_input("k", e.ort.OrtValue.ortvalue_from_numpy(K))
    binding.bind_output("z")
    binding.clear_binding_outputs()
    binding.bind_ortvalue_output("y", value)
    for _ in range(3):
        e.plain.run_with_iobinding(binding)
    return value.numpy(), len(binding.get_outputs())


def values(e):
    array = X.copy()
    shared, fresh = (
        e.ort.OrtValue.ortvalue_from_numpy(array),
        e.ort.OrtValue.ortvalue_from_shape_and_type([2], 7),
    )
    shared.update_inplace(-X.ravel())
    bits = e.ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.ones(2, np.uint16), onnx.TensorProto.BFLOAT16)
    questions = "shape data_type element_type device_name tensor_size_in_bytes is_tensor has_value".split()
    answers = [[getattr(value, name)() for name in questions] for value in (shared, fresh, bits)]
    strided = e.ort.OrtValue.ortvalue_from_numpy(np.arange(6)[::2])
    return answers, array, shared.data_ptr() == array.ctypes.data, np.asarray(strided)


def in_the_background(e, feed):
    replies = queue.SimpleQueue()
    e.plain.run_async(["y"], feed, lambda *reply: replies.put(reply), "mine")
    outputs, user_data, problem = replies.get(timeout=60)
    return outputs, user_data, bool(problem)


def with_data(e, is_in_memory):
    model, options = save_with_external_data(e.folder / "data/model.onnx", "w.bin"), e.ort.SessionOptions()
    if is_in_memory:
        options.add_external_initializers_from_files_in_memory(
            ["w.bin"], [data := (-WEIGHTS).tobytes()], [len(data)]
        )
    else:
        WEIGHTS.tofile(model.with_name("w.bin"))
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(model.parent)
        )
    return e.ort.InferenceSession(model.read_bytes(), options).run(None, {"x": np.ones(6, np.float32)})


PROGRAMS = {
    "all outputs": lambda e: e.plain.run(None, FEED),
    "an empty list for all": lambda e: e.plain.run([], FEED),
    "chosen outputs, one twice": lambda e: e.plain.run(["z", "y", "z"], FEED),
    "inputs in another order": lambda e: e.plain.run(None, {"k": K, "x": X}),
    "a list as an input": lambda e: e.plain.run(None, FEED | {"x": X.tolist()}),
    "None as no input": lambda e: e.plain.run(None, FEED | {"spare": None}),
    "a vector for a scalar": lambda e: e.plain.run(["y"], FEED | {"k": K[None]}),
    "an OrtValue as an input": lambda e: e.plain.run(
        None, FEED | {"x": e.ort.OrtValue.ortvalue_from_numpy(X)}
    ),
    "OrtValues in and out": lambda e: [
        y.numpy()
        for y in e.plain.run_with_ort_values(
            ["y"], {n: e.ort.OrtValue.ortvalue_from_numpy(FEED[n]) for n in FEED}
        )
    ],
    "an initializer overridden": lambda e: e.overridable.run(None, {"x": X[0, 1], "w": X[0, 2]}),
    "a sequence, and an optional left out": lambda e: e.wrapped.run(None, {"parts": [X[0, 0], X[0, 1]]}),
    **{f"the edges of the {name} model": lambda e, name=name: edges(getattr(e, name)) for name in MODELS},
    "metadata": lambda e: attributes(
        e.plain.get_modelmeta(),
        "producer_name graph_name domain description graph_description version custom_metadata_map",
    ),
    "providers": lambda e: (e.plain.get_providers(), e.plain.get_provider_options(), e.ort.get_device()),
    "the path": lambda e: e.plain._model_path,
    "default options": lambda e: (defaults(e.ort.SessionOptions()), defaults(e.ort.RunOptions())),
    "enumerations": lambda e: [
        {name: int(x) for name, x in kind.__members__.items()}
        for kind in (e.ort.GraphOptimizationLevel, e.ort.ExecutionMode, e.ort.ExecutionOrder)
    ],
    "options and bytes": configured,
    "external data in memory": lambda e: with_data(e, True),
    "external data in a folder": lambda e: with_data(e, False),
    "a binding": bound,
    "a binding in place": bound_in_place,
    "values": values,
    "run_async": lambda e: in_the_background(e, FEED),
    "run_async with a wrong input": lambda e: in_the_background(e, FEED | {"x": X[0]}),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_sees_the_same(name, engines):
    theirs, found = (plain(PROGRAMS[name](engine)) for engine in engines)
    assert found == theirs


def terminated(e):
    options = e.ort.RunOptions()
    options.terminate = True
    e.plain.run(None, FEED, options)


MISTAKES = {  # a program, the class that both engines raise, and part of our message
    "an input left out": (lambda e: e.plain.run(None, {"x": X}), ValueError, "'k'.* missing"),
    "an input too many": (lambda e: e.plain.run(None, FEED | {"q": K}), "InvalidArgument", "no input 'q'"),
    "another dtype": (lambda e: e.plain.run(None, FEED | {"x": X.astype("d")}), "InvalidArgument", "float32"),
    "another rank": (lambda e: e.plain.run(None, FEED | {"x": X[0]}), "InvalidArgument", "its rank is 2"),
    "no such output": (lambda e: e.plain.run(["q"], FEED), "InvalidArgument", "no output 'q'"),
    "terminate": (terminated, "Fail", "terminate"),
    "no such file": (lambda e: e.ort.InferenceSession("absent.onnx"), "NoSuchFile", "absent.onnx"),
    "no model": (lambda e: e.ort.InferenceSession(b"junk"), "InvalidProtobuf", "do not begin as a model"),
    "a Paddle model": (
        lambda e: e.ort.InferenceSession(UPSCALER / "inference.json"),
        "InvalidProtobuf",
        "Paddle",
    ),
    "a number for a path": (lambda e: e.ort.InferenceSession(3), TypeError, "a path or bytes"),
    "a mistyped option": (
        lambda e: with_options(e, intra_op_threads=1),
        AttributeError,
        "intra_op_num_threads",
    ),
    "text for a number": (lambda e: with_options(e, intra_op_num_threads="1"), TypeError, "takes int"),
    "no such entry": (lambda e: e.ort.RunOptions().get_run_config_entry("a"), RuntimeError, "no entry 'a'"),
    "no such input to bind": (
        lambda e: e.plain.io_binding().bind_cpu_input("q", K),
        RuntimeError,
        "no input",
    ),
    "no output bound": (lambda e: e.plain.run_with_iobinding(e.plain.io_binding()), RuntimeError, "is bound"),
    "a short buffer": (lambda e: bound(e, X[:, :2].copy()), RuntimeError, r"buffer is float32\[1, 2, 2\]"),
    "another session's binding": (
        lambda e: e.plain.run_with_iobinding(e.narrow.io_binding()),
        ValueError,
        "another",
    ),
    "an update of another size": (
        lambda e: e.ort.OrtValue.ortvalue_from_numpy(X.copy()).update_inplace(X[0, 0]),
        RuntimeError,
        "cannot fill",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_caught_by_the_same_class(name, engines):
    program, kind, message = MISTAKES[name]
    for engine, match in zip(engines, (None, message)):
        with pytest.raises(
            getattr(engine.errors, kind) if isinstance(kind, str) else kind, match=match
        ) as caught:
            program(engine)
    assert isinstance(caught.value, oarlock.OarlockError)


REFUSED = {
    "oarlock profile": lambda e: with_options(e, enable_profiling=True),
    "does not write": lambda e: with_options(e, optimized_model_filepath=e.folder / "better.onnx"),
    "cannot replace a model's weights": lambda e: e.ort.SessionOptions().add_initializer("w", None),
    "'cuda' device": lambda e: e.plain.io_binding().bind_output("y", "cuda"),
    "null address": lambda e: e.plain.io_binding().bind_input("k", "cpu", 0, np.int64, [], 0),
    "takes a list": lambda e: e.plain.set_providers("CPUExecutionProvider"),
    "a dict for each": lambda e: e.plain.set_providers(["CPUExecutionProvider"], []),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_done_is_refused(message, engines):
    with pytest.raises(oarlock.OarlockError, match=message):
        REFUSED[message](engines[1])


CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
PROVIDERS = {  # what is asked for, whether there is that GPU, the target, and part of the warning
    "none": (None, True, "cpu", ""),
    "the CPU first": ([CPU, CUDA], True, "cpu", ""),
    "a GPU": (["TensorrtExecutionProvider", (CUDA, {"device_id": 0})], True, "cuda:0", "no Tensorrt"),
    "no GPU": ([CUDA, CPU], False, "cpu", "Running on the CPU"),
    "another GPU": ([(CUDA, {"device_id": "1"})], True, "cuda:1", ""),
    "no number": ([(CUDA, {"device_id": "first"})], True, "cpu", "cuda:first"),
}


@pytest.mark.parametrize("case", PROVIDERS)
def test_providers_and_threads_reach_the_compiler(case, engines, monkeypatch, caplog):
    asked, has_gpu, target, warning = PROVIDERS[case]
    given = [CPU] if target == "cpu" else [CUDA, CPU]
    driver = Mock(side_effect=None if has_gpu else oarlock.OarlockError("none"))
    monkeypatch.setattr("oarlock.driver.cuda.nvidia.shared_driver", driver)
    monkeypatch.setattr(ours.session, "load", load := Mock(return_value=engines[1].plain.oarlock_model))
    options = onnxruntime.SessionOptions()  # as a program has that made them before `use_in`
    options.intra_op_num_threads = 3
    assert ours.InferenceSession(engines[1].plain._model_path, options, asked).get_providers() == given
    assert load.call_args.kwargs == {"threads": 3, "target": target}
    assert warning in caplog.text if warning else not caplog.text


def test_a_mistyped_keyword_is_pointed_out(engines, caplog):
    ours.InferenceSession(engines[1].plain._model_path, provider=[CPU])
    assert "did you mean providers?" in caplog.text


def test_a_start_from_the_cache_does_not_import_onnx(engines):
    def start(path):
        import sys

        session = oarlock.onnxruntime.InferenceSession(path)
        print(session.get_inputs()[0].shape, "onnx" in sys.modules)

    assert in_new_process(start, engines[1].plain._model_path) == "['batch', None, 2] False"
