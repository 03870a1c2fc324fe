"""Sequences of tensors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from oarlock import ops
from oarlock.frontends import lists, ranks
from oarlock.frontends.lists import Packed, TensorList
from oarlock.frontends.onnx import draws
from oarlock.frontends.onnx.mappers.movement import chunks
from oarlock.frontends.onnx.registry import Subgraph, maps, shape, size
from oarlock.ir import I64, Size, Value, sizes

_MUST_ADD_UP = "the parts must add up to the whole"


@maps("SequenceConstruct")
def sequence_construct(*inputs: Value) -> TensorList:
    return TensorList(inputs)


@maps("SequenceEmpty", ignores={"dtype"})
def sequence_empty() -> TensorList:
    return TensorList()


@maps("SequenceInsert")
def sequence_insert(sequence: TensorList, tensor: Value, position: Size | None = None) -> TensorList:
    return sequence.inserted(sequence.length if position is None else position, tensor)


@maps("SequenceErase")
def sequence_erase(sequence: TensorList, position: Size = -1) -> TensorList:
    return sequence.erased(position)


@maps("SequenceAt")
def sequence_at(sequence: TensorList, position: Size) -> Value | ranks.Cases:
    return sequence.read(position)


@maps("SequenceLength")
def sequence_length(sequence: TensorList) -> Value:
    return ops.size_tensor(sequence.length)


@maps("SequenceMap")
def sequence_map(first: TensorList, *others: Any, body: Subgraph, outputs: int) -> tuple[TensorList, ...]:
    def appended(results: Sequence[TensorList], index: Size) -> list[TensorList]:
        with draws.in_trip(ops.size_tensor(index)):
            items = body(*(x.read(index) if isinstance(x, TensorList) else x for x in (first, *others)))
        return [y.inserted(y.length, ranks.settled(item)) for y, item in zip(results, items, strict=True)]

    def step(i: Value, *results: TensorList) -> list[Any]:
        return [i + 1 < first.length, i + 1, *appended(results, size(i))]

    empty, start = [TensorList()] * outputs, ops.constant(0, I64)
    if isinstance(first.length, int):
        return tuple(reduce(appended, range(first.length), empty))
    return tuple(lists.loop(start < first.length, step, [start, *empty])[1:])


@maps("ConcatFromSequence")
def concat_from_sequence(sequence: TensorList, *, axis: int, new_axis: bool = False) -> Value:
    return sequence.joined(axis, new_axis)


@maps("SplitToSequence")
def split_to_sequence(
    input: Value, split: Value | None = None, *, axis: int = 0, keepdims: bool = True
) -> TensorList:
    n = input.shape[axis := ops.normalize_axis(axis, input.rank)]
    if split and split.rank and isinstance(split.op, ops.Broadcast) and split.node.inputs[0].type.count == 1:
        length = size(split.node.inputs[0])  # PyTorch asks for single rows by a vector of ones
        input = ops.expect_equal(input, split.type.count * length, n, _MUST_ADD_UP)
        if not split.type.is_static:
            return TensorList(packed=Packed.cut_from(input, axis, ops.cast(split, I64), length))
    if split and split.rank:
        lengths = shape(split) if split.type.is_static else ops.sizes_of(ops.reduce_sum(split))
        input = ops.expect_equal(input, sizes.total(lengths), n, _MUST_ADD_UP)
        if split.type.is_static:
            return TensorList(tuple(ops.split(input, axis, lengths)))
        input = ops.expect_at_least(input, size(ops.reduce_min(split)), 0, "a length cannot be negative")
        return TensorList(packed=Packed.cut_from(input, axis, ops.cast(split, I64)))
    length = size(split or 1)
    input = ops.expect_at_least(input, length, 1, "the parts must have a length")
    count, is_dropped = sizes.ceil_div(n, sizes.maximum(length, 1)), not (split or keepdims)
    if isinstance(count, int):
        parts = ops.split(input, axis, chunks(n, length, count)) if count else []
        return TensorList(tuple(ops.squeeze(part, axis) if is_dropped else part for part in parts))
    extents = ops.minimum(ops.size_tensor(n) - ops.iota(count) * length, length)
    packed = Packed.cut_from(input, axis, extents, length if count * length == n else None)
    if is_dropped:
        table = ops.take(packed.table, ops.constant(ops.replaced(range(1 + input.rank), 1 + axis), I64), 1)
        packed = replace(packed, table=table, shared=ops.replaced(packed.shared, axis))
    return TensorList(packed=packed)
