"""Ops that reshape, join, split and rearrange."""

import itertools
from collections.abc import Sequence

from oarlock import ops
from oarlock.frontends import ranks
from oarlock.frontends.lists import TensorList
from oarlock.frontends.mapping import MOST_PARTS
from oarlock.frontends.paddle.arguments import Ints, Tensors, as_tensor, is_from_data
from oarlock.frontends.paddle.mappers.elementwise import promoted
from oarlock.frontends.paddle.mappers.sampling import owners
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import Shape, Size, Value, require, sizes


@maps(
    "assign share_data memcpy memcpy_d2h memcpy_h2d",
    "assign assign_array share_data_ memcpy memcpy_d2h memcpy_h2d print(X); assign_out_(X, output)",
    ignores="output",
)
def assign(X: Value | TensorList) -> Value | TensorList:
    return X


def _is(size: Size, number: int) -> Size:
    """1 where a size that was read from data equals `number`. One that comes from a shape never counts."""
    return sizes.one_if_equal(size, number) if is_from_data(size) else int(size == number)


def _with_inferred(lengths: Sequence[Size], rest: Size) -> list[Size]:
    """`lengths`, with `rest` in place of a -1."""
    return [length + _is(length, -1) * (rest + 1) for length in lengths]


@maps("reshape reshape2", "reshape legacy_reshape(X, shape)", out="Out XShape", shape="ShapeTensor Shape")
def reshape(X: Value, *, shape: Shape) -> tuple[Value, Value]:
    """A 0 copies the input's size on its axis, unless the input is empty. XShape serves the gradient."""

    def resolved(size: Size, old: Size) -> Size:
        if is_from_data(size):
            return size + _is(size, 0) * old * sizes.minimum(X.type.count, 1)
        return old if size == 0 and (X.type.count != 0 or -1 in shape) else size

    copied = [*map(resolved, shape, X.shape), *shape[X.rank :]]
    if -1 not in copied:
        others = sizes.product(_with_inferred(copied, 1))
        copied = _with_inferred(copied, sizes.floor_div(X.type.count, others))
    return ops.reshape(X, copied), ops.full([0, *X.shape], 0, X.dtype)


@maps("flatten_contiguous_range", "flatten(X)")
def flatten(X: Value, *, start_axis: int = 1, stop_axis: int = 1) -> Value:
    return ops.flatten(X, start_axis, stop_axis) if X.rank else ops.reshape(X, [1])


@maps("flatten flatten2")
def flatten_to_matrix(X: Value, *, axis: int = 1) -> Value:
    return ops.reshape(X, [sizes.product(X.shape[:axis]), sizes.product(X.shape[axis:])])


@maps("squeeze squeeze2", "squeeze(X, axes)")
def squeeze(X: Value, *, axes: Ints = ()) -> Value | ranks.Cases:
    """Paddle skips an axis that is not 1."""
    return ranks.squeeze(X, {ops.normalize_axis(axis, X.rank) for axis in axes if X.rank})


@maps("unsqueeze unsqueeze2", "unsqueeze(X, axes)", axes="AxesTensorList AxesTensor")
def unsqueeze(X: Value, *, axes: Ints) -> Value:
    for axis in axes:
        X = ops.expand_dims(X, axis)
    return X


@maps("transpose transpose2", "transpose trans_layout(X)", axis="perm")
def transpose(X: Value, *, axis: Ints) -> Value:
    return ops.transpose(X, axis)


def _alike(parts: Tensors) -> Tensors:
    """The pieces of a shape come as int32 or int64, and as 0-d or [1], by the version that saved them."""
    if {part.shape for part in parts} == {(), (1,)}:
        parts = [ops.reshape(part, ()) for part in parts]
    widest = parts[0]
    for part in parts:
        widest = promoted(widest, part)[0]
    return [ops.cast(part, widest.dtype) for part in parts]


@maps("concat", "concat(X, axis)", axis="AxisTensor")
def concat(X: Tensors, *, axis: int = 0) -> Value:
    parts = [part for part in X if part.type.count != 0] or X  # an empty part may have any shape
    return ops.concat([part if part.rank else ops.reshape(part, [1]) for part in _alike(parts)], axis)


@maps("stack", "stack(X)", out="Y")
def stack(X: Tensors, *, axis: int = 0) -> Value:
    return ops.stack(_alike(X), axis)


@maps(
    "split",
    "split(X, sections, axis); split_with_num(X, axis)",
    axis="AxisTensor",
    sections="SectionsTensorList",
)
def split(X: Value, *, sections: Shape = (), num: int = 0, axis: int = 0) -> Tensors:
    n = X.shape[ops.normalize_axis(axis, X.rank)]
    require(num <= MOST_PARTS, f"num={num} is too many parts")
    lengths = _with_inferred(sections, n - sizes.total(sections) - 1) or [n // num] * num
    message = f"the parts {lengths} do not add up to the axis"
    return ops.split(ops.expect_equal(X, sizes.total(lengths), n, message), axis, lengths)


@maps("unstack", "unstack(X)", out="Y")
@maps("unbind", "unbind(X)")
def unstack(X: Value, *, axis: int = 0, num: int = 0) -> Tensors:
    parts = split(X, num=num or ops.fixed(X.shape[axis], "the axis to unstack"), axis=axis)
    return [ops.squeeze(part, axis) for part in parts]


@maps("expand_v2", "expand(X, shape)", shape="Shape expand_shapes_tensor")
def expand(X: Value, *, shape: Shape) -> Value:
    """A -1 keeps the input's size."""
    old = (*(1,) * (len(shape) - X.rank), *X.shape)
    require(len(old) == len(shape), f"{X.type} cannot be expanded to {list(shape)}")
    return ops.expand(X, [size + _is(size, -1) * (kept + 1) for size, kept in zip(shape, old)])


@maps("expand_as_v2", "expand_as(X, Y)")
def expand_as(X: Value, Y: Value | None = None, *, target_shape: Ints = ()) -> Value:
    return expand(X, shape=target_shape if Y is None else Y.shape)


@maps("broadcast_tensors", "broadcast_tensors(X)")
def broadcast_tensors(X: Tensors) -> Tensors:
    first, *others = (ops.full(x.shape, 0, "int32") for x in X)
    return [ops.expand(x, sum(others, first).shape) for x in X]


@maps("", "shape_broadcast(X, Y)")
def broadcast_shape(X: Shape, Y: Shape) -> Value:
    pairs = itertools.zip_longest(X[::-1], Y[::-1], fillvalue=1)
    return ops.size_tensor([ops.broadcast_size(a, b) for a, b in pairs][::-1])


@maps(
    "tile expand",
    "tile(X, repeat_times)",
    repeat_times="RepeatTimes repeat_times_tensor ExpandTimes expand_times_tensor expand_times",
)
def tile(X: Value, *, repeat_times: Shape) -> Value:
    extra = len(repeat_times) - X.rank
    return ops.tile(ops.reshape(X, (1,) * extra + X.shape), (1,) * -extra + repeat_times)


@maps(
    "repeat_interleave",
    "repeat_interleave repeat_interleave_with_tensor_index(X, RepeatsTensor)",
    Repeats="repeats",
    dim="axis",
)
def repeat_interleave(
    X: Value, RepeatsTensor: Value | None = None, *, Repeats: int = 0, dim: int = 0
) -> Value:
    if RepeatsTensor is None:
        return ops.repeat(X, ops.replaced((1,) * X.rank, ops.normalize_axis(dim, X.rank), Repeats))
    counts = ops.expand(RepeatsTensor, [X.shape[dim]])
    return ops.take(X, owners(counts, *ops.sizes_of(ops.reduce_sum(counts))), dim)


@maps("flip reverse", "flip reverse(X, axis)")
def flip(X: Value, *, axis: Ints) -> Value:
    return ops.flip(X, axis)


@maps("roll", "roll(X, shifts)", shifts="ShiftsTensor")
def roll(X: Value, *, shifts: Shape, axis: Ints = ()) -> Value:
    if axis:
        return ops.roll(X, shifts, axis)
    return ops.reshape(ops.roll(ops.reshape(X, [-1]), shifts, [0]), X.shape)


@maps("meshgrid", "meshgrid(X)")
def meshgrid(X: Tensors) -> Tensors:
    shape = [x.type.count for x in X]
    return [ops.broadcast_to(ops.along(x, axis, len(X)), shape) for axis, x in enumerate(X)]


@maps("tril_triu", "triu(X)")
def triangle(X: Value, *, diagonal: int = 0, lower: bool = False) -> Value:
    return (ops.tril if lower else ops.triu)(X, diagonal)


@maps("", "tril(X)")
def lower_triangle(X: Value, *, diagonal: int = 0) -> Value:
    return ops.tril(X, diagonal)


@maps("diag_v2", "diag(X)")
def diag(X: Value, *, offset: int = 0, padding_value: float = 0) -> Value:
    """A vector becomes the diagonal of a matrix, and a matrix its diagonal."""
    down, right = max(-offset, 0), max(offset, 0)
    if X.rank == 2:
        i = ops.iota(sizes.maximum(sizes.minimum(X.shape[0] - down, X.shape[1] - right), 0))
        return ops.gather_nd(X, ops.stack([i + down, i + right], 1))
    n = X.shape[0] + abs(offset)
    return ops.where(
        ops.eye(n, n, offset, bool), ops.pad(X, [(right, down)]), as_tensor(padding_value, X.dtype)
    )
