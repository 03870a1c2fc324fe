"""Repeating, rotating, mirroring and shuffling a tensor's elements."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from oarlock.ir import Array, Shape, Size, TensorType, Value, require, sizes
from oarlock.ops.activations import clip
from oarlock.ops.axes import normalize_axis, replaced
from oarlock.ops.elementwise import minimum
from oarlock.ops.indexing import take
from oarlock.ops.reduction import reduce_sum
from oarlock.ops.reshaping import (
    IndexMap,
    broadcast_to,
    expand_dims,
    move_axis,
    reshape,
    swap_axes,
    transpose,
)
from oarlock.ops.slicing import concat, narrow, split
from oarlock.ops.sources import iota


class Repeat(IndexMap):
    """Each element `factors[axis]` times in a row: nearest upsampling by whole factors."""

    factors: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(
            len(self.factors) == x.rank and min(self.factors) > 0, "it needs a positive factor for every axis"
        )
        return x.with_shape([size * factor for size, factor in zip(x.shape, self.factors, strict=True)])

    def reference(self, x: Array) -> Array:
        for axis, factor in enumerate(self.factors):
            x = np.repeat(x, factor, axis)
        return x

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        copies = reshape(dy, itertools.chain(*zip(x.shape, self.factors, strict=True)))
        return (reduce_sum(copies, range(1, copies.rank, 2)),)

    def source(self, index: Shape, x: Shape) -> Shape:
        return tuple(i // factor for i, factor in zip(index, self.factors, strict=True))


def repeat(x: Value, factors: Iterable[int]) -> Value:
    counts = tuple(map(int, factors))
    return x if counts == (1,) * x.rank else Repeat(counts)(x)


def tile(x: Value, copies: Sequence[Size]) -> Value:
    require(len(copies) == x.rank, f"tile needs a count for every axis of {x.type}")
    pairs = list(zip(copies, x.shape, strict=True))
    spread = broadcast_to(expand_dims(x, range(0, 2 * x.rank, 2)), itertools.chain(*pairs))
    return reshape(spread, [count * size for count, size in pairs])


def roll(x: Value, shifts: Sequence[Size], axes: Sequence[int]) -> Value:
    """Moves each element `shift` places on; those that fall off the end come back at the start."""
    require(len(shifts) == len(axes), f"roll needs a shift for each of the axes {list(axes)}")
    for shift, axis in zip(shifts, axes, strict=True):
        n = x.shape[normalize_axis(axis, x.rank)]
        wrapped = sizes.clamp(shift - n * sizes.floor_div(shift, n), 0, n)  # n may be 0
        if wrapped != 0:
            x = concat(split(x, axis, [n - wrapped, wrapped])[::-1], axis)
    return x


def extend(x: Value, pads: Sequence[tuple[Size, Size]], mode: Literal["reflect", "edge", "wrap"]) -> Value:
    """Pads x with its own elements, as `numpy.pad` does. A negative pad crops."""
    require(mode in ("reflect", "edge", "wrap"), f"{mode!r} is not a padding mode")
    require(len(pads) == x.rank, f"pad needs two amounts for every axis of {x.type}")
    for axis, (n, (before, after)) in enumerate(zip(x.shape, pads, strict=True)):
        if (before, after) == (0, 0):
            continue
        ahead, behind = sizes.maximum(before, 0), sizes.maximum(after, 0)
        front, back = (
            take(x, _folded_back(i, n, mode), axis) for i in (iota(ahead) - ahead, iota(behind) + n)
        )
        x = narrow(concat([front, x, back], axis), axis, ahead - before, before + n + after)
    return x


def _folded_back(i: Value, n: Size, mode: str) -> Value:
    """The position within n elements that stands for i."""
    if mode == "edge":
        return clip(i, 0, n - 1)
    if mode == "wrap":
        return i % n
    period = sizes.maximum(2 * n - 2, 1)
    return minimum(i % period, -i % period)


def depth_to_space(x: Value, block: int, *, blocks_first: bool, channels_last: bool = False) -> Value:
    """Deals each pixel's channels out over a square of block x block pixels.

    The channels count as [block, block, depth] if `blocks_first`, and otherwise as [depth, block, block].
    """
    require(x.rank == 4 and block > 0, f"blocks of {block} do not fit {x.type}")
    x = x if channels_last else move_axis(x, 1, -1)
    n, h, w, channels = x.shape
    depth = channels // block**2
    if blocks_first:
        squares = transpose(reshape(x, [n, h, w, block, block, depth]), [0, 1, 3, 2, 4, 5])
    else:
        squares = transpose(reshape(x, [n, h, w, depth, block, block]), [0, 1, 4, 2, 5, 3])
    y = reshape(squares, [n, h * block, w * block, depth])
    return y if channels_last else move_axis(y, -1, 1)


def space_to_depth(x: Value, block: int, *, blocks_first: bool, channels_last: bool = False) -> Value:
    """The inverse of `depth_to_space`."""
    require(x.rank == 4 and block > 0, f"blocks of {block} do not fit {x.type}")
    x = x if channels_last else move_axis(x, 1, -1)
    n, h, w, depth = x.shape
    squares = reshape(x, [n, h // block, block, w // block, block, depth])
    pixels = transpose(squares, [0, 1, 3, 2, 4, 5] if blocks_first else [0, 1, 3, 5, 2, 4])
    y = reshape(pixels, [n, h // block, w // block, depth * block**2])
    return y if channels_last else move_axis(y, -1, 1)


def split_into_groups(x: Value, groups: int, axis: int) -> Value:
    """`axis` as the two axes [groups, size / groups]."""
    channels = x.shape[axis]
    divides = groups > 0 and (not isinstance(channels, int) or channels % groups == 0)
    require(divides, f"groups={groups} does not divide {channels} channels")
    return reshape(x, replaced(x.shape, axis, groups, channels // groups))


def shuffle_channels(x: Value, groups: int, axis: int = 1) -> Value:
    """Takes a channel from each group in turn."""
    axis = normalize_axis(axis, x.rank)
    return reshape(swap_axes(split_into_groups(x, groups, axis), axis, axis + 1), x.shape)
