"""Oarlock as RapidOCR's engine. RapidOCR has no registry, so its three stages get another `get_engine`."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from rapidocr.inference_engine.base import FileInfo, InferSession
from rapidocr.utils.download_file import DownloadFile, DownloadFileInput
from rapidocr.utils.log import logger

from oarlock.api import load
from oarlock.driver.targets import gpu_target, is_usable
from oarlock.errors import Unsupported
from oarlock.inference import run_as_paddle
from oarlock.ir import Array

#: The engines that we stand in for, and what each calls its thread count.
THREAD_SETTINGS = {
    "onnxruntime": "intra_op_num_threads",
    "openvino": "inference_num_threads",
    "paddle": "cpu_math_library_num_threads",
}


class OarlockSession(InferSession):
    """Runs the file that the configured engine would have run."""

    def __init__(self, config: Any, options: dict[str, Any]) -> None:
        engine = config.engine_type.value
        if engine not in THREAD_SETTINGS:
            raise Unsupported(
                f"Oarlock does not stand in for RapidOCR's {engine} engine",
                hint=f"set engine_type to one of {', '.join(THREAD_SETTINGS)}",
            )
        threads = config.engine_cfg.get(THREAD_SETTINGS[engine], -1)
        path = config.get("model_dir" if engine == "paddle" else "model_path") or _stock_model(config)
        logger.info("Running %s on Oarlock", path)
        configured: dict[str, Any] = {"threads": threads if threads > 0 else None}
        if "target" not in options and config.engine_cfg.get("use_cuda"):
            gpu = gpu_target(config.engine_cfg.get("cuda_ep_cfg", {}).get("device_id"))
            configured["target"] = gpu if is_usable(gpu, logger) else "cpu"
        self.model = load(path, **configured | options)

    def __call__(self, batch: Array) -> Array:
        return run_as_paddle(self.model, [batch])[0]

    def have_key(self, key: str = "character") -> bool:
        return key in self.model.metadata

    def get_character_list(self, key: str = "character") -> list[str]:
        return self.model.metadata[key].splitlines()


def _stock_model(config: Any) -> Path:
    """One of RapidOCR's own models, where RapidOCR keeps it. Its downloader fetches what is missing."""
    listing = InferSession.get_model_url(
        FileInfo(
            config.engine_type, config.ocr_version, config.task_type, config.lang_type, config.model_type
        )
    )
    url = listing["model_dir"]
    path = Path(config.model_root_dir, Path(url).name)
    if "SHA256" in listing:  # a single ONNX file
        downloads = [(url, path, listing["SHA256"])]
    else:
        names = {"inference.json", "inference.pdmodel", "inference.pdiparams"} & set(listing)
        downloads = [(f"{url}/{name}", path / name, listing[name]) for name in names]
    for source, target, checksum in downloads:
        DownloadFile.run(DownloadFileInput(file_url=source, save_path=target, sha256=checksum, logger=logger))
    return path


def plug_in(options: dict[str, Any]) -> None:
    for stage in ("det", "cls", "rec"):
        module: Any = import_module(f"rapidocr.ch_ppocr_{stage}.main")
        module.get_engine = lambda engine_type: partial(OarlockSession, options=options)
