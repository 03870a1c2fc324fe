"""Ops that pad images or rearrange their pixels, windows and channels."""

from typing import Literal

import numpy as np

from oarlock import ops
from oarlock.frontends.paddle.arguments import Ints, Scalar, as_tensor
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import Shape, Value, require, sizes
from oarlock.ops.conventions.convolution import with_overhang
from oarlock.ops.conventions.data_formats import channel_axis, is_channels_last

_MODES: dict[str, Literal["reflect", "edge", "wrap"]] = {
    "reflect": "reflect",
    "edge": "edge",
    "replicate": "edge",
    "circular": "wrap",
}


@maps("pad", "pad(X, pad_value)")
def pad(X: Value, *, paddings: Shape, pad_value: Scalar = 0) -> Value:
    return ops.pad(X, list(zip(paddings[::2], paddings[1::2])), as_tensor(pad_value, X.dtype))


@maps("pad3d", "pad3d(X, paddings)", paddings="Paddings", value="pad_value")
def pad_spatial(
    X: Value, *, paddings: Shape, mode: str = "constant", value: Scalar = 0, data_format: str = "NCDHW"
) -> Value:
    """`paddings` starts with the last spatial axis."""
    spatial = list(zip(paddings[::2], paddings[1::2]))[::-1]
    pads = [(0, 0), *spatial, (0, 0)] if is_channels_last(data_format) else [(0, 0), (0, 0), *spatial]
    if mode == "constant":
        return ops.pad(X, pads, as_tensor(value, X.dtype))
    require(mode in _MODES, f"the padding mode {mode!r} is unknown")
    return ops.extend(X, pads, _MODES[mode])


@maps("pad2d", paddings="Paddings")
def pad2d(
    X: Value, *, paddings: Shape, mode: str = "constant", pad_value: Scalar = 0, data_format: str = "NCHW"
) -> Value:
    width_first = paddings[2:] + paddings[:2]
    return pad_spatial(X, paddings=width_first, mode=mode, value=pad_value, data_format=data_format)


@maps("pixel_shuffle", "pixel_shuffle(X)")
def pixel_shuffle(X: Value, *, upscale_factor: int = 1, data_format: str = "NCHW") -> Value:
    last = is_channels_last(data_format)
    return ops.depth_to_space(X, upscale_factor, blocks_first=False, channels_last=last)


@maps("pixel_unshuffle", "pixel_unshuffle(X)")
def pixel_unshuffle(X: Value, *, downscale_factor: int = 1, data_format: str = "NCHW") -> Value:
    last = is_channels_last(data_format)
    return ops.space_to_depth(X, downscale_factor, blocks_first=False, channels_last=last)


@maps("channel_shuffle shuffle_channel", "channel_shuffle shuffle_channel(X)", groups="group")
def channel_shuffle(X: Value, *, groups: int = 1, data_format: str = "NCHW") -> Value:
    return ops.shuffle_channels(X, groups, channel_axis(data_format))


def _window_positions(padded: Shape, kernel: Ints, strides: Ints, dilations: Ints) -> Value:
    """[tap, window]: where in the flattened padded image each tap of each window lies."""
    ys, xs = (
        ops.expand_dims(ops.iota(k) * d, 1) + ops.iota((n - d * (k - 1) - 1) // s + 1) * s
        for n, k, s, d in zip(padded, kernel, strides, dilations, strict=True)
    )
    positions = ops.expand_dims(ys * padded[1], [1, 3]) + ops.expand_dims(xs, [0, 2])
    return ops.flatten(ops.flatten(positions, 2), 0, 1)


@maps("unfold", "unfold(X)", out="Y")
def unfold(X: Value, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> Value:
    """Each window as a column. `paddings` is [top, left, bottom, right]."""
    extents = [d * (k - 1) + 1 for k, d in zip(kernel_sizes, dilations)]
    pads = with_overhang(tuple(zip(paddings[:2], paddings[2:])), X.shape[2:], extents, strides)
    x = ops.pad(X, [(0, 0), (0, 0), *pads])
    positions = _window_positions(x.shape[2:], kernel_sizes, strides, dilations)
    return ops.flatten(ops.take(ops.flatten(x, 2), positions, 2), 1, 2)


@maps("fold", "fold(X)", out="Y")
def fold(
    X: Value, *, output_sizes: Ints, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints
) -> Value:
    """The adjoint of `unfold`: the columns are added into an image."""
    image = ops.full([X.shape[0], X.shape[1] // sizes.product(kernel_sizes), *output_sizes], 0, X.dtype)
    columns = unfold(
        image, kernel_sizes=kernel_sizes, strides=strides, paddings=paddings, dilations=dilations
    )
    return ops.pull_back([columns], [ops.reshape(X, columns.shape)], [image])[0]


@maps("unpool", "unpool(X, Indices, output_size)", paddings="padding")
def unpool(
    X: Value,
    Indices: Value,
    *,
    ksize: Ints,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    output_size: Shape = (),
) -> Value:
    """Puts each maximum back where `Indices` says that pooling found it."""
    least = [(n - 1) * s - 2 * p + k for n, s, p, k in zip(X.shape[2:], strides, paddings, ksize)]
    spatial = [
        size if size not in (0, -1) else n for size, n in zip(output_size or least, least, strict=True)
    ]
    planes = ops.full([*X.shape[:2], sizes.product(spatial)], 0, X.dtype)
    filled = ops.scatter_elements(planes, ops.flatten(Indices, 2), ops.flatten(X, 2), 2, "assign")
    return ops.reshape(filled, [*X.shape[:2], *spatial])


@maps("temporal_shift", "temporal_shift(X)")
def temporal_shift(X: Value, *, seg_num: int, shift_ratio: float = 0.25, data_format: str = "NCHW") -> Value:
    """Of a batch of clips, some channels come from the frame before and as many from the frame after."""
    x = ops.move_axis(X, channel_axis(data_format), 1)
    clips, channels = ops.reshape(x, [-1, seg_num, *x.shape[1:]]), ops.fixed(x.shape[1], "the channels")
    first, second = (int(np.float32(n) * np.float32(shift_ratio)) for n in (channels, 2 * channels))
    parts = zip(ops.split(clips, 2, [first, second - first, channels - second]), (1, -1, 0))
    shifted = [ops.pad_axis(part, 1, delay, -delay) for part, delay in parts]
    return ops.move_axis(ops.reshape(ops.concat(shifted, 2), x.shape), 1, channel_axis(data_format))
