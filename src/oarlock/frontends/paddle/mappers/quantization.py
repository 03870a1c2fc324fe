"""The quantise and dequantise ops of Paddle's tools and PaddleSlim.

Their scale is the largest magnitude, and they hold whole numbers in floats. Here such floats are codes with
a scale of 1, so that a layer can take the codes.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.paddle.arguments import Ints, Tensors
from oarlock.frontends.paddle.program import Operation
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import F32, Constant, Value, is_integer, require

# The quantisation is symmetric: Paddle's kernels never read the zero point. The rest serves training.
_UNREAD = "ZeroPoint InAccum InState Iter"
_LINEAR = "(X, Scale, ZeroPoint, InAccum, InState)"
_AVERAGED = "(X, InScale, InAccum, InState)"


def _levels(bit_length: int, qmax: int | None = None) -> int:
    require(1 < bit_length <= 32, f"bit_length={bit_length} is out of range")
    levels = (1 << bit_length - 1) - 1
    if qmax in (448, 57344):
        raise Unsupported("floats of 8 bits are not supported", hint="quantise the model to integers")
    require(qmax in (None, levels), f"qmax={qmax} is not the largest integer of {bit_length} bits")
    return levels


def _spread(scale: Value, x: Value, axis: int = -1) -> Value:
    """For the tensor, or along `axis`."""
    return ops.along(scale, axis, x.rank) if axis >= 0 else ops.reshape(scale, ())


def _rounded(x: Value, largest: Value, levels: int, round_type: int) -> Value:
    """Type 0 rounds ties to even, and has a code below -levels. Type 1 clips x, and rounds away from zero."""
    is_dead = largest <= 1e-30  # as a channel of zeros is
    gain = levels * (1 / ops.where(is_dead, largest + 1e-6, largest))
    scaled, low = (x * ops.where(is_dead, 0, gain), -levels) if round_type else (x * gain, -levels - 1)
    if x.dtype != F32 or levels >= 2**15:
        return ops.clip(ops.round_half_away(scaled) if round_type else ops.rint(scaled), low, levels)
    one, zero = ops.constant(1.0), ops.constant(0, "int8" if levels < 2**7 else "int16")
    return ops.dequantize(ops.Quantize(low, levels, bool(round_type))(scaled, one, zero), one)


def _codes(x: Value) -> Value | None:
    """The integers that x stands for, if they are known to be small."""
    if is_integer(x.dtype) and x.dtype.itemsize <= 2:
        return x
    if isinstance(x.op, ops.Dequantize) and [*map(ops.scalar_of, x.node.inputs[1:])] == [1, 0]:
        return x.node.inputs[0]
    if isinstance(x.op, Constant) and (stored := ops.as_bytes(x.op.array)) is not None:
        return ops.constant(stored)
    return None


def _scaled(x: Value, largest: Value) -> Value:
    codes = _codes(x) if largest.dtype == F32 else None
    return ops.dequantize(codes, largest) if codes else ops.cast(x, largest.dtype) * largest


def _require_inference(is_test: bool) -> None:
    if not is_test:
        raise Unsupported("is_test=False asks for scales that follow the data", "save the model in eval mode")


@maps("quantize_linear", f"quantize_linear{_LINEAR}", out="Y", ignores=_UNREAD)
def quantize_linear(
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
    _require_inference(is_test)
    if only_observer:
        return X
    return _rounded(X, _spread(Scale, X, quant_axis), _levels(bit_length, qmax), round_type)


@maps("dequantize_linear", f"dequantize_linear{_LINEAR}", out="Y", ignores=_UNREAD)
def dequantize_linear(
    X: Value,
    Scale: Value,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmax: int | None = None,
    only_observer: bool = False,
) -> Value:
    return X if only_observer else _scaled(X, _spread(Scale, X, quant_axis)) / _levels(bit_length, qmax)


def by_stored_scale(
    restores: bool,
    X: Value,
    InScale: Value,
    *,
    bit_length: int = 8,
    round_type: int = 1,
    is_test: bool = False,
) -> Value:
    """If it `restores`, the whole numbers are dequantised again."""
    _require_inference(is_test)
    return _faked(restores, X, _spread(InScale, X), bit_length, round_type)


def by_tensor(restores: bool, X: Value, *, bit_length: int = 8, round_type: int = 1) -> tuple[Value, Value]:
    largest = ops.Extreme("maximum", tuple(range(X.rank)))(abs(X))
    return _faked(restores, X, ops.reshape(largest, ()), bit_length, round_type), ops.reshape(largest, [1])


def by_channel(
    restores: bool, X: Value, *, bit_length: int = 8, round_type: int = 1, quant_axis: int = 0
) -> tuple[Value, Value]:
    require(0 <= quant_axis < X.rank, f"quant_axis={quant_axis} is out of range")
    largest = ops.Extreme("maximum", tuple(axis for axis in range(X.rank) if axis != quant_axis))(abs(X))
    return _faked(restores, X, largest, bit_length, round_type), ops.reshape(largest, [-1])


def _faked(restores: bool, x: Value, largest: Value, bit_length: int, round_type: int) -> Value:
    whole = _rounded(x, largest, levels := _levels(bit_length), round_type)
    return _scaled(whole, largest) / levels if restores else whole


for _verb, _restores in ("quantize", False), ("quantize_dequantize", True):
    _name = f"fake_{_verb}_moving_average_abs_max"
    maps(_name, _name + _AVERAGED, ignores=_UNREAD)(partial(by_stored_scale, _restores))
    _name = f"fake_{_verb}_abs_max"
    maps(_name, f"{_name}(X)", out="Out OutScale")(partial(by_tensor, _restores))
    _name = f"fake_channel_wise_{_verb}_abs_max"
    maps(_name, f"{_name}(X)", out="Out OutScale")(partial(by_channel, _restores))
maps("fake_quantize_range_abs_max", "fake_quantize_range_abs_max(X, InScale, Iter)", ignores=_UNREAD)(
    partial(by_stored_scale, False)
)


@maps("moving_average_abs_max_scale", "moving_average_abs_max_scale(X, InAccum, InState)", ignores=_UNREAD)
def observe(X: Value) -> Value:
    return X


@maps("fake_dequantize_max_abs dequantize_abs_max", "fake_dequantize_max_abs dequantize_abs_max(X, Scale)")
def dequantize_tensor(X: Value, Scale: Value, *, max_range: float) -> Value:
    return _scaled(X, _spread(Scale, X)) / max_range


@maps("fake_channel_wise_dequantize_max_abs", "fake_channel_wise_dequantize_max_abs(X, Scales)")
def dequantize_channels(
    X: Value, Scales: Tensors, *, quant_bits: Ints = (8,), quant_axis: int = 0, x_num_col_dims: int = 1
) -> Value:
    """With one scale X is weights. With two it is a layer's sums, and the second is that of its input."""
    require(
        len(Scales) in (1, 2) and len(quant_bits) >= len(Scales),
        "it takes one or two scales, with their bits",
    )
    if len(Scales) == 1:
        return _scaled(X, _spread(Scales[0], X, quant_axis)) / _levels(quant_bits[0])
    y = X * _spread(Scales[0], X, max(x_num_col_dims, 1)) * _spread(Scales[1], X)
    return y / (_levels(quant_bits[0]) * _levels(quant_bits[1]))


def with_stored_scales(op: Operation, slots: Mapping[str, list[Any]]) -> dict[str, list[Value]]:
    """The slots that `WeightQuantization` has filled with integers. Their scales are among the attributes."""
    return {
        slot: [ops.dequantize(w, ops.along(ops.constant(scales, F32), 0 if slot == "Filter" else -1, w.rank))]
        for slot, (w, *_) in slots.items()
        if (scales := op.attrs.get(f"{op.inputs[slot][0]}_quant_scale")) and is_integer(w.dtype)
    }
