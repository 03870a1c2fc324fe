"""Gives scores best first, without sorting those that nobody asks for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from oarlock import lang
from oarlock.ir import Size, sizes
from oarlock.lang import Ptr, Val, loop, register

_GROUP = 16
_MOST_LEVELS = 16


@dataclass(frozen=True)
class Tournament:
    """A tree whose `count` leaves are the first of `scores`. Of equal scores, the first wins.

    Each level is followed by the best score of each of its groups, and the last level is the root alone.
    `winners` says which leaf a node's score comes from; at the leaves themselves it is the caller's to use.
    No score is NaN, and -inf stands for none.
    """

    scores: Ptr
    winners: Ptr
    count: Val

    @staticmethod
    def room(count: Size) -> Size:
        """The elements that each array needs."""
        return count + count // (_GROUP - 1) + _GROUP * (3 + sizes.minimum(count // _GROUP, _MOST_LEVELS))

    def build(self) -> None:
        with self._levels() as (level, length, above):
            self.scores.store(level + length, lang.const(-math.inf, self.scores.dtype, _GROUP))
            with loop(0, length, _GROUP) as first:
                parent = above + first // _GROUP
                self.scores[parent], self.winners[parent] = self._play(
                    level, first, self.scores.load(level + first, _GROUP)
                )

    def root(self) -> Val:
        top = register(0)
        with self._levels() as (_, _, above):
            top.set(above)
        return top.get()

    def pop(self, root: Val) -> tuple[Val, Val]:
        """The best score that is left, and its leaf, which then holds -inf."""
        best, leaf = self.scores[root], self.winners[root]
        node, score = register(leaf), register(-math.inf, self.scores.dtype)
        with self._levels() as (level, _, above):
            first, lane = node.get() & -_GROUP, lang.cast(node.get() % _GROUP, lang.i32)
            # The group is changed in a register: a load would stall on a store of just one of its lanes.
            group = self.scores.load(level + first, _GROUP)
            group = lang.where(lang.iota(_GROUP, lang.i32) == lane, score.get(), group)
            self.scores.store(level + first, group)
            new_score, new_winner = self._play(level, first, group)
            node.set(first // _GROUP)
            score.set(new_score)
            self.winners[above + node.get()] = new_winner
        self.scores[root] = score.get()
        return best, leaf

    def _play(self, level: Val, first: lang.Index, group: Val) -> tuple[Val, Val]:
        best = lang.reduce(group, lambda a, b: lang.where(a > b, a, b))
        node = first + lang.lowest_bit(lang.lane_bits(group == best))
        return best, lang.where(level == 0, node, self.winners[level + node])

    @contextmanager
    def _levels(self) -> Iterator[tuple[Val, Val, Val]]:
        """A loop from the leaves up, as (where a level starts, its length, where the next one starts)."""
        level, length = register(0), register(self.count)
        with lang.forever():
            groups = (length.get() + _GROUP - 1) // _GROUP
            above = level.get() + groups * _GROUP
            yield level.get(), length.get(), above
            level.set(above)
            length.set(groups)
            lang.break_if(groups <= 1)
