"""The types of a mapper's parameters, and how an op's arguments become them.

Paddle passes the same argument as an attribute, as a tensor or as a list of tensors, depending on the op
and the version. A mapper only says what it needs: `int` must be known now, and `Size` may be symbolic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from oarlock import ops
from oarlock.errors import GraphError, Unsupported
from oarlock.frontends.lists import TensorList
from oarlock.frontends.mapping import MOST_PARTS, Converters, contents_of
from oarlock.frontends.paddle.program import dtype_of
from oarlock.ir import I32, I64, DType, Shape, Size, Value, is_float, is_integer, require

Tensors: TypeAlias = list[Value]
Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Elements: TypeAlias = Sequence[float]  # as the file has them, so that no int64 is rounded
Scalar: TypeAlias = float | Value
Scalars: TypeAlias = tuple[Scalar, ...]


_SIZES = "_sizes"  # where a value remembers the symbols that stand for its elements


def _flat(given: Any) -> list[Any]:
    if isinstance(given, list | tuple | np.ndarray):
        return [leaf for item in given for leaf in _flat(item)]
    return [given]


def _one(items: Any) -> Any:
    require(len(items) == 1, f"one value is expected where {len(items)} are given")
    return items[0]


def _tensors(given: Any) -> Tensors:
    tensors = _flat(given)
    if any(isinstance(item, TensorList) for item in tensors):
        raise Unsupported("this op cannot take a tensor array")
    if any(isinstance(item, ops.Complex) for item in tensors):
        raise Unsupported("this op cannot take complex numbers", hint="apply it to their parts")
    require(all(isinstance(item, Value) for item in tensors), "a tensor is expected where a number is given")
    return tensors


def _numbers(given: Any) -> list[Any]:
    return [n for x in _flat(given) for n in (contents_of(x).flat if isinstance(x, Value) else [x])]


def _sizes(given: Any) -> Shape:
    return tuple(n for x in _flat(given) for n in (_elements(x) if isinstance(x, Value) else [int(x)]))


def _elements(x: Value) -> Shape:
    """Looks through the ops that assemble a shape or step an index, so that as little as possible is opaque.

    One size from data then does not hide the others, and `i` and `i + 1` share a symbol.
    """
    if not is_integer(x.dtype):
        return ops.sizes_of(ops.cast(x, I64))
    operands = x.node.inputs
    match x.op:
        case ops.Reshape() | ops.Concat(axis=0):
            return _sizes(operands)
        case ops.Cast() if is_integer(operands[0].dtype) and x.dtype.itemsize >= 4:
            return _sizes(operands)
        case ops.Elementwise("add") if (step := ops.known(operands[1])) is not None and step.size == 1:
            return tuple(size + step.item() for size in _elements(operands[0]))
    if _SIZES not in vars(x):
        require(ops.fixed(x.type.count, "a number of sizes") <= MOST_PARTS, f"{x.type} holds too many sizes")
        vars(x)[_SIZES] = ops.sizes_of(x)
    sizes: Shape = vars(x)[_SIZES]
    return sizes


def _scalar(given: Any) -> Any:
    """A number where it is known, and otherwise a tensor of rank 0."""
    item = _one(_flat(given))
    if not isinstance(item, Value):
        return float(item) if isinstance(item, str) else item
    contents = ops.known(item)
    return ops.reshape(item, ()) if contents is None or contents.dtype == object else contents.item()


def _scalars(given: Any) -> Scalars:
    def elements(x: Any) -> list[Any]:
        if not isinstance(x, Value):
            return [x]
        if x.rank == 1 and isinstance(x.op, ops.Concat):  # so that known parts stay known
            return [element for part in x.node.inputs for element in elements(part)]
        return ops.unstack(ops.reshape(x, [x.type.count]))

    return tuple(_scalar(element) for x in _flat(given) for element in elements(x))


def _dtype(given: Any) -> DType | None:
    return None if isinstance(given, int) and given < 0 else dtype_of(given)


def _array(given: Any) -> TensorList:
    array = _one(_flat(given))
    if not isinstance(array, TensorList):
        raise GraphError("a tensor array is expected where a tensor is given")
    return array


def _complex(given: Any) -> ops.Complex:
    z = _one(_flat(given))
    return z if isinstance(z, ops.Complex) else ops.Complex(_one(_tensors(z)))


CONVERTERS: Converters = {
    ops.Complex: _complex,
    Value: lambda given: _one(_tensors(given)),
    Tensors: _tensors,
    TensorList: _array,
    Value | TensorList: lambda given: _one(_flat(given)),
    int: lambda given: int(_one(_numbers(given))),
    float: lambda given: float(_one(_numbers(given))),
    Ints: lambda given: tuple(map(int, _numbers(given))),
    Floats: lambda given: tuple(map(float, _numbers(given))),
    Size: lambda given: _one(_sizes(given)),
    Shape: _sizes,
    Scalar: _scalar,
    Scalars: _scalars,
    DType: _dtype,
}


def as_tensor(scalar: Scalar, dtype: DType) -> Value:
    """Converted as C++ would: a fraction is truncated, and wraps around in an integer shorter than int32."""
    x = scalar if isinstance(scalar, Value) else ops.constant(np.asarray(scalar))
    wraps = is_float(x.dtype) and is_integer(dtype) and dtype.itemsize < 4
    return ops.cast(ops.cast(x, I32) if wraps else x, dtype)


def is_from_data(size: Size) -> bool:
    """Whether the size was read from a tensor's elements, and so may be any integer."""
    return not isinstance(size, int) and any(symbol.interval[0] < 0 for symbol in size.symbols)
