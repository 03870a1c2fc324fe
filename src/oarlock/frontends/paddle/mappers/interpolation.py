"""Resizing in every mode."""

from functools import partial

from oarlock import ops
from oarlock.frontends.paddle.arguments import Floats
from oarlock.frontends.paddle.mappers.convolution import is_channels_last
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import Shape, Value, require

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
    scales = (
        () if SizeTensor or max(scale, default=0) <= 0 else scale * len(axes) if len(scale) == 1 else scale
    )
    scaled = [ops.Stretch.by(factor, X.shape[axis]) for factor, axis in zip(scales, axes)]
    lengths = SizeTensor or OutSize or [s.length for s in scaled] or (out_d, out_h, out_w)[-len(axes) :]
    require(
        len(lengths) == len(axes) and all(n > 0 for n in lengths if isinstance(n, int)),
        f"{X.type} cannot be resized to {list(lengths)}",
    )
    ratios = [s.scale for s in scaled] if scaled and not align_corners else [None] * len(axes)
    stretches = {axis: ops.Stretch(n, ratio) for axis, n, ratio in zip(axes, lengths, ratios, strict=True)}
    return ops.resize(X, stretches, _interpolation(filter, align_corners, align_mode))


for _method, _filter in _FILTERS.items():
    maps(
        f"{_method}_interp {_method}_interp_v2",
        f"{_method}_interp(X, OutSize, SizeTensor, Scale)",
        scale="Scale",
        data_layout="data_format",
    )(partial(interpolate, _filter))
