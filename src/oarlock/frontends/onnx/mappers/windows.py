"""Convolution and pooling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oarlock import ops
from oarlock.frontends.onnx.registry import Ints, choose, maps, pairs
from oarlock.ir import I64, Shape, Value, sizes
from oarlock.ops.conventions.convolution import with_overhang

_IS_SAME = {"NOTSET": False, "": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}


@dataclass
class Window:
    """The attributes that these ops share, with their defaults filled in."""

    kernel_shape: Any
    strides: Any = ()
    dilations: Any = ()
    pads: Any = ()
    auto_pad: str = "NOTSET"

    def __post_init__(self) -> None:
        rank = len(self.kernel_shape)
        self.strides, self.dilations = self.strides or (1,) * rank, self.dilations or (1,) * rank
        self.pads = pairs(self.pads if self.pads and self.auto_pad != "VALID" else (0,) * 2 * rank)
        self.is_same: bool = choose("auto_pad", self.auto_pad, _IS_SAME)
        self.extents = [(k - 1) * d + 1 for k, d in zip(self.kernel_shape, self.dilations, strict=True)]

    def over(self, spatial: Shape) -> dict[str, Any]:
        """The keyword arguments of `ops.conv` and `ops.pool`."""
        pads = self.pads
        if self.is_same:
            pads = ops.same_pads(spatial, self.extents, self.strides, self.auto_pad == "SAME_LOWER")
        return dict(strides=self.strides, pads=pads, dilations=self.dilations)

    def pooled(self, pool: Callable[..., Value], x: Value, ceil_mode: bool, **options: Any) -> Value:
        """`pool` of x, with pads after it for the windows that overhang.

        ONNX Runtime counts windows by a division that rounds towards zero. So one that is too large by less
        than a stride still has a place, and with less than two strides the result is empty.
        """
        spatial, placed = x.shape[2:], self.over(x.shape[2:])
        if ceil_mode and not self.is_same:
            placed["pads"] = ops.ceil_pads(spatial, self.kernel_shape, keep_empty=False, **placed)
        elif not self.is_same:
            placed["pads"] = with_overhang(self.pads, spatial, self.extents, self.strides)
        return pool(x, self.kernel_shape, **placed, **options)


@maps("Conv", ignores={"kernel_shape"})
def conv(X: Value, W: Value, B: Value | None = None, *, group: int = 1, **window: Any) -> Value:
    return ops.conv(X, W, B, groups=group, **Window(W.shape[2:], **window).over(X.shape[2:]))


@maps("ConvTranspose", ignores={"kernel_shape"})
def conv_transpose(
    X: Value,
    W: Value,
    B: Value | None = None,
    *,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **attributes: Any,
) -> Value:
    window, spatial = Window(W.shape[2:], **attributes), X.shape[2:]
    pads = []
    for axis, n in enumerate(spatial):
        stride, extra = window.strides[axis], output_padding[axis] if output_padding else 0
        before, after = window.pads[axis]
        if output_shape or window.is_same:
            wanted = output_shape[axis - len(spatial)] if output_shape else n * stride
            excess = (n - 1) * stride + window.extents[axis] + extra - wanted
            before = sizes.maximum(
                excess // 2 if window.auto_pad == "SAME_UPPER" else excess - excess // 2, 0
            )
            after = excess - before
        pads.append((before, after - extra))
    return ops.conv(
        X, W, B, strides=window.strides, pads=pads, dilations=window.dilations, groups=group, transposed=True
    )


@maps("MaxPool")
def max_pool(
    X: Value, *, ceil_mode: bool = False, storage_order: bool = False, outputs: int, **attributes: Any
) -> tuple[Value, ...]:
    window = Window(**attributes)
    y = window.pooled(ops.pool, X, ceil_mode)
    if outputs == 1:
        return (y,)
    within = window.pooled(ops.max_pool_indices, X, ceil_mode, column_major=bool(storage_order))
    plane = ops.positions(y.shape, 0) * X.shape[1] + ops.positions(y.shape, 1)
    return y, ops.cast(within, I64) + plane * sizes.product(X.shape[2:])


@maps("AveragePool", since=19)
def average_pool(
    X: Value, *, ceil_mode: bool = False, count_include_pad: bool = False, **attributes: Any
) -> Value:
    window = Window(**attributes)
    counted = window.over(X.shape[2:])["pads"] if count_include_pad else None
    return window.pooled(ops.pool, X, ceil_mode, average=True, counted_pads=counted)


@maps("LpPool", since=2)
def lp_pool(X: Value, *, p: int = 2, ceil_mode: bool = False, **attributes: Any) -> Value:
    return Window(**attributes).pooled(ops.sum_pool, abs(X) ** p, ceil_mode) ** (1 / p)


@maps("GlobalAveragePool")
def global_average_pool(X: Value) -> Value:
    return ops.global_pool(X, average=True)


@maps("GlobalMaxPool")
def global_max_pool(X: Value) -> Value:
    return ops.global_pool(X, average=False)


@maps("GlobalLpPool", since=2)
def global_lp_pool(X: Value, *, p: int = 2) -> Value:
    return ops.norm(X, p, range(2, X.rank), True)


@maps("MaxUnpool")
def max_unpool(X: Value, I: Value, output_shape: Shape = (), **attributes: Any) -> Value:
    window = Window(**attributes)
    axes = zip(X.shape[2:], window.strides, window.extents, window.pads, strict=True)
    shape = output_shape or (*X.shape[:2], *((n - 1) * s + k - sum(pads) for n, s, k, pads in axes))
    zeros = ops.full([sizes.product(shape)], 0, X.dtype)
    return ops.reshape(ops.scatter(zeros, ops.reshape(I, [-1]), ops.reshape(X, [-1])), shape)


@maps("Col2Im")
def col2im(input: Value, image_shape: Shape, block_shape: Ints, **attributes: Any) -> Value:
    """Adds each tap of each block to its place in the padded image."""
    window = Window(block_shape, **attributes)
    padded = [n + sum(pads) for n, pads in zip(image_shape, window.pads, strict=True)]
    blocks = [(n - extent) // s + 1 for n, extent, s in zip(padded, window.extents, window.strides)]
    grid, rank = (*block_shape, *blocks), len(blocks)
    place = ops.constant(0, I64)
    for axis, n in enumerate(padded):
        tap, block = ops.positions(grid, axis), ops.positions(grid, rank + axis)
        place = place * n + tap * window.dilations[axis] + block * window.strides[axis]
    columns = ops.reshape(input, [input.shape[0], -1, *grid])
    zeros = ops.full([*columns.shape[:2], sizes.product(padded)], 0, input.dtype)
    image = ops.reshape(ops.scatter(zeros, place, columns, 2, "add"), [*columns.shape[:2], *padded])
    return ops.pad(image, [(0, 0), (0, 0), *((-before, -after) for before, after in window.pads)])
