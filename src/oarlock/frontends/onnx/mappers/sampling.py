"""Sampling at positions that come from tensors, and choosing among boxes."""

import math
from typing import Any

import numpy as np

from oarlock import ops
from oarlock.frontends.onnx.mappers.resize import FILTERS
from oarlock.frontends.onnx.mappers.windows import Window
from oarlock.frontends.onnx.registry import Ints, choose, maps
from oarlock.ir import F32, Node, Shape, Size, Symbol, Value, sizes


@maps("GridSample", "com.microsoft.GridSample")
def grid_sample(
    X: Value, grid: Value, *, align_corners: bool = False, mode: str = "linear", padding_mode: Any = "zeros"
) -> Value:
    return ops.grid_sample(
        X, grid, choose("mode", mode, FILTERS), padding_mode, align_corners, rounds_first=True
    )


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
    max_output_boxes_per_class: Size = 0,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: bool = False,
) -> Value:
    a, b = ops.split(ops.expand_dims(boxes, 1), -1, [2, 2])
    corners = [a - b / 2, a + b / 2] if center_point_box else [ops.minimum(a, b), ops.maximum(a, b)]
    least = -math.inf
    if score_threshold is None:  # then even a score of -inf is kept
        scores = ops.maximum(scores, float(np.finfo(F32).min))
    elif (number := ops.known(score_threshold)) is not None:
        least = number.item()
    else:
        scores = ops.where(scores > ops.reshape(score_threshold, []), scores, -math.inf)
    most = sizes.maximum(max_output_boxes_per_class, 0)
    op = ops.GreedySuppression(Symbol("boxes"), least, iou_threshold=0, kept_per_class=most)
    overlap = [ops.reshape(iou_threshold, [])] if iou_threshold else []
    return Node(op, [ops.concat(corners, -1), scores, *overlap]).outputs[0]


@maps("MaxRoiPool")
def max_roi_pool(X: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    (images, boxes), (height, width) = ops.split(rois, 1, [1, 4]), pooled_shape
    return ops.roi_pool(X, boxes, ops.squeeze(images, 1), (height, width), spatial_scale)
