"""How a box fares against the better boxes of its class, which it meets a vector at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from oarlock import lang, ops
from oarlock.ir import F64, Size, sizes
from oarlock.lang import Index, Ptr, Val, register, where
from oarlock.lang.elementwise import FUNCTIONS


class Box(NamedTuple):
    x0: Val
    y0: Val
    x1: Val
    y1: Val
    area: Val

    @classmethod
    def of(cls, corners: list[Val], offset: int) -> Box:
        x0, y0, x1, y1 = corners
        width, height = x1 - x0, y1 - y0
        return cls(x0, y0, x1, y1, where((width < 0) | (height < 0), 0, (width + offset) * (height + offset)))


def _overlap(a: Box, b: Box, offset: int, spares_empty: bool = False) -> Val:
    """Intersection over union."""
    width = lang.minimum(a.x1, b.x1) - lang.maximum(a.x0, b.x0)
    height = lang.minimum(a.y1, b.y1) - lang.maximum(a.y0, b.y0)
    if offset:
        width, height = width + offset, height + offset
    shared = width * height
    iou = shared / (a.area + b.area - shared)
    if spares_empty:
        iou = where((width > 0) & (height > 0) & (iou > 0), iou, 0)
    return where((a.x0 > b.x1) | (a.y0 > b.y1) | (b.x0 > a.x1) | (b.y0 > a.y1), 0, iou)


_WORST = len(Box._fields)  # the field after a box's own: its greatest overlap with a better box
_FIELDS = _WORST + 1


@dataclass(frozen=True)
class Rivals:
    """A list of boxes, in groups of `lanes` that hold one vector for each field."""

    memory: Ptr
    lanes: int

    @staticmethod
    def room(count: Size, lanes: int) -> Size:
        return sizes.ceil_div(count, lanes) * lanes * _FIELDS

    def put(self, position: Index, *fields: Val) -> None:
        group, lane = lang.divide_index(position, self.lanes)
        for field, value in enumerate(fields):
            self.memory[(group * _FIELDS + field) * self.lanes + lane] = value

    @contextmanager
    def each_group(self, count: Index) -> Iterator[tuple[Box, Val, Val]]:
        """A loop that may be broken, as (boxes, their worst overlaps, the lanes that are among `count`)."""
        first = register(0)
        with lang.while_loop(lambda: first.get() < count):
            group = self.memory + first.get() * _FIELDS
            *fields, worst = (group.load(field * self.lanes, self.lanes) for field in range(_FIELDS))
            yield Box(*fields), worst, lang.first_lanes(count - first.get(), self.lanes, group.dtype.itemsize)
            first.set(first.get() + self.lanes)

    def spread(self, box: Box) -> Box:
        return Box(*(lang.splat(field, self.lanes) for field in box))


class Greedy:
    """The rivals are the boxes that were kept."""

    def __init__(self, op: ops.GreedySuppression, rivals: Rivals, kept: Val, threshold: Val | None) -> None:
        self.op, self.rivals = op, rivals
        self.threshold = register(op.iou_threshold if threshold is None else threshold, rivals.memory.dtype)
        if op.eta < 1:
            with lang.loop(kept):
                self._tighten()

    def _tighten(self) -> None:
        if self.op.eta < 1:
            threshold = self.threshold.get()
            self.threshold.set(where(threshold > 0.5, threshold * self.op.eta, threshold))

    @contextmanager
    def survival(self, box: Box, score: Val, rank: Val, kept: Val) -> Iterator[Val]:
        """Runs the body, with the box's final score, if it is kept."""
        own, is_suppressed = self.rivals.spread(box), register(False)
        with self.rivals.each_group(kept) as (others, _, are_there):
            iou = _overlap(own, others, self.op.offset, self.op.spares_empty)
            is_suppressed.set(lang.any_lane(are_there & ~(iou <= self.threshold.get())))
            lang.break_if(is_suppressed.get())
        with lang.when(~is_suppressed.get()):
            self.rivals.put(kept, *box)
            self._tighten()
            yield score


class Matrix:
    """The rivals are all the better candidates."""

    def __init__(self, op: ops.MatrixSuppression, rivals: Rivals) -> None:
        self.op, self.rivals = op, rivals

    @contextmanager
    def survival(self, box: Box, score: Val, rank: Val, kept: Val) -> Iterator[Val]:
        """Runs the body, with the box's final score, if it is kept."""
        sigma, dtype, lanes = self.op.sigma, box.area.dtype, self.rivals.lanes
        own = self.rivals.spread(box)
        worst, least = register(0, dtype, lanes), register(int(sigma is None), dtype, lanes)
        with self.rivals.each_group(rank) as (others, theirs, are_there):
            iou = _overlap(own, others, self.op.offset)
            # Of a Gaussian decay, only the exponent: the least exponent gives the least decay.
            decay = (1 - iou) / (1 - theirs) if sigma is None else (theirs * theirs - iou * iou) * sigma
            worst.set(where(are_there & (iou > worst.get()), iou, worst.get()))
            least.set(where(are_there & (decay < least.get()), decay, least.get()))
        self.rivals.put(rank, *box, lang.reduce(worst.get(), lang.maximum))
        decay = lang.reduce(least.get(), lang.minimum)
        if sigma is not None:
            decay = lang.cast(FUNCTIONS["exp"](lang.cast(decay, F64)), dtype)
        with lang.when(score * decay > self.op.decayed_threshold):
            yield score * decay


def rule_of(op: ops.Suppression, rivals: Rivals, kept: Val, threshold: Val | None) -> Greedy | Matrix:
    """How `op` goes on judging a class of which it has `kept` some boxes. `threshold` is its operand."""
    if isinstance(op, ops.GreedySuppression):
        return Greedy(op, rivals, kept, threshold)
    assert isinstance(op, ops.MatrixSuppression)
    return Matrix(op, rivals)
