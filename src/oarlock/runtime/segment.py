"""Launches that run in one native call, and the plan that each new shape gets for them."""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock.backends.loopnest.kernel import SYMBOL
from oarlock.errors import InputError
from oarlock.ir import Array, Shape
from oarlock.machine.costs import TASK_CYCLES
from oarlock.program import Buffer, Launch, aligned
from oarlock.program.records import Job, Row
from oarlock.runtime import arena
from oarlock.runtime.bounded import Bounded
from oarlock.runtime.executor import Sizes, Tensors
from oarlock.runtime.guards import Guards
from oarlock.runtime.memory import Shelf, address_of, require_room
from oarlock.runtime.size_code import SizeCode
from oarlock.runtime.stages import Stage
from oarlock.runtime.timing import Timing

if TYPE_CHECKING:
    from oarlock.runtime.cpu import Cpu

# A job's bases: the error word, zero (a constant's offset is its address), the arena, the shared buffers.
_ABSOLUTE, _ARENA, _SHARED = 1, 2, 3

_MOST_PLANS = 64


class Plan(NamedTuple):
    """What follows from the sizes. Runs share it, and none changes it."""

    table: array[int]  # a `Row` for each launch, then their arguments
    job: array[int]  # with the words that differ between runs left at 0
    helpers: int
    scratch_at: int  # in the arena, after the temporaries
    arena_bytes: int
    born: list[tuple[tuple[int, ...], int]]  # shapes, and sizes in bytes


class _Birth(NamedTuple):
    """A tensor that the segment makes and that outlives it."""

    buffer: Buffer
    word: int  # of the job, for its address
    shelf: Shelf


class Segment:
    """Writes one function from symbols to a whole table, so that planning a new shape is one call of it."""

    def __init__(self, stage: Stage, shapes: Mapping[Buffer, Shape], cpu: Cpu) -> None:
        self._cpu = cpu
        self._launches = stage.launches
        self._guards = Guards(stage.guards)
        bases = {buffer: _SHARED + index for index, buffer in enumerate(stage.shared)}
        born = set(stage.born)
        self._given = [(b, Job.BASES + base) for b, base in bases.items() if b not in born]
        self._born = [_Birth(b, Job.BASES + bases[b], cpu.shelf()) for b in stage.born]

        code = SizeCode()
        offsets, temporary_bytes = arena.lay_out(stage.lives, code)

        def place(buffer: Buffer) -> tuple[int, Any]:
            if buffer in bases:
                return bases[buffer], 0
            if buffer in offsets:
                return _ARENA, offsets[buffer]
            return _ABSOLUTE, cpu.address_of_constant(buffer)

        rows: list[Any] = []
        arguments: list[Any] = []
        for launch in self._launches:
            kernel = cpu.kernels[launch.code][SYMBOL]
            arguments_at = Row.WORDS * len(self._launches) + len(arguments)
            rows += kernel, arguments_at, code.let(f"max({code[launch.tasks]}, 0)"), _grain(launch, code)
            for argument in launch.arguments:
                arguments += place(argument) if isinstance(argument, Buffer) else [code[argument]]
        scratches = ["0", *dict.fromkeys(code[launch.scratch_bytes] for launch in self._launches)]
        born_shapes = [[code[size] for size in shapes.get(b, [b.count])] for b in stage.born]
        self._evaluate = code.function([rows + arguments, [temporary_bytes], scratches, *born_shapes])
        self._symbols = tuple(code.parameters)
        symbols = {*self._symbols, *self._guards.symbols}
        self._key = itemgetter(*symbols) if symbols else lambda sizes: ()
        self._plans: Bounded[Any, Plan] = Bounded(_MOST_PLANS)

    def _plan(self, sizes: Sizes) -> Plan:
        self._guards.check(sizes)
        words, (temporary_bytes,), scratches, *shapes = self._evaluate(*[sizes[s] for s in self._symbols])
        if any(length < 0 for shape in shapes for length in shape):
            raise InputError(f"these inputs make a tensor's size negative: {shapes}")
        steps, alignment = len(self._launches), self._cpu.scratch_alignment
        tasks, grains = (words[field : Row.WORDS * steps : Row.WORDS] for field in (Row.TASKS, Row.GRAIN))
        most_grains = max([-(-count // grain) for count, grain in zip(tasks, grains)], default=0)
        seats = min(self._cpu.threads, most_grains) or 1
        scratch_at, scratch_bytes = aligned(temporary_bytes, alignment), aligned(max(scratches), alignment)
        arena_bytes = scratch_at + seats * scratch_bytes
        born_bytes = [math.prod(shape) * b.buffer.dtype.itemsize for shape, b in zip(shapes, self._born)]
        require_room(arena_bytes + sum(born_bytes))
        try:
            table = array("q", words)
        except OverflowError:
            raise InputError("these inputs make a size that does not fit in 64 bits") from None
        job = array("q", [self._cpu.pool.address, table.buffer_info()[0], steps, seats, scratch_bytes])
        job.extend([0] * (Job.BASES + _SHARED + len(self._given) + len(self._born) - len(job)))
        return Plan(table, job, seats - 1, scratch_at, arena_bytes, list(zip(shapes, born_bytes)))

    def _begin(self, sizes: Sizes) -> tuple[Plan, array[int], Array | None]:
        """The plan, a job that lacks only the shared buffers, and the reference that reserves its arena."""
        key = self._key(sizes)
        plan = self._plans.get(key) or self._plans.remember(key, self._plan(sizes))
        _, job, helpers, scratch_at, arena_bytes, _ = plan
        cpu, job, reservation = self._cpu, job[:], None
        if arena_bytes:
            block, reservation = cpu.arenas.take(arena_bytes)
            job[Job.BASES + _ARENA], job[Job.SCRATCH] = block.address, block.address + scratch_at
        if helpers and (wanted := helpers * (len(cpu.arenas.blocks) or 1)) > cpu.pool.demand:
            cpu.pool.hire(wanted)
        return plan, job, reservation

    def run(self, tensors: Tensors, sizes: Sizes, timings: list[Timing] | None) -> None:
        cpu, (plan, job, _reservation) = self._cpu, self._begin(sizes)
        for buffer, word in self._given:
            job[word] = address_of(tensors[buffer])
        for (buffer, word, shelf), (shape, size_bytes) in zip(self._born, plan.born):
            block, memory = shelf.take(size_bytes)
            tensors[buffer] = np.ndarray(shape, buffer.dtype, memory, block.start)
            job[word] = block.address
        if timings is not None:
            stamps = np.zeros(len(self._launches) + 1, np.int64)
            job[Job.STAMPS] = address_of(stamps)
        if cpu.pool.run(job.buffer_info()[0]):
            raise self._failure(job)
        if timings is not None:
            seconds = (np.diff(stamps) * cpu.pool.seconds_per_tick()).tolist()
            for launch, tasks, taken in zip(self._launches, plan.table[Row.TASKS :: Row.WORDS], seconds):
                timings.append(Timing.of(launch.work, sizes, tasks, taken))

    def repeat(self, times: int, addresses: Mapping[Buffer, int | Array], sizes: Sizes) -> None:
        """Runs `times` over on the caller's memory. A shared buffer has one address, or one for each time."""
        _plan, job, _reservation = self._begin(sizes)
        jobs, run = np.tile(job, (times, 1)), self._cpu.pool.run
        for buffer, word in [*self._given, *(birth[:2] for birth in self._born)]:
            jobs[:, word] = addresses[buffer]
        for time, address in enumerate(
            range(address_of(jobs), address_of(jobs) + jobs.nbytes, jobs.strides[0])
        ):
            if run(address):
                raise self._failure(array("q", jobs[time]))

    def _failure(self, job: array[int]) -> InputError:
        """Runs the job again on one thread, which stops at the step to blame."""
        job[Job.SEATS], job[Job.BASES] = 1, 0
        work = self._launches[self._cpu.pool.run(job.buffer_info()[0]) - 1].work
        return InputError(f"an index is out of range in {work.name}", where=work.where)


def _grain(launch: Launch, code: SizeCode) -> str:
    """How many tasks make a grain. Those of a launch that does not say what it costs count as one each."""
    cycles = code[launch.work.cycles]
    return code.let(f"max({TASK_CYCLES} * {code[launch.tasks]} // {cycles}, 1) if {cycles} else 1")
