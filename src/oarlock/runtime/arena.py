"""Where temporaries lie in one block of memory: a row of slots, each holding one buffer at a time.

Which buffers share a slot is decided once, for a typical shape. A slot is as large as its largest buffer, so
every offset is a formula that is right for all shapes and takes no search.

A buffer lies in the middle of its slot. Two threads, which take half of each step, then always write to the
same side of a slot, and seldom to a line in the other's cache: that saves 3% on a small classifier.
"""

from __future__ import annotations

from collections.abc import Mapping

from oarlock.machine.costs import guess
from oarlock.program import ALIGNMENT_BYTES, Buffer
from oarlock.runtime.size_code import SizeCode


def lay_out(lives: Mapping[Buffer, tuple[int, int]], code: SizeCode) -> tuple[dict[Buffer, str], str]:
    """Each buffer's offset and the arena's size, given the first and the last step that use each."""
    offsets: dict[Buffer, str] = {}
    end = "0"
    for slot in _slots(lives):
        halves = {buffer: _half(buffer, code) for buffer in slot}
        reach = code.let(f"max(0, {', '.join(dict.fromkeys(halves.values()))})")
        middle = code.let(f"{end} + {reach}")
        offsets |= {buffer: code.let(f"{middle} - {half}") for buffer, half in halves.items()}
        end = code.let(f"{middle} + {reach}")
    return offsets, end


def _half(buffer: Buffer, code: SizeCode) -> str:
    """Half of the buffer's size, rounded up to the alignment."""
    return code.let(f"-(-max({code[buffer.size_bytes]}, 0) // {2 * ALIGNMENT_BYTES}) * {ALIGNMENT_BYTES}")


def _slots(lives: Mapping[Buffer, tuple[int, int]]) -> list[list[Buffer]]:
    """The largest buffer first, each goes into the first slot that is free throughout its life."""
    sizes = {buffer: buffer.size_bytes for buffer in lives}
    typical = {size: guess(size) for size in set(sizes.values())}
    slots: list[list[Buffer]] = []
    taken: list[int] = []  # of each slot, with a bit for each step
    for buffer in sorted(lives, key=lambda buffer: -typical[sizes[buffer]]):
        first, last = lives[buffer]
        life = (2 << last) - (1 << first)
        index = next((i for i, steps in enumerate(taken) if not steps & life), len(slots))
        if index == len(slots):
            slots.append([])
            taken.append(0)
        slots[index].append(buffer)
        taken[index] |= life
    return slots
