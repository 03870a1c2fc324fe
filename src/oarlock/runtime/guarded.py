"""A CPU on which a kernel that strays outside its buffers crashes, or is caught. It is for tests.

Every buffer, constants and scratch included, has pages of its own and lies against one that cannot be
touched. Fresh memory is poisoned, so that whatever is read before it is written shows in the result.
"""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock.errors import OarlockError
from oarlock.ir import Array, DType, Shape
from oarlock.program import ALIGNMENT_BYTES, Buffer, Program, aligned
from oarlock.runtime.cpu import Cpu
from oarlock.runtime.executor import Sizes, StageRunner, Tensors
from oarlock.runtime.memory import Block, Shelf, address_of, require_room
from oarlock.runtime.stages import Stage, split
from oarlock.runtime.timing import Timing

POISON = 0xFF  # a NaN in every float type, and -1 as an index
SIDES = ("before", "after")

_PAGE_BYTES = mmap.PAGESIZE
_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Fenced(Block):
    """Poisoned memory between two guard pages, as near to the one on `side` as its alignment allows."""

    def __init__(self, size_bytes: int, side: str, alignment: int = ALIGNMENT_BYTES) -> None:
        require_room(size_bytes)
        room = aligned(size_bytes, _PAGE_BYTES)
        pages = mmap.mmap(-1, room + 2 * _PAGE_BYTES, access=mmap.ACCESS_COPY)
        self.memory = np.ndarray(len(pages), np.uint8, pages)
        self.memory[_PAGE_BYTES:-_PAGE_BYTES] = POISON
        self.size_bytes = size_bytes
        self.start = _PAGE_BYTES + (room - aligned(size_bytes, alignment) if side == "after" else 0)
        self.address = address_of(self.memory) + self.start
        for guard in (0, _PAGE_BYTES + room):
            if _mprotect(address_of(self.memory) + guard, _PAGE_BYTES, 0):
                raise OSError(ctypes.get_errno(), "a guard page cannot be made")

    def is_intact(self) -> bool:
        """Whether all between the guard pages and the buffer is still poison."""
        margins = (
            self.memory[_PAGE_BYTES : self.start],
            self.memory[self.start + self.size_bytes : -_PAGE_BYTES],
        )
        return all((margin == POISON).all() for margin in margins)


class _FreshShelf(Shelf):
    def __init__(self, side: str) -> None:
        self.blocks = []
        self.latest: Fenced | None = None
        self._side = side

    def take(self, size_bytes: int) -> tuple[Block, Array]:
        self.latest = block = Fenced(size_bytes, self._side)
        return block, block.memory


class GuardedCpu(Cpu):
    """Runs on one thread, a launch at a time, so that each gets fresh scratch and is checked by itself."""

    scratch_alignment = ALIGNMENT_BYTES

    def __init__(self, objects: Mapping[str, Array], side: str) -> None:
        if side not in SIDES:
            raise OarlockError(f"OARLOCK_GUARD_PAGES must be one of {', '.join(SIDES)}, not {side!r}")
        super().__init__(objects, threads=1)
        self._side = side
        self._shelves: list[_FreshShelf] = []
        self.arenas = self.shelf()

    def stages(self, program: Program) -> list[Stage]:
        return split(program, most_launches=1, use_arena=False)

    def segment(self, stage: Stage, shapes: Mapping[Buffer, Shape]) -> StageRunner:
        known = len(self._shelves)
        run = super().segment(stage, shapes)
        shelves = [self._shelves[0], *self._shelves[known:]]

        def run_and_check(tensors: Tensors, sizes: Sizes, timings: list[Timing] | None) -> None:
            run(tensors, sizes, timings)
            for shelf in shelves:
                block, shelf.latest = shelf.latest, None
                assert not block or block.is_intact(), f"{stage.launches[0].work} wrote outside a buffer"

        return run_and_check

    def shelf(self) -> Shelf:
        self._shelves.append(_FreshShelf(self._side))
        return self._shelves[-1]

    def empty(self, shape: tuple[int, ...], dtype: DType, alignment: int = ALIGNMENT_BYTES) -> Array:
        return Fenced(math.prod(shape) * dtype.itemsize, self._side, alignment).array(shape, dtype)

    def keep(self, constant: Array) -> Array:
        return self.upload(constant)

    def borrow(self, array: Array) -> Any:
        """An input is aligned only to its elements, so it touches the guard page."""
        copy = self.empty(array.shape, array.dtype, array.itemsize)
        copy[...] = array
        return copy
