"""Resize and Upsample. Lengths and positions are rounded at the same steps as in ONNX Runtime."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from oarlock import ops
from oarlock.errors import ModelFileError
from oarlock.frontends.onnx.ratios import constant_ratios, ratios_of
from oarlock.frontends.onnx.registry import Ints, choose, maps
from oarlock.ir import F32, F64, I64, Shape, Size, Value, require, sizes
from oarlock.ops import to_float32

FILTERS: dict[str, ops.Filter] = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}
_TIE = 1e-6  # a position this near the middle between two elements counts as on it


@dataclass(frozen=True)
class _Axis:
    """An axis of n elements that becomes `length`. Its methods place the results with indices i."""

    n: Size
    length: Size
    scale: Value
    crop: Sequence[Value] = ()  # the start and the end, as fractions of the axis

    @property
    def whole_scale(self) -> int | None:
        scale = ops.known(self.scale)
        return int(scale) if scale is not None and scale % 1 == 0 else None

    @property
    def is_unchanged(self) -> bool:
        return self.whole_scale == 1 and all(ops.known(x) == end for end, x in enumerate(self.crop))

    def asymmetric(self, i: Value) -> Value:
        return to_float32(i / self.scale)

    def tf_half_pixel_for_nn(self, i: Value) -> Value:
        return ops.where(ops.equal(self.scale, 1), i, self.asymmetric(i + 0.5))

    def half_pixel(self, i: Value) -> Value:
        return to_float32(self.asymmetric(i + 0.5) - 0.5)

    def pytorch_half_pixel(self, i: Value) -> Value:
        return self.half_pixel(i) * (1 if self.whole_scale else sizes.one_if_positive(self.length - 1))

    def half_pixel_symmetric(self, i: Value) -> Value:
        position = (i + 0.5) / self.scale - 0.5
        if not self.whole_scale:
            kept = to_float32(self.length / to_float32(self.scale * self.n))
            position += to_float32(to_float32(1 - kept) * self.n / 2)
        return to_float32(position)

    def align_corners(self, i: Value) -> Value:
        return to_float32(to_float32(i * (self.n - 1)) / sizes.maximum(self.length - 1, 1))

    def tf_crop_and_resize(self, i: Value) -> Value:
        start, end = self.crop or (ops.constant(0, F64), ops.constant(1, F64))
        steps = self.align_corners(to_float32(i * to_float32(end - start)))
        several, lone = to_float32(start * (self.n - 1)) + steps, to_float32(start + end) * (self.n - 1) / 2
        return to_float32(ops.where(ops.size_tensor(self.length) > 1, several, lone))


_COORDINATES: dict[str, Callable[[_Axis, Value], Value]] = {
    place.__name__: place
    for place in (
        _Axis.asymmetric,
        _Axis.tf_half_pixel_for_nn,
        _Axis.half_pixel,
        _Axis.pytorch_half_pixel,
        _Axis.half_pixel_symmetric,
        _Axis.align_corners,
        _Axis.tf_crop_and_resize,
    )
}
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "floor": ops.floor,
    "ceil": ops.ceil,
    "round_prefer_floor": lambda position: ops.ceil(position - (0.5 + _TIE)),
    "round_prefer_ceil": lambda position: ops.floor(position + (0.5 + _TIE)),
}


@maps("Resize", since=11)
def resize(
    X: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Shape = (),
    *,
    antialias: bool = False,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    filter = choose("mode", mode, FILTERS)
    place = choose("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES)
    rounded = choose("nearest_mode", nearest_mode, _ROUNDINGS) if filter == "nearest" else lambda at: at
    listed = ops.normalize_axes(range(X.rank) if axes is None else axes, X.rank)
    old = [X.shape[axis] for axis in listed]
    targets = _sized(old, sizes, keep_aspect_ratio_policy) if sizes else _scaled(old, scales)
    if crops := bool(roi and roi.type.count and place is _Axis.tf_crop_and_resize):
        targets = _cropped(targets, roi)
    changed = {axis: a for axis, a in zip(listed, targets) if not a.is_unchanged}
    how = ops.Interpolation(
        filter,
        cubic_a=cubic_coeff_a,
        exclude_outside=exclude_outside,
        antialias=antialias,
        copies=not crops,
        truncates=filter == "linear" and not antialias,
    )

    def stretch(a: _Axis) -> ops.Stretch:
        return ops.Stretch(a.length, lambda i: rounded(place(a, i)), a.scale)

    y = _resized(X, {axis: stretch(a) for axis, a in changed.items()}, how)
    for axis, a in changed.items() if crops else ():
        position = place(a, ops.cast(ops.positions(y.shape, axis), F64))
        outside = ops.cast(ops.constant(extrapolation_value), y.dtype)
        y = ops.where((position >= 0) & (position <= a.n - 1), y, outside)
    return y


@maps("Upsample", since=7)
@maps("Resize", since=10)
def upsample(X: Value, scales: Value, *, mode: str = "nearest") -> Value:
    """Nearest rounds down on an axis that grows, and up on one that shrinks, as ONNX Runtime has it."""
    how = ops.Interpolation(choose("mode", mode, FILTERS), copies=True, truncates=True)

    def stretch(a: _Axis) -> ops.Stretch:
        def nearest(i: Value) -> Value:
            return ops.where(a.scale < 1, ops.ceil(position := a.asymmetric(i)), position)

        return ops.Stretch(a.length, nearest if how.filter == "nearest" else a.asymmetric, a.scale)

    return _resized(X, dict(enumerate(map(stretch, _scaled(X.shape, scales)))), how)


def _resized(x: Value, stretches: Mapping[int, ops.Stretch], how: ops.Interpolation) -> Value:
    """Where data gives even the batch and the channels their lengths, a branch skips them if they stay."""
    outer = {a: s for a, s in stretches.items() if a < min(2, x.rank - 2) and _is_from_data(s.length)}
    if not outer or not how.copies:
        return ops.resize(x, stretches, how)
    stay = (
        ops.equal(s.scale, 1) & ops.equal(ops.size_tensor(s.length), x.shape[a]) for a, s in outer.items()
    )
    inner = {axis: stretch for axis, stretch in stretches.items() if axis not in outer}
    shape = [stretches[axis].length if axis in stretches else n for axis, n in enumerate(x.shape)]
    (y,) = ops.if_else(
        reduce(operator.and_, stay),
        lambda: [ops.reshape(ops.resize(x, inner, how), shape)],
        lambda: [ops.resize(x, stretches, how)],
    )
    return y


def _is_from_data(size: Size) -> bool:
    return any(symbol.binder for symbol in sizes.symbols_of([size]))


def _sized(old: Sequence[Size], lengths: Shape, policy: str) -> list[_Axis]:
    """To keep the proportions, the least or the greatest of the scales serves every axis."""
    require(len(lengths) == len(old), f"it needs a size for each of {len(old)} axes, not {list(lengths)}")
    scales = [to_float32(ops.quotient(length, n)) for length, n in zip(lengths, old)]
    policies = {"stretch": None, "not_larger": ops.minimum, "not_smaller": ops.maximum}
    if pick := choose("keep_aspect_ratio_policy", policy, policies):
        scale = reduce(pick, scales)
        products = to_float32(scale * ops.cast(ops.size_tensor(old), F64))
        lengths = tuple(sizes.maximum(n, 0) for n in ops.sizes_of(ops.cast(products + 0.5, I64)))
        scales = [scale] * len(old)
    return list(map(_Axis, old, lengths, scales))


def _scaled(old: Sequence[Size], scales: Value | None) -> list[_Axis]:
    if not scales or scales.type.count != len(old):
        raise ModelFileError(f"it needs a size or a scale for each of {len(old)} axes")
    return [_Axis(n, _scaled_length(n, scale), scale) for n, scale in zip(old, _scalars(scales))]


def _scaled_length(n: Size, scale: Value) -> Size:
    """floor(n * scale) in float32: a formula if that product is exact, or else read at run time."""
    if (factor := ops.known(scale)) is not None:
        require(0 < factor < 2**31, f"the scale {factor} is out of range")
        if factor % 1 == 0:
            return n * int(factor)
    if (ratio := ratios_of(ops.cast(scale, F32) * n)) is not None:
        length: Size = ratio.item().truncated()
    else:
        (length,) = ops.sizes_of(ops.cast(to_float32(scale * n), I64))
    return sizes.maximum(length, 0)


def _scalars(scales: Value) -> list[Value]:
    """Each scale as a float64, and a constant if it can be. Exporters often divide two sizes to get one."""
    if scales.rank == 1 and isinstance(scales.op, ops.Concat):
        return [scale for part in scales.node.inputs for scale in _scalars(part)]
    numbers: Sequence[float | None] = constant_ratios(scales) or [None] * ops.fixed(
        scales.type.count, "the number of scales"
    )
    if (contents := ops.known(scales)) is not None:
        numbers = contents.ravel().tolist()
    at_run_time = ops.unstack(ops.cast(ops.reshape(scales, [len(numbers)]), F64))
    return [x if number is None else ops.constant(number, F64) for x, number in zip(at_run_time, numbers)]


def _cropped(axes: Sequence[_Axis], roi: Value | None) -> list[_Axis]:
    ends = _scalars(roi) if roi else []
    require(len(ends) == 2 * len(axes), f"roi needs a start and an end for each of {len(axes)} axes")
    return [_Axis(a.n, a.length, a.scale, crop) for a, crop in zip(axes, zip(ends, ends[len(axes) :]))]
