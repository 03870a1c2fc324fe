"""Resizing, sampling at positions that come from tensors, and choosing among boxes."""

import math
from collections.abc import Sequence
from typing import Any

from oarlock import ops
from oarlock.errors import ModelFileError
from oarlock.frontends.onnx.mappers.windows import Window
from oarlock.frontends.onnx.ratios import ratios_of
from oarlock.frontends.onnx.registry import Ints, choose, floats, maps
from oarlock.ir import Node, Shape, Size, Symbol, Value, sizes

_FILTERS: dict[str, Any] = {
    name: name.removeprefix("bi") for name in ("nearest", "linear", "bilinear", "cubic", "bicubic")
}


@maps("Resize", since=11)
def resize(
    X: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Shape = (),
    *,
    antialias: bool = False,
    axes: Ints | None = None,
    coordinate_transformation_mode: Any = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: Any = "nearest",
    nearest_mode: Any = "round_prefer_floor",
) -> Value:
    listed = ops.normalize_axes(range(X.rank) if axes is None else axes, X.rank)
    old = [X.shape[axis] for axis in listed]
    if not sizes:
        stretches = _scaled(old, scales)
    elif keep_aspect_ratio_policy == "stretch":
        stretches = list(map(ops.Stretch, sizes))
    else:
        stretches = _in_proportion(old, sizes, keep_aspect_ratio_policy)
    if roi and coordinate_transformation_mode == "tf_crop_and_resize":
        crops = zip(floats(roi)[: len(old)], floats(roi)[len(old) :], strict=True)
        stretches = [ops.Stretch(s.length, s.scale, crop) for s, crop in zip(stretches, crops, strict=True)]
    how = ops.Interpolation(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        exclude_outside,
        antialias,
        extrapolation_value,
    )
    return ops.resize(X, dict(zip(listed, stretches, strict=True)), how)


def _in_proportion(old: list[Size], limits: Shape, policy: str) -> list[ops.Stretch]:
    """The one scale that is the least or greatest of limit / n, over the denominator that they share."""
    pick = choose(
        "keep_aspect_ratio_policy", policy, {"not_larger": sizes.minimum, "not_smaller": sizes.maximum}
    )
    down = sizes.product(old)
    up, *others = (limit * sizes.floor_div(down, n) for limit, n in zip(limits, old, strict=True))
    for other in others:
        up = pick(up, other)
    return [ops.Stretch(sizes.floor_div(2 * n * up + down, 2 * down), (up, down)) for n in old]


def _scaled(old: Sequence[Size], scales: Value | None) -> list[ops.Stretch]:
    """Exporters often work a scale out as the quotient of two sizes."""
    if not scales or scales.type.count != len(old):
        raise ModelFileError(f"it needs a size or a scale for each of {len(old)} axes")
    if (ratios := ratios_of(scales)) is None:
        return list(map(ops.Stretch.by, floats(scales), old))
    return [ops.Stretch(sizes.floor_div(n * r.up, r.down), (r.up, r.down)) for n, r in zip(old, ratios.flat)]


@maps("Upsample", since=7)
@maps("Resize", since=10)
def upsample(X: Value, scales: Value, *, mode: str = "nearest") -> Value:
    """Nearest rounds down on an axis that grows, and up on one that shrinks, as ONNX Runtime has it."""
    filter = choose("mode", mode, _FILTERS)
    return ops.resize(
        X, dict(enumerate(_scaled(X.shape, scales))), ops.Interpolation(filter, rounding="simple")
    )


@maps("GridSample", "com.microsoft.GridSample")
def grid_sample(
    X: Value, grid: Value, *, align_corners: bool = False, mode: str = "linear", padding_mode: Any = "zeros"
) -> Value:
    return ops.grid_sample(X, grid, choose("mode", mode, _FILTERS), padding_mode, align_corners)


@maps("AffineGrid")
def affine_grid(theta: Value, size: Shape, *, align_corners: bool = False) -> Value:
    return ops.affine_grid(theta, size[2:], align_corners)


@maps("RoiAlign", since=16)
def roi_align(
    X: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    alignments = {"half_pixel": True, "output_half_pixel": False}
    aligned = choose("coordinate_transformation_mode", coordinate_transformation_mode, alignments)
    size, average = (output_height, output_width), choose("mode", mode, {"avg": True, "max": False})
    return ops.roi_align(X, rois, batch_indices, size, spatial_scale, sampling_ratio, aligned, average)


@maps("RoiAlign", since=10)
def roi_align_10(X: Value, rois: Value, batch_indices: Value, **attributes: Any) -> Value:
    return roi_align(X, rois, batch_indices, coordinate_transformation_mode="output_half_pixel", **attributes)


@maps("DeformConv", ignores={"kernel_shape"})
def deform_conv(
    X: Value,
    W: Value,
    offset: Value,
    B: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **attributes: Any,
) -> Value:
    window = Window(W.shape[2:], **attributes)
    y = ops.deformable_conv(
        X,
        W,
        offset,
        mask,
        strides=window.strides,
        pads_before=[before for before, _ in window.pads],
        dilations=window.dilations,
        groups=group,
        offset_groups=offset_group,
    )
    return y + ops.along(B, 1, y.rank) if B else y


@maps("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: int = 0,
    iou_threshold: float = 0,
    score_threshold: float = -math.inf,
    *,
    center_point_box: bool = False,
) -> Value:
    a, b = ops.split(ops.expand_dims(boxes, 1), -1, [2, 2])
    corners = [a - b / 2, a + b / 2] if center_point_box else [ops.minimum(a, b), ops.maximum(a, b)]
    op = ops.GreedySuppression(
        Symbol("boxes"),
        score_threshold,
        iou_threshold=iou_threshold,
        kept_per_class=max(max_output_boxes_per_class, 0),
    )
    return Node(op, [ops.concat(corners, -1), scores]).outputs[0]
