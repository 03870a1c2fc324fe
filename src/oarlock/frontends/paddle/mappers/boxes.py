"""The arithmetic of detectors' boxes: anchors, and the offsets that are predicted from them."""

import math

import numpy as np

from oarlock import ops
from oarlock.frontends.paddle.arguments import Floats
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import DType, Size, Value, require


def _halves(x: Value) -> list[Value]:
    """The first and the last two of four numbers on the last axis, each as (x, y)."""
    return ops.split(x, -1, [2, 2])


def centre_and_size(boxes: Value, offset: int) -> tuple[Value, Value]:
    low, high = _halves(boxes)
    size = high - low + offset
    return low + size / 2, size


def decoded(anchors: Value, deltas: Value, offset: int, most_growth: float = math.inf) -> Value:
    """The centre moves by a multiple of the anchor's size, and the size grows by a power of e."""
    (centre, size), (shift, growth) = centre_and_size(anchors, offset), _halves(deltas)
    centre, size = centre + shift * size, ops.exp(ops.minimum(growth, most_growth)) * size
    return ops.concat([centre - size / 2, centre + size / 2 - offset], -1)


def clipped(boxes: Value, extent: Value, offset: int) -> Value:
    """Inside an image of `extent` = (width, height)."""
    return ops.relu(ops.minimum(boxes, ops.concat([extent, extent], -1) - offset))


def _pair(x: Size, y: Size, dtype: DType) -> Value:
    return ops.cast(ops.size_tensor([x, y]), dtype)


def _cells(height: Size, width: Size, dtype: DType) -> Value:
    """[height, width, 2]: each cell's (x, y)."""
    shape = (height, width)
    return ops.cast(ops.stack([ops.broadcast_to(ops.positions(shape, a), shape) for a in (1, 0)], -1), dtype)


@maps("box_coder", "box_coder(PriorBox, PriorBoxVar, TargetBox)", out="OutputBox")
def box_coder(
    PriorBox: Value,
    TargetBox: Value,
    PriorBoxVar: Value | None = None,
    *,
    code_type: str = "encode_center_size",
    box_normalized: bool = True,
    axis: int = 0,
    variance: Floats = (),
) -> Value:
    offset = int(not box_normalized)
    scale = PriorBoxVar or ops.constant([variance or (1, 1, 1, 1)], PriorBox.dtype)
    if code_type == "decode_center_size":
        return decoded(ops.expand_dims(PriorBox, axis), TargetBox * ops.expand_dims(scale, axis), offset)
    centre, size = centre_and_size(PriorBox, offset)
    low, high = _halves(ops.expand_dims(TargetBox, 1))
    return (
        ops.concat([((low + high) / 2 - centre) / size, ops.log(abs((high - low + offset) / size))], -1)
        / scale
    )


@maps("prior_box", "prior_box(Input, Image)", out="Boxes Variances")
def prior_box(
    Input: Value,
    Image: Value,
    *,
    min_sizes: Floats,
    variances: Floats,
    max_sizes: Floats = (),
    aspect_ratios: Floats = (),
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0,
    step_h: float = 0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[Value, Value]:
    """SSD's anchors, [height, width, anchor, 4], as fractions of the image."""
    ratios = [np.float32(1)]
    for ratio in map(np.float32, aspect_ratios):
        if all(abs(ratio - other) >= 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    anchors = []
    for i, least in enumerate(map(np.float32, min_sizes)):
        square, *others = ((least * np.sqrt(ratio), least / np.sqrt(ratio)) for ratio in ratios)
        large = [(np.sqrt(least * max_sizes[i]),) * 2] if max_sizes else []
        anchors += [square, *large, *others] if min_max_aspect_ratios_order else [square, *others, *large]
    (height, width), dtype = Input.shape[2:], Input.dtype
    extent = _pair(Image.shape[3], Image.shape[2], dtype)
    step = (
        ops.constant([step_w, step_h], dtype) if step_w and step_h else extent / _pair(width, height, dtype)
    )
    centre, half = ops.expand_dims((_cells(height, width, dtype) + offset) * step, 2), np.array(anchors) / 2
    boxes = ops.concat([(centre - half) / extent, (centre + half) / extent], -1)
    return ops.clip(boxes, 0, 1) if clip else boxes, ops.full(boxes.shape, variances, dtype)


@maps("yolo_box", "yolo_box(X, ImgSize)", out="Boxes Scores")
def yolo_box(
    X: Value,
    ImgSize: Value,
    *,
    anchors: Floats,
    class_num: int = 1,
    conf_thresh: float = 0.01,
    downsample_ratio: int = 32,
    clip_bbox: bool = True,
    scale_x_y: float = 1,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> tuple[Value, Value]:
    """Each anchor's channels are x, y, width, height, objectness and the classes. Any IoUs come first."""
    (batch, _, height, width), count = X.shape, len(anchors) // 2
    require(count > 0, "it needs at least one anchor")
    ious, rest = ops.split(X, 1, [count * iou_aware, X.shape[1] - count * iou_aware])
    channels = ops.move_axis(ops.reshape(rest, [batch, count, 5 + class_num, height, width]), 2, -1)
    shift, growth, objectness, classes = ops.split(channels, -1, [2, 2, 1, class_num])
    confidence = ops.sigmoid(objectness)
    if iou_aware:
        confidence = (
            confidence ** (1 - iou_aware_factor) * ops.sigmoid(ops.expand_dims(ious, -1)) ** iou_aware_factor
        )

    extent = ops.reshape(ops.cast(ops.flip(ImgSize, 1), X.dtype), [batch, 1, 1, 1, 2])
    grid = _pair(width, height, X.dtype)
    place = _cells(height, width, X.dtype) + ops.sigmoid(shift) * scale_x_y - (scale_x_y - 1) / 2
    centre = place * extent / grid
    half = ops.exp(growth) * np.reshape(anchors, (count, 1, 1, 2)) * extent / (grid * downsample_ratio) / 2
    low, high = centre - half, centre + half
    if clip_bbox:  # NaN goes to the edge too
        low, high = ops.where(low > 0, low, 0), ops.where(high < extent - 1, high, extent - 1)
    boxes = ops.concat([low, high], -1)

    def listed(x: Value) -> Value:
        return ops.flatten(ops.where(confidence < conf_thresh, 0, x), 1, 3)

    return listed(boxes), listed(confidence * ops.sigmoid(classes))
