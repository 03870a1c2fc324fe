"""Oarlock under PaddleX and PaddleOCR 3.

It takes the place of their `paddle_static` and `onnxruntime` engines in the registry, so that pipelines
and their configuration files stay as they are.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paddlex.inference import models
from paddlex.inference.models.engines import InferenceEngine
from paddlex.inference.models.engines.onnxruntime import ONNXRuntimeEngine
from paddlex.inference.models.engines.paddle import PaddleStaticEngine
from paddlex.inference.models.runners.inference_runner import InferenceRunner
from paddlex.inference.models.utils.model_paths import get_model_paths

from oarlock.api import load
from oarlock.driver.targets import gpu_target
from oarlock.errors import InputError, ModelFileError, Unsupported
from oarlock.inference import run_as_paddle
from oarlock.ir import Array


class OarlockRunner(InferenceRunner):
    def __init__(self, path: Path, options: dict[str, Any]) -> None:
        self.model = load(path, **options)

    def __call__(self, x: Sequence[Array]) -> list[Array]:
        """PaddleX passes the inputs in the alphabetical order of their names."""
        names = sorted(port.name for port in self.model.inputs)
        if len(x) != len(names):
            raise InputError(f"the model takes {', '.join(names)}, but got {len(x)} arrays")
        feeds = dict(zip(names, x))
        return run_as_paddle(self.model, [feeds[port.name] for port in self.model.inputs])

    def close(self) -> None:
        """The model frees its memory when the runner is dropped."""


def _stand_in(engine: Any, format: str, thread_setting: str, options: dict[str, Any]) -> type:
    """An engine that is configured like `engine`, and runs the files in `format` on Oarlock."""

    def build_runner(*, model_dir: Path, engine_config: dict[str, Any], **_: Any) -> OarlockRunner:
        device = engine_config.get("device_type") or "cpu"
        if device not in ("cpu", "gpu"):
            raise Unsupported(f"Oarlock does not run on a {device!r} device", hint='pass device="cpu"')
        target = gpu_target(engine_config.get("device_id")) if device == "gpu" else "cpu"
        files = get_model_paths(model_dir).get(format)
        if not files:
            raise ModelFileError(f"{model_dir} holds no {format} model called inference")
        configured = {"threads": engine_config.get(thread_setting) or None, "target": target}
        return OarlockRunner(files[0] if format == "paddle" else files, configured | options)

    class OarlockEngine(engine):
        entities = ()  # the names under which PaddleX's metaclass would register it: all are taken

        def ensure_environment(self) -> None:
            """Neither Paddle nor ONNX Runtime has to be installed."""

        def get_default_runner_builder(self) -> Any:
            return build_runner

        def validate_runner(self, runner: InferenceRunner) -> None:
            """Some models wrap our runner in one of their own, which is as good."""

    return OarlockEngine


def plug_in(options: dict[str, Any]) -> None:
    InferenceEngine.all().update(
        paddle_static=_stand_in(PaddleStaticEngine, "paddle", "cpu_threads", options),
        onnxruntime=_stand_in(ONNXRuntimeEngine, "onnx", "intra_op_num_threads", options),
    )
    models._get_inference_engine.cache_clear()
