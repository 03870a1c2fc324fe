"""The CPU as a device: a model's kernels, its constants and the memory that its runs reuse."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from oarlock.importing import importing
from oarlock.ir import Array, DType, Shape
from oarlock.machine import limits
from oarlock.program import ALIGNMENT_BYTES, Buffer, HostCall, Program
from oarlock.program.records import MOST_STEPS, MOST_THREADS
from oarlock.runtime import linking
from oarlock.runtime.executor import HostStage, StageRunner
from oarlock.runtime.memory import Block, Shelf, address_of
from oarlock.runtime.pool import worker_pool
from oarlock.runtime.segment import Segment
from oarlock.runtime.stages import Stage, split


class Cpu:
    """Tensors are row-major arrays. More threads than usable cores would only take turns, so get none."""

    scratch_alignment = 4096  # prefetchers stop at a page's end, so one thread's scratch disturbs no other's

    def __init__(self, objects: Mapping[str, Array], threads: int | None) -> None:
        self.kernels = linking.link(objects)
        self.threads = min(threads or MOST_THREADS, limits.usable_cores(), MOST_THREADS)
        self.pool = worker_pool()
        self.arenas = Shelf(capacity=MOST_THREADS, is_for_keeps=False)  # one for each run in progress
        self._constants: dict[Buffer, Array] = {}

    def stages(self, program: Program) -> list[Stage]:
        return split(program, MOST_STEPS)

    def segment(self, stage: Stage, shapes: Mapping[Buffer, Shape]) -> StageRunner:
        return Segment(stage, shapes, self).run

    def host_call(self, call: HostCall) -> StageRunner:
        # Imported late, since it brings in the ops, which most cached models never need.
        with importing:
            from oarlock.runtime.loops import CountedLoop

        return CountedLoop(call, self) if CountedLoop.suits(call, self) else HostStage(call, self)

    def shelf(self) -> Shelf:
        """Where one tensor's memory comes from, run after run."""
        return Shelf(capacity=4, is_for_keeps=True)

    def address_of_constant(self, buffer: Buffer) -> int:
        """Where the data is, for as long as this device lives."""
        if buffer not in self._constants:
            assert buffer.data is not None
            self._constants[buffer] = self.keep(buffer.data)
        return address_of(self._constants[buffer])

    def keep(self, constant: Array) -> Array:
        is_in_place = constant.flags.c_contiguous and address_of(constant) % ALIGNMENT_BYTES == 0
        return constant if is_in_place else self.upload(constant)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return Block(math.prod(shape) * dtype.itemsize).array(shape, dtype)

    def upload(self, array: Array) -> Array:
        copy = self.empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    def borrow(self, array: Array) -> Array:
        flags = array.flags
        return array if flags.c_contiguous and flags.aligned else self.upload(array)

    def download(self, tensor: Array) -> Array:
        return tensor

    def deliver(self, outputs: list[Array], inputs: Sequence[Array]) -> list[Array]:
        return outputs
