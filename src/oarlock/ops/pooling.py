"""Pooling in any number of dimensions."""

import functools
from collections.abc import Sequence
from typing import Any

from oarlock.ir import Array, Size, TensorType, Value, compute_dtype, sizes
from oarlock.ops.elementwise import cast, maximum, minimum
from oarlock.ops.indexing import COMBINERS
from oarlock.ops.movement import move_axis, numbers, positions
from oarlock.ops.reduction import Combiner, identity_of
from oarlock.ops.windows import Windowed, window_attributes


class Pool(Windowed):
    """Combines each window of x[batch, *spatial, channels]. Padding counts as the identity."""

    kernel: tuple[int, ...]
    combine: Combiner

    def infer(self, x: TensorType) -> TensorType:
        self.check_window(x.rank, self.kernel)
        return x.with_shape([x.shape[0], *self.positions(x.shape[1:-1], self.kernel), x.shape[-1]])

    def reference(self, x: Array) -> Any:
        padded = self.padded(x, identity_of(self.combine, x.dtype))
        return functools.reduce(COMBINERS[self.combine], (seen for _, seen in self.taps(padded, self.kernel)))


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
        sums = op(cast(x, compute_dtype(x.dtype)))
        y = cast(sums / _taps_counted(op, x, sums, counted_pads or [(0, 0)] * len(kernel)), x.dtype)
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
        last = minimum((x.shape[axis + 1] + counted_after - 1 - origin) // dilation, k - 1)  # type: ignore[operator]
        count = count * cast(maximum(last - first + 1, 0), y.dtype)
    return count
