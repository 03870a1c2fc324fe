"""Pooling: windowed, global and adaptive."""

from functools import wraps
from typing import Any

from oarlock import ops
from oarlock.frontends.paddle.arguments import Ints
from oarlock.frontends.paddle.mappers import onednn
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import F32, I32, Value
from oarlock.ops.conventions.convolution import window_pads, with_overhang
from oarlock.ops.conventions.pooling import LEAST, from_least, pool


@maps("pool2d pool3d", "pool2d pool3d(x, ksize)", x="X", ksize="kernel_size")
@wraps(pool)
def pool_floats_or_codes(x: Value, **attributes: Any) -> Value:
    if ops.is_byte(x.dtype) and attributes["pooling_type"] == "avg":
        return onednn.as_codes(pool(ops.cast(x, F32), **attributes), x.dtype)
    return pool(x, **attributes)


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
    return from_least(y), ops.cast(ops.where(y <= LEAST, -1, indices), I32)
