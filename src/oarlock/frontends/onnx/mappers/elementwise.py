"""Arithmetic, logic, casts and activations."""

import functools
import math
from collections.abc import Callable

import numpy as np

from oarlock import ops
from oarlock.frontends.onnx import draws
from oarlock.frontends.onnx.ratios import ratios_of
from oarlock.frontends.onnx.registry import choose, maps
from oarlock.ir import BOOL, F32, F64, I32, I64, DType, Value, is_float

_UNARY: dict[str, Callable[[Value], Value]] = {
    **{
        name: ops.FUNCTIONS[name.lower()]
        for name in "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p".split()
        + "Sigmoid Sign Sin Sinh Sqrt Tan Tanh".split()
    },
    "BitwiseNot": ops.bitwise_not,
    "HardSwish": ops.hard_swish,
    "IsNaN": ops.is_nan,
    "Mish": ops.mish,
    "Neg": ops.negative,
    "Not": ops.bitwise_not,
    "Reciprocal": ops.reciprocal,
    "Relu": ops.relu,
    "Round": ops.rint,
    "Softplus": ops.softplus,
    "Softsign": ops.softsign,
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": ops.add,
    "Sub": ops.subtract,
    "Mul": ops.multiply,
    "Div": ops.divide,
    "And": ops.bitwise_and,
    "Or": ops.bitwise_or,
    "Xor": ops.bitwise_xor,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Equal": ops.equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "PRelu": ops.leaky_relu,
}


def _unary(function: Callable[[Value], Value], X: Value) -> Value:
    return function(X)


def _binary(function: Callable[[Value, Value], Value], A: Value, B: Value) -> Value:
    return function(A, B)


def _variadic(function: Callable[[Value, Value], Value], *data: Value) -> Value:
    return functools.reduce(function, data)


for _name, _one in _UNARY.items():
    maps(_name)(functools.partial(_unary, _one))
for _name, _two in _BINARY.items():
    maps(_name, since=7)(functools.partial(_binary, _two))
for _name, _two in {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}.items():
    maps(_name)(functools.partial(_variadic, _two))


@maps("Mean")
def mean(*data: Value) -> Value:
    return _variadic(ops.add, *data) / len(data)


@maps("Mod")
def mod(A: Value, B: Value, *, fmod: bool = False) -> Value:
    return (ops.fmod if fmod else ops.mod)(A, B)


@maps("Pow", since=7)
def power(X: Value, Y: Value) -> Value:
    """In X's dtype, unless that cannot hold the exponent."""
    exponent = ops.cast(Y, X.dtype)
    if X.dtype == Y.dtype or not (is_float(X.dtype) or is_float(Y.dtype)):
        return X**exponent
    given, held = ops.known(Y), ops.known(exponent)
    if is_float(X.dtype) and given is not None and held is not None and given.tolist() == held.tolist():
        return X**exponent
    return ops.cast(ops.cast(X, F64) ** ops.cast(Y, F64), X.dtype)


@maps("BitShift")
def bit_shift(X: Value, Y: Value, *, direction: str) -> Value:
    shift: ops.Function = choose("direction", direction, {"LEFT": ops.left_shift, "RIGHT": ops.right_shift})
    return shift(X, Y)


@maps("IsInf")
def is_inf(X: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    negative, positive = (ops.constant(bool(flag)) for flag in (detect_negative, detect_positive))
    return ops.equal(X, -math.inf) & negative | ops.equal(X, math.inf) & positive


@maps("Where")
def where(condition: Value, X: Value, Y: Value) -> Value:
    return ops.where(condition, X, Y)


@maps("Clip")
def clip(input: Value, min: Value | None = None, max: Value | None = None) -> Value:
    """A bound that is left out is the largest finite number."""
    for bound, function, sign in (min, ops.maximum, -1), (max, ops.minimum, 1):
        if bound:
            input = function(input, ops.cast(ops.reshape(bound, ()), input.dtype))
        elif is_float(input.dtype):
            input = function(input, sign * _largest(input.dtype))
    return input


def _largest(dtype: DType) -> float:
    return float(np.nextafter(dtype.type(math.inf), dtype.type(0)))


_FLOAT8_ONLY = {"saturate", "round_mode"}


@maps("Cast", since=6, ignores=_FLOAT8_ONLY)
def cast(input: Value, *, to: DType) -> Value:
    if is_float(input.dtype) and to in (I32, I64) and (ratios := ratios_of(input)) is not None:
        return ops.reshape(ops.size_tensor([ratio.truncated() for ratio in ratios.flat], to), input.shape)
    return ops.cast(input, to)


@maps("CastLike", ignores=_FLOAT8_ONLY)
def cast_like(input: Value, target_type: Value) -> Value:
    return ops.cast(input, target_type.dtype)


@maps("BitCast")
def bit_cast(input: Value, *, to: DType) -> Value:
    return ops.cast(ops.bitcast(_bytes(input), "uint8"), to) if to == BOOL else ops.bitcast(_bytes(input), to)


def _bytes(x: Value) -> Value:
    return ops.cast(x, "uint8") if x.dtype == BOOL else x


@maps("Dropout", since=10)
def dropout(
    data: Value, ratio: Value | None = None, training_mode: int = 0, *, seed: float | None = None
) -> tuple[Value, Value]:
    if not training_mode:
        return data, ops.full(data.shape, True, bool)
    share = ops.cast(ops.reshape(ratio or ops.constant(0.5), ()), F32)
    mask = ops.random_uniform(data.shape, F32, draws.key(seed)) >= share
    return data * ops.cast(mask, data.dtype) * ops.cast(1 / (1 - share), data.dtype), mask


@maps("LeakyRelu")
def leaky_relu(X: Value, *, alpha: float = 0.01) -> Value:
    return ops.leaky_relu(X, alpha)


@maps("HardSigmoid")
def hard_sigmoid(X: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.hard_sigmoid(X, alpha, beta)


@maps("Elu")
def elu(X: Value, *, alpha: float = 1.0) -> Value:
    return ops.elu(X, alpha)


@maps("Celu")
def celu(X: Value, *, alpha: float = 1.0) -> Value:
    return ops.celu(X, alpha)


@maps("ThresholdedRelu")
def thresholded_relu(X: Value, *, alpha: float = 1.0) -> Value:
    return ops.thresholded_relu(X, alpha)


@maps("Gelu")
def gelu(X: Value, *, approximate: str = "none") -> Value:
    return ops.gelu(X, choose("approximate", approximate, {"none": False, "tanh": True}))
