"""Which filters and patches Winograd's algorithm convolves about as accurately as a plain sum does.

It errs in proportion to the root of the sum of squares of a whole patch, and a plain sum in proportion to
the sum of magnitudes in one window. A patch is even if the second keeps up with the first in every window,
and is well above it in some. One with a NaN, an infinity, an outlier, a window of zeros or few terms is not.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from oarlock import lang, ops
from oarlock.backends.cpu.gemm.balancing import DEAD
from oarlock.backends.cpu.gemm.tile import lane_sums
from oarlock.backends.cpu.gemm.weights import precomputed
from oarlock.backends.cpu.indices import whole_vectors
from oarlock.backends.cpu.winograd.patches import separable
from oarlock.ir import F32, Value
from oarlock.lang import Ptr, Val, any_lane, register
from oarlock.lang.floats import sqrt

#: A window's sum over the root, as a share of what one channel of equal pixels gives. The 3x3 layers of U-Net
#: and of two OCR detectors give 1.2 at the least.
_LEAST_SHARE = 2 / 3
_ENOUGH_TERMS = 2.5  # a window's sum over the root, which six terms cannot reach
_SMALL = 1 / 32  # of a channel's usual weight
_MOST_SMALL_WEIGHTS, _MOST_SMALL_FILTERS = 1 / 4, 1 / 16
_MOST_ONE_SIDED = 0.9  # a column's sum, over its sum of magnitudes
_LARGEST_WEIGHT = 2.0**40
_UNDERFLOW = 2.0**-56  # the most that terms whose squares vanish could add to the root


def channel_gains(filters: Value) -> Value | None:
    """[branches, depth]: how much each input channel counts in filters[branches, taps, depth, columns].

    That stands for all columns only if none ignores many terms or has one sign. Otherwise there are no
    gains or, for filters that arrive at run time, gains of NaN, with which no patch is even.
    """

    def mean(x: Value, *axes: int) -> Value:
        return precomputed(ops.mean(ops.cast(x, F32), axes, keepdims=True))

    magnitudes = precomputed(abs(filters))
    scales = mean(magnitudes, 1, 2)
    is_live = scales > ops.reduce_max(scales) * DEAD
    shares = precomputed(magnitudes * ops.where(is_live, 1 / scales, 0))
    whole_filters = mean(shares, 1)
    gains = mean(whole_filters, 3)
    small = gains * _SMALL - DEAD
    is_selective = (mean(shares < small, 1, 2) > _MOST_SMALL_WEIGHTS) | (
        mean(whole_filters < small, 2) > _MOST_SMALL_FILTERS
    )
    is_one_sided = abs(mean(filters, 1, 2)) > scales * _MOST_ONE_SIDED
    suit = precomputed(
        ops.reduce_all((scales < _LARGEST_WEIGHT) & ~(is_live & (is_selective | is_one_sided)))
    )
    if ops.scalar_of(suit) is False:
        return None
    return precomputed(ops.squeeze(ops.where(suit, ops.maximum(gains, DEAD), np.nan), [1, 3]))


@lang.routine
def judge(
    outputs: Sequence[int],
    taps: Sequence[int],
    lanes: int,
    depth: Val,
    pixels: Ptr,
    gains: Ptr,
    is_stored: Ptr,
    is_even: Ptr,
) -> None:
    """Sets `is_even` for the patch whose pixels have those addresses. Each channel counts by its gain."""
    points = [m + r - 1 for m, r in zip(outputs, taps, strict=True)]
    count, width = math.prod(points), points[-1]
    squares = [register(0.0, F32, lanes) for _ in range(width)]
    magnitudes = lang.stack_array(F32, count * lanes)
    with lang.loop(0, count, width) as line:  # as many sums at a time as stay in registers
        sources = [lang.pointer_at(pixels[line + i], F32) for i in range(width)]
        sums = [register(0.0, F32, lanes) for _ in sources]
        with whole_vectors(depth, lanes) as c:
            gain = gains.load(c, lanes)
            for source, magnitude, square in zip(sources, sums, squares, strict=True):
                term = source.load(c, lanes) * gain
                magnitude.set(magnitude.get() + abs(term))
                square.set(lang.fma(term, term, square.get()))
        for i, magnitude in enumerate(sums):
            magnitudes.store((line + i) * lanes, magnitude.get())
    root = sqrt(lang.reduce(functools.reduce(operator.add, (square.get() for square in squares))))

    bands = [np.tri(m, n, n - m) - np.tri(m, n, -1) for m, n in zip(outputs, points)]
    windows = list(separable(bands, lambda i: magnitudes.load(i * lanes, lanes)))
    least = (root + _UNDERFLOW) * (_LEAST_SHARE * math.prod(taps) / math.sqrt(count))
    falls_short = has_many = has_any = lang.const(False, lang.boolean, lanes)
    for i, totals in enumerate(lane_sums(windows, lanes)):
        exists = lang.first_lanes(len(windows) - i * lanes, lanes)
        falls_short |= is_stored.load(i * lanes, lanes) & (totals < least)
        has_many |= exists & (totals > root * _ENOUGH_TERMS)
        has_any |= exists & (totals != 0)
    is_even[0] = (any_lane(has_many) & ~any_lane(falls_short)) | ~any_lane(has_any)
