"""How a caller's array becomes the input of a run."""

from __future__ import annotations

from oarlock import lang
from oarlock.backends.cpu.evaluator.words import listed
from oarlock.lang import Index, Ptr, Val, i64, loop, when
from oarlock.program.records import Frame, Input, Status


def entry(frame: Ptr, index: Index) -> Ptr:
    """An `Input` of the table."""
    return listed(frame, Frame.INPUTS)[1] + index * Input.WORDS


def bind(frame: Ptr, entry: Ptr, address: Val, rank: Val, shape: Ptr) -> Val:
    """Puts a row-major array's address and lengths into their registers. Returns a `Status`."""
    registers, has_rank = frame + entry[Input.REGISTER], rank == entry[Input.RANK]
    registers[0] = address
    with when(has_rank), loop(rank) as axis:
        registers[1 + axis] = shape[axis]
    is_aligned = address & (entry[Input.ITEMSIZE] - 1) == 0
    status = lang.where(is_aligned, lang.const(Status.OK, i64), Status.NOT_IN_PLACE)
    return lang.where(has_rank, status, Status.WRONG_RANK)
