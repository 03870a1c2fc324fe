"""Fourier transforms, frames of a signal, and the ops that make complex tensors or take them apart."""

from collections.abc import Callable
from functools import partial

from oarlock import ops
from oarlock.frontends.paddle.arguments import Ints
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import Size, Value, require, sizes
from oarlock.ops import Complex


@maps("complex", "complex(X, Y)")
def complex_(X: Value, Y: Value) -> Complex:
    shape = (X + Y).shape
    return Complex(ops.expand(X, shape), ops.expand(Y, shape))


@maps("as_complex", "as_complex(X)")
def as_complex(X: Value) -> Complex:
    return Complex(*ops.unstack(ops.expect_equal(X, X.shape[-1], 2, "the last axis must hold two parts"), -1))


@maps("as_real", "as_real(X)")
def as_real(X: Complex) -> Value:
    return ops.stack(X.parts, -1)


@maps("real", "real(X)")
def real(X: Complex) -> Value:
    return X.real


@maps("imag", "imag(X)")
def imaginary(X: Complex) -> Value:
    return X.parts[1]


@maps("conj", "conj(X)")
def conjugate(X: Complex) -> Complex | Value:
    return X.conjugate() if X.imaginary else X.real


@maps("angle", "angle(X)")
def angle(X: Complex) -> Value:
    return ops.atan2(*X.parts[::-1])


def _along(axis: int, transform: Callable[[Complex], Complex], x: Complex) -> Complex:
    return transform(x.map(lambda part: ops.move_axis(part, axis, -1))).map(
        lambda part: ops.move_axis(part, -1, axis)
    )


def _whole(x: Complex, axes: Ints, forward: bool) -> Complex:
    for axis in axes:
        n = x.real.shape[axis]
        x = _along(axis, partial(ops.fourier, n=n, count=n, inverse=not forward), x)
    return x


def _scaled(y: Value, count: Size, normalization: str, forward: bool) -> Value:
    """`normalization` names the direction that divides by the count."""
    require(normalization in ("forward", "backward", "ortho"), f"normalization={normalization!r} is unknown")
    n = ops.cast(ops.size_tensor(count), y.dtype)
    return (
        y / ops.sqrt(n)
        if normalization == "ortho"
        else y / n
        if forward == (normalization == "forward")
        else y
    )


@maps("fft_c2c fft_r2c", "fft_c2c fft_r2c(X)")
def fft(X: Complex, *, axes: Ints, normalization: str, forward: bool, onesided: bool = False) -> Complex:
    n, count = X.real.shape[axes[-1]], sizes.product(X.real.shape[axis] for axis in axes)
    y = _along(axes[-1], lambda x: ops.fourier(x, n, n // 2 + 1 if onesided else n, not forward), X)
    return _whole(y, axes[:-1], forward).map(lambda part: _scaled(part, count, normalization, forward))


@maps("fft_c2r", "fft_c2r(X)")
def fft_to_real(
    X: Complex, *, axes: Ints, normalization: str, forward: bool, last_dim_size: int = 0
) -> Value:
    n = last_dim_size or 2 * (X.real.shape[axes[-1]] - 1)
    y = _along(
        axes[-1], lambda x: Complex(ops.fourier_to_real(x, n, not forward)), _whole(X, axes[:-1], forward)
    ).real
    return _scaled(y, sizes.product(y.shape[axis] for axis in axes), normalization, forward)


@maps("frame", "frame(X)")
def frame(X: Value, *, frame_length: int, hop_length: int, axis: int = -1) -> Value:
    """On the last axis the frames are columns, and on the first they are rows."""
    frames = ops.Unfold(0 if axis == 0 else X.rank - 1, frame_length, hop_length, 1)(X)
    return frames if axis == 0 else ops.swap_axes(frames, -1, -2)


@maps("overlap_add", "overlap_add(X)")
def overlap_add(X: Value, *, hop_length: int, axis: int = -1) -> Value:
    frames, at = (X, 0) if axis == 0 else (ops.swap_axes(X, -1, -2), X.rank - 2)
    count, length = frames.shape[at], ops.fixed(frames.shape[at + 1], "a frame's length")
    return ops.Unfold(at, length, hop_length, 1).overlap_add(frames, (count - 1) * hop_length + length)


@maps("stft", "stft(X, Window)")
def stft(
    X: Value, Window: Value, *, n_fft: int, hop_length: int, normalized: bool, onesided: bool
) -> Complex:
    frames = frame(X, frame_length=n_fft, hop_length=hop_length) * ops.expand_dims(Window, 1)
    scaling = "ortho" if normalized else "backward"
    return fft(Complex(frames), axes=(1,), normalization=scaling, forward=True, onesided=onesided)
