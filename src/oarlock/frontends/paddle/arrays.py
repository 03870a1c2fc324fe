"""Paddle's tensor arrays, which exist only while a program is imported: the graph sees tensors."""

from __future__ import annotations

from dataclasses import dataclass

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.ir import I64, Size, Value, require, sizes


@dataclass(frozen=True)
class TensorArray:
    """A Python tuple of tensors for as long as it can be, and one tensor from a loop or a branch onward.

    `stacked` has an item in each row. If the items differ in their first axis, they are padded to the
    longest and `lengths` holds their own lengths.
    """

    items: tuple[Value, ...] = ()
    stacked: Value | None = None
    lengths: Value | None = None

    @property
    def length(self) -> Size:
        return self.stacked.shape[0] if self.stacked else len(self.items)

    def packed(self) -> TensorArray:
        """The same array in stacked form, unless it has no item to take a type from."""
        if not self.items:
            return self
        array = TensorArray(stacked=ops.expand_dims(self.items[0], 0))
        for index, item in enumerate(self.items[1:], 1):
            array = array.write(index, item)
        return array

    def ragged(self) -> TensorArray:
        """The same packed array, with `lengths`."""
        assert self.stacked
        lengths = self.lengths or ops.broadcast_to(ops.size_tensor(self.stacked.shape[1]), [self.length])
        return TensorArray(stacked=self.stacked, lengths=lengths)

    def read(self, index: Size) -> Value:
        if self.items and isinstance(index, int):
            count = len(self.items)
            require(-count <= index < count, f"an array of {count} has no item {index}")
            return self.items[index]
        array, row = self.packed(), ops.size_tensor(index)
        if not array.stacked:
            raise Unsupported("a tensor array is read before anything is known of its items")
        item = ops.take(array.stacked, row)
        if not array.lengths:
            return item
        return ops.narrow(item, 0, 0, ops.sizes_of(ops.take(array.lengths, row))[0])

    def write(self, index: Size, item: Value) -> TensorArray:
        """With `item` in place of the one at `index`, or after the last."""
        if not self.stacked and isinstance(index, int):
            require(0 <= index <= len(self.items), f"an array of {self.length} cannot take an item {index}")
            return TensorArray(ops.replaced(self.items, index, item))
        array = self.packed()
        stacked = array.stacked or ops.full([0, *item.shape], 0, item.dtype)
        if not array.lengths and stacked.shape[1:2] == item.shape[:1]:
            return TensorArray(stacked=_with_row(stacked, index, item))
        lengths = array.ragged().lengths
        assert lengths
        longest = sizes.maximum(stacked.shape[1], item.shape[0])
        return TensorArray(
            stacked=_with_row(_padded(stacked, 1, longest), index, _padded(item, 0, longest)),
            lengths=_with_row(lengths, index, ops.size_tensor(item.shape[0])),
        )

    def sliced(self, start: Size, stop: Size) -> TensorArray:
        if not self.stacked and isinstance(start, int) and isinstance(stop, int):
            return TensorArray(self.items[start:stop])
        array = self.packed()
        parts = (part and ops.slice_axis(part, 0, start, stop) for part in (array.stacked, array.lengths))
        return TensorArray((), *parts)

    def joined(self, axis: int, stack: bool) -> Value:
        if not self.stacked:
            return (ops.stack if stack else ops.concat)(self.items, axis)
        if self.lengths and not stack:
            if ops.normalize_axis(axis, self.stacked.rank - 1) != 0:
                raise Unsupported("items of different lengths can be joined only along their first axis")
            is_real = ops.iota(self.stacked.shape[1]) < ops.expand_dims(self.lengths, 1)
            return ops.compress(ops.flatten(self.stacked, 0, 1), ops.flatten(is_real), 0)
        if stack:
            return ops.move_axis(self.stacked, 0, axis)
        axis = ops.normalize_axis(axis, self.stacked.rank - 1)
        return ops.flatten(ops.move_axis(self.stacked, 0, axis), axis, axis + 1)

    def extents(self, axis: int) -> Value:
        """Each item's size on `axis`."""
        if not self.stacked:
            return ops.size_tensor([item.shape[axis] if item.rank else 1 for item in self.items])
        shape = self.stacked.shape[1:] or (1,)
        if self.lengths and axis % len(shape) == 0:
            return self.lengths
        return ops.broadcast_to(ops.size_tensor(shape[axis], I64), [self.length])


def _padded(x: Value, axis: int, length: Size) -> Value:
    return ops.pad_axis(x, axis, 0, length - x.shape[axis])


def _with_row(rows: Value, index: Size, row: Value) -> Value:
    parts = ops.narrow(rows, 0, 0, index), ops.expand_dims(row, 0), ops.slice_axis(rows, 0, index + 1, None)
    return ops.concat([part for part in parts if part.shape[0] != 0])
