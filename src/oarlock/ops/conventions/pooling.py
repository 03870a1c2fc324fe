"""Pooling: windowed, global and adaptive."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from oarlock import ops
from oarlock.ir import Shape, Value, is_float, require, sizes
from oarlock.ops.conventions.convolution import window_pads, with_overhang
from oarlock.ops.conventions.data_formats import is_channels_last, spatial_shape

LEAST = float(np.finfo(np.float32).min)


def pool(
    x: Value,
    *,
    ksize: Shape,
    pooling_type: str,
    strides: tuple[int, ...] = (),
    paddings: tuple[int, ...] = (),
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
    data_format: str = "NCHW",
    padding_algorithm: str = "EXPLICIT",
) -> Value:
    require(pooling_type in ("max", "avg"), f"pooling_type={pooling_type!r} is neither max nor avg")
    average, channels_last = pooling_type == "avg", is_channels_last(data_format)
    if not adaptive and not any(paddings) and sizes.symbols_of(ksize):
        for k, n in zip(ksize, spatial_shape(x, data_format), strict=True):
            x = ops.expect_equal(x, k, n, "a window whose size is not fixed must cover the input")
        global_pooling = True
    if global_pooling or adaptive:
        counts = (1,) * (x.rank - 2) if global_pooling or set(ksize) == {1} else ksize
        y = ops.adaptive_pool(x, counts, average=average, channels_last=channels_last)
        return y if average else from_least(y)
    spatial, strides = spatial_shape(x, data_format), strides or (1,) * len(ksize)
    pads = window_pads(spatial, ksize, strides, paddings, padding_algorithm)
    # Paddle's kernel knows only the pad before, and takes the one after to be the same.
    counted = [(0, 0) if exclusive else (before, before) for before, _ in pads]
    y = ops.pool(
        x,
        ops.numbers(ksize),
        average=average,
        strides=strides,
        pads=with_overhang(pads, spatial, ksize, strides, ceil_mode),
        counted_pads=counted,
        channels_last=channels_last,
    )
    if not average:
        return from_least(y)
    if padding_algorithm == "SAME" or not _may_miss(pads, ksize, strides, ceil_mode):
        return y
    # It divides by the product of each axis's end - start. Past the counted pads that is negative, so the
    # average of nothing is 0, unless the end and the start meet on some axis.
    misses, meets = [], []
    for axis, (n, k, stride) in enumerate(zip(spatial, ksize, strides)):
        start = ops.positions(y.shape, axis + (1 if channels_last else 2)) * stride - pads[axis][0]
        before, after = counted[axis]
        length = ops.minimum(start + k, n + after) - ops.maximum(start, -before)
        misses.append(length < 0)
        meets.append(ops.equal(length, 0))
    return ops.where(reduce(operator.or_, misses) & ~reduce(operator.or_, meets), 0, y)


def from_least(maxima: Value) -> Value:
    """A maximum starts from the least float32, so that is what a window of padding or of -inf gives."""
    return ops.maximum(maxima, LEAST) if is_float(maxima.dtype) else maxima


def _may_miss(pads: ops.Pads, kernel: Shape, strides: Sequence[int], ceil_mode: bool) -> bool:
    """Whether some window can hold nothing but padding."""
    return not all(
        sizes.is_nonnegative(k - 1 - pad)
        for (before, after), k, stride in zip(pads, kernel, strides)
        for pad in (before, after + (stride - 1) * ceil_mode)
    )
