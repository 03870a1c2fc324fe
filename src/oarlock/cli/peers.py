"""Paddle and ONNX Runtime as second opinions. Their optimisers are off, since those can change results."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import TypeAlias

import numpy as np

from oarlock.frontends import ModelFiles
from oarlock.ir import Array

#: Gives the outputs of the last of some runs on the same inputs.
Peer: TypeAlias = Callable[[ModelFiles, Mapping[str, Array], int], list[Array]]


def _paddle(files: ModelFiles, feeds: Mapping[str, Array], runs: int) -> list[Array]:
    with warnings.catch_warnings(action="ignore"):  # it warns on import that it has no C++ compiler cache
        from paddle import inference

    if files.parameters and files.parameters.is_dir():
        config = inference.Config(str(files.parameters))
    else:
        config = inference.Config(str(files.program), str(files.parameters or ""))
    config.disable_glog_info()
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    config.set_optimization_level(0)
    predictor = inference.create_predictor(config)
    for _ in range(runs):
        for name, array in feeds.items():
            predictor.get_input_handle(name).copy_from_cpu(np.ascontiguousarray(array))
        predictor.run()
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]


def _onnxruntime(files: ModelFiles, feeds: Mapping[str, Array], runs: int) -> list[Array]:
    """ONNX has no state, so one run stands for any number."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # checking a model must not report it to anyone
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(files.program, options, providers=["CPUExecutionProvider"])
    return list(session.run(None, dict(feeds)))


def peer_for(files: ModelFiles) -> tuple[str, Peer | None]:
    """The name of the format's own engine, and what runs a model on it if it is installed."""
    if files.format == "onnx":
        return "ONNX Runtime", _onnxruntime if find_spec("onnxruntime") else None
    return "Paddle", _paddle if find_spec("paddle") else None
