"""Shape arithmetic: the contents of small tensors, worked out while the graph is built."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.ir import (
    I64,
    Array,
    Constant,
    Expr,
    Input,
    Node,
    Op,
    Shape,
    Size,
    Symbol,
    TensorType,
    Value,
    is_integer,
    require,
    require_at_least,
    require_equal,
    run_node,
    sizes,
)
from oarlock.ops.axes import as_shape, fixed
from oarlock.ops.elementwise import Cast, Elementwise, Where
from oarlock.ops.indexing import Gather
from oarlock.ops.reduction import Reduce
from oarlock.ops.reshaping import IndexMap
from oarlock.ops.slicing import Concat
from oarlock.ops.sources import SizeTensor

_MOST_ELEMENTS = 1 << 16  # larger constants are left to the constant folder
_CONTENTS = "_contents"  # the attribute in which a value remembers what `known` gave for it


class _Undecided(Exception):
    """The answer depends on the values of symbols."""


def _decide(holds: bool, fails: bool) -> bool:
    if holds == fails:
        raise _Undecided
    return holds


def _less(a: Size, b: Size) -> bool:
    return _decide(sizes.is_nonnegative(b - a - 1), sizes.is_nonnegative(a - b))


def _equal(a: Size, b: Size) -> bool:
    return _decide(a == b, sizes.is_nonnegative(b - a - 1) or sizes.is_nonnegative(a - b - 1))


def _truncating_divide(a: Size, b: Size) -> Size:
    if not sizes.is_nonnegative(b):
        raise _Undecided
    return sizes.truncating_div(a, b)


_ON_SIZES: dict[str, Callable[..., Any]] = {
    **sizes.SYMBOLIC,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "divide": _truncating_divide,
    "mod": lambda a, b: a - b * sizes.floor_div(a, b),
    "abs": lambda a: sizes.maximum(a, -a),
    "less": _less,
    "less_equal": lambda a, b: _less(a, b + 1),
    "equal": _equal,
    "not_equal": lambda a, b: not _equal(a, b),
}


class ReadSizes(Op):
    """Gives each element of an integer tensor a symbol, so that later shapes can depend on data."""

    opaque = True
    arithmetic = False
    names: tuple[Symbol, ...]

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.names

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Array) -> Array:
        return x

    def read_sizes(self, types: Sequence[TensorType], results: Sequence[Array]) -> dict[Symbol, int]:
        return dict(zip(self.names, map(int, results[0].flat), strict=True))


class Expect(Op):
    """x itself, provided that left == right (or left >= right): a composition's own guard."""

    arithmetic = False
    left: Size
    right: Size
    equal: bool
    message: str

    def infer(self, x: TensorType) -> TensorType:
        (require_equal if self.equal else require_at_least)(self.left, self.right, self.message)
        return x

    def reference(self, x: Array) -> Array:
        return x

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy,)

    def lower(self, x: Value) -> Value:
        return x


def expect_at_least(x: Value, a: Size, b: Size, message: str) -> Value:
    """x, in a graph that refuses to run unless a >= b."""
    return x if sizes.is_nonnegative(a - b) else Expect(a, b, False, message)(x)


def expect_equal(x: Value, a: Size, b: Size, message: str) -> Value:
    """x, in a graph that refuses to run unless a == b."""
    return x if a == b else Expect(a, b, True, message)(x)


def known(x: Value) -> Array | None:
    """The contents of `x` if they follow from constants and sizes alone. With symbols, as objects."""
    stack = [x]
    while stack:
        value = stack[-1]
        pending = next((v for v in value.node.inputs if vars(v).get(_CONTENTS) is None), None)
        if _CONTENTS in vars(value):
            stack.pop()
        elif not _may_be_known(value) or (pending is not None and _CONTENTS in vars(pending)):
            vars(value)[_CONTENTS] = None
        elif pending is not None:
            stack.append(pending)
        else:
            vars(value)[_CONTENTS] = _work_out(value.node, [vars(v)[_CONTENTS] for v in value.node.inputs])
    contents: Array | None = vars(x)[_CONTENTS]
    return contents


def _may_be_known(x: Value) -> bool:
    if isinstance(x.op, Constant | SizeTensor):
        return True
    if isinstance(x.op, Input) or x.op.opaque or x.op.symbols or len(x.node.outputs) > 1:
        return False
    return x.type.is_static and sizes.as_int(x.type.count) <= _MOST_ELEMENTS


def _work_out(node: Node, arrays: list[Array]) -> Array | None:
    op, dtype = node.op, node.output.dtype
    if not isinstance(op, SizeTensor) and all(array.dtype != object for array in arrays):
        return run_node(node, arrays, {})[0]
    objects = [array.astype(object) for array in arrays]
    try:
        match op:
            case SizeTensor() | IndexMap() | Concat():
                result = op.reference(*objects)
            case Where() if arrays[0].dtype != object:
                result = op.reference(arrays[0], *objects[1:])
            case Gather() if all(index.dtype != object for index in arrays[1:]):
                result = op.reference(*arrays)
            case Cast() if dtype.kind == "i" and dtype.itemsize >= 4:
                result = objects[0]
            case Elementwise(function) if function in _ON_SIZES:
                result = np.frompyfunc(_ON_SIZES[function], len(arrays), 1)(*objects)
            case Reduce(combine, axes) if arrays[0].size:
                combiner = np.frompyfunc(_ON_SIZES[combine], 2, 1, identity=None)
                result = combiner.reduce(objects[0], axes, keepdims=True)
            case _:
                return None
    except _Undecided:
        return None
    array = np.asarray(result, object)
    return array if any(isinstance(size, Expr) for size in array.flat) else array.astype(I64).astype(dtype)


def sizes_of(x: Value) -> Shape:
    """The elements of an integer tensor as sizes, read from it at run time if they are not known before."""
    require(is_integer(x.dtype), f"sizes must be integers, not {x.type}")
    if (contents := known(x)) is not None:
        return as_shape(contents.flat)
    count = fixed(x.type.count, f"the number of sizes in {x.type}")
    names = tuple(Symbol.unbounded("size") for _ in range(count))
    ReadSizes(names)(x)
    return names
