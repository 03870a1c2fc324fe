"""Ops, and the immutable DAG of nodes and values that applying them builds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from functools import cache
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np

from oarlock.errors import GraphError
from oarlock.ir.caching import cached_property
from oarlock.ir.dtypes import Array, DType
from oarlock.ir.guards import Guard, location, pending_guards
from oarlock.ir.sizes import Expr, Shape, Size, Symbol, substitute
from oarlock.ir.types import TensorType

_SAMPLE = 2048

_serials = itertools.count()


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Op:
    """An operation with its attributes. Subclasses are frozen dataclasses; calling one makes a node."""

    #: Whether it computes with its operands (half precision is widened first) or only moves them.
    arithmetic: ClassVar[bool] = True
    #: Whether it is a convolution or a matrix product.
    dense: ClassVar[bool] = False
    #: Whether it is neither folded nor fused: control flow, random draws, and ops that find sizes in data.
    opaque: ClassVar[bool] = False

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __init_subclass__(cls, eq: bool = True) -> None:
        dataclass(frozen=True, eq=eq)(cls)

    def infer(self, *operands: Any, **_: Any) -> TensorType | tuple[TensorType, ...]:
        """The result types, given the operands' types."""
        raise NotImplementedError

    def reference(self, *operands: Any, **_: Any) -> Any:
        """The results in NumPy. An op with regions first gets a function that runs each of them."""
        raise NotImplementedError

    def gradient(self, *values: Any, **_: Any) -> Sequence[Value | None] | None:
        """(dy, y, *operands) -> a cotangent or None per operand; None if the op has no derivative."""
        return None

    def lower(self, *operands: Any, **_: Any) -> Value | None:
        """The same result from simpler ops; None for a primitive, which the back ends know."""
        return None

    @property
    def name(self) -> str:
        return _snake_case(type(self).__name__)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: getattr(self, attribute.name) for attribute in _fields(type(self))}

    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The sizes that are known only once this op has run."""
        return ()

    def read_sizes(self, types: Sequence[TensorType], results: Sequence[Array]) -> dict[Symbol, int]:
        """The values of `binds`: by default, the lengths of the results' axes."""
        return {
            size: n
            for type_, result in zip(types, results, strict=True)
            for size, n in zip(type_.shape, result.shape, strict=True)
            if isinstance(size, Symbol) and size in self.binds
        }

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The sizes that the attributes mention and that must be known before the op runs."""
        return frozenset(_symbols_in(tuple(self.attributes.values()))).difference(self.binds)

    def substitute(self, sizes: Mapping[Symbol, Size]) -> Self:
        relevant = sizes and {symbol: sizes[symbol] for symbol in self.symbols if symbol in sizes}
        if not relevant:
            return self
        return self.replace(
            **{name: _substituted(value, relevant) for name, value in self.attributes.items()}
        )

    def replace(self, **attributes: Any) -> Self:
        return replace(self, **attributes)

    def __call__(self, *operands: Value) -> Value:
        """Apply an op that has one result. `Node(op, operands).outputs` serves any number."""
        (result,) = Node(self, operands).outputs
        return result


_fields: Callable[[type], tuple[Field[Any], ...]] = cache(fields)


@cache
def _snake_case(name: str) -> str:
    return "".join(f"_{c.lower()}" if c.isupper() else c for c in name).lstrip("_")


def _symbols_in(attribute: Any) -> Iterator[Symbol]:
    if isinstance(attribute, tuple):
        for item in attribute:
            yield from _symbols_in(item)
    elif isinstance(attribute, TensorType):
        yield from _symbols_in(attribute.shape)
    else:
        yield from getattr(attribute, "symbols", ())  # an expression or a region


def _substituted(attribute: Any, sizes: Mapping[Symbol, Size]) -> Any:
    if isinstance(attribute, tuple):
        return tuple(_substituted(item, sizes) for item in attribute)
    if isinstance(attribute, Expr):
        return substitute(attribute, sizes)
    return attribute.substitute(sizes) if hasattr(attribute, "substitute") else attribute


class Node:
    """One application of an op. A copy that is `like` its original in op and types skips the shape rule."""

    def __init__(
        self, op: Op, inputs: Sequence[Value], where: str | None = None, like: Node | None = None
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.where = location.get() if where is None else where
        self.serial = next(_serials)
        #: Whether it is a convolution or a product, or is worked out from one.
        self.follows_layer: bool = op.dense or any(x.node.follows_layer for x in self.inputs)
        self.guards: list[Guard] = []
        operands = [value.type for value in self.inputs]
        if like and like.op is op and operands == [value.type for value in like.inputs]:
            self.guards, types = like.guards, tuple([value.type for value in like.outputs])
        else:
            types = self._infer(operands)
        self.outputs: tuple[Value, ...] = tuple([Value(self, type_) for type_ in types])
        for symbol in op.binds:
            symbol.binder = symbol.binder or self

    def _infer(self, operands: list[TensorType]) -> tuple[TensorType, ...]:
        tokens = pending_guards.set(self.guards), location.set(self.where)
        try:
            types = self.op.infer(*operands)
        except GraphError as error:
            error.message = f"{self.op.name}({', '.join(map(str, operands))}): {error.message}"
            error.where = self.where
            raise
        finally:
            pending_guards.reset(tokens[0])
            location.reset(tokens[1])
        return types if isinstance(types, tuple) else (types,)

    @property
    def output(self) -> Value:
        (value,) = self.outputs
        return value

    def with_operands(self, new: Mapping[Value, Value]) -> Node:
        """The same op on what `new` has in place of its operands: this very node if that is nothing."""
        operands = tuple([new.get(value, value) for value in self.inputs])
        return self if operands == self.inputs else Node(self.op, operands, self.where, like=self)

    def __repr__(self) -> str:
        return f"<{self.op.name} -> {', '.join(str(value.type) for value in self.outputs)}>"


def next_serial() -> int:
    """A number greater than the serial of every node made so far."""
    return next(_serials)


def _operator(function: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        return Value.apply(function, other, self) if reflected else Value.apply(function, self, other)

    return method


class Value:
    """A tensor in a graph. Operators build nodes, but `==` compares identity: use `ops.equal`."""

    #: Builds the op of a Python operator; `oarlock.ops` provides it.
    apply: ClassVar[Callable[..., Value]]
    __array_ufunc__ = None  # makes `array * value` call `value.__rmul__`

    def __init__(self, node: Node, type_: TensorType) -> None:
        self.node, self.type = node, type_
        self.op: Op = node.op
        self.dtype: DType = type_.dtype
        self.shape: Shape = type_.shape
        self.rank = len(type_.shape)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rshift__ = _operator("left_shift"), _operator("right_shift")
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)

    def __bool__(self) -> bool:
        """Python would take a comparison for true, in `if x > 0`, `0 < x < 1` or `max(x, y)`."""
        if self.dtype.kind == "b":
            hint = "use select for a choice, & and | for conditions, and the builder's max and min"
            raise GraphError("a tensor of bools has no truth value until the model runs", hint)
        return True

    def __neg__(self) -> Value:
        return Value.apply("negative", self)

    def __abs__(self) -> Value:
        return Value.apply("abs", self)

    def __invert__(self) -> Value:
        return Value.apply("bitwise_not", self)

    def __repr__(self) -> str:
        return f"<{self.op.name}: {self.type}>"


class Input(Op, eq=False):
    """A graph's parameter."""

    label: str
    type: TensorType

    def infer(self) -> TensorType:
        return self.type


class Constant(Op, eq=False):
    """An array that nothing may write to."""

    arithmetic = False
    symbols = frozenset()
    array: Array

    def infer(self) -> TensorType:
        return TensorType(self.array.dtype, self.array.shape)

    def reference(self) -> Array:
        return np.asarray(self.array)

    @cached_property
    def sample(self) -> Array:
        """Evenly spaced elements of a large array, and all of a small one."""
        return self.array.flat[:: self.array.size // _SAMPLE | 1]

    def moved_to(self, copy: Array) -> Constant:
        """The same constant in other memory, which sampling it will not touch."""
        moved = Constant(copy)
        vars(moved)["sample"] = self.sample
        return moved
