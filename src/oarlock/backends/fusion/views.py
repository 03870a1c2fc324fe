"""Index maps as changes of strides, which cost no copy."""

from __future__ import annotations

from oarlock import ops
from oarlock.backends.fusion.accesses import loop_index
from oarlock.ir import Op, Shape, Size, Symbol, Value, row_major_strides, sizes
from oarlock.program import View


def mapped(op: Op, view: View, shape: Shape) -> View | None:
    """The view of `op`'s result, which has `shape`, if its addresses are affine in its index."""
    if not isinstance(op, ops.IndexMap):
        return None
    index = loop_index(shape)
    rest = view.address(op.source(index, view.shape))
    strides: list[Size] = []
    for i in index:
        line = sizes.linear_in(rest, i) if isinstance(i, Symbol) else (0, rest)
        if line is None:
            return None
        strides.append(line[0])
        rest = line[1]
    if not sizes.symbols_of(strides).isdisjoint(index):
        return None
    for axis in reversed(range(len(shape))):  # any stride suits an axis of length 1: take the row-major one
        if shape[axis] == 1:
            strides[axis] = strides[axis + 1] * shape[axis + 1] if axis + 1 < len(shape) else 1
    return View(view.buffer, shape, tuple(strides), rest)


def inverse(value: Value) -> ops.IndexMap | None:
    """The map that gives back the operand of a reshape or a transpose."""
    match value.op:
        case ops.Reshape():
            return ops.Reshape(value.node.inputs[0].shape)
        case ops.Transpose(axes):
            return ops.Transpose(ops.inverse_permutation(axes))
    return None


def has_unit_stride(view: View) -> bool:
    return not view.shape or view.strides[-1] == 1 or view.shape[-1] == 1 or 0 in view.shape


def is_row_major(view: View) -> bool:
    axes = zip(view.shape, view.strides, row_major_strides(view.shape), strict=True)
    return 0 in view.shape or all(size == 1 or stride == packed for size, stride, packed in axes)


def fills_buffer(view: View) -> bool:
    return view.offset == 0 and is_row_major(view) and view.buffer.count == sizes.product(view.shape)


def is_written_in_order(view: View) -> bool:
    """Whether the innermost axis that has a loop is contiguous."""
    strides = [stride for size, stride in zip(view.shape, view.strides, strict=True) if size != 1]
    return not strides or strides[-1] == 1


def part_of(view: View, axis: int, start: Size, shape: Shape) -> View:
    return View(view.buffer, shape, view.strides, sizes.short_sum(view.offset, start * view.strides[axis]))
