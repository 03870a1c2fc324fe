"""The table of ONNX mappers, and what their annotations ask of an argument.

Later opsets turned many attributes into inputs. A mapper takes such an argument by position under the
attribute's name, and its annotation says in which form it needs it, wherever it comes from.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from oarlock import ops
from oarlock.errors import ModelFileError, NeedsValues, Unsupported
from oarlock.frontends.mapping import Registry
from oarlock.frontends.onnx.tensors import dtype_of
from oarlock.ir import Array, DType, Expr, Input, Shape, Size, Value

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
#: A graph attribute: applying it to values translates its nodes.
Subgraph: TypeAlias = Callable[..., list[Value]]

_MOST_SPECIALISED_ELEMENTS = 64


def contents(argument: Any) -> Array:
    """The numbers in an attribute, or in an operand that the graph's structure depends on."""
    if not isinstance(argument, Value):
        return np.asarray(argument)
    if not argument.type.count:
        return np.empty(0, argument.dtype)
    if (array := ops.known(argument)) is not None and array.dtype != object:
        return array
    inputs = _inputs_behind(argument)
    if inputs and all(x.type.count in range(_MOST_SPECIALISED_ELEMENTS + 1) for x in inputs):
        raise NeedsValues(tuple(x.op.attributes["label"] for x in inputs))
    raise Unsupported(
        f"an operand ({argument.type}) that must be constant is worked out while the model runs"
    )


def _inputs_behind(x: Value) -> list[Value]:
    ancestors = [x]
    seen = {x}
    for value in ancestors:
        ancestors += [operand for operand in dict.fromkeys(value.node.inputs) if operand not in seen]
        seen.update(value.node.inputs)
    return [value for value in ancestors if isinstance(value.op, Input)]


def shape(argument: Any) -> Shape:
    """Sizes: numbers where possible, else expressions, else symbols that are read while the model runs."""
    if not isinstance(argument, Value) or _is_list_input(argument):
        return ints(argument)
    if argument.rank == 1 and isinstance(argument.op, ops.Concat):  # so that known parts stay known
        return tuple(size for part in argument.node.inputs for size in shape(part))
    return ops.sizes_of(argument)


def _is_list_input(x: Value) -> bool:
    """A whole shape or list of pads that the caller passes in is worth a graph of its own."""
    return isinstance(x.op, Input) and x.type.count != 1 and not x.op.label.startswith("state_")


def size(argument: Any) -> Size:
    (only,) = shape(argument)
    return only


def ints(argument: Any) -> Ints:
    return tuple(map(int, contents(argument).flat))


def floats(argument: Any) -> Floats:
    return tuple(map(float, contents(argument).flat))


def tensor(argument: Any) -> Value:
    if isinstance(argument, list):
        raise ModelFileError("a sequence stands where a tensor should")
    return argument if isinstance(argument, Value) else ops.constant(argument)


def pairs(flat: Sequence[Size]) -> tuple[tuple[Size, Size], ...]:
    """(before, after) for each axis, from all the befores followed by all the afters."""
    return tuple(zip(flat[: len(flat) // 2], flat[len(flat) // 2 :], strict=True))


def choose(name: str, chosen: Any, choices: dict[Any, Any]) -> Any:
    """What `choices` holds for an attribute's value."""
    if chosen not in choices:
        raise Unsupported(f"{name}={chosen!r} is not one of {', '.join(map(str, choices))}")
    return choices[chosen]


registry = Registry(
    "ONNX",
    {
        Value: tensor,
        Shape: shape,
        int | Expr: size,
        Ints: ints,
        Floats: floats,
        int: lambda argument: int(contents(argument).item()),
        float: lambda argument: float(contents(argument).item()),
        DType: dtype_of,
    },
)
maps = registry.maps
