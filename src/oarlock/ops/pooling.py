"""Pooling in any number of dimensions."""

import functools
from collections.abc import Sequence
from typing import Any

from oarlock.ir import Array, Size, TensorType, Value, require, row_major_strides, sizes
from oarlock.ops.axes import numbers, replaced
from oarlock.ops.combiners import COMBINERS, Combiner, identity_of, require_combinable
from oarlock.ops.elementwise import cast, divide, equal, maximum, minimum, where, widening
from oarlock.ops.indexing import take
from oarlock.ops.maths import is_nan
from oarlock.ops.reduction import Reduce, mean, reduce_max, reduce_min, reduce_sum, summable
from oarlock.ops.reshaping import along, expand_dims, move_axis, positions, reshape
from oarlock.ops.shapes import expect_at_least
from oarlock.ops.slicing import pad
from oarlock.ops.sources import iota
from oarlock.ops.windows import Unfold, Windowed, window_attributes


class Pool(Windowed):
    """Combines each window of x[batch, *spatial, channels]. Padding counts as the identity."""

    kernel: tuple[int, ...]
    combine: Combiner

    def infer(self, x: TensorType) -> TensorType:
        self.check_window(x.rank, self.kernel)
        require_combinable(self.combine, x.dtype)
        return x.with_shape([x.shape[0], *self.positions(x.shape[1:-1], self.kernel, least=0), x.shape[-1]])

    def reference(self, x: Array) -> Any:
        padded = self.padded(x, identity_of(self.combine, x.dtype))
        return functools.reduce(COMBINERS[self.combine], (seen for _, seen in self.taps(padded, self.kernel)))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        dy = expand_dims(dy, self.tap_axes)
        if self.combine in ("maximum", "minimum"):  # all of it goes to the first of a tie
            dx = where(equal(self.pixel_numbers(x), self.winners(x, y)), dy, 0)
        else:
            windows = self.windows(x, identity_of(self.combine, x.dtype))
            (dx,) = Reduce(self.combine, self.tap_axes).gradient(dy, y, windows)
        for unfold, n, (before, after) in zip(self.unfolds, x.shape[1:-1], self.pads, strict=True):
            dx = unfold.overlap_add(dx, before + n + after)
        return (pad(dx, [(0, 0), *((-before, -after) for before, after in self.pads), (0, 0)]),)

    @property
    def unfolds(self) -> list[Unfold]:
        axes = zip(self.kernel, self.strides, self.dilations, strict=True)
        return [Unfold(axis, *window) for axis, window in enumerate(axes, 1)]

    @property
    def tap_axes(self) -> tuple[int, ...]:
        return tuple(2 * unfold.axis for unfold in self.unfolds)

    def windows(self, x: Value, fill: float) -> Value:
        """What each window holds, as [batch, position, tap, position, tap, ..., channels]."""
        x = pad(x, [(0, 0), *self.pads, (0, 0)], fill)
        for unfold in reversed(self.unfolds):
            x = unfold(x)
        return x

    def pixel_numbers(self, x: Value) -> Value:
        """The row-major number of the pixel under each tap of `windows`. Padding is -1."""
        spatial = x.shape[1:-1]
        return self.windows(reshape(iota(sizes.product(spatial)), [1, *spatial, 1]), -1)

    def winners(self, x: Value, y: Value) -> Value:
        """The number of the first pixel of each window that holds its extreme y."""
        windows, pixels = self.windows(x, 0), self.pixel_numbers(x)
        won = (equal(windows, expand_dims(y, self.tap_axes)) | is_nan(windows)) & (pixels >= 0)
        return reduce_min(where(won, pixels, sizes.product(x.shape[1:-1])), self.tap_axes, keepdims=True)


def pool(
    x: Value,
    kernel: Sequence[int],
    *,
    average: bool = False,
    strides: Sequence[int] | None = None,
    pads: Sequence[tuple[Size, Size]] | None = None,
    dilations: Sequence[int] | None = None,
    counted_pads: Sequence[tuple[Size, Size]] | None = None,
    channels_last: bool = False,
) -> Value:
    """The maximum or average of each window. Ceil mode is a longer pad after.

    An average divides by the taps that fall on the input or on `counted_pads` around it.
    """
    op = Pool(
        *window_attributes(x.rank, strides, pads, dilations), numbers(kernel), "add" if average else "maximum"
    )
    x = x if channels_last else move_axis(x, 1, -1)
    if average:
        sums = op(summable(x))
        y = cast(divide(sums, _taps_counted(op, x, sums, counted_pads or [(0, 0)] * len(kernel))), x.dtype)
    else:
        y = op(x)
    return y if channels_last else move_axis(y, -1, 1)


def _taps_counted(op: Pool, x: Value, y: Value, counted_pads: Sequence[tuple[Size, Size]]) -> Value | float:
    count: Value | float = 1
    for axis, (k, stride, dilation) in enumerate(zip(op.kernel, op.strides, op.dilations, strict=True)):
        (before, after), (counted_before, counted_after) = op.pads[axis], counted_pads[axis]
        if sizes.is_nonnegative(counted_before - before) and sizes.is_nonnegative(counted_after - after):
            count = count * k
            continue
        origin = positions(y.shape, axis + 1) * stride - before
        first = maximum(-((origin + counted_before) // dilation), 0)
        last = minimum((-origin + (x.shape[axis + 1] + counted_after - 1)) // dilation, k - 1)
        count = count * cast(maximum(last - first + 1, 0), y.dtype)
    return count


def sum_pool(
    x: Value,
    kernel: Sequence[int],
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[tuple[Size, Size]] | None = None,
    dilations: Sequence[int] | None = None,
    channels_last: bool = False,
) -> Value:
    op = Pool(*window_attributes(x.rank, strides, pads, dilations), numbers(kernel), "add")
    return op(x) if channels_last else move_axis(op(move_axis(x, 1, -1)), -1, 1)


def max_pool_indices(
    x: Value,
    kernel: Sequence[int],
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[tuple[Size, Size]] | None = None,
    dilations: Sequence[int] | None = None,
    channels_last: bool = False,
    column_major: bool = False,
) -> Value:
    """Where each window's first maximum stands among the pixels of its own batch entry and channel."""
    op = Pool(*window_attributes(x.rank, strides, pads, dilations), numbers(kernel), "maximum")
    x = x if channels_last else move_axis(x, 1, -1)
    y = op(x)
    index = reshape(op.winners(x, y), y.shape)
    if column_major:
        spatial = x.shape[1:-1]
        axes = zip(spatial, row_major_strides(spatial), row_major_strides(spatial[::-1])[::-1], strict=True)
        first, *others = (index // old % n * new for n, old, new in axes)
        index = sum(others, first)
    return index if channels_last else move_axis(index, -1, 1)


def _spatial_axes(x: Value, channels_last: bool) -> range:
    require(x.rank > 2, f"pooling needs a batch axis, a channel axis and at least one more, not {x.type}")
    return range(1, x.rank - 1) if channels_last else range(2, x.rank)


def global_pool(x: Value, *, average: bool = False, channels_last: bool = False) -> Value:
    return (mean if average else reduce_max)(x, _spatial_axes(x, channels_last), keepdims=True)


@widening
def adaptive_pool(
    x: Value, out_sizes: Sequence[Size], *, average: bool = False, channels_last: bool = False
) -> Value:
    """Of `count` windows on an axis of size n, window i covers [floor(i*n/count), ceil((i+1)*n/count))."""
    axes = _spatial_axes(x, channels_last)
    require(len(out_sizes) == len(axes), f"the output sizes {list(out_sizes)} do not fit {x.type}")
    if all(count == 1 for count in out_sizes):
        return global_pool(x, average=average, channels_last=channels_last)
    for axis, count in zip(axes, out_sizes, strict=True):
        x = _adaptive_pool_axis(
            expect_at_least(x, count, 1, "an output size is too small"), axis, count, average
        )
    return x


def _adaptive_pool_axis(x: Value, axis: int, count: Size, average: bool) -> Value:
    n = x.shape[axis]
    if n % count == 0:
        return (mean if average else reduce_max)(
            reshape(x, replaced(x.shape, axis, count, n // count)), axis + 1
        )
    shape = (count, sizes.ceil_div(n, count) + 1)  # no window is wider
    i, t = positions(shape, 0), positions(shape, 1)
    start, end = i * n // count, ((i + 1) * n + (count - 1)) // count
    windows = take(x, minimum(start + t, end - 1), axis)  # short ones repeat their last element
    if not average:
        return reduce_max(windows, axis + 1)
    is_inside = reshape(start + t < end, replaced((1,) * x.rank, axis, *shape))
    sums = reduce_sum(where(is_inside, summable(windows), 0), axis + 1)
    return cast(divide(sums, along(cast(end - start, sums.dtype), axis, x.rank)), x.dtype)
