"""Paddle Inference's Python interface on Oarlock: a program changes its import and nothing else."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Sequence
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import numpy as np

from oarlock.api import load, local_path, source_of
from oarlock.driver.targets import gpu_target
from oarlock.driver.variants import Variants
from oarlock.errors import InputError, ModelFileError, Unsupported
from oarlock.frontends import locate
from oarlock.frontends.in_memory import Bytes
from oarlock.ir import BF16, Array, as_dtype
from oarlock.runtime.model import Model
from oarlock.runtime.ports import Port

__all__ = [
    "Config",
    "DataType",
    "PlaceType",
    "PrecisionType",
    "Predictor",
    "PredictorPool",
    "Tensor",
    "create_predictor",
    "get_num_bytes_of_data_type",
    "get_version",
]

PathLike: TypeAlias = str | os.PathLike[str]

PrecisionType = enum.Enum("PrecisionType", "Float32 Int8 Half Bfloat16", start=0)
PlaceType = enum.Enum("PlaceType", {"UNK": -1, "CPU": 0, "GPU": 1, "XPU": 2, "CUSTOM": 4})
DataType = enum.Enum("DataType", "FLOAT32 INT64 INT32 UINT8 INT8 FLOAT16 BOOL FLOAT64 BFLOAT16", start=0)


def _accepted(self: object, *arguments: Any, **keywords: Any) -> None:
    """Tunes something inside Paddle that changes no result, so it has no effect here."""


def _never(self: object) -> bool:
    """Asks after something that cannot be turned on here."""
    return False


def _refused(feature: str, hint: str = "remove the call") -> Callable[..., NoReturn]:
    def method(self: object, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Unsupported(f"Oarlock does not have {feature}", hint)

    return method


class PassBuilder:
    """Programs edit Paddle's list of passes to avoid its faults. Here it starts empty, and none runs."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def all_passes(self) -> list[str]:
        return list(self._names)

    def set_passes(self, names: Sequence[str]) -> None:
        self._names = list(names)

    def append_pass(self, name: str) -> None:
        self._names.append(name)

    def insert_pass(self, index: int, name: str) -> None:
        self._names.insert(index, name)

    def delete_pass(self, name: str) -> None:
        self._names = [other for other in self._names if other != name]

    turn_on_debug = _accepted


class Config:
    """From a folder, a folder and its files' prefix, a program and its parameters, or another Config."""

    Precision = PrecisionType
    Float32, Int8, Half, Bfloat16 = PrecisionType

    def __init__(self, model: PathLike | Config = "", params_file: PathLike = "") -> None:
        self._folder = self._program = self._parameters = ""
        self._buffers: tuple[bytes, bytes] | None = None
        self._threads, self._device_id = 1, 0
        self._gpu = self._bf16 = False
        self._onednn = self._optimised = True  # these are only remembered, for the program that asks
        self._is_quiet = self._new_ir = self._feed_fetch_ops = False
        self._passes, self._pool_mb = PassBuilder(), 100
        if isinstance(model, Config):
            vars(self).update(vars(model), _passes=deepcopy(model._passes))
        else:
            self.set_model(model, params_file)

    def set_model(self, model: PathLike, params_file: PathLike = "") -> None:
        if params_file and Path(model).is_dir():
            prefix = Path(model, params_file)
            suffix = ".json" if Path(f"{prefix}.json").exists() else ".pdmodel"
            model, params_file = f"{prefix}{suffix}", f"{prefix}.pdiparams"
        self._buffers = None
        self._folder, self._program = ("", os.fspath(model)) if params_file else (os.fspath(model), "")
        self.set_params_file(params_file)

    def set_model_buffer(
        self, program: Bytes | str, program_size: int, parameters: Bytes | str, parameters_size: int
    ) -> None:
        """Nothing of a model that is given like this is written to disk."""
        self._buffers = _first_bytes(program, program_size), _first_bytes(parameters, parameters_size)

    def model_from_memory(self) -> bool:
        return self._buffers is not None

    def set_prog_file(self, path: PathLike) -> None:
        self._program = os.fspath(path)

    def set_params_file(self, path: PathLike) -> None:
        self._parameters = os.fspath(path)

    def model_dir(self) -> str:
        return self._folder

    def prog_file(self) -> str:
        return self._program

    def params_file(self) -> str:
        return self._parameters

    def set_cpu_math_library_num_threads(self, threads: int) -> None:
        self._threads = threads

    def cpu_math_library_num_threads(self) -> int:
        return self._threads

    def enable_use_gpu(
        self,
        memory_pool_init_size_mb: int,
        device_id: int = 0,
        precision_mode: PrecisionType = PrecisionType.Float32,
    ) -> None:
        if precision_mode != PrecisionType.Float32:
            raise Unsupported(f"Oarlock does not have {precision_mode} on a GPU", "use PrecisionType.Float32")
        self._gpu, self._device_id, self._pool_mb = True, device_id, memory_pool_init_size_mb

    def disable_gpu(self) -> None:
        self._gpu = False

    def use_gpu(self) -> bool:
        return self._gpu

    def gpu_device_id(self) -> int:
        return self._device_id

    def memory_pool_init_size_mb(self) -> int:
        return self._pool_mb

    def enable_onednn(self) -> None:
        self._onednn = True

    def disable_onednn(self) -> None:
        self._onednn = False

    def onednn_enabled(self) -> bool:
        return self._onednn

    def enable_onednn_bfloat16(self) -> None:
        """Selects `precision="bf16"`, unless oneDNN is disabled, as in Paddle."""
        self._bf16 = True

    def switch_ir_optim(self, x: bool = True) -> None:
        self._optimised = x

    def ir_optim(self) -> bool:
        return self._optimised

    def disable_glog_info(self) -> None:
        self._is_quiet = True

    def glog_info_disabled(self) -> bool:
        return self._is_quiet

    def enable_new_ir(self, x: bool = True) -> None:
        self._new_ir = x

    def new_ir_enabled(self) -> bool:
        return self._new_ir

    def switch_use_feed_fetch_ops(self, x: bool = True) -> None:
        self._feed_fetch_ops = x

    def use_feed_fetch_ops_enabled(self) -> bool:
        return self._feed_fetch_ops

    def pass_builder(self) -> PassBuilder:
        return self._passes

    def summary(self) -> str:
        shown = {
            name: f"{len(x)} bytes" if isinstance(x, bytes) else x for name, x in self._options().items()
        }
        return "\n".join(f"{name}: {value}" for name, value in shown.items())

    enable_mkldnn, disable_mkldnn, mkldnn_enabled = enable_onednn, disable_onednn, onednn_enabled
    enable_mkldnn_bfloat16 = enable_onednn_bfloat16

    delete_pass = set_optimization_level = enable_new_executor = enable_cinn = _accepted
    enable_memory_optim = set_mkldnn_cache_capacity = set_onednn_cache_capacity = _accepted
    set_mkldnn_op = set_onednn_op = disable_mkldnn_fc_passes = disable_onednn_fc_passes = _accepted
    switch_specify_input_names = switch_ir_debug = _accepted
    enable_mkldnn_int8 = enable_onednn_int8 = _accepted  # a quantised model always runs in integers
    disable_onnxruntime = set_optim_cache_dir = _accepted

    use_xpu = onnxruntime_enabled = openvino_engine_enabled = mkldnn_int8_enabled = onednn_int8_enabled = (
        _never
    )
    tensorrt_engine_enabled = tensorrt_dynamic_shape_enabled = tensorrt_dla_enabled = _never
    tuned_tensorrt_dynamic_shape = shape_range_info_collected = trt_allow_build_at_runtime = _never

    set_bfloat16_op = _refused(
        "a precision for single ops", "call enable_onednn_bfloat16 for the whole model"
    )
    enable_low_precision_io = _refused("a switch that changes a model's input and output dtypes")
    enable_tensorrt_engine = set_trt_dynamic_shape_info = _refused("TensorRT")
    enable_tuned_tensorrt_dynamic_shape = collect_shape_range_info = enable_tensorrt_engine
    enable_onnxruntime = enable_ort_optimization = enable_openvino_engine = _refused(
        "other engines inside it"
    )
    enable_xpu = enable_ipu = enable_custom_device = _refused("devices other than CPUs and NVIDIA GPUs")
    enable_custom_passes = _refused("Paddle's passes")
    enable_save_optim_model = use_optimized_model = _refused(
        "optimised model files", "its cache is automatic"
    )
    enable_profile = _refused("Paddle's profiler", "use `oarlock profile`")

    def _options(self) -> dict[str, Any]:
        """The arguments of `load`."""
        path, parameters = self._buffers or (self._program or self._folder, self._parameters)
        return {
            "path": path,
            "parameters": parameters or None,
            "threads": max(self._threads, 1),
            "precision": "bf16" if self._bf16 and self._onednn and not self._gpu else "fp32",
            "target": gpu_target(self._device_id) if self._gpu else "cpu",
        }


def _first_bytes(buffer: Bytes | str, size: int) -> bytes:
    contents = buffer.encode() if isinstance(buffer, str) else bytes(buffer)
    if not 0 <= size <= len(contents):
        raise ModelFileError(f"a buffer of {len(contents)} bytes is said to have {size}")
    return contents[:size]


def _load(config: Config) -> Model:
    options = config._options()
    path, parameters = options["path"], options["parameters"]
    if not (path or config.model_from_memory()):
        raise ModelFileError("the Config names no model", "pass its files to Config or to set_model")
    if (
        isinstance(parameters, str)
        and not Path(parameters).exists()
        and not locate(local_path(path)).parameters
    ):
        options["parameters"] = None  # Paddle writes no such file for a program that has none
    model = load(**options)
    if source := source_of(model):
        source.keep()  # any input may call for a variant with other sizes
    return model


class Result(np.ndarray[Any, Any]):
    """An array that also answers as Paddle's tensor does."""

    def numpy(self) -> Array:
        return np.asarray(self)

    def cpu(self) -> Result:
        return self


class Tensor:
    """A handle to one input or output of a predictor. It stays valid across runs."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self._array: Array | None = None
        self._shape = [0]

    def reshape(self, shape: Sequence[int]) -> None:
        """Not needed: the array that is copied in brings its own shape."""
        self._shape = list(shape)

    def copy_from_cpu(self, data: Any) -> None:
        self.share_external_data(np.array(self._port.accept(data), order="C"))

    def share_external_data(self, data: Any) -> None:
        """Like `copy_from_cpu`, but each run reads `data` as it is then."""
        self._array = self._port.accept(data)
        self._shape = list(self._array.shape)

    def copy_to_cpu(self) -> Array:
        """A new array. A bfloat16 tensor comes as its uint16 bits, as it does from Paddle."""
        array = self._contents().copy()
        return array.view(np.uint16) if array.dtype == BF16 else array

    def shape(self) -> list[int]:
        return list(self._shape)

    def type(self) -> DataType:
        name = self._port.dtype.name
        if name.upper() not in DataType.__members__:
            raise Unsupported(f"Paddle Inference has no DataType for {name}")
        return DataType[name.upper()]

    def lod(self) -> list[list[int]]:
        return []

    set_lod = _refused("LoD tensors", "pad the sequences to one length")

    def _contents(self) -> Array:
        if self._array is None:
            hint = "fill each input with copy_from_cpu, call run, and then read the outputs"
            raise InputError(f"{self._port.name!r} holds no data yet", hint)
        return self._array


class Predictor:
    """A model with its handles. Give each thread a `clone`: they share the code and the weights."""

    def __init__(self, source: Config | Model) -> None:
        self.model = _load(source) if isinstance(source, Config) else source
        self._inputs = {port.name: Tensor(port) for port in self.model.inputs}
        self._outputs = {port.name: Tensor(port) for port in self.model.outputs}

    def get_input_names(self) -> list[str]:
        return [port.name for port in self.model.inputs]

    def get_output_names(self) -> list[str]:
        return [port.name for port in self.model.outputs]

    def get_input_handle(self, name: str) -> Tensor:
        return _handle(self._inputs, name, "input")

    def get_output_handle(self, name: str) -> Tensor:
        return _handle(self._outputs, name, "output")

    def run(self, inputs: Sequence[Any] | None = None) -> list[Result] | None:
        """From the input handles to the output handles; or, given `inputs` in order, to a list of arrays."""
        if inputs is not None:
            return [result.view(Result) for result in run_as_paddle(self.model, list(inputs))]
        results = run_as_paddle(self.model, [handle._contents() for handle in self._inputs.values()])
        for name, result in zip(self.get_output_names(), results, strict=True):
            self._outputs[name].share_external_data(result)
        return None

    def clone(self) -> Predictor:
        """As in Paddle, the clones of a `.pdmodel` share its state, and those of a `.json` start afresh."""
        return Predictor(self.model if _format_of(self.model) == "legacy" else self.model._restarted())

    try_shrink_memory = clear_intermediate_tensor = _accepted
    register_input_hook = register_output_hook = _refused("hooks on single ops", "use `oarlock inspect`")


def _format_of(model: Model) -> str | None:
    return source.files.format if (source := source_of(model)) else None


def run_as_paddle(model: Model, inputs: list[Any]) -> list[Array]:
    """Paddle never looks at the sizes that a program declares for its inputs: only its ops can object."""
    try:
        return model.run(inputs)
    except InputError:
        axes = tuple(
            (port.name, axis)
            for port, x in zip(model.inputs, inputs)
            if len(shape := np.shape(x)) == len(port.shape)
            for axis, size in enumerate(port.shape)
            if isinstance(size, int) and size != shape[axis]
        )
        if not (axes and isinstance(model._variants, Variants) and _format_of(model) in ("legacy", "pir")):
            raise
    opened = Model(model._variants.opening(axes))
    opened._state = model._state
    return opened.run(inputs)


def _handle(handles: dict[str, Tensor], name: str, kind: str) -> Tensor:
    if name not in handles:
        raise InputError(f"the model has no {kind} {name!r}", f"its {kind}s are {list(handles)}")
    return handles[name]


class PredictorPool:
    """`size` predictors that share one compiled model."""

    def __init__(self, config: Config, size: int = 1) -> None:
        first = Predictor(config)
        self._predictors = [first.clone() for _ in range(size)]

    def retrieve(self, index: int) -> Predictor:
        if not 0 <= index < len(self._predictors):
            raise InputError(f"a pool of {len(self._predictors)} predictors has no number {index}")
        return self._predictors[index]


def create_predictor(config: Config) -> Predictor:
    return Predictor(config)


def get_num_bytes_of_data_type(dtype: DataType) -> int:
    return as_dtype(dtype.name.lower()).itemsize


def get_version() -> str:
    return f"Oarlock {version('oarlock')}"
