"""The ops that choose among a detector's boxes, so that the size of their results depends on the data."""

import functools
import math
from typing import Any

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.paddle.arguments import Tensors
from oarlock.frontends.paddle.mappers.boxes import centre_and_size, clipped, decoded
from oarlock.frontends.paddle.mappers.sampling import owners
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import I32, I64, Node, Size, Symbol, Value, require, sizes

_MOST_GROWTH = math.log(1000 / 16)  # of a proposal over its anchor


def _is_in(images: Value, batch: Size) -> Value:
    """[image, row]: whether the row belongs to the image."""
    return ops.equal(images, ops.expand_dims(ops.iota(batch), 1))


def _count(flags: Value) -> Value:
    return ops.reduce_sum(ops.cast(flags, I32), -1)


def _suppress(op: ops.Suppression, boxes: Value, scores: Value) -> tuple[Value, ...]:
    if boxes.shape[-1] != 4 and isinstance(boxes.shape[-1], int):
        raise Unsupported(f"boxes must have 4 coordinates; polygons of {boxes.shape[-1]} are not supported")
    return Node(op, [boxes, scores]).outputs


def _reordered(order: Value, *columns: Value) -> list[Value]:
    return [ops.take(column, order) for column in columns]


def _detections(rows: Value, scores: Value, index: Value, boxes: Value, batch: Size) -> tuple[Value, ...]:
    """The results: rows of (class, score, box), each box's flat `index`, and each image's count."""
    image, label, _ = ops.unstack(rows, 1)
    table = [
        ops.stack([ops.cast(label, scores.dtype), scores], 1),
        ops.take(ops.flatten(boxes, 0, -2), index),
    ]
    return ops.concat(table, 1), ops.expand_dims(ops.cast(index, I32), 1), _count(_is_in(image, batch))


@maps(
    "multiclass_nms2 multiclass_nms3", "multiclass_nms3(BBoxes, Scores, RoisNum)", out="Out Index NmsRoisNum"
)
def multiclass_nms(
    BBoxes: Value,
    Scores: Value,
    RoisNum: Value | None = None,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1,
    background_label: int = 0,
) -> tuple[Value, ...]:
    """Scores are [image, class, box], or [box, class] with a box for each class and the images in turn."""
    limits = score_threshold, nms_top_k, keep_top_k, background_label, int(not normalized)
    op = ops.GreedySuppression(
        Symbol("detections"), *limits, iou_threshold=nms_threshold, eta=nms_eta, spares_empty=False
    )
    if Scores.rank == 3:
        rows, scores = _suppress(op, ops.expand_dims(BBoxes, 1), Scores)
        image, _, box = ops.unstack(rows, 1)
        return _detections(rows, scores, image * Scores.shape[2] + box, BBoxes, Scores.shape[0])
    batch, (total, classes) = RoisNum.shape[0] if RoisNum else 1, Scores.shape
    is_own = ops.expand_dims(_is_in(owners(RoisNum, total), batch), 1)
    everywhere = ops.broadcast_to(ops.swap_axes(BBoxes, 0, 1), [batch, classes, total, BBoxes.shape[2]])
    rows, scores = _suppress(op, everywhere, ops.where(is_own, ops.swap_axes(Scores, 0, 1), -math.inf))
    image, label, box = ops.unstack(rows, 1)
    by_position = ops.argsort((image * classes + label) * total + box)
    rows, scores, index = _reordered(by_position, rows, scores, box * classes + label)
    return _detections(rows, scores, index, BBoxes, batch)


@maps("multiclass_nms")
@functools.wraps(multiclass_nms, assigned=())
def first_multiclass_nms(*args: Any, **kwargs: Any) -> Value:
    """The first version has only the table, which is [[-1]] if nothing was found."""
    table = multiclass_nms(*args, **kwargs)[0]
    rows, columns = table.shape
    filled = ops.narrow(ops.pad(table, [(0, 1), (0, 0)], -1), 0, 0, sizes.maximum(rows, 1))
    return ops.narrow(filled, 1, 0, 1 + (columns - 1) * sizes.minimum(rows, 1))


@maps("matrix_nms", "matrix_nms(BBoxes, Scores)", out="Out Index RoisNum")
def matrix_nms(
    BBoxes: Value,
    Scores: Value,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float = 0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2,
    background_label: int = 0,
    normalized: bool = True,
) -> tuple[Value, ...]:
    """Each image's detections come best first, whatever their class."""
    limits = score_threshold, nms_top_k, keep_top_k, background_label, int(not normalized)
    op = ops.MatrixSuppression(
        Symbol("detections"), *limits, post_threshold, gaussian_sigma if use_gaussian else None
    )
    rows, scores = _suppress(op, ops.expand_dims(BBoxes, 1), Scores)
    rows, scores = _reordered(ops.argsort(scores, descending=True), rows, scores)
    rows, scores = _reordered(ops.argsort(ops.unstack(rows, 1)[0]), rows, scores)
    image, _, box = ops.unstack(rows, 1)
    return _detections(rows, scores, image * Scores.shape[2] + box, BBoxes, Scores.shape[0])


@maps("nms", "nms(Boxes)", out="KeepBoxesIdxs", iou_threshold="threshold")
def nms(Boxes: Value, *, iou_threshold: float = 1) -> Value:
    """The boxes come sorted, best first."""
    op = ops.GreedySuppression(Symbol("kept"), iou_threshold=iou_threshold)
    rows, _ = _suppress(op, ops.expand_dims(Boxes, [0, 1]), ops.full([1, 1, Boxes.shape[0]], 0, Boxes.dtype))
    return ops.unstack(rows, 1)[2]


@maps(
    "generate_proposals_v2",
    "generate_proposals(Scores, BboxDeltas, ImShape, Anchors, Variances)",
    out="RpnRois RpnRoiProbs RpnRoisNum",
    pre_nms_topN="pre_nms_top_n",
    post_nms_topN="post_nms_top_n",
)
def generate_proposals(
    Scores: Value,
    BboxDeltas: Value,
    ImShape: Value,
    Anchors: Value,
    Variances: Value,
    *,
    pre_nms_topN: int,
    post_nms_topN: int,
    nms_thresh: float,
    min_size: float,
    eta: float = 1,
    pixel_offset: bool = True,
) -> tuple[Value, Value, Value]:
    """Faster R-CNN's region proposals: the best anchors, moved, clipped, and thinned by suppression."""
    require(nms_thresh > 0, f"nms_thresh={nms_thresh} must be positive")
    batch, offset = Scores.shape[0], int(pixel_offset)
    scores = ops.flatten(ops.move_axis(Scores, 1, -1), 1)
    total = scores.shape[1]
    scores, best = ops.top_k(scores, sizes.minimum(total, pre_nms_topN) if pre_nms_topN > 0 else total)
    scores, best = ops.flip(scores, 1), ops.flip(best, 1)  # of equal scores, suppression takes the last first
    deltas = ops.reshape(ops.move_axis(BboxDeltas, 1, -1), [batch, total, 4])
    anchors, variances = (ops.take(ops.reshape(x, [total, 4]), best) for x in (Anchors, Variances))
    deltas = ops.take_along_axis(deltas, ops.expand_dims(best, -1), 1) * variances
    extent = ops.expand_dims(ops.flip(ImShape, 1), 1)
    boxes = clipped(decoded(anchors, deltas, offset, _MOST_GROWTH), extent, offset)
    is_large = ops.reduce_all(centre_and_size(boxes, offset)[1] >= max(min_size, 1), -1)

    # An image without any such box gets one of zeros.
    stand_in = ops.where(ops.reduce_any(is_large, 1, True), -math.inf, ops.constant(0, scores.dtype))
    scores = ops.concat([ops.where(is_large, scores, -math.inf), stand_in], 1)
    boxes = ops.pad(boxes, [(0, 0), (0, 1), (0, 0)])
    op = ops.GreedySuppression(
        Symbol("proposals"),
        offset=offset,
        iou_threshold=nms_thresh,
        kept_per_class=post_nms_topN or -1,
        eta=eta,
        spares_empty=False,
    )
    rows, scores = _suppress(op, ops.expand_dims(boxes, 1), ops.expand_dims(scores, 1))
    rois = ops.gather_nd(ops.expand_dims(boxes, 1), rows)
    return rois, ops.expand_dims(scores, 1), _count(_is_in(ops.unstack(rows, 1)[0], batch))


@maps(
    "distribute_fpn_proposals",
    "distribute_fpn_proposals(FpnRois, RoisNum)",
    out="MultiFpnRois MultiLevelRoIsNum RestoreIndex",
)
def distribute_fpn_proposals(
    FpnRois: Value,
    RoisNum: Value | None = None,
    *,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool = True,
) -> tuple[Tensors, Tensors, Value]:
    """Sends each box to the level of the feature pyramid that suits its size."""
    require(0 <= max_level - min_level < 64, f"the levels {min_level} to {max_level} are out of range")
    _, size = centre_and_size(FpnRois, int(pixel_offset))
    area = ops.where(ops.reduce_all(size >= int(pixel_offset), 1), ops.reduce_prod(size, 1), 0)
    level = ops.floor(ops.log2(ops.sqrt(area) / refer_scale + 1e-6) + refer_level)
    level = ops.clip(ops.cast(level, I64), min_level, max_level)
    masks = [ops.equal(level, number) for number in range(min_level, max_level + 1)]
    is_own = _is_in(owners(RoisNum, FpnRois.shape[0]), RoisNum.shape[0] if RoisNum else 1)
    restore = ops.expand_dims(ops.cast(ops.argsort(ops.argsort(level)), I32), 1)
    return [ops.compress(FpnRois, mask) for mask in masks], [_count(is_own & mask) for mask in masks], restore
