"""Paddle Inference's Python interface on Oarlock: a program changes its import and nothing else."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NoReturn, TypeAlias

import numpy as np

from oarlock.api import load
from oarlock.driver.sources import FileSource
from oarlock.driver.variants import Variants
from oarlock.errors import InputError, ModelFileError, Unsupported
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


def _refused(feature: str, hint: str = "remove the call") -> Callable[..., NoReturn]:
    def method(self: object, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Unsupported(f"Oarlock does not have {feature}", hint)

    return method


class Config:
    """Where a model is and how to run it: `Config(folder)`, `Config(program, parameters)` or a copy."""

    Precision = PrecisionType

    def __init__(self, model: PathLike | Config = "", params_file: PathLike = "") -> None:
        self._folder = self._program = self._parameters = ""
        self._threads = 1
        self._gpu = self._bf16 = False
        self._onednn = self._optimised = True  # only remembered, for the program that asks
        if isinstance(model, Config):
            vars(self).update(vars(model))
        else:
            self.set_model(model, params_file)

    def set_model(self, model: PathLike, params_file: PathLike = "") -> None:
        self._folder, self._program = ("", os.fspath(model)) if params_file else (os.fspath(model), "")
        self.set_params_file(params_file)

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
        if device_id != 0:
            raise Unsupported(f"Oarlock uses GPU 0, not {device_id}", "choose it with CUDA_VISIBLE_DEVICES")
        if precision_mode != PrecisionType.Float32:
            raise Unsupported(f"Oarlock does not have {precision_mode} on a GPU", "use PrecisionType.Float32")
        self._gpu = True

    def disable_gpu(self) -> None:
        self._gpu = False

    def use_gpu(self) -> bool:
        return self._gpu

    def gpu_device_id(self) -> int:
        return 0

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

    def summary(self) -> str:
        return "\n".join(f"{name}: {value}" for name, value in self._options().items())

    enable_mkldnn, disable_mkldnn, mkldnn_enabled = enable_onednn, disable_onednn, onednn_enabled
    enable_mkldnn_bfloat16 = enable_onednn_bfloat16

    delete_pass = set_optimization_level = enable_new_ir = enable_new_executor = enable_cinn = _accepted
    enable_memory_optim = set_mkldnn_cache_capacity = set_onednn_cache_capacity = _accepted
    set_mkldnn_op = set_onednn_op = disable_mkldnn_fc_passes = disable_onednn_fc_passes = _accepted
    switch_use_feed_fetch_ops = switch_specify_input_names = switch_ir_debug = _accepted
    disable_glog_info = disable_onnxruntime = set_optim_cache_dir = _accepted

    enable_mkldnn_int8 = enable_onednn_int8 = _refused("int8 kernels")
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
    pass_builder = enable_custom_passes = _refused("Paddle's list of passes")
    enable_save_optim_model = use_optimized_model = _refused(
        "optimised model files", "its cache is automatic"
    )
    enable_profile = _refused("Paddle's profiler", "use `oarlock profile`")
    set_model_buffer = _refused("a reader for models in memory", "pass the paths of the model's files")

    def _options(self) -> dict[str, Any]:
        """The arguments of `load`."""
        return {
            "path": self._program or self._folder,
            "parameters": self._parameters or None,
            "threads": max(self._threads, 1),
            "precision": "bf16" if self._bf16 and self._onednn and not self._gpu else "fp32",
            "target": "cuda" if self._gpu else "cpu",
        }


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
        if isinstance(source, Config):
            if not (source.prog_file() or source.model_dir()):
                raise ModelFileError("the Config names no model", "pass its files to Config or to set_model")
            source = load(**source._options())
        self.model = source
        self._inputs = {port.name: Tensor(port) for port in source.inputs}
        self._outputs = {port.name: Tensor(port) for port in source.outputs}

    def get_input_names(self) -> list[str]:
        return [port.name for port in self.model.inputs]

    def get_output_names(self) -> list[str]:
        return [port.name for port in self.model.outputs]

    def get_input_handle(self, name: str) -> Tensor:
        return _handle(self._inputs, name, "input")

    def get_output_handle(self, name: str) -> Tensor:
        return _handle(self._outputs, name, "output")

    def run(self, inputs: Sequence[Any] | None = None) -> list[Array] | None:
        """From the input handles to the output handles; or, given `inputs` in order, to a list of arrays."""
        if inputs is not None:
            return self.model.run(list(inputs))
        results = self.model.run([handle._contents() for handle in self._inputs.values()])
        for name, result in zip(self.get_output_names(), results, strict=True):
            self._outputs[name].share_external_data(result)
        return None

    def clone(self) -> Predictor:
        """As in Paddle, the clones of a `.pdmodel` share its state, and those of a `.json` start afresh."""
        variants = self.model._variants
        source = isinstance(variants, Variants) and variants.source
        is_legacy = isinstance(source, FileSource) and source.files.format == "legacy"
        return Predictor(self.model if is_legacy else self.model._restarted())

    try_shrink_memory = clear_intermediate_tensor = _accepted
    register_input_hook = register_output_hook = _refused("hooks on single ops", "use `oarlock inspect`")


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
