"""State that stays where it is from one run to the next, and grows there."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from oarlock.errors import InputError
from oarlock.ir import I64, Array, Shape, Size, TensorType, sizes
from oarlock.program import Compiled, Growth, View, aligned
from oarlock.runtime.guards import GuardFailed
from oarlock.runtime.memory import Block
from oarlock.runtime.ports import bind_sizes
from oarlock.runtime.timing import Timing
from oarlock.runtime.variant import Variant

#: Of each cache: the positions of its input and its output, and its axis.
_Members: TypeAlias = list[tuple[int, int, int]]

_LEAST_CAPACITY = 64


@dataclass(slots=True)
class _Extent:
    """What `count` caches have in common. One assignment to `length` advances them all."""

    length: int
    capacity: int
    count: int


@dataclass(frozen=True, slots=True, eq=False)
class Cache:
    """The first entries of `buffer` along `axis`."""

    buffer: Array
    axis: int
    extent: _Extent

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entries.shape

    @property
    def entries(self) -> Array:
        return self.buffer[(*[slice(None)] * self.axis, slice(self.extent.length))]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.entries, dtype, copy=copy)


class _Group(NamedTuple):
    """Caches of one length and capacity."""

    length: Size
    next_length: Size
    members: _Members


class InPlace:
    """Runs a stream's step. The outputs that stay in their inputs' memory are those inputs, or are `Cache`s.

    The program that it wraps is an ordinary one, which takes each cache's whole buffer. A group's length
    comes as the shape of one more input, which is empty. A run that fails or is timed advances no cache.
    """

    def __init__(self, compiled: Compiled, prepare: Callable[[Compiled], Variant]) -> None:
        self.compiled, program = compiled, compiled.program
        states = {x.buffer: i for i, x in enumerate(program.inputs)}
        results = {states[y.buffer]: i for i, y in enumerate(program.outputs) if y.buffer in states}
        self._returned = [i for i, y in enumerate(program.outputs) if y.buffer not in states]
        inputs, members = list(program.inputs), defaultdict(list)
        for growth in program.growths:
            x, axis, result = inputs[growth.state], growth.axis, results.pop(growth.state)
            members[x.shape[axis], program.outputs[result].shape[axis]].append((growth.state, result, axis))
            inputs[growth.state] = replace(x, shape=_with_capacity(x.shape, growth))
        self._unchanged = list(results.items())
        self._groups = [_Group(*lengths, group) for lengths, group in members.items()]
        self._others = sorted(set(states.values()).difference(growth.state for growth in program.growths))
        needed = sizes.symbols_of(n for lengths in members for n in lengths)
        self._sources = {  # an input and an axis for each size that a length follows from
            n: (i, axis)
            for i, x in enumerate(program.inputs)
            for axis, n in enumerate(x.shape)
            if n in needed
        }
        inputs += (View.allocate(TensorType(I64, (0, group.length))) for group in self._groups)
        outputs = tuple(program.outputs[i] for i in self._returned)
        names = (*compiled.input_names, *(str(group.length) for group in self._groups))
        inner = replace(program, inputs=tuple(inputs), outputs=outputs)
        self._variant = prepare(replace(compiled, program=inner, input_names=names))

    def run(self, arrays: list[Any], timings: list[Timing] | None) -> list[Any]:
        tensors, outputs = [*arrays], list[Any]([None]) * len(self.compiled.program.outputs)
        for i in self._others:
            if type(arrays[i]) is Cache:  # from another variant
                tensors[i] = np.array(arrays[i])
        for state, result in self._unchanged:
            outputs[result] = tensors[state]
        try:
            known: dict[Any, Size] = {n: arrays[i].shape[axis] for n, (i, axis) in self._sources.items()}
        except IndexError:
            self._check_shapes(arrays)
            raise
        advances = []
        for group in self._groups:
            needed = sizes.as_int(sizes.evaluate(group.next_length, known))
            caches = self._with_room(arrays, group.members, needed)
            for (state, result, _), cache in zip(group.members, caches):
                tensors[state], outputs[result] = cache.buffer, cache
            advances.append((caches[0].extent, needed))
            tensors.append(np.empty((0, caches[0].extent.length), I64))
        try:
            for i, y in zip(self._returned, self._variant.run(tensors, timings)):
                outputs[i] = y
        except InputError as error:
            if not isinstance(error, GuardFailed):
                self._check_shapes(arrays)
            raise
        if timings is None:
            for extent, length in advances:
                extent.length = length
        return outputs

    def _check_shapes(self, arrays: Sequence[Any]) -> None:
        """Says what is wrong in terms of the caches' lengths, which the wrapped program cannot."""
        declared = [x.shape for x in self.compiled.program.inputs]
        bind_sizes(self.compiled.input_names, declared, [x.shape for x in arrays])

    def _with_room(self, arrays: Sequence[Any], members: _Members, needed: int) -> list[Cache]:
        """A group's caches as they are, if they have room for `needed` entries, or else copies that have."""
        first = arrays[members[0][0]]
        if type(first) is Cache and (extent := first.extent).capacity >= needed:
            caches = [
                x
                for state, _, axis in members
                if type(x := arrays[state]) is Cache and x.extent is extent and x.axis == axis
            ]
            if len(caches) == len(members) == extent.count:
                return caches
        self._check_shapes(arrays)
        contents = [(np.asarray(arrays[state]), axis) for state, _, axis in members]
        return _moved(contents, aligned(max(needed + needed // 2, _LEAST_CAPACITY), 16))


def _with_capacity(shape: Shape, growth: Growth) -> Shape:
    return (*shape[: growth.axis], growth.capacity, *shape[growth.axis + 1 :])


def _moved(contents: Sequence[tuple[Array, int]], capacity: int) -> list[Cache]:
    """Caches of these arrays, along these axes. They share a block, to be large enough for huge pages."""
    shapes = [(*x.shape[:axis], capacity, *x.shape[axis + 1 :]) for x, axis in contents]
    sizes_bytes = [aligned(math.prod(shape) * x.itemsize) for shape, (x, _) in zip(shapes, contents)]
    (first, first_axis), block = contents[0], Block(sum(sizes_bytes))
    extent, caches = _Extent(first.shape[first_axis], capacity, len(contents)), []
    for (x, axis), shape, offset in zip(contents, shapes, itertools.accumulate([0, *sizes_bytes])):
        caches.append(Cache(block.array(shape, x.dtype, offset), axis, extent))
        caches[-1].entries[...] = x
    return caches
