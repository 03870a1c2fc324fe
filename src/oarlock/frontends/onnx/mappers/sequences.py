"""Sequences of tensors. Their length is fixed, so they are Python lists and never reach the graph."""

from collections.abc import Sequence

from oarlock import ops
from oarlock.frontends.onnx.mappers.movement import chunks
from oarlock.frontends.onnx.registry import ints, maps, shape
from oarlock.ir import Value, require, sizes


@maps("SequenceConstruct")
def sequence_construct(*inputs: Value) -> list[Value]:
    return list(inputs)


@maps("SequenceEmpty", ignores={"dtype"})
def sequence_empty() -> list[Value]:
    return []


@maps("SequenceInsert")
def sequence_insert(sequence: Sequence[Value], tensor: Value, position: int | None = None) -> list[Value]:
    position = len(sequence) if position is None else position
    require(abs(position) <= len(sequence), f"a sequence of {len(sequence)} has no position {position}")
    return [*sequence[:position], tensor, *sequence[position:]]


@maps("SequenceAt")
def sequence_at(sequence: Sequence[Value], position: int) -> Value:
    return sequence[position]


@maps("SequenceLength")
def sequence_length(sequence: Sequence[Value]) -> Value:
    return ops.size_tensor(len(sequence))


@maps("ConcatFromSequence")
def concat_from_sequence(sequence: Sequence[Value], *, axis: int, new_axis: bool = False) -> Value:
    return (ops.stack if new_axis else ops.concat)(sequence, axis)


@maps("SplitToSequence")
def split_to_sequence(
    input: Value, split: Value | None = None, *, axis: int = 0, keepdims: bool = True
) -> list[Value]:
    if split and split.rank:
        return ops.split(input, axis, shape(split))
    n, (length,) = input.shape[axis], ints(split or 1)
    if n == 0:
        return []
    parts = ops.split(
        input, axis, chunks(n, length, ops.fixed(sizes.ceil_div(n, length), "a sequence's length"))
    )
    return parts if split or keepdims else [ops.squeeze(part, axis) for part in parts]
