"""Fourier transforms, in float64."""

import math

import numpy as np

from oarlock import ops
from oarlock.frontends.onnx.registry import maps, size
from oarlock.ir import F32, F64, DType, Size, Value, require

_MOST_MEL_WEIGHTS = 1 << 24
_NOISE = 2.0**-60  # of a signal's size: under the rounding error of the sums


def _transform(x: Value, n: Size, inverse: bool, onesided: bool) -> Value:
    """Of x[..., time, 1 or 2]: the last axis holds the real part and perhaps the imaginary one."""
    require(x.shape[-1] in (1, 2), f"the last axis of {x.type} must hold a real or a complex number")
    z = ops.Complex(*ops.unstack(ops.cast(x, F64), -1))
    if inverse and onesided:
        parts = [ops.fourier_to_real(z, n)]
    else:
        parts = list(ops.fourier(z, n, n // 2 + 1 if onesided else n, inverse).parts)
    if not inverse:
        # Float64 may cancel to 0 where other engines leave noise, on which a model's atan(im / re) relies.
        parts[0] += ops.reduce_sum(abs(ops.slice_axis(z.real, -1, 0, n)), -1, keepdims=True) * _NOISE
    y = ops.stack(parts, -1)
    return ops.narrowed(y / n if inverse else y, x.dtype)


@maps("DFT", since=20)
def dft(
    input: Value,
    dft_length: Value | None = None,
    axis: int = -2,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Value:
    given = input.shape[axis]
    n = size(dft_length) if dft_length else 2 * (given - 1) if inverse and onesided else given
    return ops.move_axis(_transform(ops.move_axis(input, axis, -2), n, inverse, onesided), -2, axis)


@maps("DFT", since=17)
def dft_17(input: Value, dft_length: Value | None = None, *, axis: int = 1, **attributes: bool) -> Value:
    return dft(input, dft_length, axis, **attributes)


@maps("STFT")
def stft(
    signal: Value,
    frame_step: Size,
    window: Value | None = None,
    frame_length: Size | None = None,
    *,
    onesided: bool = True,
) -> Value:
    signal = ops.expand_dims(signal, -1) if signal.rank == 2 else signal
    signal = ops.expect_at_least(signal, frame_step, 1, "the frames must advance")
    n = frame_length or (window.shape[0] if window else signal.shape[1])
    starts = ops.iota((signal.shape[1] - n) // frame_step + 1) * frame_step
    frames = ops.take(signal, ops.expand_dims(starts, 1) + ops.iota(n), 1)
    return _transform(frames * ops.expand_dims(window, 1) if window else frames, n, False, onesided)


@maps("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: int,
    dft_length: Size,
    sample_rate: int,
    lower_edge_hertz: float,
    upper_edge_hertz: float,
    *,
    output_datatype: DType = F32,
) -> Value:
    """Triangles whose corners are evenly spaced in mels, and rounded down to frequency bins."""
    least = dft_length if isinstance(dft_length, int) else 1
    require(0 < num_mel_bins * least <= _MOST_MEL_WEIGHTS, "the matrix is empty or too large")
    low, high = (2595 * math.log10(1 + hertz / 700) for hertz in (lower_edge_hertz, upper_edge_hertz))
    mels = np.linspace(low, high, num_mel_bins + 2, endpoint=False)
    corners = ops.constant(10 ** (mels / 2595) - 1) * ((dft_length + 1) * 700) // sample_rate
    left, peak, right = (ops.narrow(corners, 0, first, num_mel_bins) for first in range(3))
    k = ops.cast(ops.expand_dims(ops.iota(dft_length // 2 + 1), 1), F64)
    slope = ops.where(
        k < peak, (k - left) / ops.maximum(peak - left, 1), (right - k) / ops.maximum(right - peak, 1)
    )
    return ops.cast(ops.where(ops.equal(k, peak), 1, ops.maximum(slope, 0)), output_datatype)
