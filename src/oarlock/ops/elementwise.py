"""Functions of one element at a time, with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from oarlock.ir import (
    BOOL,
    I64,
    Array,
    Constant,
    DType,
    DTypeLike,
    Expr,
    Op,
    Shape,
    Size,
    TensorType,
    Value,
    as_dtype,
    is_float,
    is_integer,
    require,
    require_equal,
    value_range,
)
from oarlock.ops.sources import constant, size_tensor

#: A value, or a number, size or array that takes the dtype of the value that it is combined with.
Operand: TypeAlias = Value | Array | float | Expr

FLOATS, INTEGERS, NUMBERS, BITS, ANY = (
    "float",
    "integer",
    "float or integer",
    "integer or bool",
    "float, integer or bool",
)


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    """NumPy's rule, for shape rules. Sizes that are not both numbers are guarded to be equal."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1:
                result[axis] = require_equal(result[axis], size, f"shapes do not broadcast on axis {axis}")
    return tuple(result)


def _kind(dtype: DType) -> str:
    return "float" if is_float(dtype) else "integer" if is_integer(dtype) else "bool"


@dataclass(frozen=True)
class Function:
    """An elementwise primitive. The kernel language has a function of the same name."""

    name: str
    reference: Callable[..., Any]
    accepts: str
    compares: bool = False

    def __post_init__(self) -> None:
        FUNCTIONS[self.name] = self

    def __call__(self, *operands: Operand) -> Value:
        return Elementwise(self.name)(*as_values(*operands))


FUNCTIONS: dict[str, Function] = {}


class Elementwise(Op):
    """One of `FUNCTIONS`, on operands of one dtype."""

    function: str

    @property
    def name(self) -> str:
        return self.function

    def infer(self, *operands: TensorType) -> TensorType:
        function, dtype = FUNCTIONS[self.function], operands[0].dtype
        require(all(x.dtype == dtype for x in operands), "the operands' dtypes differ", "cast one of them")
        require(_kind(dtype) in function.accepts, f"it takes {function.accepts} operands")
        return TensorType(
            BOOL if function.compares else dtype, broadcast_shapes(*(x.shape for x in operands))
        )

    def reference(self, *operands: Array) -> Any:
        return FUNCTIONS[self.function].reference(*operands)


class Where(Op):
    """`a` where `condition` holds, else `b`."""

    arithmetic = False

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        require(condition.dtype == BOOL, "the condition must be bool")
        require(a.dtype == b.dtype, "the operands' dtypes differ", "cast one of them")
        return a.with_shape(broadcast_shapes(condition.shape, a.shape, b.shape))

    def reference(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)


class Cast(Op):
    """Floats round to nearest even. To integers they truncate and saturate, and NaN becomes 0."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        if not (is_float(x.dtype) and is_integer(self.dtype)):
            return x.astype(self.dtype)
        low, high = (self.dtype.type(end) for end in value_range(self.dtype))
        inside = np.where(np.isnan(x), 0, x).astype(self.dtype)
        return np.where(x >= float(high), high, np.where(x <= float(low), low, inside))


class Bitcast(Op):
    """The same bits as another dtype of the same width."""

    arithmetic = False
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.itemsize == self.dtype.itemsize, f"{self.dtype} has another width")
        require(BOOL not in (x.dtype, self.dtype), "bool has no bits to reinterpret", "use cast")
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        return x.view(self.dtype)


POINTWISE = (Elementwise, Where, Cast, Bitcast)


def as_values(*operands: Operand) -> list[Value]:
    """Numbers, sizes and arrays become constants with the dtype of the first value among `operands`."""
    typed = [x for x in operands if isinstance(x, Value)] or [
        x for x in operands if isinstance(x, np.ndarray)
    ]
    dtype = typed[0].dtype if typed else None

    def convert(x: Operand) -> Value:
        if isinstance(x, Value):
            return x
        if isinstance(x, Expr):
            return cast(size_tensor(x), I64 if dtype is None else dtype)
        if dtype is not None and not is_float(dtype):
            require(
                np.array_equal(np.asarray(x).astype(dtype), x),
                f"{dtype} cannot hold {x}",
                "cast the tensor first",
            )
        return constant(x, dtype)

    return [convert(x) for x in operands]


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return Where()(condition, *as_values(a, b))


def cast(x: Value, dtype: DTypeLike) -> Value:
    return x if x.dtype == (dtype := as_dtype(dtype)) else Cast(dtype)(x)


def bitcast(x: Value, dtype: DTypeLike) -> Value:
    return x if x.dtype == (dtype := as_dtype(dtype)) else Bitcast(dtype)(x)


def scalar_of(x: Value) -> Any:
    """The number that a constant of one element holds, or None."""
    return x.op.array.item() if isinstance(x.op, Constant) and x.op.array.size == 1 else None


def _divide(a: Array, b: Array) -> Any:
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Any:
    if is_float(a.dtype):
        return a**b
    reciprocal = np.where(np.abs(a) == 1, a ** (b & 1), 0)  # 1 / a**-b, truncated
    return np.where(b < 0, reciprocal, a ** np.maximum(b, 0))


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.dtype.itemsize}")


def _leading_zeros(x: Array) -> Any:
    bits = 8 * x.dtype.itemsize
    return sum(_unsigned(x) >> shift == 0 for shift in range(bits))


add = Function("add", np.add, NUMBERS)
subtract = Function("subtract", np.subtract, NUMBERS)
multiply = Function("multiply", np.multiply, NUMBERS)
divide = Function("divide", _divide, NUMBERS)  # integers truncate, and x / 0 is 0
floor_divide = Function("floor_divide", np.floor_divide, NUMBERS)
mod = Function("mod", np.mod, NUMBERS)  # takes the divisor's sign
fmod = Function("fmod", np.fmod, NUMBERS)  # takes the dividend's sign
power = Function("power", _power, NUMBERS)
atan2 = Function("atan2", np.arctan2, FLOATS)
maximum = Function("maximum", np.maximum, ANY)
minimum = Function("minimum", np.minimum, ANY)

negative = Function("negative", np.negative, NUMBERS)
absolute = Function("abs", np.abs, NUMBERS)
sign = Function("sign", np.sign, NUMBERS)
floor = Function("floor", np.floor, FLOATS)
ceil = Function("ceil", np.ceil, FLOATS)
trunc = Function("trunc", np.trunc, FLOATS)
rint = Function("rint", np.rint, FLOATS)

sqrt = Function("sqrt", np.sqrt, FLOATS)
cbrt = Function("cbrt", np.cbrt, FLOATS)
exp = Function("exp", np.exp, FLOATS)
expm1 = Function("expm1", np.expm1, FLOATS)
log = Function("log", np.log, FLOATS)
log1p = Function("log1p", np.log1p, FLOATS)
sin = Function("sin", np.sin, FLOATS)
cos = Function("cos", np.cos, FLOATS)
tan = Function("tan", np.tan, FLOATS)
asin = Function("asin", np.arcsin, FLOATS)
acos = Function("acos", np.arccos, FLOATS)
atan = Function("atan", np.arctan, FLOATS)
sinh = Function("sinh", np.sinh, FLOATS)
cosh = Function("cosh", np.cosh, FLOATS)
tanh = Function("tanh", np.tanh, FLOATS)
asinh = Function("asinh", np.arcsinh, FLOATS)
acosh = Function("acosh", np.arccosh, FLOATS)
atanh = Function("atanh", np.arctanh, FLOATS)
erf = Function("erf", np.vectorize(math.erf, otypes=[np.float64]), FLOATS)
sigmoid = Function("sigmoid", lambda x: 1 / (1 + np.exp(-x.astype(np.float64))), FLOATS)

bitwise_and = Function("bitwise_and", np.bitwise_and, BITS)
bitwise_or = Function("bitwise_or", np.bitwise_or, BITS)
bitwise_xor = Function("bitwise_xor", np.bitwise_xor, BITS)
bitwise_not = Function("bitwise_not", np.invert, BITS)
left_shift = Function("left_shift", np.left_shift, INTEGERS)
right_shift = Function("right_shift", np.right_shift, INTEGERS)
clz = Function("clz", _leading_zeros, INTEGERS)
popcount = Function("popcount", lambda x: np.bitwise_count(_unsigned(x)), INTEGERS)

equal = Function("equal", np.equal, ANY, compares=True)
not_equal = Function("not_equal", np.not_equal, ANY, compares=True)
less = Function("less", np.less, ANY, compares=True)
less_equal = Function("less_equal", np.less_equal, ANY, compares=True)
