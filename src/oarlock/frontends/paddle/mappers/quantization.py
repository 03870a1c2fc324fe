"""The quantise and dequantise ops that PaddleSlim exports. Their integers are held in floats."""

from oarlock import ops
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import Value, require

# Paddle's quantisation is symmetric: its kernels never read the zero point.
_STATISTICS = "ZeroPoint InAccum InState"


def _largest(x: Value, scale: Value, axis: int) -> Value:
    """A scale is the largest magnitude, for the tensor or along `axis`."""
    return ops.along(scale, axis, x.rank) if axis >= 0 else ops.reshape(scale, ())


@maps(
    "quantize_linear", "quantize_linear(X, Scale, ZeroPoint, InAccum, InState)", out="Y", ignores=_STATISTICS
)
def quantize(
    X: Value,
    Scale: Value,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmax: int | None = None,
    round_type: int = 0,
    is_test: bool = True,
    only_observer: bool = False,
) -> Value:
    require(is_test, "is_test=False asks for scales that follow the data")
    if only_observer:
        return X
    levels, largest = _levels(bit_length, qmax), _largest(X, Scale, quant_axis)
    gain = levels * (1 / ops.where(largest <= 1e-30, largest + 1e-6, largest))  # a dead channel has scale 0
    if round_type == 0:
        return ops.clip(ops.rint(gain * X), -levels - 1, levels)
    return ops.round_half_away(gain * ops.clip(X, -largest, largest))


@maps(
    "dequantize_linear",
    "dequantize_linear(X, Scale, ZeroPoint, InAccum, InState)",
    out="Y",
    ignores=_STATISTICS,
)
def dequantize(
    X: Value,
    Scale: Value,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmax: int | None = None,
    only_observer: bool = False,
) -> Value:
    if only_observer:
        return X
    return ops.cast(X, Scale.dtype) * _largest(X, Scale, quant_axis) / _levels(bit_length, qmax)


def _levels(bit_length: int, qmax: int | None) -> int:
    require(1 < bit_length <= 32, f"bit_length={bit_length} is out of range")
    levels = (1 << bit_length - 1) - 1
    require(qmax in (None, levels), f"qmax={qmax} is not the largest integer of {bit_length} bits")
    return levels
