"""Pooling: windowed, global and adaptive."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from oarlock import ops
from oarlock.frontends.paddle.arguments import Ints
from oarlock.frontends.paddle.data_formats import is_channels_last, spatial_shape
from oarlock.frontends.paddle.mappers.convolution import window_pads, with_overhang
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import I32, Shape, Value, is_float, require, sizes

_LEAST = float(np.finfo(np.float32).min)


@maps("pool2d pool3d", "pool2d pool3d(X, ksize)", ksize="kernel_size")
def pool(
    X: Value,
    *,
    ksize: Shape,
    pooling_type: str,
    strides: Ints = (),
    paddings: Ints = (),
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
    data_format: str = "NCHW",
    padding_algorithm: str = "EXPLICIT",
) -> Value:
    require(pooling_type in ("max", "avg"), f"pooling_type={pooling_type!r} is neither max nor avg")
    average, channels_last = pooling_type == "avg", is_channels_last(data_format)
    if global_pooling or adaptive:
        counts = (1,) * (X.rank - 2) if global_pooling or set(ksize) == {1} else ksize
        y = ops.adaptive_pool(X, counts, average=average, channels_last=channels_last)
        return y if average else _from_least(y)
    spatial, strides = spatial_shape(X, data_format), strides or (1,) * len(ksize)
    pads = window_pads(spatial, ksize, strides, paddings, padding_algorithm)
    # Paddle's kernel knows only the pad before, and takes the one after to be the same.
    counted = [(0, 0) if exclusive else (before, before) for before, _ in pads]
    y = ops.pool(
        X,
        ops.numbers(ksize),
        average=average,
        strides=strides,
        pads=with_overhang(pads, spatial, ksize, strides, ceil_mode),
        counted_pads=counted,
        channels_last=channels_last,
    )
    if not average:
        return _from_least(y)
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


def _from_least(maxima: Value) -> Value:
    """A maximum starts from the least float32, so that is what a window of padding or of -inf gives."""
    return ops.maximum(maxima, _LEAST) if is_float(maxima.dtype) else maxima


def _may_miss(pads: ops.Pads, kernel: Shape, strides: Sequence[int], ceil_mode: bool) -> bool:
    """Whether some window can hold nothing but padding."""
    return not all(
        sizes.is_nonnegative(k - 1 - pad)
        for (before, after), k, stride in zip(pads, kernel, strides)
        for pad in (before, after + (stride - 1) * ceil_mode)
    )


@maps(
    "max_pool2d_with_index max_pool3d_with_index",
    "max_pool2d_with_index max_pool3d_with_index(X)",
    out="Out Mask",
    ksize="kernel_size",
)
def max_pool_with_index(
    X: Value,
    *,
    ksize: Ints,
    strides: Ints = (),
    paddings: Ints = (),
    ceil_mode: bool = False,
    global_pooling: bool = False,
    adaptive: bool = False,
) -> tuple[Value, ...]:
    """The indices are left out for global and adaptive windows."""
    if global_pooling or adaptive:
        return (pool(X, ksize=ksize, pooling_type="max", global_pooling=global_pooling, adaptive=adaptive),)
    spatial, strides = X.shape[2:], strides or (1,) * len(ksize)
    given = window_pads(spatial, ksize, strides, paddings, "EXPLICIT")
    pads = with_overhang(given, spatial, ksize, strides, ceil_mode)
    indices = ops.max_pool_indices(X, ksize, strides=strides, pads=pads)
    y = ops.pool(X, ksize, strides=strides, pads=pads)
    return _from_least(y), ops.cast(ops.where(y <= _LEAST, -1, indices), I32)
