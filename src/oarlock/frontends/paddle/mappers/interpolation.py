"""Resizing in every mode."""

from functools import partial

from oarlock import ops
from oarlock.frontends.paddle.arguments import Floats
from oarlock.frontends.paddle.data_formats import is_channels_last
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import Shape, Value, require, sizes

_FILTERS: dict[str, ops.Filter] = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
    "bicubic": "cubic",
}


def _interpolation(filter: ops.Filter, align_corners: bool, align_mode: int) -> ops.Interpolation:
    if align_corners:
        return ops.Interpolation(filter, "align_corners", "round_prefer_ceil")
    is_centred = filter == "cubic" or (filter == "linear" and align_mode == 0)
    return ops.Interpolation(filter, "half_pixel" if is_centred else "asymmetric")


def interpolate(
    filter: ops.Filter,
    X: Value,
    *,
    OutSize: Shape = (),
    SizeTensor: Shape = (),
    scale: Floats = (),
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
    scaled = [ops.Stretch.by(s, X.shape[axis]) for s, axis in zip(factors, axes) if s > 0 and not SizeTensor]
    lengths = SizeTensor or OutSize or [s.length for s in scaled] or (out_d, out_h, out_w)[-len(axes) :]
    require(
        len(lengths) == len(axes) and all(n > 0 for n in lengths if isinstance(n, int)),
        f"{X.type} cannot be resized to {list(lengths)}",
    )
    how, stretches = _interpolation(filter, align_corners, align_mode), {}
    for i, (axis, length) in enumerate(zip(axes, lengths)):
        up, down = (scaled[i].scale if scaled else None) or (length, X.shape[axis])
        if how.coordinates == "half_pixel":  # for a lone sample, Paddle's step through the input is 0
            down *= sizes.one_if_positive(length - 1)
        stretches[axis] = ops.Stretch(length, (up, down))
    return ops.resize(X, stretches, how)


for _method, _filter in _FILTERS.items():
    maps(
        f"{_method}_interp {_method}_interp_v2",
        f"{_method}_interp(X, OutSize, SizeTensor, Scale)",
        scale="Scale",
        data_layout="data_format",
    )(partial(interpolate, _filter))
