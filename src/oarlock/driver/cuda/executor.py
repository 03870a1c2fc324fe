"""Runs a program stretch by stretch. Python drives the branches and loops."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from oarlock.driver.cuda.device import Cuda
from oarlock.driver.cuda.segment import Segment, Sizes, Tensors
from oarlock.driver.cuda.stretches import split
from oarlock.errors import InputError
from oarlock.ir import Array, Size, Symbol, run_node
from oarlock.ir.sizes import value_at
from oarlock.program import Buffer, Compiled, HostCall, Launch, Program, View, Work
from oarlock.runtime.ports import bind_sizes
from oarlock.runtime.timing import Timing

StretchRunner: TypeAlias = Callable[[Tensors, Sizes, list[Timing] | None], None]


class GpuVariant:
    def __init__(self, compiled: Compiled, ordinal: int) -> None:
        self.compiled, self._device = compiled, Cuda(ordinal)
        self._executor = Executor(compiled.program, self._device)

    def run(self, arrays: list[Array], timings: list[Timing] | None) -> list[Array]:
        declared, device = [view.shape for view in self.compiled.program.inputs], self._device
        sizes = bind_sizes(self.compiled.input_names, declared, [x.shape for x in arrays])
        return device.deliver(self._executor.run([*map(device.borrow, arrays)], sizes, timings), arrays)


class Executor:
    """A program, ready to run from any number of threads at once."""

    def __init__(self, program: Program, device: Cuda) -> None:
        self._inputs = [view.buffer for view in program.inputs]
        self._outputs = program.outputs
        self._input_shapes = [view.shape for view in program.inputs]
        self._device = device
        shapes = {view.buffer: view.shape for view in program.outputs}
        self._stretches: list[tuple[StretchRunner, list[Buffer]]] = []
        # A checker of memory accesses sees more when every buffer is an allocation of its own.
        for stretch in split(program, use_arena=not os.environ.get("OARLOCK_GUARD_PAGES")):
            match stretch.steps:
                case [HostCall() as call]:
                    self._stretches.append((HostStretch(call, device), stretch.dying))
                case _ if stretch.steps or stretch.guards or stretch.born:
                    self._stretches.append((Segment(stretch, shapes, device).run, stretch.dying))
        self._has_host_calls = not all(isinstance(step, Launch) for step in program.steps)

    def run(self, inputs: Sequence[Any], sizes: Sizes, timings: list[Timing] | None = None) -> list[Any]:
        """The output tensors, which are the caller's to keep. `sizes` holds the inputs' symbols."""
        tensors = dict(zip(self._inputs, inputs))
        if self._has_host_calls:
            sizes = dict(sizes)  # they bind symbols
        for run_stretch, dying in self._stretches:
            run_stretch(tensors, sizes, timings)
            for buffer in dying:
                del tensors[buffer]
        if not self._has_host_calls:
            return [tensors[y.buffer] for y in self._outputs]
        # An output may be a reshape of what a host call has returned.
        return [tensors[y.buffer].reshaped(tuple(value_at(n, sizes) for n in y.shape)) for y in self._outputs]

    def run_region(self, outer: Sizes, arrays: Sequence[Array]) -> list[Array]:
        """A branch or a loop's body sees the sizes around it, and binds those of its inputs anew."""
        sizes = dict(outer)
        for shape, array in zip(self._input_shapes, arrays, strict=True):
            sizes.update({size: n for size, n in zip(shape, array.shape) if isinstance(size, Symbol)})
        inputs = [self._device.borrow(array) for array in arrays]
        return [self._device.download(tensor) for tensor in self.run(inputs, sizes)]


class HostStretch:
    """An op that runs in Python, with its regions compiled."""

    def __init__(self, call: HostCall, device: Cuda) -> None:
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
