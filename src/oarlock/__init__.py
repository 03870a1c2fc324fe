"""Oarlock compiles Paddle and ONNX models to machine code, and runs them.

Each name is imported when it is first used, so `import oarlock` costs next to nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from oarlock.errors import OarlockError
from oarlock.importing import importing as _importing

if TYPE_CHECKING:
    from oarlock import inference, onnxruntime, testing
    from oarlock.api import compile, load
    from oarlock.driver.recipes import Recipe
    from oarlock.exporting import export
    from oarlock.frontends.builder import NetBuilder
    from oarlock.integrations import use_in
    from oarlock.passes.gradients import vjp
    from oarlock.quantizer import quantize
    from oarlock.runtime.model import Model
    from oarlock.runtime.stream import Stream

__all__ = [
    "Model",
    "NetBuilder",
    "OarlockError",
    "Recipe",
    "Stream",
    "compile",
    "export",
    "inference",
    "load",
    "onnxruntime",
    "quantize",
    "testing",
    "use_in",
    "vjp",
]

_HOMES = {
    "Model": "runtime.model",
    "NetBuilder": "frontends.builder",
    "Recipe": "driver.recipes",
    "Stream": "runtime.stream",
    "compile": "api",
    "export": "exporting",
    "load": "api",
    "quantize": "quantizer",
    "use_in": "integrations",
    "vjp": "passes.gradients",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        with _importing:
            globals()[name] = getattr(import_module(f"oarlock.{_HOMES[name]}"), name)
        return globals()[name]
    if name in __all__:
        with _importing:
            return import_module(f"oarlock.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("oarlock")
    raise AttributeError(f"module 'oarlock' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
