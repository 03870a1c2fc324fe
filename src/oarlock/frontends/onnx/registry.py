"""The table of ONNX mappers, and what their annotations ask of an argument.

Later opsets turned many attributes into inputs. A mapper takes such an argument by position under the
attribute's name, and its annotation says in which form it needs it, wherever it comes from.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx

from oarlock import ops
from oarlock.errors import ModelFileError, NeedsValues, Unsupported
from oarlock.frontends.lists import TensorList
from oarlock.frontends.mapping import MOST_PARTS, Registry, contents_of
from oarlock.frontends.onnx.tensors import dtype_of
from oarlock.ir import Array, DType, Input, Shape, Size, Value

T = TypeVar("T")
Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
#: A graph attribute: applying it to values translates its nodes.
Subgraph: TypeAlias = Callable[..., list[Any]]


@dataclass(frozen=True)
class Body:
    """A `Subgraph`, for an op that also reads what it declares."""

    proto: onnx.GraphProto
    translate: Subgraph

    def __call__(self, *operands: Any) -> list[Any]:
        return self.translate(*operands)


#: The inputs of the model being read that are so small that there can be a graph for each of their values.
small_inputs: ContextVar[Mapping[str, Value]] = ContextVar("small_inputs")
#: Those of them whose elements have been given symbols.
inputs_read_as_sizes: ContextVar[set[str]] = ContextVar("inputs_read_as_sizes")


def contents(argument: Any) -> Array:
    """The numbers in an attribute, or in an operand that the graph's structure depends on."""
    if not isinstance(argument, Value):
        return np.asarray(argument)
    if not argument.type.count:
        return np.empty(0, argument.dtype)
    try:
        return contents_of(argument)
    except NeedsValues as need:
        if all(name in small_inputs.get() for name in need.names):
            raise
    raise Unsupported(f"an operand ({argument.type}) that must be constant is worked out at run time")


def shape(argument: Any) -> Shape:
    """Sizes: numbers where possible, else expressions, else symbols that are read at run time."""
    if not isinstance(argument, Value) or not argument.type.is_static:  # their number decides a rank
        return ints(argument)
    if argument.type.count not in range(MOST_PARTS + 1):
        raise Unsupported(f"a list of sizes can be at most {MOST_PARTS} long, unlike {argument.type}")
    if argument.rank == 1 and isinstance(argument.op, ops.Concat):  # so that known parts stay known
        return tuple(size for part in argument.node.inputs for size in shape(part))
    if isinstance(argument.op, Input) and argument.op.label in small_inputs.get():
        inputs_read_as_sizes.get().add(argument.op.label)
    return ops.sizes_of(argument)


def size(argument: Any) -> Size:
    (only,) = shape(argument)
    return only


def ints(argument: Any) -> Ints:
    return tuple(map(int, contents(argument).flat))


def floats(argument: Any) -> Floats:
    return tuple(map(float, contents(argument).flat))


def tensor(argument: Any) -> Value:
    if isinstance(argument, TensorList):
        raise ModelFileError("a sequence stands where a tensor should")
    return argument if isinstance(argument, Value) else ops.constant(argument)


def sequence(argument: Any) -> TensorList:
    if not isinstance(argument, TensorList):
        raise ModelFileError("a tensor stands where a sequence should")
    return argument


def pairs(flat: Sequence[Size]) -> tuple[tuple[Size, Size], ...]:
    """(before, after) for each axis, from all the befores followed by all the afters."""
    return tuple(zip(flat[: len(flat) // 2], flat[len(flat) // 2 :], strict=True))


def choose(name: str, chosen: Any, choices: Mapping[Any, T]) -> T:
    """What `choices` holds for an attribute's value."""
    if chosen not in choices:
        raise Unsupported(f"{name}={chosen!r} is not one of {', '.join(map(str, choices))}")
    return choices[chosen]


registry = Registry(
    "ONNX",
    {
        Value: tensor,
        TensorList: sequence,
        Shape: shape,
        Size: size,
        Ints: ints,
        Floats: floats,
        int: lambda argument: int(contents(argument).item()),
        float: lambda argument: float(contents(argument).item()),
        DType: dtype_of,
    },
)
maps = registry.maps
