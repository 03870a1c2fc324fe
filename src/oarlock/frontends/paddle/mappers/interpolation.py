"""Resizing in every mode."""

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


def interpolate(
    filter: ops.Filter,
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
) -> Value:
    """A scale places the samples even where OutSize sets their number; SizeTensor overrides both."""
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
        for axis, length, s in zip(axes, lengths, scales or [None] * len(axes))
    }
    return ops.resize(X, stretches, ops.Interpolation(filter, copies=True, truncates=True))


for _method, _filter in _FILTERS.items():
    maps(
        f"{_method}_interp {_method}_interp_v2",
        f"{_method}_interp(X, OutSize, SizeTensor, Scale)",
        scale="Scale",
        data_layout="data_format",
    )(partial(interpolate, _filter))
