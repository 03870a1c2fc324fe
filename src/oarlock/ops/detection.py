"""Non-maximum suppression. The number of boxes that survive depends on the data.

A box is (x0, y0, x1, y1). With `offset` 1 its coordinates count pixels, both ends included.
"""

import math
from typing import Any

import numpy as np

from oarlock.ir import F64, I64, Array, Op, Size, Symbol, TensorType, is_float, require, require_equal
from oarlock.ops.axes import numbers


def _overlaps(a: Array, b: Array, offset: int) -> tuple[Array, Array]:
    """Intersection over union of boxes that broadcast, and the sides of the intersection.

    A box that is inside out has no area. Two boxes of no area that touch overlap by 0 / 0.
    """

    def area(box: Array) -> Any:
        sides = box[..., 2:] - box[..., :2]
        return np.where((sides < 0).any(-1), 0, (sides + offset).prod(-1))

    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = (sides + offset).prod(-1)
    are_apart = ((a[..., :2] > b[..., 2:]) | (b[..., :2] > a[..., 2:])).any(-1)
    return np.where(are_apart, 0, shared / (area(a) + area(b) - shared)), sides


def _best_first(scores: Array, limit: int) -> Array:
    """The indices of the `limit` best scores, or of all if it is negative. Ties keep their order."""
    return np.argsort(-scores, kind="stable")[: limit if limit >= 0 else None]


class Suppression(Op):
    """Chooses among boxes[image, class or 1, box, 4] by scores[image, class, box], class by class.

    The results are a row (image, class, box) for each box that is kept, and its score. Rows go by image,
    then by class, then best first. A negative limit is no limit.
    """

    opaque = True
    count: Symbol
    score_threshold: float = -math.inf  # which a candidate must exceed
    candidates_per_class: int = -1
    kept_per_image: int = -1
    background: int = -1  # a class to leave out
    offset: int = 0

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.count,)

    def infer(self, boxes: TensorType, scores: TensorType) -> tuple[TensorType, TensorType]:
        require(is_float(boxes.dtype) and is_float(scores.dtype), "boxes and scores must be floats")
        require((boxes.rank, scores.rank) == (4, 3), "it takes boxes of rank 4 and scores of rank 3")
        expected = (scores.shape[0], 1 if boxes.shape[1] == 1 else scores.shape[1], scores.shape[2], 4)
        for size, wanted in zip(boxes.shape, expected, strict=True):
            require_equal(size, wanted, "there must be four coordinates for each scored box")
        return TensorType(I64, (self.count, 3)), scores.with_shape([self.count])

    def survivors(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        """Of one class's candidates, best first: which are kept, and with what scores."""
        raise NotImplementedError

    def reference(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        rows, finals = [np.empty((0, 3), I64)], [np.empty(0, scores.dtype)]
        for image, own_boxes in enumerate(np.broadcast_to(boxes, (*scores.shape, 4))):
            kept, final = self._in_image(own_boxes, scores[image])
            rows.append(np.insert(kept, 0, image, axis=1))
            finals.append(final)
        return np.concatenate(rows), np.concatenate(finals)

    def _in_image(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        """Rows (class, box), and their scores.

        No positive score rises, and a box suppresses only worse ones. So once the image has its fill, a
        candidate below the worst that is kept can change nothing.
        """
        rows, finals = np.empty((0, 2), I64), np.empty(0, scores.dtype)
        least = scores.dtype.type(self.score_threshold)
        for label, own in enumerate(scores):
            passed = np.flatnonzero(own > least)
            if label == self.background or not len(passed):
                continue
            order = passed[_best_first(own[passed], self.candidates_per_class)]
            kept, final = self.survivors(boxes[label, order], own[order])
            rows = np.concatenate([rows, np.insert(order[kept, None], 0, label, axis=1)])
            finals = np.concatenate([finals, final])
            chosen = np.sort(_best_first(finals, self.kept_per_image))
            rows, finals = rows[chosen], finals[chosen]
            if len(finals) == self.kept_per_image and least >= 0:
                least = max(least, finals.min(initial=np.inf))
        return rows, finals


class GreedySuppression(Suppression):
    """Keeps each box that no better kept box overlaps by more than `iou_threshold`.

    A third operand, a scalar, takes the place of that threshold.
    """

    iou_threshold: float = 0.5
    kept_per_class: Size = -1
    eta: float = 1  # each kept box multiplies a threshold above 0.5 by this
    spares_empty: bool = True  # a box without area overlaps nothing; otherwise an overlap of 0 / 0 suppresses

    def infer(
        self, boxes: TensorType, scores: TensorType, *threshold: TensorType
    ) -> tuple[TensorType, TensorType]:
        require(all(is_float(x.dtype) and x.rank == 0 for x in threshold), "the threshold must be one float")
        return super().infer(boxes, scores)

    def reference(self, boxes: Array, scores: Array, *threshold: Array) -> tuple[Array, Array]:
        if threshold:
            return self.replace(iou_threshold=threshold[0].item()).reference(boxes, scores)
        return super().reference(boxes, scores)

    def survivors(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        limits = numbers([self.kept_per_class, self.kept_per_image])
        limit = min((n for n in limits if n >= 0), default=len(boxes))
        threshold, worst = boxes.dtype.type(self.iou_threshold), np.full(len(boxes), -np.inf, boxes.dtype)
        kept: list[int] = []
        waiting = np.arange(len(boxes))
        while len(waiting) and len(kept) < limit:
            best, waiting = waiting[0], waiting[1:]
            kept.append(best)
            if self.eta < 1 and threshold > 0.5:
                threshold *= boxes.dtype.type(self.eta)
            iou, sides = _overlaps(boxes[best], boxes[waiting], self.offset)
            if self.spares_empty:
                iou = np.where((sides + self.offset > 0).all(-1) & (iou > 0), iou, 0)
            worst[waiting] = np.maximum(worst[waiting], iou)
            waiting = waiting[worst[waiting] <= threshold]
        return np.array(kept, I64), scores[kept]


class MatrixSuppression(Suppression):
    """Lowers each score by its overlap with better boxes, discounted by how suppressed those are (SOLOv2)."""

    decayed_threshold: float = 0
    sigma: float | None = None  # a Gaussian decay; None for a linear one

    def survivors(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        is_better = np.tri(len(boxes), k=-1, dtype=bool)
        iou = np.where(is_better, _overlaps(boxes[:, None], boxes, self.offset)[0], 0)
        worst = np.fmax.reduce(iou, 1, initial=0)
        if self.sigma is None:
            decay = (1 - iou) / (1 - worst)
        else:  # NumPy's own float32 exp is not correctly rounded
            decay = np.exp((worst**2 - iou**2) * self.sigma, dtype=F64).astype(iou.dtype)
        decayed = scores * np.fmin.reduce(decay, 1, where=is_better, initial=1)
        kept = np.flatnonzero(decayed > self.decayed_threshold)
        return kept, decayed[kept]
