"""Arithmetic, comparisons and activations."""

import functools
import math
import operator
from collections.abc import Callable

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.paddle.arguments import Scalar, Tensors, as_tensor
from oarlock.frontends.paddle.mappers import onednn
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import BOOL, F32, F64, DType, Value, is_float
from oarlock.ops.conventions.arithmetic import aligned, rounding
from oarlock.ops.conventions.data_formats import channel_axis


def _on_floats(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """Paddle computes a real function of integers in float32."""
    return lambda x: function(x if is_float(x.dtype) else ops.cast(x, F32))


_REAL = "acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log10 log1p log2 reciprocal rsqrt"
_REAL += " sigmoid sin sinh softsign sqrt tan tanh tanh_shrink"

# "legacy name/PIR name", or the one name that both use. Old files give relu6, swish and hard_swish
# attributes, which Paddle's kernels ignore.
_UNARY: dict[str, Callable[[Value], Value]] = {
    **{name: _on_floats(getattr(ops, name)) for name in _REAL.split()},
    **{name: rounding(getattr(ops, name)) for name in ("ceil", "floor", "trunc")},
    "abs": ops.absolute,
    "bitwise_not": ops.bitwise_not,
    "hard_swish/hardswish": ops.hard_swish,
    "isfinite_v2/isfinite": ops.is_finite,
    "isinf_v2/isinf": ops.is_inf,
    "isnan_v2/isnan": ops.is_nan,
    "logical_not": ops.logical_not,
    "logsigmoid": ops.log_sigmoid,
    "relu": ops.relu,
    "relu6": ops.relu6,
    "sign": ops.sign,
    "silu": ops.swish,
    "square": ops.square,
    "swish": ops.swish,
}


def _skipping_nan(function: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: ops.where(ops.is_nan(x), y, ops.where(ops.is_nan(y), x, function(x, y)))


def _add(x: Value, y: Value) -> Value:
    return x | y if x.dtype == BOOL else x + y


def _multiply(x: Value, y: Value) -> Value:
    return x & y if x.dtype == BOOL else x * y


def equal(x: Value, y: Value) -> Value:
    """Paddle takes floats that are less than 1e-15 apart to be equal."""
    same = ops.equal(x, y)
    return same | (abs(x - y) < 1e-15) if x.dtype in (F32, F64) else same


def _atan2(x: Value, y: Value) -> Value:
    """Of integers, it is computed in float32 and returned as float64."""
    if is_float(x.dtype):
        return ops.atan2(x, y)
    return ops.cast(ops.atan2(ops.cast(x, F32), ops.cast(y, F32)), F64)


_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "elementwise_add grad_add/add": _add,
    "elementwise_sub/subtract": ops.subtract,
    "elementwise_mul/multiply": _multiply,
    "elementwise_div/divide": ops.divide,
    "elementwise_floordiv/floor_divide": ops.floor_divide,
    "elementwise_mod/remainder": ops.mod,
    "elementwise_pow": ops.power,
    "elementwise_max/maximum": ops.maximum,
    "elementwise_min/minimum": ops.minimum,
    "elementwise_fmax/fmax": _skipping_nan(ops.maximum),
    "elementwise_fmin/fmin": _skipping_nan(ops.minimum),
    "atan2": _atan2,
    "equal": equal,
    "not_equal": lambda x, y: ~equal(x, y) if is_float(x.dtype) else ops.not_equal(x, y),
    "greater_equal": ops.greater_equal,
    "greater_than": ops.greater,
    "less_equal": ops.less_equal,
    "less_than": ops.less,
    **{f"{a}_{b}": getattr(ops, f"{a}_{b}") for a in ("bitwise", "logical") for b in ("and", "or", "xor")},
}


def promoted(x: Value, y: Value) -> tuple[Value, Value]:
    """Both in one dtype: a float beats an integer, and then the wider type wins."""
    dtype = max(x.dtype, y.dtype, key=lambda dtype: (is_float(dtype), dtype.itemsize))
    return ops.cast(x, dtype), ops.cast(y, dtype)


def _unary(function: Callable[[Value], Value], X: Value) -> Value:
    return function(X)


def _binary(
    function: Callable[[Value, Value], Value],
    X: Value,
    Y: Value,
    *,
    axis: int = -1,
    mkldnn_data_type: str = "",
    Scale_x: float = 1,
    Scale_y: float = 1,
    Scale_out: float = 1,
) -> Value:
    if mkldnn_data_type == "int8" and ops.is_byte(X.dtype):
        scales, is_product = (Scale_x, Scale_y, Scale_out), function in (_multiply, ops.divide)
        return onednn.as_codes(function(*onednn.rescaled(*aligned(X, Y, axis), scales, is_product)), X.dtype)
    return function(*promoted(*aligned(X, Y, axis)))


def _spellings(names: str, operands: str) -> tuple[str, str]:
    legacy, _, pir = names.partition("/")
    return legacy, f"{pir or legacy}({operands})"


for _names, _function in _UNARY.items():
    maps(*_spellings(_names, "X"))(functools.partial(_unary, _function))
for _names, _operator in _BINARY.items():
    maps(*_spellings(_names, "X, Y"), X="X1", Y="X2")(functools.partial(_binary, _operator))


@maps("sum", "add_n(X)")
def add_n(X: Tensors) -> Value:
    return functools.reduce(operator.add, X)


@maps("cast", "cast(X)", out_dtype="dtype")
def cast(X: Value, *, out_dtype: DType) -> Value:
    return as_tensor(X, out_dtype)


@maps("scale", "scale(X, scale)", scale="ScaleTensor", bias="BiasTensor")
def scale(X: Value, *, scale: Scalar = 1, bias: Scalar = 0, bias_after_scale: bool = True) -> Value:
    if bias != 0 and not bias_after_scale:
        X = _add(X, as_tensor(bias, X.dtype))
    if scale != 1:
        X = _multiply(X, as_tensor(scale, X.dtype))
    return _add(X, as_tensor(bias, X.dtype)) if bias != 0 and bias_after_scale else X


@maps("increment", "increment(X)", step="value")
def increment(X: Value, *, step: float = 1) -> Value:
    return X + as_tensor(step, X.dtype)


@maps("pow", "pow(X)", factor="FactorTensor y")
def power(X: Value, *, factor: Scalar = 1) -> Value:
    return X * X if factor == 2 else X ** as_tensor(factor, X.dtype)


@maps("round", "round(X)")
def round_to(X: Value, *, decimals: int = 0) -> Value:
    if not is_float(X.dtype):
        return X
    if decimals < 0:
        return ops.rint(X / 10.0**-decimals) * 10.0**-decimals
    return ops.rint(X * 10.0**decimals) / 10.0**decimals if decimals else ops.rint(X)


@maps("clip", "clip(X, min, max)", min="Min", max="Max")
def clip(X: Value, *, min: Scalar = -math.inf, max: Scalar = math.inf) -> Value:
    return ops.clip(X, as_tensor(min, X.dtype), as_tensor(max, X.dtype))


@maps("where", "where(Condition, X, Y)")
def where(Condition: Value, X: Value, Y: Value) -> Value:
    return ops.where(Condition, *promoted(X, Y))


@maps("masked_fill", "masked_fill(x, mask, value)", out="out")
def masked_fill(x: Value, mask: Value, value: Value) -> Value:
    return ops.where(mask, ops.cast(value, x.dtype), x)


@maps("isclose", "isclose(Input, Other, rtol, atol)", rtol="Rtol", atol="Atol")
def isclose(
    Input: Value, Other: Value, *, rtol: Scalar = 1e-5, atol: Scalar = 1e-8, equal_nan: bool = False
) -> Value:
    """The bound is worked out in float64. Beside an infinite `Other` it is infinite, so all is close."""
    bound = ops.cast(abs(ops.cast(Other, F64)) * as_tensor(rtol, F64) + as_tensor(atol, F64), Input.dtype)
    distance = abs(Input - Other)
    close = ops.equal(Input, Other) | (distance <= bound) | equal(distance, bound)
    return close | (ops.is_nan(Input) & ops.is_nan(Other)) if equal_nan else close


@maps("lerp", "lerp(X, Y, Weight)")
def lerp(X: Value, Y: Value, Weight: Value) -> Value:
    return X + Weight * (Y - X)


@maps("logit", "logit(X)")
def logit(X: Value, *, eps: float = 1e-6) -> Value:
    p = ops.maximum(ops.minimum(X, 1 - eps), eps) if eps else X
    return ops.log(p / (1 - p))


@maps("hard_sigmoid", "hardsigmoid(X)")
def hard_sigmoid(X: Value, *, slope: float = 0.2, offset: float = 0.5) -> Value:
    return ops.hard_sigmoid(X, slope, offset)


@maps("brelu", "hardtanh(X)")
def hard_tanh(X: Value, *, t_min: float = 0, t_max: float = 24) -> Value:
    return ops.clip(X, t_min, t_max)


@maps("leaky_relu", "leaky_relu(X)", alpha="negative_slope")
def leaky_relu(X: Value, *, alpha: float = 0.02) -> Value:
    return ops.leaky_relu(X, alpha)


@maps("prelu", "prelu(X, Alpha)")
def prelu(X: Value, Alpha: Value, *, mode: str = "all", data_format: str = "NCHW") -> Value:
    if mode == "channel":
        return ops.leaky_relu(X, ops.along(Alpha, channel_axis(data_format), X.rank))
    return ops.leaky_relu(X, ops.reshape(Alpha, X.shape[1:] if mode == "element" else ()))


@maps("gelu", "gelu(X)")
def gelu(X: Value, *, approximate: bool = False) -> Value:
    return ops.gelu(X, approximate)


@maps("elu", "elu(X)")
def elu(X: Value, *, alpha: float = 1) -> Value:
    return ops.elu(X, alpha)


@maps("celu", "celu(X)")
def celu(X: Value, *, alpha: float = 1) -> Value:
    return ops.celu(X, alpha)


@maps("selu", "selu(X)")
def selu(X: Value, *, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772) -> Value:
    return ops.selu(X, alpha=alpha, scale=scale)


@maps("softplus", "softplus(X)")
def softplus(X: Value, *, beta: float = 1, threshold: float = 20) -> Value:
    return ops.where(X * beta > threshold, X, ops.softplus(X, beta))


@maps("mish", "mish(X)", threshold="lambda")
def mish(X: Value, *, threshold: float = 20) -> Value:
    return X * ops.tanh(softplus(X, threshold=threshold))


@maps("hard_shrink", "hardshrink(X)")
def hard_shrink(X: Value, *, threshold: float = 0.5) -> Value:
    return ops.where(abs(X) < threshold, 0, X)


@maps("softshrink", "softshrink(X)", threshold="lambda")
def soft_shrink(X: Value, *, threshold: float = 0.5) -> Value:
    return ops.shrink(X, threshold, threshold)


@maps("thresholded_relu", "thresholded_relu(X)")
def thresholded_relu(X: Value, *, threshold: float = 1, value: float = 0) -> Value:
    return ops.where(ops.less_equal(X, threshold), value, X)  # in this order, NaN stays


@maps("stanh", "stanh(X)")
def scaled_tanh(X: Value, *, scale_a: float = 0.67, scale_b: float = 1.7159) -> Value:
    return ops.tanh(X * scale_a) * scale_b


@maps("swiglu", "swiglu(x, y)", out="out")
def swiglu(x: Value, y: Value | None = None) -> Value:
    gate, value = (x, y) if y else ops.split(x, -1, [x.shape[-1] // 2] * 2)
    return ops.swish(gate) * value


@maps("rrelu", "rrelu(X)")
def randomized_relu(X: Value, *, lower: float = 1 / 8, upper: float = 1 / 3, is_test: bool = False) -> Value:
    if not is_test:
        raise Unsupported(
            "is_test=False asks for random slopes", hint="call eval() on the model before saving it"
        )
    return ops.leaky_relu(X, (lower + upper) / 2)


@maps("elementwise_heaviside", "heaviside(X, Y)")
def heaviside(X: Value, Y: Value) -> Value:
    return ops.where(ops.equal(X, 0), Y, ops.cast(X > 0, X.dtype))


@maps("bitwise_left_shift", "bitwise_left_shift(x, y)", out="out")
def left_shift(x: Value, y: Value) -> Value:
    return x << y


@maps("bitwise_right_shift", "bitwise_right_shift(x, y)", out="out")
def right_shift(x: Value, y: Value, *, is_arithmetic: bool = True) -> Value:
    return x >> y if is_arithmetic else ops.logical_right_shift(x, y)
