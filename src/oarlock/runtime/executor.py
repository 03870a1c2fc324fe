"""Runs a program stage by stage. Segments are the target's business; host calls are run here."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np

from oarlock.errors import InputError
from oarlock.ir import Array, Shape, Size, Symbol, run_node
from oarlock.ir.sizes import value_at
from oarlock.program import Buffer, HostCall, Launch, Program, View, Work
from oarlock.runtime.stages import Stage
from oarlock.runtime.timing import Timing

Sizes: TypeAlias = dict[Symbol, int]
#: What each buffer that outlives a stage holds at present: on a CPU, a row-major array.
Tensors: TypeAlias = dict[Buffer, Any]
StageRunner: TypeAlias = Callable[[Tensors, Sizes, list[Timing] | None], None]


class Device(Protocol):
    """What an executor needs of a target."""

    def stages(self, program: Program) -> list[Stage]: ...
    def segment(self, stage: Stage, shapes: Mapping[Buffer, Shape]) -> StageRunner:
        """Checks the stage's guards, makes the tensors that are born in it with `shapes`, and runs it."""

    def host_call(self, call: HostCall) -> StageRunner: ...
    def upload(self, array: Array) -> Any:
        """A tensor that holds a copy of an array."""

    def borrow(self, array: Array) -> Any:
        """A tensor to be read only, which may share the array's memory."""

    def download(self, tensor: Any) -> Array: ...
    def deliver(self, outputs: list[Any], inputs: Sequence[Any]) -> list[Any]:
        """The output tensors in the form that suits a caller who gave these inputs."""


class Executor:
    """A program, ready to run from any number of threads at once."""

    def __init__(self, program: Program, device: Device) -> None:
        self._inputs = [view.buffer for view in program.inputs]
        self._outputs = [view.buffer for view in program.outputs]
        self._input_shapes = [view.shape for view in program.inputs]
        self._device = device
        shapes = {view.buffer: view.shape for view in program.outputs}
        self._stages: list[tuple[StageRunner, list[Buffer]]] = []
        for stage in device.stages(program):
            match stage.steps:
                case [HostCall() as call]:
                    self._stages.append((device.host_call(call), stage.dying))
                case _ if stage.steps or stage.guards or stage.born:
                    self._stages.append((device.segment(stage, shapes), stage.dying))
        self._binds = not all(isinstance(step, Launch) for step in program.steps)

    def run(self, inputs: Sequence[Any], sizes: Sizes, timings: list[Timing] | None = None) -> list[Any]:
        """The output tensors, which are the caller's to keep. `sizes` holds the inputs' symbols."""
        tensors = dict(zip(self._inputs, inputs))
        if self._binds:
            sizes = dict(sizes)
        for run_stage, dying in self._stages:
            run_stage(tensors, sizes, timings)
            for buffer in dying:
                del tensors[buffer]
        return [*map(tensors.__getitem__, self._outputs)]

    def run_region(self, outer: Sizes, arrays: Sequence[Array]) -> list[Array]:
        """A branch or a loop's body sees the sizes around it, and binds those of its inputs anew."""
        sizes = dict(outer)
        for shape, array in zip(self._input_shapes, arrays, strict=True):
            sizes.update({size: n for size, n in zip(shape, array.shape) if isinstance(size, Symbol)})
        inputs = [self._device.borrow(array) for array in arrays]
        return [self._device.download(tensor) for tensor in self.run(inputs, sizes)]


class HostStage:
    """An op that runs in Python, with its regions compiled."""

    def __init__(self, call: HostCall, device: Device) -> None:
        self._call = call
        self._device = device
        self._regions = [Executor(region, device) for region in call.regions]

    def __call__(self, tensors: Tensors, sizes: Sizes, timings: list[Timing] | None) -> None:
        node, start = self._call.node, time.perf_counter()
        operands = [self._read(view, tensors, sizes) for view in self._call.inputs]
        try:
            results = self.compute(operands, sizes)
        except MemoryError:
            raise InputError(f"{node.op.name} needs more memory than there is", where=node.where) from None
        tensors.update(zip(self._call.outputs, map(self._device.upload, results), strict=True))
        if timings is not None:
            work = Work(node.op.name, "host", tuple(x.type for x in node.inputs), where=node.where)
            timings.append(Timing.of(work, sizes, 1, time.perf_counter() - start))

    def compute(self, operands: Sequence[Array], sizes: Sizes) -> list[Array]:
        return run_node(
            self._call.node, operands, sizes, [partial(r.run_region, sizes) for r in self._regions]
        )

    def _read(self, view: View, tensors: Tensors, sizes: Sizes) -> Array:
        def numbers(*group: Size) -> list[int]:
            return [value_at(size, sizes) for size in group]

        shape, (offset, *strides) = numbers(*view.shape), numbers(view.offset, *view.strides)
        if 0 in shape:
            return np.empty(shape, view.dtype)
        data = view.buffer.data
        memory = self._device.download(tensors[view.buffer]) if data is None else np.ascontiguousarray(data)
        itemsize = view.dtype.itemsize
        return np.ndarray(shape, view.dtype, memory, offset * itemsize, [s * itemsize for s in strides])
