"""The builder's methods that reshape, index, reduce and sort."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from oarlock import ops
from oarlock.frontends.builder.calls import require_floats, require_held, signing
from oarlock.frontends.mapping import MOST_PARTS
from oarlock.ir import BOOL, I64, DTypeLike, Size, Value, as_dtype, require, sizes
from oarlock.ops import Operand
from oarlock.ops.conventions.data_formats import channel_axis

Axes: TypeAlias = int | Sequence[int]


def listed(axes: Axes) -> tuple[int, ...]:
    return ops.numbers(axes if isinstance(axes, Iterable) else [axes])


@signing
class ShapeMethods:
    def broadcast_to(self, x: Value, out_shape: Sequence[Size], broadcast_axes: Axes | None = None) -> Value:
        """`broadcast_axes` names the result's axis for each of x's. Without it, x's are the last ones."""
        if broadcast_axes is not None:
            axes = ops.normalize_axes(listed(broadcast_axes), len(out_shape))
            require(len(axes) == x.rank, f"broadcast_axes={broadcast_axes} must place every axis of {x.type}")
            x = ops.expand_dims(x, [axis for axis in range(len(out_shape)) if axis not in axes])
        return ops.expand(x, out_shape)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        """A 0 copies x's size on that axis, and one size may be -1."""
        given = ops.as_shape(shape)
        if x.type.count == 0 and -1 not in given:  # then a 0 may well be meant
            return ops.reshape(x, given)
        copied = [old if size == 0 else size for size, old in zip(given, x.shape)]
        return ops.reshape(x, [*copied, *given[x.rank :]])

    def transpose(self, x: Value, axis: Sequence[int]) -> Value:
        """Axis i of the result is axis `axis[i]` of x."""
        return ops.transpose(x, axis)

    def transfer_layout(self, x: Value, src_layout: str = "NCHW", dst_layout: str = "NHWC") -> Value:
        source, target = channel_axis(src_layout), channel_axis(dst_layout)
        if source == target:
            return x
        require(x.rank == 4, f"only a tensor of rank 4 has a layout to transfer, not {x.type}")
        return ops.move_axis(x, source, target)

    def squeeze(self, a: Value, axes: Axes = ()) -> Value:
        """Drops `axes`, or else every axis that is declared with size 1."""
        return ops.squeeze(a, listed(axes) or [axis for axis, size in enumerate(a.shape) if size == 1])

    def expand_dims(self, x: Value, axes: Axes) -> Value:
        """`axes` are positions in the result."""
        return ops.expand_dims(x, listed(axes))

    def concat(self, xs: Sequence[Value], axis: int = 0) -> Value:
        return ops.concat(xs, axis)

    def split(self, x: Value, num_or_sections: int | Sequence[Size], axis: int = 0) -> list[Value]:
        """Into a number of equal parts, or into parts of the listed lengths, of which one may be -1."""
        sections = ops.as_shape(
            num_or_sections if isinstance(num_or_sections, Iterable) else [num_or_sections]
        )
        n = x.shape[ops.normalize_axis(axis, x.rank)]
        if len(sections) > 1 or sections[0] == -1:
            lengths = [n - sizes.total(sections) - 1 if length == -1 else length for length in sections]
        else:
            count = ops.fixed(sections[0], "the number of parts")
            require(0 < count <= MOST_PARTS, f"a tensor cannot be split into {count} parts")
            lengths = [n // count] * count
        x = ops.expect_equal(x, sizes.total(lengths), n, f"the parts {lengths} do not add up to the axis")
        return list(ops.split(x, axis, lengths))

    def slice(
        self,
        x: Value,
        axes: Sequence[int],
        starts: Sequence[Size | None],
        ends: Sequence[Size | None],
        infer_flags: Sequence[int] = (),
        strides: Sequence[int] = (),
        decrease_axis: Sequence[int] = (),
    ) -> Value:
        """x[start:end:stride] on each of `axes`, less the axes `decrease_axis`. `infer_flags` is unused."""
        return ops.squeeze(ops.slice_axes(x, axes, starts, ends, listed(strides)), decrease_axis)

    def slice_assign(
        self,
        x: Value,
        assign: Operand,
        axes: Sequence[int],
        starts: Sequence[Size | None],
        ends: Sequence[Size | None],
        strides: Sequence[int] = (),
    ) -> Value:
        """A copy of x after x[start:end:stride] = assign."""
        require_held(x.dtype, assign)
        return ops.slice_assign(x, ops.as_values(x, assign)[1], axes, starts, ends, listed(strides))

    def pad(self, x: Value, paddings: Sequence[tuple[Size, Size]], value: float = 0) -> Value:
        """`paddings` is (before, after) for every axis. A negative one crops."""
        require_held(x.dtype, value)
        return ops.pad(x, paddings, value)

    def flip(self, x: Value, axis: Axes) -> Value:
        return ops.flip(x, axis)

    reverse = flip

    def repeat(self, x: Value, repeats: int, axis: int) -> Value:
        """Each element `repeats` times in a row."""
        return ops.repeat(x, ops.replaced((1,) * x.rank, ops.normalize_axis(axis, x.rank), repeats))


@signing
class IndexMethods:
    """A negative index counts from the end, and one that is out of range is an error when the graph runs."""

    def gather(self, x: Value, index: Value, axis: int = 0) -> Value:
        """NumPy's `take` for a scalar or a vector, and `take_along_axis` for an index of x's rank."""
        return ops.take(x, index, axis) if index.rank <= 1 else ops.take_along_axis(x, index, axis)

    def gather_nd(self, x: Value, index: Value) -> Value:
        """y[*i] = x[*index[*i]]."""
        return ops.gather_nd(x, index)

    def scatter_assign(self, x: Value, updates: Value, index: Value, axis: int = 0) -> Value:
        """A copy of x with `updates` at `index` along `axis`. Of equal indices, the last wins."""
        return ops.scatter(x, index, updates, axis)

    def scatter_add(self, x: Value, updates: Value, index: Value, axis: int = 0) -> Value:
        """A copy of x with `updates` added at `index` along `axis`."""
        return ops.scatter(x, index, updates, axis, "add")

    def lookup_table(self, table: Value, ids: Value, padding_idx: int = -1) -> Value:
        """The table's row for each of ids[..., 1], and zeros for `padding_idx` unless that is -1."""
        return ops.lookup(table, ops.squeeze(ids, -1), None if padding_idx == -1 else padding_idx)

    def one_hot(
        self,
        indices: Value,
        on_value: Value | float,
        off_value: Value | float,
        depth: Size,
        axis: int = -1,
        dtype: DTypeLike = "float32",
    ) -> Value:
        """A new `axis` of `depth`. An index outside [0, depth) gives `off_value` throughout."""
        require_held(as_dtype(dtype), on_value, off_value)
        on, off = (
            ops.cast(ops.reshape(v, ()), dtype) if isinstance(v, Value) else ops.constant(v, dtype)
            for v in (on_value, off_value)
        )
        return ops.where(ops.one_hot(indices, depth, axis), on, off)


@signing
class ReductionMethods:
    """A reduction without an `axis` covers all of them. NaN counts as the greatest when sorting."""

    def reduce_sum(self, x: Value, axis: Axes = (), keepdim: bool = False) -> Value:
        """Bools are counted in int64."""
        return ops.reduce_sum(ops.cast(x, I64) if x.dtype == BOOL else x, listed(axis) or None, keepdim)

    def reduce_mean(self, x: Value, axis: Axes = (), keepdim: bool = False) -> Value:
        require_floats(x, "a mean")
        return ops.mean(x, listed(axis) or None, keepdim)

    def reduce_prod(self, x: Value, axis: Axes = (), keepdim: bool = False) -> Value:
        return ops.reduce_prod(x, listed(axis) or None, keepdim)

    def reduce_max(self, x: Value, axis: Axes = (), keepdim: bool = False) -> Value:
        return ops.reduce_max(x, listed(axis) or None, keepdim)

    def reduce_min(self, x: Value, axis: Axes = (), keepdim: bool = False) -> Value:
        return ops.reduce_min(x, listed(axis) or None, keepdim)

    def reduce_all(self, x: Value, axis: Axes = (), keepdim: bool = False) -> Value:
        return ops.reduce_all(x, listed(axis) or None, keepdim)

    def reduce_any(self, x: Value, axis: Axes = (), keepdim: bool = False) -> Value:
        return ops.reduce_any(x, listed(axis) or None, keepdim)

    def argmax(self, x: Value, axis: int, keep_dim: bool = False) -> Value:
        """The index of the first maximum, as int64."""
        return ops.argmax(x, axis, keep_dim)

    def argmin(self, x: Value, axis: int, keep_dim: bool = False) -> Value:
        """The index of the first minimum, as int64."""
        return ops.argmin(x, axis, keep_dim)

    def sort(self, operand: Value, axis: int = -1, is_ascend: bool = True) -> Value:
        return ops.sort(operand, axis, not is_ascend)

    def argsort(self, operand: Value, axis: int = -1, is_ascend: bool = True) -> Value:
        """Equal elements keep their order."""
        return ops.argsort(operand, axis, not is_ascend)

    def top_k(self, x: Value, k: Size, axis: int = -1, largest: bool = True) -> list[Value]:
        """The k largest (or smallest) elements in order, and their indices."""
        return list(ops.top_k(x, ops.as_shape([k])[0], axis, largest))
