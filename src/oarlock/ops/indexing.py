"""Ops that read or write at positions held in tensors."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from oarlock.errors import InputError
from oarlock.ir import (
    BOOL,
    I64,
    Array,
    Op,
    Shape,
    Size,
    Symbol,
    TensorType,
    Value,
    is_integer,
    require,
    require_equal,
    sizes,
)
from oarlock.ops.axes import fixed, normalize_axis, replaced
from oarlock.ops.broadcasting import expand
from oarlock.ops.combiners import COMBINERS, Combiner, identity_of, product_of_others, require_combinable
from oarlock.ops.elementwise import broadcast_shapes, cast, equal, where
from oarlock.ops.reshaping import broadcast_to, expand_dims, flatten, full, full_like, positions, reshape
from oarlock.ops.slicing import Bounds, narrow, python_slice, slice_axis, slice_range, unstack
from oarlock.ops.sources import iota, size_tensor

Update: TypeAlias = Combiner | Literal["assign"]


def _indexed_shape(x: TensorType, axes: tuple[int, ...], indices: Sequence[TensorType]) -> Shape:
    require(len(axes) == len(indices) > 0 and all(0 <= a < x.rank for a in axes), f"axes {axes} do not fit")
    require(
        all(is_integer(i.dtype) and i.rank == x.rank for i in indices), "indices must be integers of its rank"
    )
    rest = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return broadcast_shapes(rest, *(index.shape for index in indices))


def _numpy_index(x: Array, axes: tuple[int, ...], indices: Sequence[Array]) -> tuple[Array, ...]:
    index: list[Array] = list(np.indices(x.shape, sparse=True))
    for axis, chosen in zip(axes, indices, strict=True):
        if chosen.size and not -x.shape[axis] <= int(chosen.min()) <= int(chosen.max()) < x.shape[axis]:
            raise InputError(f"an index is out of range for an axis of size {x.shape[axis]}")
        index[axis] = chosen.astype(I64)
    return tuple(index)


class Gather(Op):
    """y[i] = x[i, with its entry on axes[k] replaced by indices[k][i]].

    Every operand has the same rank, and they broadcast together on all but x's indexed axes. A negative index
    counts from the end, and one that is out of range is an error.
    """

    arithmetic = False
    axes: tuple[int, ...]

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        return x.with_shape(_indexed_shape(x, self.axes, indices))

    def reference(self, x: Array, *indices: Array) -> Any:
        return x[_numpy_index(x, self.axes, indices)]

    def gradient(self, dy: Value, y: Value, x: Value, *indices: Value) -> Sequence[Value | None]:
        return Scatter(self.axes, "add")(full_like(x, 0), dy, *indices), *[None] * len(indices)


class Scatter(Op):
    """x, with updates[i] combined into the element that `Gather` would read for i, in row-major order."""

    axes: tuple[int, ...]
    combine: Update

    def infer(self, x: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        require((updates.dtype, updates.rank) == (x.dtype, x.rank), "the updates' dtype or rank differs")
        if self.combine != "assign":
            require_combinable(self.combine, x.dtype)
        for size, count in zip(_indexed_shape(x, self.axes, indices), updates.shape, strict=True):
            if size != 1:
                require_equal(size, count, "the updates do not fit the indices")
        return x

    def reference(self, x: Array, updates: Array, *indices: Array) -> Array:
        y = x.copy()
        index = tuple(np.broadcast_to(i, updates.shape).ravel() for i in _numpy_index(x, self.axes, indices))
        if self.combine == "assign":
            y[index] = updates.ravel()
        else:
            COMBINERS[self.combine].at(y, index, updates.ravel())
        return y

    def gradient(
        self, dy: Value, y: Value, x: Value, updates: Value, *indices: Value
    ) -> Sequence[Value | None]:
        def write(combine: Update, into: Value, values: Value) -> Value:
            return Scatter(self.axes, combine)(into, values, *indices)

        def read(values: Value) -> Value:
            return broadcast_to(Gather(self.axes)(values, *indices), updates.shape)

        def combined(combine: Combiner, values: Value) -> Value:
            return write(combine, full(x.shape, identity_of(combine, values.dtype), values.dtype), values)

        match self.combine:
            case "add":
                dx, dupdates = dy, read(dy)
            case "assign":  # of the updates to one element, only the last counts
                turn = reshape(iota(updates.type.count), updates.shape)
                last = combined("maximum", turn)
                dx, dupdates = where(last < 0, dy, 0), where(equal(turn, read(last)), read(dy), 0)
            case "multiply":
                others = product_of_others(updates, lambda combine, values: read(combined(combine, values)))
                dx, dupdates = dy * combined("multiply", updates), read(dy * x) * others
            case _:  # ties share evenly
                kept, won = cast(equal(x, y), x.dtype), cast(equal(updates, read(y)), x.dtype)
                share = dy / write("add", kept, won)
                dx, dupdates = share * kept, read(share) * won
        return dx, dupdates, *[None] * len(indices)


class NonZero(Op):
    """The indices of the elements that are not zero: a row for each axis."""

    opaque = True
    count: Symbol

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.count,)

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(I64, (x.rank, self.count))

    def reference(self, x: Array) -> Array:
        return np.argwhere(x).T


def take(x: Value, indices: Value, axis: int = 0) -> Value:
    """NumPy's take: the axes of `indices` stand in for `axis`."""
    axis = normalize_axis(axis, x.rank)
    flat = reshape(indices, replaced((1,) * x.rank, axis, indices.type.count))
    return reshape(Gather((axis,))(x, flat), replaced(x.shape, axis, *indices.shape))


def strided_slice(x: Value, axis: int, start: Size, stop: Size | None, step: Size) -> Value:
    """`slice_axis`, with a step that need not be a number. One of 0 gives nothing."""
    if isinstance(step, int):
        return slice_axis(x, axis, start, stop, step)
    n = x.shape[normalize_axis(axis, x.rank)]
    first: Size = 0
    count: Size = 0
    for sign in 1, -1:
        end, distance = slice_range(n, start, stop, sign)
        holds = sizes.one_if_positive(sign * step)
        first += holds * end
        count += holds * sizes.ceil_div(distance, sizes.clamp(sign * step, 1, sizes.LARGEST_SIZE))
    return take(x, iota(count) * step + first, axis)


def take_along_axis(x: Value, indices: Value, axis: int) -> Value:
    return Gather((normalize_axis(axis, x.rank),))(x, indices)


def take_elements(x: Value, indices: Value, axis: int) -> Value:
    """Like `take_along_axis`, but `indices` may be shorter than x on the other axes, and never broadcasts."""
    axis = normalize_axis(axis, x.rank)
    require(indices.rank == x.rank, f"the indices {indices.type} must have the rank of {x.type}")
    for other, size in enumerate(indices.shape):
        x = x if other == axis else narrow(x, other, 0, size)
    return take_along_axis(x, indices, axis)


def gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    """y[*batch, *i] = x[*batch, *indices[*batch, *i]]."""
    axes, coordinates, shape = _coordinates(x, indices, batch_dims)
    return reshape(Gather(axes)(x, *coordinates), shape)


def _coordinates(x: Value, indices: Value, batch_dims: int) -> tuple[tuple[int, ...], list[Value], Shape]:
    """Tuples of indices as the axes and operands of a `Gather`, and the shape of what they select."""
    require(
        0 <= batch_dims < indices.rank, f"batch_dims={batch_dims} does not fit the indices {indices.type}"
    )
    end = batch_dims + fixed(indices.shape[-1], "the length of an index")
    require(batch_dims < end <= x.rank, f"the indices {indices.type} do not fit {x.type}")
    listed = indices.shape[batch_dims:-1]
    flat = [*indices.shape[:batch_dims], sizes.product(listed), *[1] * (x.rank - batch_dims - 1)]
    coordinates = [reshape(coordinate, flat) for coordinate in unstack(indices, -1)]
    return tuple(range(batch_dims, end)), coordinates, (*x.shape[:batch_dims], *listed, *x.shape[end:])


def lookup(table: Value, ids: Value, padding_index: int | None = None) -> Value:
    """The table's row for each id, and zeros for `padding_index`."""
    if padding_index is None:
        return take(table, ids)
    is_padding = equal(cast(ids, I64), padding_index)
    rows = take(table, where(is_padding, 0, ids))
    return where(expand_dims(is_padding, range(ids.rank, rows.rank)), 0, rows)


def scatter(x: Value, indices: Value, updates: Value, axis: int = 0, combine: Update = "assign") -> Value:
    """x with `updates` written to what `take` would read."""
    axis, count = normalize_axis(axis, x.rank), indices.type.count
    updates = broadcast_to(updates, replaced(x.shape, axis, *indices.shape))
    flat = reshape(indices, replaced((1,) * x.rank, axis, count))
    return Scatter((axis,), combine)(x, reshape(updates, replaced(x.shape, axis, count)), flat)


def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int, combine: Update = "assign"
) -> Value:
    """x with `updates` written to what `take_elements` would read."""
    axis = normalize_axis(axis, x.rank)
    require(indices.rank == x.rank, f"the indices {indices.type} must have the rank of {x.type}")
    axes = tuple(a for a in range(x.rank) if a == axis or indices.shape[a] != x.shape[a])
    coordinates = [indices if a == axis else positions(indices.shape, a) for a in axes]
    return Scatter(axes, combine)(x, broadcast_to(updates, indices.shape), *coordinates)


def scatter_nd(x: Value, indices: Value, updates: Value, combine: Update = "assign") -> Value:
    """x with `updates` written to what `gather_nd` would read."""
    axes, coordinates, shape = _coordinates(x, indices, 0)
    flat = [*coordinates[0].shape[: len(axes)], *x.shape[len(axes) :]]
    return Scatter(axes, combine)(x, reshape(broadcast_to(updates, shape), flat), *coordinates)


def slice_assign(
    x: Value,
    update: Value,
    axes: Sequence[int],
    starts: Bounds,
    stops: Bounds,
    steps: Sequence[int] | None = None,
) -> Value:
    """A copy of x after x[start:stop:step] = update."""
    op = python_slice(x.shape, axes, starts, stops, steps)
    update = expand(update, op.shape)
    cut = [a for a in range(x.rank) if (op.starts[a], op.steps[a], op.shape[a]) != (0, 1, x.shape[a])]
    if len(cut) == 1 and sizes.symbols_of(op.starts):  # a loop that fills a row on each trip works in place
        (axis,) = cut
        return scatter(x, size_tensor(op.starts[axis]) + op.steps[axis] * iota(op.shape[axis]), update, axis)
    return where(op.embed(full(op.shape, True, BOOL), x.shape), op.embed(update, x.shape), x)


def nonzero(x: Value) -> Value:
    return NonZero(Symbol("nonzeros"))(x)


def compress(x: Value, mask: Value, axis: int = 0) -> Value:
    """The slices of x along `axis` for which the vector `mask` holds."""
    return take(x, flatten(nonzero(flatten(mask))), axis)
