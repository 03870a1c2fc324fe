"""Oarlock under the name `onnxruntime`.

If ONNX Runtime is installed, its sessions and what goes with them are replaced, and its tools stay. If it is
not, modules are made that hold the same names.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from oarlock import onnxruntime as ours
from oarlock.onnxruntime import errors, session
from oarlock.onnxruntime.values import TENSOR_TYPES

_ERRORS = "onnxruntime.capi.onnxruntime_pybind11_state"
_SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"


def plug_in(options: dict[str, Any]) -> None:
    session.OVERRIDES.clear()
    session.OVERRIDES.update(options)
    try:
        homes = {import_module("onnxruntime"): ours, import_module(_ERRORS): errors}
    except ImportError:
        _make_modules()
        return
    replacements = {
        name: (vars(theirs)[name], getattr(home, name))
        for theirs, home in homes.items()
        for name in home.__all__
        if name in vars(theirs) and name != "get_version_string"
    }
    # With the packages that have already said `from onnxruntime import InferenceSession`.
    for title, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and not title.startswith("onnxruntime.capi"):
            _replace(module, replacements)
    # Sessions that exist already need the rest of these two modules as it is.
    _replace(sys.modules[_ERRORS], {name: x for name, x in replacements.items() if name in errors.__all__})
    _replace(import_module(_SESSIONS), {"InferenceSession": replacements["InferenceSession"]})


def _replace(module: ModuleType, replacements: dict[str, tuple[Any, Any]]) -> None:
    names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
    for name, (old, new) in replacements.items():
        if names.get(name) is old:
            names[name] = new


def _make_modules() -> None:
    contents: dict[str, dict[str, Any]] = {
        "onnxruntime": {name: getattr(ours, name) for name in (*ours.__all__, "__version__")},
        "onnxruntime.capi": {},
        _ERRORS: {name: getattr(errors, name) for name in errors.__all__},
        _SESSIONS: {kind.__name__: kind for kind in (ours.InferenceSession, ours.IOBinding, ours.OrtValue)},
        "onnxruntime.transformers": {},
        "onnxruntime.transformers.io_binding_helper": {"TypeHelper": TypeHelper},
    }
    for name, names in contents.items():
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(names)
        package, _, last = name.rpartition(".")
        if package:
            setattr(sys.modules[package], last, module)
    sys.meta_path.append(_Installed())


class TypeHelper:
    """As much of ONNX Runtime's class as Optimum calls."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        if ort_type not in TENSOR_TYPES:
            raise errors.BadValue(f"{ort_type} is no type of tensor that Oarlock has")
        return TENSOR_TYPES[ort_type].type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(import_module("torch"), TypeHelper.ort_type_to_numpy_type(ort_type).__name__)


class _Installed(metadata.DistributionFinder):
    """Packages ask `importlib.metadata` whether ONNX Runtime is there before they import it."""

    def find_spec(self, *arguments: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        if context and context.name == "onnxruntime":
            yield _Distribution()


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        text = f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {ours.__version__}\n"
        return text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(path)
