"""Ops that read an image between its pixels."""

from oarlock import ops
from oarlock.frontends.paddle.arguments import Ints
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import I64, Shape, Size, Value, require


def owners(counts: Value | None, total: Size) -> Value:
    """For each of `total` rows, which of `counts` it is part of: 2, 1 gives 0, 0, 1."""
    if counts is None:
        return ops.full([total], 0, I64)
    ends = ops.cumsum(ops.cast(counts, I64), 0)
    return ops.reduce_sum(ops.cast(ends <= ops.expand_dims(ops.iota(total), 1), I64), 1)


@maps("grid_sampler", "grid_sample(X, Grid)", out="Output")
def grid_sample(
    X: Value,
    Grid: Value,
    *,
    mode: str = "bilinear",
    padding_mode: ops.Border = "zeros",
    align_corners: bool = True,
) -> Value:
    require(mode in ("bilinear", "nearest"), f"mode={mode!r} is neither bilinear nor nearest")
    return ops.grid_sample(
        X, Grid, "linear" if mode == "bilinear" else "nearest", padding_mode, align_corners
    )


@maps("affine_grid", "affine_grid(Theta, output_shape)", out="Output", output_shape="OutputShape")
def affine_grid(Theta: Value, *, output_shape: Shape, align_corners: bool = True) -> Value:
    return ops.affine_grid(Theta, output_shape[2:], align_corners)


def _images_of(ROIs: Value, RoisNum: Value | None, X: Value) -> Value:
    images = owners(RoisNum, ROIs.shape[0])
    return (
        images
        if RoisNum
        else ops.expect_equal(images, X.shape[0], 1, "without RoisNum, the batch must be one image")
    )


@maps("roi_pool", "roi_pool(X, ROIs, RoisNum)")
def roi_pool(
    X: Value,
    ROIs: Value,
    RoisNum: Value | None = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1,
) -> Value:
    return ops.roi_pool(X, ROIs, _images_of(ROIs, RoisNum, X), (pooled_height, pooled_width), spatial_scale)


@maps("roi_align", "roi_align(X, ROIs, RoisNum)")
def roi_align(
    X: Value,
    ROIs: Value,
    RoisNum: Value | None = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Value:
    images = _images_of(ROIs, RoisNum, X)
    return ops.roi_align(
        X, ROIs, images, (pooled_height, pooled_width), spatial_scale, sampling_ratio, aligned
    )


@maps("deformable_conv deformable_conv_v1", "deformable_conv(Input, Offset, Filter, Mask)", out="Output")
def deformable_conv(
    Input: Value,
    Offset: Value,
    Filter: Value,
    Mask: Value | None = None,
    *,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    dilations: Ints = (1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
) -> Value:
    return ops.deformable_conv(
        Input,
        Filter,
        Offset,
        Mask,
        strides=strides,
        pads_before=paddings,
        dilations=dilations,
        groups=groups,
        offset_groups=deformable_groups,
    )
