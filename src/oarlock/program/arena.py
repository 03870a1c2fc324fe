"""Which temporaries share memory: an arena is a row of slots, each holding one buffer at a time.

That is decided once, for a typical shape. A slot is as large as its largest buffer, so the offsets for any
other shape take no search.
"""

from __future__ import annotations

from collections.abc import Mapping

from oarlock.machine.costs import guess
from oarlock.program import Buffer


def slots(lives: Mapping[Buffer, tuple[int, int]]) -> list[list[Buffer]]:
    """`lives` are each buffer's first and last step. The largest goes first, into the first free slot."""
    sizes = {buffer: buffer.size_bytes for buffer in lives}
    typical = {size: guess(size) for size in set(sizes.values())}
    found: list[list[Buffer]] = []
    taken: list[int] = []  # of each slot, with a bit for each step
    for buffer in sorted(lives, key=lambda buffer: -typical[sizes[buffer]]):
        first, last = lives[buffer]
        life = (2 << last) - (1 << first)
        index = next((i for i, steps in enumerate(taken) if not steps & life), len(found))
        if index == len(found):
            found.append([])
            taken.append(0)
        found[index].append(buffer)
        taken[index] |= life
    return found
