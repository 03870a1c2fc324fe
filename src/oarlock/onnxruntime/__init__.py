"""ONNX Runtime's Python interface on Oarlock: a program changes its import and nothing else."""

from typing import Any

from oarlock.onnxruntime.binding import IOBinding
from oarlock.onnxruntime.description import ModelMetadata, NodeArg
from oarlock.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from oarlock.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from oarlock.onnxruntime.session import InferenceSession
from oarlock.onnxruntime.values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

#: The release of ONNX Runtime whose interface this is. Packages compare it with the oldest that they accept.
__version__ = "1.32.0"


def get_version_string() -> str:
    return __version__


def _accepted(*arguments: Any, **keywords: Any) -> None:
    """Sets up a part of ONNX Runtime that Oarlock does not have."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _accepted
set_default_logger_severity = set_default_logger_verbosity = _accepted
