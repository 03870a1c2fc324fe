"""Functions of one element at a time, with NumPy's broadcasting."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeAlias

import numpy as np

from oarlock.errors import GraphError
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
    compute_dtype,
    fits,
    is_float,
    is_integer,
    require,
    require_equal,
    value_range,
)
from oarlock.ops.broadcasting import broadcastable
from oarlock.ops.sources import constant, size_tensor

#: A value, or a number, size or array that takes the dtype of the value that it is combined with.
Operand: TypeAlias = Value | Array | float | Expr

Parameters = ParamSpec("Parameters")

# The kinds of dtype that a function takes, in the words of its error message.
FLOATS = "float"
INTEGERS = "integer"
NUMBERS = "float or integer"
BITS = "integer or bool"
ANY = "float, integer or bool"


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
    #: (dy, y, *operands) -> the cotangent of the operand, or a pair for two. None: flat almost everywhere.
    gradient: Callable[..., Value | tuple[Value, Value]] | None = None
    compares: bool = False

    def __post_init__(self) -> None:
        FUNCTIONS[self.name] = self

    def __call__(self, *operands: Operand) -> Value:
        return Elementwise(self.name)(*broadcastable(*as_values(*operands)))


FUNCTIONS: dict[str, Function] = {}


class Pointwise(Op):
    """Each element of the result depends only on the operands' elements in the same place."""


class Elementwise(Pointwise):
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

    def gradient(self, dy: Value, y: Value, *operands: Value) -> Sequence[Value | None]:
        rule = FUNCTIONS[self.function].gradient
        cotangents = rule(dy, y, *operands) if rule else [None] * len(operands)
        return [cotangents] if isinstance(cotangents, Value) else cotangents


class Where(Pointwise):
    """`a` where `condition` holds, else `b`."""

    arithmetic = False

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        require(condition.dtype == BOOL, "the condition must be bool")
        require(a.dtype == b.dtype, "the operands' dtypes differ", "cast one of them")
        return a.with_shape(broadcast_shapes(condition.shape, a.shape, b.shape))

    def reference(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    def gradient(self, dy: Value, y: Value, condition: Value, *_: Value) -> Sequence[Value | None]:
        return None, *_routed(dy, condition)


class Cast(Pointwise):
    """Floats round to nearest even. To integers they truncate and saturate, and NaN becomes 0."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        if is_float(self.dtype):
            return x  # the interpreter rounds every result to its dtype, unless it is asked to be precise
        if not (is_float(x.dtype) and is_integer(self.dtype)):
            return x.astype(self.dtype)
        low, high = (self.dtype.type(end) for end in value_range(self.dtype))
        inside = np.where(np.isnan(x), 0, x).astype(self.dtype)
        return np.where(x >= float(high), high, np.where(x <= float(low), low, inside))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (cast(dy, x.dtype),)


class Narrow(Cast):
    """The cast back to half precision that ends a composite op. No model asked for its rounding."""

    @property
    def name(self) -> str:
        return "cast"


class Bitcast(Pointwise):
    """The same bits as another dtype of the same width."""

    arithmetic = False
    dtype: DType
    source: DType

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.itemsize == self.dtype.itemsize, f"{self.dtype} has another width")
        require(BOOL not in (x.dtype, self.dtype), "bool has no bits to reinterpret", "use cast")
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        return x.astype(self.source, copy=False).view(self.dtype)  # a precise run passes a float64


def as_values(*operands: Operand) -> list[Value]:
    """Numbers, sizes and arrays become constants with the dtype of the first value among `operands`."""
    dtypes = (x.dtype for kind in (Value, np.ndarray) for x in operands if isinstance(x, kind))
    dtype = next(dtypes, None)

    def convert(x: Operand) -> Value:
        if isinstance(x, Value):
            return x
        if isinstance(x, Expr):
            return cast(size_tensor(x), I64 if dtype is None else dtype)
        if dtype is not None and not is_float(dtype) and not fits(np.asarray(x), dtype):
            raise GraphError(f"{dtype} cannot hold {x}", "cast the tensor first")
        return constant(np.array(x) if isinstance(x, np.ndarray) else x, dtype)

    return [convert(x) for x in operands]


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return Where()(*broadcastable(condition, *as_values(a, b)))


def cast(x: Value, dtype: DTypeLike) -> Value:
    return x if x.dtype == (dtype := as_dtype(dtype)) else Cast(dtype)(x)


def narrowed(x: Value, dtype: DType) -> Value:
    """The result of a composite op on `dtype`, which it has computed in a wider one."""
    return x if x.dtype == dtype else Narrow(dtype)(x)


def bitcast(x: Value, dtype: DTypeLike) -> Value:
    return x if x.dtype == (dtype := as_dtype(dtype)) else Bitcast(dtype, x.dtype)(x)


def widening(function: Callable[Parameters, Value]) -> Callable[Parameters, Value]:
    """Makes a composition compute in float32 on half-precision operands, so that it rounds only once."""

    def widened(x: Any) -> Any:
        return cast(x, compute_dtype(x.dtype)) if isinstance(x, Value) else x

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Value:
        first = next(x for x in (*args, *kwargs.values()) if isinstance(x, Value))
        y = function(*map(widened, args), **{name: widened(x) for name, x in kwargs.items()})
        return narrowed(y, first.dtype) if y.dtype == compute_dtype(first.dtype) else y

    return wrapper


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


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x.astype(np.float64)))


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.dtype.itemsize}")


def _leading_zeros(x: Array) -> Any:
    bits = 8 * x.dtype.itemsize
    return sum(_unsigned(x) >> shift == 0 for shift in range(bits))


def _routed(dy: Value, to_first: Value) -> tuple[Value, Value]:
    """The cotangents of two operands, of which each element of the result is a copy of one."""
    return where(to_first, dy, 0), where(to_first, 0, dy)


def _power_gradient(dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """a**0 and 0**b are constant, where the textbook's formulas give 0 * inf."""
    return dy * where(equal(b, 0), 0, b * a ** (b - 1)), dy * where(equal(a, 0), 0, y * log(a))


def _atan2_gradient(dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    scaled = dy / (a * a + b * b)
    return scaled * b, -scaled * a


add = Function("add", np.add, NUMBERS, lambda dy, y, a, b: (dy, dy))
subtract = Function("subtract", np.subtract, NUMBERS, lambda dy, y, a, b: (dy, -dy))
multiply = Function("multiply", np.multiply, NUMBERS, lambda dy, y, a, b: (dy * b, dy * a))
# Integers truncate, and an integer over 0 is 0. `mod` takes the divisor's sign, and `fmod` the dividend's.
divide = Function("divide", _divide, NUMBERS, lambda dy, y, a, b: (dy / b, -(dy / b) * y))
floor_divide = Function("floor_divide", np.floor_divide, NUMBERS)
mod = Function("mod", np.mod, NUMBERS, lambda dy, y, a, b: (dy, -dy * (a // b)))
fmod = Function("fmod", np.fmod, NUMBERS, lambda dy, y, a, b: (dy, -dy * rint((a - y) / b)))
power = Function("power", _power, NUMBERS, _power_gradient)
atan2 = Function("atan2", np.arctan2, FLOATS, _atan2_gradient)
# A tie's gradient goes to the second operand, so that relu and clip have slope 0 at their corners.
maximum = Function("maximum", np.maximum, ANY, lambda dy, y, a, b: _routed(dy, y > b))
minimum = Function("minimum", np.minimum, ANY, lambda dy, y, a, b: _routed(dy, y < b))

negative = Function("negative", np.negative, NUMBERS, lambda dy, y, x: -dy)
absolute = Function("abs", np.abs, NUMBERS, lambda dy, y, x: dy * sign(x))
sign: Function = Function("sign", np.sign, NUMBERS)
floor = Function("floor", np.floor, FLOATS)
ceil = Function("ceil", np.ceil, FLOATS)
trunc = Function("trunc", np.trunc, FLOATS)
rint: Function = Function("rint", np.rint, FLOATS)

sqrt = Function("sqrt", np.sqrt, FLOATS, lambda dy, y, x: dy * 0.5 / y)
cbrt = Function("cbrt", np.cbrt, FLOATS, lambda dy, y, x: dy / (3 * y * y))
exp = Function("exp", np.exp, FLOATS, lambda dy, y, x: dy * y)
expm1 = Function("expm1", np.expm1, FLOATS, lambda dy, y, x: dy * exp(x))
log = Function("log", np.log, FLOATS, lambda dy, y, x: dy / x)
log1p = Function("log1p", np.log1p, FLOATS, lambda dy, y, x: dy / (1 + x))
sin = Function("sin", np.sin, FLOATS, lambda dy, y, x: dy * cos(x))
cos: Function = Function("cos", np.cos, FLOATS, lambda dy, y, x: -dy * sin(x))
tan = Function("tan", np.tan, FLOATS, lambda dy, y, x: dy * (1 + y * y))
asin = Function("asin", np.arcsin, FLOATS, lambda dy, y, x: dy / sqrt((1 - x) * (1 + x)))
acos = Function("acos", np.arccos, FLOATS, lambda dy, y, x: -dy / sqrt((1 - x) * (1 + x)))
atan = Function("atan", np.arctan, FLOATS, lambda dy, y, x: dy / (1 + x * x))
sinh = Function("sinh", np.sinh, FLOATS, lambda dy, y, x: dy * cosh(x))
cosh: Function = Function("cosh", np.cosh, FLOATS, lambda dy, y, x: dy * sinh(x))
tanh = Function("tanh", np.tanh, FLOATS, lambda dy, y, x: dy * (1 - y * y))
asinh = Function("asinh", np.arcsinh, FLOATS, lambda dy, y, x: dy / cosh(y))
acosh = Function("acosh", np.arccosh, FLOATS, lambda dy, y, x: dy / sinh(y))
atanh = Function("atanh", np.arctanh, FLOATS, lambda dy, y, x: dy / ((1 - x) * (1 + x)))
erf = Function("erf", _erf, FLOATS, lambda dy, y, x: dy * exp(-x * x) * (2 / math.sqrt(math.pi)))
sigmoid = Function("sigmoid", _sigmoid, FLOATS, lambda dy, y, x: dy * y * (1 - y))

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
