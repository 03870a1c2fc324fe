"""Pooling: windowed, global and adaptive."""

from collections.abc import Sequence

import numpy as np

from oarlock import ops
from oarlock.frontends.paddle.arguments import Ints
from oarlock.frontends.paddle.data_formats import is_channels_last, spatial_shape
from oarlock.frontends.paddle.mappers.convolution import window_pads
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import I32, Shape, Size, Value, require, sizes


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
    if global_pooling or (adaptive and set(ksize) == {1}):
        return ops.global_pool(X, average=average, channels_last=channels_last)
    if adaptive:
        return ops.adaptive_pool(X, ksize, average=average, channels_last=channels_last)
    spatial, strides = spatial_shape(X, data_format), strides or (1,) * len(ksize)
    pads = window_pads(spatial, ksize, strides, paddings, padding_algorithm)
    y = ops.pool(
        X,
        ops.numbers(ksize),
        average=average,
        strides=strides,
        pads=_with_overhang(pads, spatial, ksize, strides, ceil_mode),
        # Paddle's kernel knows only the pad before, and takes the one after to be the same.
        counted_pads=None if exclusive else [(before, before) for before, _ in pads],
        channels_last=channels_last,
    )
    may_miss = not all(sizes.is_nonnegative(k - after - s) for k, (_, after), s in zip(ksize, pads, strides))
    if ceil_mode and may_miss and not average:  # a window of nothing but padding gives the least float32
        return ops.maximum(y, float(np.finfo(np.float32).min))
    return y


def _with_overhang(
    pads: ops.Pads, spatial: Shape, kernel: Shape, strides: Sequence[int], ceil_mode: bool
) -> list[tuple[Size, Size]]:
    """Pads that let the last window hang over the end as far as Paddle lets it.

    Its count of windows is a C++ division, which rounds toward zero. So even without `ceil_mode`, an input
    that is short of one window by less than the stride still has that window.
    """
    result = []
    for (before, after), n, k, stride in zip(pads, spatial, kernel, strides, strict=True):
        shortfall = sizes.maximum(k - before - after - sizes.maximum(n, 1), 0)
        result.append((before, after + (stride - 1 if ceil_mode else sizes.minimum(shortfall, stride - 1))))
    return result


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
    pads = _with_overhang(given, spatial, ksize, strides, ceil_mode)
    indices = ops.max_pool_indices(X, ksize, strides=strides, pads=pads)
    return ops.pool(X, ksize, strides=strides, pads=pads), ops.cast(indices, I32)
