"""Convolution, and the rules by which any window is padded."""

from collections.abc import Sequence

from oarlock import ops
from oarlock.ir import Shape, Size, Value, require, sizes
from oarlock.ops.conventions.data_formats import is_channels_last, spatial_shape


def window_pads(
    spatial: Shape, kernel: Shape, strides: Sequence[int], paddings: Sequence[int], algorithm: str
) -> ops.Pads:
    """(before, after) for each axis. `paddings` has one entry an axis or two, and counts only if EXPLICIT."""
    rank = len(spatial)
    require(len(strides) == rank and min(strides) > 0, f"strides {list(strides)} do not fit {rank} axes")
    if algorithm == "SAME":
        return ops.same_pads(spatial, kernel, strides)
    require(algorithm in ("EXPLICIT", "VALID"), f"padding_algorithm={algorithm!r} is unknown")
    if algorithm == "VALID" or not paddings:
        return ((0, 0),) * rank
    require(len(paddings) in (rank, 2 * rank), f"paddings {list(paddings)} do not fit {rank} axes")
    if len(paddings) == rank:
        return tuple(zip(paddings, paddings))
    return tuple(zip(paddings[::2], paddings[1::2]))


def with_overhang(
    pads: ops.Pads, spatial: Shape, kernel: Sequence[Size], strides: Sequence[int], ceil_mode: bool = False
) -> ops.Pads:
    """Pads that let the last window hang over the end as far as Paddle lets it.

    Its count of windows is a C++ division, which rounds toward zero. So an input that is short of one window
    by less than the stride still has that window, on top of what `ceil_mode` allows.
    """
    result = []
    for (before, given), n, k, stride in zip(pads, spatial, kernel, strides, strict=True):
        after = given + (stride - 1) * ceil_mode
        shortfall = sizes.maximum(k - before - after - sizes.maximum(n, 1), 0)
        result.append((before, after + sizes.minimum(shortfall, stride - 1)))
    return tuple(result)


def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int] = (),
    paddings: Sequence[int] = (),
    dilations: Sequence[int] = (),
    groups: int = 1,
    data_format: str = "NCHW",
    padding_algorithm: str = "EXPLICIT",
    transposed: bool = False,
    output_size: Sequence[Size] = (),
    output_padding: Sequence[int] = (),
) -> Value:
    """Paddle's convolution in any number of dimensions. The layout never applies to the filter."""
    require(x.rank == w.rank > 2, f"a convolution cannot take the input {x.type} with the filter {w.type}")
    spatial, kernel, ones = spatial_shape(x, data_format), w.shape[2:], (1,) * (x.rank - 2)
    strides, dilations = strides or ones, ones if padding_algorithm == "SAME" else dilations or ones
    pads = window_pads(spatial, kernel, strides, paddings, padding_algorithm)
    require(len(dilations) == len(ones), f"dilations {list(dilations)} do not fit {len(ones)} axes")
    if not transposed and all(isinstance(n, int) for n in spatial):  # free sizes would make the pads free too
        pads = with_overhang(pads, spatial, [d * (k - 1) + 1 for k, d in zip(kernel, dilations)], strides)

    # Both ways of asking for a longer output take back some of the crop at the end, or go past it.
    extras: Sequence[Size] = output_padding or (0,) * len(ones)
    if output_size:
        require(len(output_size) == len(ones), f"output_size {list(output_size)} does not fit the input")
        axes = zip(spatial, strides, kernel, dilations, pads)
        least = [(n - 1) * s + d * (k - 1) + 1 - before - after for n, s, k, d, (before, after) in axes]
        extras = [size - base for size, base in zip(output_size, least)]
        message = f"output_size {list(output_size)} must exceed {least} by less than the strides"
        for extra, stride in zip(extras, strides):
            x = ops.expect_at_least(ops.expect_at_least(x, extra, 0, message), stride - 1, extra, message)
    else:
        require(
            len(extras) == len(ones)
            and all(0 <= n < max(s, d) for n, s, d in zip(output_padding, strides, dilations)),
            f"output_padding {list(output_padding)} must be below the stride or the dilation of each axis",
        )
    return ops.conv(
        x,
        w,
        bias,
        strides=strides,
        pads=[(before, after - extra) for (before, after), extra in zip(pads, extras)],
        dilations=dilations,
        groups=groups,
        channels_last=is_channels_last(data_format),
        transposed=transposed,
    )
