"""Non-maximum suppression. Each class of each image has a list of candidates, and one of survivors."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np

from oarlock import lang, ops
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.kernel import Kernel
from oarlock.backends.cpu.selection import compaction
from oarlock.backends.cpu.selection.compaction import first_element, work_of
from oarlock.backends.cpu.selection.overlaps import Box, Rivals, rule_of
from oarlock.backends.cpu.selection.tournament import Tournament
from oarlock.backends.fusion.sites import Site
from oarlock.ir import I64, Size, compute_dtype, sizes
from oarlock.lang import Index, Ptr, Val, loop, register, when
from oarlock.program import Buffer, Launch, Step, View

_TURN_CYCLES = 1 << 24  # a few milliseconds
_GROUP_CYCLES = 12  # to compare a box with a vector of others
_POP_CYCLES = 100  # to find the next best candidate


class _Progress(IntEnum):
    """The words that say how far a class has got. They fill a cache line."""

    CANDIDATES = 0
    LEFT = 1  # the candidates that may yet be judged
    JUDGED = 2
    KEPT = 3
    TURNS_BEGUN = 4
    TURNS_ENDED = 5
    WORDS = 8


def suppression(site: Site, isa: Isa) -> Iterator[Step]:
    op, (_, scores, *_) = site.result.op, site.operands
    assert isinstance(op, ops.Suppression)
    lists = _Lists(site, op, isa)
    if 0 in (*scores.shape, lists.most_kept):
        yield compaction.nothing_found(op.count)
        return
    yield lists.find_candidates((yield from compaction.row_major(site, scores, isa)))
    yield lists.judge()
    starts = yield from compaction.add_up(site, isa, op.count, lists.images, lists.count_in_image)
    yield lists.write(starts)


def _limited(count: Size, *limits: Size) -> Size:
    """A negative number is no limit."""
    return functools.reduce(sizes.minimum, [n for n in limits if not isinstance(n, int) or n >= 0], count)


class _Lists:
    """The memory of all the lists, and the launches that work on it."""

    def __init__(self, site: Site, op: ops.Suppression, isa: Isa) -> None:
        self.site, self.op, self.isa = site, op, isa
        self.boxes, scores, *self.thresholds = site.operands
        self.images, self.classes, self.length = scores.shape
        self.count = self.images * self.classes
        self.most_judged = self.most_kept = _limited(self.length, op.candidates_per_class)
        box_dtype = compute_dtype(self.boxes.dtype)
        final_dtype = score_dtype = compute_dtype(scores.dtype)
        if isinstance(op, ops.GreedySuppression):
            self.most_kept = _limited(self.most_judged, op.kept_per_class, op.kept_per_image)
        else:
            final_dtype = np.promote_types(score_dtype, box_dtype)
        self.lanes = isa.lanes(box_dtype)

        self._rooms: dict[Buffer, Size] = {}
        self.progress = self._for_each_list(I64, int(_Progress.WORDS))
        self.candidate_scores = self._for_each_list(score_dtype, Tournament.room(self.length))
        self.candidate_boxes = self._for_each_list(I64, Tournament.room(self.length))
        self.rivals = self._for_each_list(box_dtype, Rivals.room(self.most_kept, self.lanes))
        self.kept_scores = self._for_each_list(final_dtype, self.most_kept)
        self.kept_boxes = self._for_each_list(I64, self.most_kept)

    def _for_each_list(self, dtype: np.dtype, room: Size) -> Buffer:
        buffer = Buffer(dtype, self.count * room)
        self._rooms[buffer] = room
        return buffer

    def _part(self, k: Kernel, buffer: Buffer, which: Index) -> Ptr:
        return k.pointer(buffer) + which * k.size(self._rooms[buffer])

    def _candidates(self, k: Kernel, which: Index, count: Val) -> Tournament:
        scores, boxes = (self._part(k, b, which) for b in (self.candidate_scores, self.candidate_boxes))
        return Tournament(scores, boxes, count)

    def find_candidates(self, scores: View) -> Launch:
        op = self.op
        with Kernel(self.isa) as k, loop(k.begin, k.end) as which:
            row, count = first_element(k, scores) + which * k.size(self.length), register(0)
            label = lang.divide_index(which, k.size(self.classes))[1]
            end = lang.where(label == op.background, 0, k.size(self.length))
            with compaction.each_match(row, 0, end, lambda score: score > op.score_threshold) as box:
                self._part(k, self.candidate_scores, which)[count.get()] = row[box]
                self._part(k, self.candidate_boxes, which)[count.get()] = box
                count.set(count.get() + 1)
            self._candidates(k, which, count.get()).build()
            progress = self._part(k, self.progress, which)
            progress.store(0, lang.const(0, I64, _Progress.WORDS))
            progress[_Progress.CANDIDATES] = count.get()
            progress[_Progress.LEFT] = lang.minimum(count.get(), k.size(self.most_judged))
        work = work_of(self.site, "candidates", self.count * self.length * scores.dtype.itemsize)
        return k.launch(self.count, work, self.count * _POP_CYCLES)

    def judge(self) -> Launch:
        """A long list takes several tasks, so that a run can stop between them. Each does the next turn."""
        each_cycles = _POP_CYCLES + sizes.ceil_div(self.most_kept, self.lanes) * _GROUP_CYCLES  # at worst
        per_turn = sizes.ceil_div(_TURN_CYCLES, each_cycles)
        turns = sizes.ceil_div(self.most_judged, per_turn)
        with Kernel(self.isa) as k, loop(k.begin, k.end) as task:
            which = lang.divide_index(task, k.size(turns))[0]
            progress = self._part(k, self.progress, which)
            with when((progress + _Progress.LEFT).atomic_load() > 0), _in_turn(progress):
                self._take_turn(k, which, progress, k.size(per_turn))
        work = work_of(self.site, "overlaps", self.progress.size_bytes)
        return k.launch(self.count * turns, work, self.count * self.most_judged * each_cycles)

    def _take_turn(self, k: Kernel, which: Index, progress: Ptr, most: Index) -> None:
        op, left, judged = self.op, progress[_Progress.LEFT], progress[_Progress.JUDGED]
        candidates = self._candidates(k, which, progress[_Progress.CANDIDATES])
        rank, kept = register(judged), register(progress[_Progress.KEPT])
        root, end = candidates.root(), judged + lang.minimum(left, most)
        rivals = Rivals(self._part(k, self.rivals, which), self.lanes)
        threshold = next((lang.widened(first_element(k, view)[0]) for view in self.thresholds), None)
        rule = rule_of(op, rivals, kept.get(), threshold)
        corners, strides = self._corners(k, which), [k.size(stride) for stride in self.boxes.strides[2:]]
        with lang.while_loop(lambda: (rank.get() < end) & (kept.get() < k.size(self.most_kept))):
            score, leaf = candidates.pop(root)
            index = candidates.winners[leaf]
            box = Box.of(
                [lang.widened(corners[index * strides[0] + i * strides[1]]) for i in range(4)], op.offset
            )
            with rule.survival(box, score, rank.get(), kept.get()) as final:
                self._part(k, self.kept_scores, which)[kept.get()] = final
                self._part(k, self.kept_boxes, which)[kept.get()] = index
                kept.set(kept.get() + 1)
            rank.set(rank.get() + 1)
        progress[_Progress.JUDGED], progress[_Progress.KEPT] = rank.get(), kept.get()
        (progress + _Progress.LEFT).atomic_store(lang.where(rank.get() < end, 0, left - (end - judged)))

    def _corners(self, k: Kernel, which: Index) -> Ptr:
        image, label = lang.divide_index(which, k.size(self.classes))
        per_class = 0 if self.boxes.shape[1] == 1 else self.boxes.strides[1]
        return (
            first_element(k, self.boxes) + image * k.size(self.boxes.strides[0]) + label * k.size(per_class)
        )

    def count_in_image(self, k: Kernel, image: Index) -> Index:
        total = register(0)
        with loop(k.size(self.classes)) as label:
            progress = self._part(k, self.progress, image * k.size(self.classes) + label)
            total.set(total.get() + progress[_Progress.KEPT])
        return (
            lang.minimum(total.get(), self.op.kept_per_image) if self.op.kept_per_image >= 0 else total.get()
        )

    @contextmanager
    def _each_survivor(self, k: Kernel, image: Index) -> Iterator[tuple[Val, Index, Val, Val]]:
        """A loop over an image's survivors, as (how many came before, class, box, score)."""
        seen = register(0)
        with loop(k.size(self.classes)) as label:
            which = image * k.size(self.classes) + label
            boxes, scores = (self._part(k, buffer, which) for buffer in (self.kept_boxes, self.kept_scores))
            with loop(self._part(k, self.progress, which)[_Progress.KEPT]) as i:
                yield seen.get(), label, boxes[i], scores[i]
                seen.set(seen.get() + 1)

    def write(self, starts: Buffer) -> Launch:
        rows, finals = (self.site.views[value] for value in self.site.result.node.outputs)
        with Kernel(self.isa) as k, loop(k.begin, k.end) as image:
            start, end = k.pointer(starts)[image], k.pointer(starts)[image + 1]
            left_out = self._leave_out(k, image, end - start) if self.op.kept_per_image >= 0 else None
            row = register(start)
            with self._each_survivor(k, image) as (seen, label, box, score):
                with when(left_out is None or left_out[seen] == -math.inf):
                    for column, value in enumerate([image, label, box]):
                        first_element(k, rows)[3 * row.get() + column] = value
                    first_element(k, finals)[row.get()] = score
                    row.set(row.get() + 1)
        traffic_bytes = self.progress.size_bytes + 2 * (rows.buffer.size_bytes + finals.buffer.size_bytes)
        work = work_of(self.site, "rows", traffic_bytes)
        return k.launch(self.images, work, self.op.count * _POP_CYCLES if self.op.kept_per_image >= 0 else 0)

    def _leave_out(self, k: Kernel, image: Index, wanted: Val) -> Ptr:
        """The scores of an image's survivors, with -inf in place of the `wanted` best."""
        room = Tournament.room(self.classes * self.most_kept)
        scores, winners = (k.pointer(Buffer(t, room, private=True)) for t in (self.kept_scores.dtype, I64))
        count = register(0)
        with self._each_survivor(k, image) as (seen, _, _, score):
            scores[seen] = score
            count.set(seen + 1)
        survivors = Tournament(scores, winners, count.get())
        survivors.build()
        root = survivors.root()
        with loop(wanted):
            survivors.pop(root)
        return scores


@contextmanager
def _in_turn(progress: Ptr) -> Iterator[None]:
    """Runs the body once every turn that began before it has ended."""
    turn = (progress + _Progress.TURNS_BEGUN).atomic_add(1)
    with lang.while_loop(lambda: (progress + _Progress.TURNS_ENDED).atomic_load() != turn):
        lang.spin_hint()
    yield
    (progress + _Progress.TURNS_ENDED).atomic_store(turn + 1)
