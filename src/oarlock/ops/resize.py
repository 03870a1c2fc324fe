"""Resizing, one axis at a time: where each result lies in the input, then a filter around that place."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, get_args

import numpy as np

from oarlock.ir import F32, F64, I64, Size, Value, compute_dtype, is_float, require, sizes
from oarlock.ops.activations import clip
from oarlock.ops.axes import normalize_axis
from oarlock.ops.elementwise import as_values, cast, ceil, floor, maximum, minimum, rint, where
from oarlock.ops.indexing import take
from oarlock.ops.rearranging import repeat
from oarlock.ops.reduction import reduce_sum
from oarlock.ops.reshaping import along, expand_dims, reshape
from oarlock.ops.slicing import narrow
from oarlock.ops.sources import constant, iota, size_tensor

Filter = Literal["nearest", "linear", "cubic"]
Coordinates = Literal[
    "asymmetric",
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "tf_half_pixel_for_nn",
    "align_corners",
    "tf_crop_and_resize",
]
#: "simple" rounds up on an axis that shrinks, and otherwise down.
Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil", "simple"]

_RADII = {"linear": 1, "cubic": 2}
_MOST_UNROLLED_TAPS = 4
_MOST_REPEATS = 1 << 10


@dataclass(frozen=True)
class Interpolation:
    """How to resize. The names are ONNX's; taps beyond the edge read the edge."""

    filter: Filter = "nearest"
    coordinates: Coordinates = "asymmetric"
    rounding: Rounding = "floor"  # for nearest
    cubic_a: float = -0.75
    exclude_outside: bool = False  # taps beyond the edge get no weight
    antialias: bool = False  # shrinking widens the filter
    outside: float = 0  # for positions that a crop puts beyond the edge

    def __post_init__(self) -> None:
        choices = (self.filter, Filter), (self.coordinates, Coordinates), (self.rounding, Rounding)
        for chosen, kind in choices:
            require(chosen in get_args(kind), f"{chosen!r} is not one of {', '.join(get_args(kind))}")


@dataclass(frozen=True)
class Stretch:
    """An axis's new length, and the scale (up / down) that places its samples if that is not length / n."""

    length: Size
    scale: tuple[Size, Size] | None = None
    crop: tuple[float, float] = (0, 1)

    @classmethod
    def by(cls, scale: float, n: Size) -> "Stretch":
        """floor(n * scale) elements. A float32 scale stands for the simple fraction that rounds to it."""
        require(0 < scale < 2**31, f"the scale {scale} is out of range")
        candidates = (Fraction(float(scale)).limit_denominator(10**digits) for digits in range(1, 9))
        ratio = next((r for r in candidates if np.float32(float(r)) == np.float32(scale)), None)
        up, down = (ratio or float(scale)).as_integer_ratio()
        return cls(n * up // down, (up, down))


def resize(x: Value, axes: Mapping[int, Stretch | Size], how: Interpolation) -> Value:
    """`x` with new lengths on `axes`. Nearest by whole factors is a `Repeat`."""
    dtype, factors = x.dtype, [1] * x.rank
    for listed, wanted in reversed(list(axes.items())):  # inner axes first, while there are few rows
        axis = normalize_axis(listed, x.rank)
        n, stretch = x.shape[axis], wanted if isinstance(wanted, Stretch) else Stretch(wanted)
        if factor := _whole_factor(n, stretch, how):
            factors[axis] = factor
            continue
        position = _source_positions(n, stretch, how.coordinates)
        if how.filter == "nearest":
            nearest = _rounded(position, how.rounding)
            if how.rounding == "simple":
                nearest = where(size_tensor(stretch.length) < n, ceil(position), nearest)
            x = take(x, cast(clip(nearest, 0, n - 1), I64), axis)
        else:
            wide = compute_dtype(dtype) if is_float(dtype) else F32
            x = _filtered(cast(x, wide), axis, position, stretch, how)
        if how.coordinates == "tf_crop_and_resize":
            x = where(along((position >= 0) & (position <= n - 1), axis, x.rank), x, how.outside)
    return repeat(cast(x if is_float(dtype) or x.dtype == dtype else rint(x), dtype), factors)


def _whole_factor(n: Size, stretch: Stretch, how: Interpolation) -> int | None:
    """The k for which the result is each element k times, if there is one."""
    k = sizes.floor_div(stretch.length, n)
    up, down = stretch.scale or (stretch.length, n)
    if not isinstance(k, int) or not 0 < k <= _MOST_REPEATS:
        return None
    if (stretch.length, up, stretch.crop) != (k * n, k * down, (0, 1)):
        return None
    if k == 1:
        return 1
    if how.filter != "nearest" or how.coordinates in ("align_corners", "tf_crop_and_resize"):
        return None
    shift = {"asymmetric": 0, "tf_half_pixel_for_nn": 0.5 / k}.get(how.coordinates, 0.5 / k - 0.5)
    return None if _rounded(np.arange(k) / k + shift, how.rounding).any() else k


def _source_positions(n: Size, stretch: Stretch, coordinates: Coordinates) -> Value:
    """Each is one float64 division of exact integers, so a position that is a tie comes out as a tie."""
    i, length = cast(iota(stretch.length), F64), stretch.length
    up, down = stretch.scale or (length, n)
    several = sizes.one_if_positive(length - 1)
    match coordinates:
        case "asymmetric":
            return i * down / up
        case "tf_half_pixel_for_nn":
            return (2 * i + 1) * down / (2 * up)
        case "half_pixel":
            return ((2 * i + 1) * down - up) / (2 * up)
        case "pytorch_half_pixel":
            return ((2 * i + 1) * down - up) / (2 * up) * several
        case "half_pixel_symmetric":
            return ((2 * i + 1 - length) * down + (n - 1) * up) / (2 * up)
    aligned = i * (n - 1) / sizes.maximum(length - 1, 1)
    if coordinates == "align_corners":
        return aligned
    start, end = stretch.crop
    last, is_lone = as_values(i, n - 1, 1 - several)[1:]
    return (aligned + is_lone * last / 2) * (end - start) + last * start


def _rounded(position: Any, rounding: Rounding) -> Any:
    """Of a value or of an array."""
    down, up = (floor, ceil) if isinstance(position, Value) else (np.floor, np.ceil)
    function, shift = {
        "floor": (down, 0),
        "simple": (down, 0),
        "ceil": (up, 0),
        "round_prefer_floor": (up, -0.5),
        "round_prefer_ceil": (down, 0.5),
    }[rounding]
    return function(position + shift)


def _filtered(x: Value, axis: int, position: Value, stretch: Stretch, how: Interpolation) -> Value:
    """The weighted sum of the taps around each position."""
    n, radius = x.shape[axis], _RADII[how.filter]
    up, down = stretch.scale or (stretch.length, n)
    reach = sizes.maximum(sizes.ceil_div(radius * down, up), radius) if how.antialias else radius
    centre = expand_dims(position, 1)
    taps = floor(centre) + cast(iota(2 * reach) - (reach - 1), F64)
    distance = abs(taps - centre)
    if how.antialias:
        distance = distance * minimum(constant(1, F64) * up / down, 1)
    weights = maximum(1 - distance, 0) if how.filter == "linear" else cubic_weight(distance, how.cubic_a)
    if how.exclude_outside:
        weights = where((taps >= 0) & (taps < n), weights, 0)
    if how.antialias or how.exclude_outside:
        total = reduce_sum(weights, 1, keepdims=True)
        weights = where(total > 0, weights / total, 0)
    indices, weights = cast(clip(taps, 0, n - 1), I64), cast(weights, x.dtype)

    def weighted(index: Value, weight: Value) -> Value:
        return take(x, index, axis) * reshape(weight, weight.shape + (1,) * (x.rank - 1 - axis))

    if not isinstance(reach, int) or 2 * reach > _MOST_UNROLLED_TAPS:
        return reduce_sum(weighted(indices, weights), axis + 1)
    first, *others = (
        weighted(*(reshape(narrow(table, 1, tap, 1), [stretch.length]) for table in (indices, weights)))
        for tap in range(2 * reach)
    )
    return sum(others, first)


def cubic_weight(d: Value, a: float) -> Value:
    """Keys' convolution kernel at distance d."""
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = (((d - 5) * d + 8) * d - 4) * a
    return where(d <= 1, near, where(d < 2, far, 0))
