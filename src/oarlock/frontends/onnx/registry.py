"""The table of ONNX mappers, and what their annotations ask of an argument.

Later opsets turned many attributes into inputs. A mapper takes such an argument by position under the
attribute's name, and its annotation says in which form it needs it, wherever it comes from.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import numpy as np

from oarlock import ops
from oarlock.errors import ModelFileError, NeedsValues, Unsupported
from oarlock.frontends.mapping import MOST_PARTS, Registry, contents_of
from oarlock.frontends.onnx.tensors import dtype_of
from oarlock.ir import Array, DType, Input, Shape, Size, Value

T = TypeVar("T")
Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
#: A graph attribute: applying it to values translates its nodes.
Subgraph: TypeAlias = Callable[..., list[Value]]


#: The inputs of the model being read that are so small that there can be a graph for each of their values.
small_inputs: ContextVar[Mapping[str, Value]] = ContextVar("small_inputs")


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


def is_specialisable(x: Value) -> bool:
    return isinstance(x.op, Input) and small_inputs.get().get(x.op.label) is x


def shape(argument: Any) -> Shape:
    """Sizes: numbers where possible, else expressions, else symbols that are read at run time.

    One size that the caller passes in, such as a position, tends to change with every call. A whole list,
    such as a shape, tends not to, and is worth a graph of its own.
    """
    if isinstance(argument, Value) and argument.type.count not in range(MOST_PARTS + 1):
        raise Unsupported(
            f"a list of sizes must have a fixed length of at most {MOST_PARTS}, unlike {argument.type}"
        )
    if not isinstance(argument, Value) or (is_specialisable(argument) and argument.type.count != 1):
        return ints(argument)
    if argument.rank == 1 and isinstance(argument.op, ops.Concat):  # so that known parts stay known
        return tuple(size for part in argument.node.inputs for size in shape(part))
    return ops.sizes_of(argument)


def size(argument: Any) -> Size:
    (only,) = shape(argument)
    return only


def ints(argument: Any) -> Ints:
    return tuple(map(int, contents(argument).flat))


def floats(argument: Any) -> Floats:
    return tuple(map(float, contents(argument).flat))


def tensor(argument: Any) -> Value:
    if isinstance(argument, list) and any(isinstance(item, Value) for item in argument):
        raise ModelFileError("a sequence stands where a tensor should")
    return argument if isinstance(argument, Value) else ops.constant(argument)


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
