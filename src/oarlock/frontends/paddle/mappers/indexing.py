"""Ops that read or write part of a tensor: slices, gathers and scatters."""

from oarlock import ops
from oarlock.frontends import ranks
from oarlock.frontends.lists import TensorList
from oarlock.frontends.paddle.arguments import Elements, Ints, Tensors, is_from_data
from oarlock.frontends.paddle.mappers.creation import LISTED_VALUES, assign_value
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import BOOL, F64, I32, I64, Shape, Size, Value, require, sizes

_STARTS, _ENDS = "StartsTensor StartsTensorList", "EndsTensor EndsTensorList"
_STRIDES = "StridesTensor StridesTensorList StepsTensorList steps"
_COMBINERS: dict[str, ops.Update] = {
    "assign": "assign",
    "add": "add",
    "mul": "multiply",
    "multiply": "multiply",
    "amax": "maximum",
    "amin": "minimum",
}


def _stops(axes: Ints, starts: Shape, ends: Shape, dropped: Ints) -> list[Size | None]:
    """x[i] is saved as x[i : i + 1] without the axis, so for i = -1 the end 0 means the whole rest."""
    return [
        None if (start, end) == (-1, 0) and a in dropped else end for a, start, end in zip(axes, starts, ends)
    ]


@maps(
    "slice strided_slice",
    "slice strided_slice(Input, starts, ends, strides)",
    starts=_STARTS,
    ends=_ENDS,
    strides=_STRIDES,
)
def slice_(
    Input: Value | TensorList,
    *,
    axes: Ints,
    starts: Shape,
    ends: Shape,
    strides: Shape = (),
    decrease_axis: Ints = (),
) -> Value | TensorList | ranks.Cases:
    if isinstance(Input, TensorList):
        return Input.read(starts[0]) if decrease_axis else Input.sliced(starts[0], ends[0])
    x = Input
    for axis, start, end, step in zip(axes, starts, ends, strides or (1,) * len(axes), strict=True):
        # x[i : i + 1] for an i from data must exist as x[i] must, or no later rank would be known.
        if axis in decrease_axis or (end - start == step == 1 and is_from_data(start)):
            x = ops.narrow(x, axis, ops.wrapped_index(start, x.shape[axis]), 1)
        else:
            x = ops.strided_slice(x, axis, start, end, step)
    return ops.squeeze(x, decrease_axis)


@maps(
    "set_value",
    "set_value(Input, starts, ends, strides);"
    "set_value_with_tensor(Input, ValueTensor, starts, ends, strides)",
    starts=_STARTS,
    ends=_ENDS,
    strides=_STRIDES,
    values=LISTED_VALUES,
)
def set_value(
    Input: Value,
    ValueTensor: Value | None = None,
    *,
    axes: Ints,
    starts: Shape = (),
    ends: Shape = (),
    strides: Ints = (),
    decrease_axes: Ints = (),
    none_axes: Ints = (),
    shape: Ints = (),
    values: Elements = (),
) -> Value:
    """Input[...] = value. The value broadcasts to the slice as Python sees it, indexed axes dropped."""
    if ValueTensor is None:
        ValueTensor = assign_value(shape=shape, dtype=Input.dtype, values=values)
    value = ops.cast(ValueTensor, Input.dtype)
    stops, steps = _stops(axes, starts, ends, decrease_axes), strides or (1,) * len(axes)
    target = ops.slice_axes(Input, axes, starts, stops, steps).shape
    seen: list[Size] = []
    for axis, size in enumerate(target):
        seen += [1] * none_axes.count(axis) + [size] * (axis not in decrease_axes)
    seen += [1] * sum(axis >= len(target) for axis in none_axes)
    padded = (*(1,) * (value.rank - len(seen)), *seen)
    update = ops.reshape(ops.expand(value, padded), target)
    return ops.slice_assign(Input, update, axes, starts, stops, steps)


def _as_list(index: Value) -> Value:
    """Paddle takes a column of indices for a list."""
    return ops.squeeze(index, 1) if index.rank == 2 else index


@maps("gather", "gather(X, Index, axis)", axis="Axis")
def gather(X: Value, Index: Value, *, axis: int = 0) -> Value:
    return ops.take(X, _as_list(Index), axis)


@maps("index_select", "index_select(X, Index)", dim="axis")
def index_select(X: Value, Index: Value, *, dim: int = 0) -> Value:
    return ops.take(X, ops.reshape(Index, [-1]), dim)


@maps("gather_nd", "gather_nd(X, Index)")
def gather_nd(X: Value, Index: Value) -> Value:
    if Index.shape[-1:] == (0,):  # an index without coordinates names the whole tensor
        return ops.broadcast_to(X, Index.shape[:-1] + X.shape)
    return ops.gather_nd(X, Index)


@maps("index_sample", "index_sample(X, Index)")
def index_sample(X: Value, Index: Value) -> Value:
    return ops.take_along_axis(X, Index, 1)


@maps("take_along_axis", "take_along_axis(Input, Index)", out="Result", Axis="axis")
def take_along_axis(Input: Value, Index: Value, *, Axis: int) -> Value:
    return ops.take_elements(Input, Index, Axis)


@maps("lookup_table_v2", "embedding(Ids, W)")
def embedding(Ids: Value, W: Value, *, padding_idx: int = -1) -> Value:
    return ops.lookup(W, Ids, None if padding_idx == -1 else padding_idx)


@maps("lookup_table")
def embedding_of_column(Ids: Value, W: Value, *, padding_idx: int = -1) -> Value:
    return embedding(ops.squeeze(Ids, -1), W, padding_idx=padding_idx)


@maps("where_index", "nonzero(Condition)")
def nonzero(Condition: Value) -> Value:
    return ops.transpose(ops.nonzero(Condition), [1, 0])


@maps("masked_select", "masked_select(X, Mask)", out="Y")
def masked_select(X: Value, Mask: Value) -> Value:
    shape = ops.where(Mask, X, X).shape
    x, mask = (ops.reshape(ops.expand(v, shape), [-1]) for v in (X, Mask))
    return ops.compress(x, mask, 0)


@maps("scatter", "scatter(X, Ids, Updates)")
def scatter(X: Value, Ids: Value, Updates: Value, *, overwrite: bool = True) -> Value:
    """Without `overwrite`, a row becomes the sum of its updates: its old contents are still dropped."""
    ids = _as_list(Ids)
    updates = ops.narrow(Updates, 0, 0, ids.shape[0]) if ids.rank else Updates
    if overwrite:
        return ops.scatter(X, ids, updates)
    return ops.scatter(ops.scatter(X, ids, ops.full_like(updates, 0)), ids, updates, combine="add")


@maps("scatter_nd_add", "scatter_nd_add(X, Index, Updates)")
def scatter_nd_add(X: Value, Index: Value, Updates: Value) -> Value:
    if Index.shape[-1:] == (0,):
        return X + ops.reduce_sum(Updates, range(Index.rank - 1))
    return ops.scatter_nd(X, Index, Updates, "add")


@maps(
    "put_along_axis",
    "put_along_axis(Input, Index, updates)",
    out="Result",
    updates="Value",
    Axis="axis",
    Reduce="reduce",
    Include_self="include_self",
)
def put_along_axis(
    Input: Value,
    Index: Value,
    updates: Value,
    *,
    Axis: int,
    Reduce: str = "assign",
    Include_self: bool = True,
) -> Value:
    require(Reduce in _COMBINERS and Include_self, f"{Reduce=} with {Include_self=} is not supported")
    return ops.scatter_elements(Input, Index, updates, Axis, _COMBINERS[Reduce])


@maps("index_put", "index_put(x, indices, value)", out="out")
def index_put(x: Value, indices: Tensors, value: Value, *, accumulate: bool = False) -> Value:
    """x[*indices] = value, by NumPy's rules."""
    columns = [
        column
        for index in indices
        for column in (ops.unstack(ops.nonzero(index), 0) if index.dtype == BOOL else [ops.cast(index, I64)])
    ]
    shape = sum(columns[1:], columns[0]).shape
    index = ops.stack([ops.expand(column, shape) for column in columns], -1)
    updates = ops.expand(value, [*shape, *x.shape[len(columns) :]])
    return ops.scatter_nd(x, index, updates, "add" if accumulate else "assign")


@maps("index_add", "index_add(X, Index, AddValue)")
def index_add(X: Value, Index: Value, AddValue: Value, *, axis: int = 0) -> Value:
    return ops.scatter(X, Index, AddValue, axis, "add")


@maps("diagonal", "diagonal(Input)")
def diagonal(Input: Value, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    axes = ops.normalize_axes([axis1, axis2], Input.rank)
    x = ops.transpose(Input, [*(axis for axis in range(Input.rank) if axis not in axes), *axes])
    (rows, columns), row, column = x.shape[-2:], max(-offset, 0), max(offset, 0)
    length = sizes.maximum(sizes.minimum(rows - row, columns - column), 0)
    return ops.take(ops.flatten(x, -2), ops.iota(length) * (columns + 1) + (row * columns + column), -1)


@maps("diag_embed", "diag_embed(Input)")
def diag_embed(Input: Value, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    n, axes = Input.shape[-1] + abs(offset), ops.normalize_axes([dim1, dim2], Input.rank + 1)
    rows = ops.expand_dims(ops.pad_axis(Input, -1, max(-offset, 0), max(offset, 0)), -1)
    order = [*(axis for axis in range(Input.rank + 1) if axis not in axes), *axes]
    return ops.transpose(ops.where(ops.eye(n, n, offset, BOOL), rows, 0), ops.inverse_permutation(order))


@maps("crop_tensor", "crop(X, shape, offsets)", shape="Shape ShapeTensor", offsets="Offsets OffsetsTensor")
def crop(X: Value, *, shape: Shape, offsets: Shape) -> Value:
    """A length of -1 is all the rest."""
    for axis, (start, n) in enumerate(zip(offsets, shape, strict=True)):
        X = ops.narrow(X, axis, start, X.shape[axis] - start if n == -1 else n)
    return X


@maps("trace", "trace(Input)")
def trace(Input: Value, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    return ops.reduce_sum(diagonal(Input, offset=offset, axis1=axis1, axis2=axis2), -1)


@maps("searchsorted", "searchsorted(SortedSequence, Values)")
def searchsorted(
    SortedSequence: Value, Values: Value, *, out_int32: bool = False, right: bool = False
) -> Value:
    """Paddle puts NaN and infinities of either sign last."""
    dtype = SortedSequence.dtype if SortedSequence.dtype == Values.dtype else F64
    found = ops.search_sorted(ops.cast(SortedSequence, dtype), ops.cast(Values, dtype), right)
    return ops.cast(
        ops.where(ops.is_finite(Values), found, SortedSequence.shape[-1]), I32 if out_int32 else I64
    )


@maps("gather_tree", "gather_tree(Ids, Parents)")
def gather_tree(Ids: Value, Parents: Value) -> Value:
    """Follows each of the last beams of Ids[time, batch, beam] back through its parents."""

    def step(beams: Value, ids: Value, parents: Value) -> list[Value]:
        return [ops.cast(ops.take_along_axis(parents, beams, 1), I64), ops.take_along_axis(ids, beams, 1)]

    last = ops.broadcast_to(ops.iota(Ids.shape[2]), Ids.shape[1:])
    return ops.fold(step, [last], [Ids, Parents], reverse=True)[1]
