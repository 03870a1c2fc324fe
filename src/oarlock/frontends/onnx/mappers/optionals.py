"""Optionals. One is its content, or None; where a run decides which, it has those two `ranks.Cases`."""

from typing import Any

from oarlock import ops
from oarlock.frontends.onnx.registry import maps
from oarlock.ir import Value, require


@maps("Optional", ignores={"type"})
def optional(input: Any = None) -> Any:
    return input


@maps("OptionalHasElement")
def optional_has_element(input: Any = None) -> Value:
    return ops.constant(input is not None)


@maps("OptionalGetElement")
def optional_get_element(input: Any = None) -> Any:
    require(input is not None, "the optional is empty")
    return input
