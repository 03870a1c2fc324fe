"""The quantise and dequantise ops that PaddleSlim exports. Their integers are held in floats."""

from oarlock import ops
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import Value, require

# Paddle's quantisation is symmetric: its kernels never read the zero point.
_STATISTICS = "ZeroPoint InAccum InState"


def _step(x: Value, scale: Value, axis: int, levels: int) -> Value:
    """The real size of one integer step: `scale` is the largest magnitude, for the tensor or along `axis`."""
    return (ops.along(scale, axis, x.rank) if axis >= 0 else ops.reshape(scale, ())) / levels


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
    levels = _levels(bit_length, qmax)
    steps = X / _step(X, Scale, quant_axis, levels)
    if only_observer:
        return X
    if round_type == 0:
        return ops.clip(ops.rint(steps), -levels - 1, levels)
    return ops.round_half_away(ops.clip(steps, -levels, levels))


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
    return ops.cast(X, Scale.dtype) * _step(X, Scale, quant_axis, _levels(bit_length, qmax))


def _levels(bit_length: int, qmax: int | None) -> int:
    require(1 < bit_length <= 32, f"bit_length={bit_length} is out of range")
    levels = (1 << bit_length - 1) - 1
    require(qmax in (None, levels), f"qmax={qmax} is not the largest integer of {bit_length} bits")
    return levels
