"""The layout into which ONNX Runtime's highest level of optimisation puts convolutional networks.

A tensor keeps the shape [batch, channels, height, width], but its elements lie as [batch, channels / block,
height, width, block]. The block is a vector of the processor that optimised the file, and the file does not
say which. Like ONNX Runtime, we take it to be this one.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from llvmlite import binding

from oarlock import ops
from oarlock.frontends.onnx.mappers import windows
from oarlock.frontends.onnx.mappers.microsoft_fused import fused_conv
from oarlock.frontends.onnx.mappers.resize import resize
from oarlock.frontends.onnx.registry import Ints, maps
from oarlock.ir import F32, Size, Value, require, sizes

_DOMAIN = "com.microsoft.nchwc"


@cache
def _block() -> int:
    return 16 if binding.get_host_cpu_features().get("avx512f", True) else 8


def _blocks(channels: Size) -> Size:
    hint = "it was optimised for another processor: optimise it again, or at a lower level"
    require(channels % _block() == 0, f"{channels} channels are no whole blocks of {_block()}", hint)
    return channels // _block()


def _plain(x: Value) -> Value:
    batch, channels, *spatial = x.shape
    return ops.reshape(
        ops.move_axis(ops.reshape(x, [batch, _blocks(channels), *spatial, _block()]), -1, 2), x.shape
    )


def _blocked(x: Value) -> Value:
    batch, channels, *spatial = x.shape
    return ops.reshape(
        ops.move_axis(ops.reshape(x, [batch, _blocks(channels), _block(), *spatial]), 2, -1), x.shape
    )


@maps(f"{_DOMAIN}.ReorderInput")
def reorder_input(X: Value, *, channels_last: bool = False) -> Value:
    x = ops.move_axis(X, -1, 1) if channels_last else X
    return _blocked(ops.pad_axis(x, 1, 0, -x.shape[1] % _block()))


@maps(f"{_DOMAIN}.ReorderOutput")
def reorder_output(X: Value, *, channels: int, channels_last: bool = False) -> Value:
    y = ops.narrow(_plain(X), 1, 0, channels)
    return ops.move_axis(y, 1, -1) if channels_last else y


@maps(f"{_DOMAIN}.Conv", ignores={"kernel_shape"})
def conv(
    X: Value, W: Value, B: Value | None = None, Sum: Value | None = None, *, group: int = 1, **attributes: Any
) -> Value:
    """A filter with few inputs has blocks only of its outputs. Unless it is depthwise, it reads plain X."""
    outputs, inputs, *kernel = map(sizes.as_int, W.shape)
    inner = _block() if inputs >= _block() else 1
    stored = ops.reshape(W, [_blocks(outputs), inputs // inner, *kernel, inner, _block()])
    w = ops.reshape(ops.transpose(stored, [0, 5, 1, 4, 2, 3]), W.shape)
    x = _plain(X) if inner > 1 or group > 1 else X
    return _blocked(fused_conv(x, w, B, Sum and _plain(Sum), group=group, **attributes))


@maps(f"{_DOMAIN}.Upsample")
def upsample(
    X: Value, *, scales: Ints, mode: str = "nearest", coordinate_transformation_mode: str = "asymmetric"
) -> Value:
    how: dict[str, Any] = dict(
        mode=mode, coordinate_transformation_mode=coordinate_transformation_mode, nearest_mode="floor"
    )
    return _blocked(resize(_plain(X), None, ops.constant(scales, F32), **how))


def _pool(pool: Callable[..., Value], X: Value, **attributes: Any) -> Value:
    return _blocked(pool(_plain(X), **attributes))


_POOLS: dict[str, Callable[..., Value]] = {
    "MaxPool": lambda x, **attributes: windows.max_pool(x, outputs=1, **attributes)[0],
    "AveragePool": windows.average_pool,
    "GlobalMaxPool": windows.global_max_pool,
    "GlobalAveragePool": windows.global_average_pool,
}
for _name, _function in _POOLS.items():
    maps(f"{_DOMAIN}.{_name}")(partial(_pool, _function))
