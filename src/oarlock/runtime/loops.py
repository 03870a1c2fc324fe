"""Loops whose trips are counted beforehand, such as those of recurrent layers, run as a list of jobs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock import ops
from oarlock.ir import Array, Shape
from oarlock.ir.sizes import value_at
from oarlock.program import ALIGNMENT_BYTES, Buffer, HostCall, View, aligned
from oarlock.runtime.executor import HostStage, Sizes
from oarlock.runtime.memory import address_of
from oarlock.runtime.segment import Segment

if TYPE_CHECKING:
    from oarlock.runtime.cpu import Cpu


class CountedLoop(HostStage):
    """Every trip has the same plan and differs only in addresses, so it costs Python one native call.

    The state takes turns in two slots, and what a trip emits goes into a slot of its own.
    """

    def __init__(self, call: HostCall, cpu: Cpu) -> None:
        super().__init__(call, cpu)
        assert isinstance(call.node.op, ops.While)
        self._op, self._cpu, (self._body,) = call.node.op, cpu, call.regions
        self._segment = Segment(cpu.stages(self._body)[0], {}, cpu)

    @staticmethod
    def suits(call: HostCall, cpu: Cpu) -> bool:
        """Whether the results' shapes tell the number of trips, and the body is a single segment."""
        op = call.node.op
        if not isinstance(op, ops.While) or op.fresh or op.varying or not op.types[op.carried :]:
            return False
        return len(cpu.stages(call.regions[0])) == 1

    def compute(self, operands: Sequence[Array], sizes: Sizes) -> list[Array]:
        body, carried = self._body, self._op.carried
        (trips,) = _numbers(self._op.types[carried].shape[:1], sizes)
        if trips <= 0:
            return super().compute(operands, sizes)
        given = [self._cpu.borrow(array) for array in operands[1:]]
        addresses: dict[Buffer, Any] = {x.buffer: address_of(array) for x, array in zip(body.inputs, given)}
        stores = []
        for position, y in enumerate(body.outputs):  # the condition, the state, and what is emitted
            slots = self._slots(y, 2 if position <= carried else trips, sizes)
            addresses[y.buffer] = address_of(slots) + np.arange(trips) % len(slots) * slots.strides[0]
            stores.append(slots)
        for before, after in zip(body.inputs[:carried], body.outputs[1:]):
            addresses[before.buffer] = np.append(addresses[before.buffer], addresses[after.buffer][:-1])
        self._segment.repeat(trips, addresses, sizes)
        return [slots[(trips - 1) % 2, ...] for slots in stores[1 : 1 + carried]] + stores[1 + carried :]

    def _slots(self, y: View, count: int, sizes: Sizes) -> Array:
        """Room for `count` tensors like `y`, each aligned as a buffer of its own would be."""
        shape = _numbers(y.shape, sizes)
        length = math.prod(shape)
        room = aligned(length, ALIGNMENT_BYTES // y.dtype.itemsize)
        return self._cpu.empty((count, room), y.dtype)[:, :length].reshape(count, *shape)


def _numbers(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    return tuple(value_at(size, sizes) for size in shape)
