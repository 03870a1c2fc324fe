"""Resizing in every mode."""

from dataclasses import replace
from functools import partial

from oarlock import ops
from oarlock.frontends.paddle.arguments import Scalar, Scalars, as_tensor
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import F64, I64, Shape, Size, Value, require, sizes
from oarlock.ops.conventions.data_formats import is_channels_last

_FILTERS: dict[str, ops.Filter] = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
    "bicubic": "cubic",
}


def _scaled_length(n: Size, scale: Scalar) -> Size:
    """floor(n * scale) in float64: a formula if that product is exact, or else read at run time."""
    if not isinstance(scale, Value):
        require(2**-31 < scale < 2**31, f"the scale {scale} is out of range")
        up, down = float(scale).as_integer_ratio()
        if up < 2**31:
            return n * up // down
    (length,) = ops.sizes_of(ops.cast(as_tensor(scale, F64) * n, I64))
    return sizes.maximum(length, 0)


def _stretch(
    n: Size, length: Size, scale: Scalar | None, rank: int, filter: ops.Filter, corners: bool, centres: bool
) -> ops.Stretch:
    """Paddle steps through the input by a float32. Its kernels differ in what else they round."""
    step = 1 / as_tensor(scale, F64) if scale else ops.quotient(n, length)
    if corners:
        step = ops.quotient(n - 1, length - 1)
    elif centres and rank == 2 and (scale or length != n):  # a lone sample takes no step
        step = step * sizes.one_if_positive(length - 1)
    step = ops.to_float32(step)

    def locate(i: Value) -> Value:
        if not centres:
            return ops.to_float32(i * step) + 0.5 * (corners and filter == "nearest")
        if filter == "cubic" or rank == 1:
            return ops.to_float32((i + 0.5) * step - 0.5)
        return ops.to_float32((i + 0.5) * step) - 0.5

    return ops.Stretch(length, locate, 1 / step)


def _smoothed_stretch(n: Size, length: Size, scale: Scalar | None, corners: bool) -> ops.Stretch:
    """With antialiasing, aligned corners change only the step."""
    step = 1 / as_tensor(scale, F64) if scale else ops.quotient(n, length)
    if corners:
        step = ops.quotient(n - 1, length - 1) * sizes.one_if_positive(length - 1)
    return ops.Stretch(length, lambda i: (i + 0.5) * step - 0.5, 1 / ops.maximum(step, 1))


def interpolate(
    own_filter: ops.Filter | None,
    X: Value,
    *,
    OutSize: Shape = (),
    SizeTensor: Shape = (),
    scale: Scalars = (),
    out_d: int = 0,
    out_h: int = 0,
    out_w: int = 0,
    align_corners: bool = True,
    align_mode: int = 1,
    data_layout: str = "NCHW",
    interp_method: str = "bilinear",
) -> Value:
    """A scale places the samples even where OutSize sets their number; SizeTensor overrides both.

    The op without a filter of its own is the one that antialiases.
    """
    filter = own_filter or _FILTERS[interp_method]
    axes = range(1, X.rank - 1) if is_channels_last(data_layout) else range(2, X.rank)
    factors = scale * len(axes) if len(scale) == 1 else scale
    scales = factors if not SizeTensor and all(isinstance(s, Value) or s > 0 for s in factors) else ()
    lengths = (
        SizeTensor
        or OutSize
        or [_scaled_length(X.shape[axis], s) for s, axis in zip(scales, axes)]
        or (out_d, out_h, out_w)[-len(axes) :]
    )
    require(
        len(lengths) == len(axes) and all(n > 0 for n in lengths if isinstance(n, int)),
        f"{X.type} cannot be resized to {list(lengths)}",
    )
    centres = not align_corners and (filter == "cubic" or (filter == "linear" and align_mode == 0))
    stretches = {
        axis: _stretch(X.shape[axis], length, s, len(axes), filter, align_corners, centres)
        if own_filter
        else _smoothed_stretch(X.shape[axis], length, s, align_corners)
        for axis, length, s in zip(axes, lengths, scales or [None] * len(axes))
    }
    smoothing = ops.Interpolation(filter, cubic_a=-0.5, exclude_outside=True, antialias=True)
    return ops.resize(
        X,
        stretches,
        replace(ops.Interpolation(filter) if own_filter else smoothing, copies=True, truncates=True),
    )


_OPERANDS, _SOURCES = "(X, OutSize, SizeTensor, Scale)", dict(scale="Scale", data_layout="data_format")
for _method, _filter in _FILTERS.items():
    maps(f"{_method}_interp {_method}_interp_v2", f"{_method}_interp{_OPERANDS}", **_SOURCES)(
        partial(interpolate, _filter)
    )
maps("interp_antialias", f"interp_antialias{_OPERANDS}", **_SOURCES)(partial(interpolate, None))
