"""Resizing, and sampling at positions that come from tensors."""

from typing import Any

from oarlock import ops
from oarlock.frontends.onnx.registry import Floats, Ints, choose, floats, maps
from oarlock.ir import Shape, Size, Value, require, sizes


@maps("Resize", since=11)
def resize(
    X: Value,
    roi: Value | None = None,
    scales: Floats = (),
    sizes: Shape = (),
    *,
    antialias: bool = False,
    axes: Ints | None = None,
    coordinate_transformation_mode: Any = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: Any = "nearest",
    nearest_mode: Any = "round_prefer_floor",
) -> Value:
    listed = ops.normalize_axes(range(X.rank) if axes is None else axes, X.rank)
    old = [X.shape[axis] for axis in listed]
    require(len(sizes or scales) == len(old), f"it needs a size or a scale for each of {len(old)} axes")
    if not sizes:
        stretches = list(map(ops.Stretch.by, scales, old))
    elif keep_aspect_ratio_policy == "stretch":
        stretches = list(map(ops.Stretch, sizes))
    else:
        stretches = _in_proportion(old, sizes, keep_aspect_ratio_policy)
    if roi and coordinate_transformation_mode == "tf_crop_and_resize":
        crops = zip(floats(roi)[: len(old)], floats(roi)[len(old) :], strict=True)
        stretches = [ops.Stretch(s.length, s.scale, crop) for s, crop in zip(stretches, crops, strict=True)]
    how = ops.Interpolation(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        exclude_outside,
        antialias,
        extrapolation_value,
    )
    return ops.resize(X, dict(zip(listed, stretches, strict=True)), how)


def _in_proportion(old: list[Size], limits: Shape, policy: str) -> list[ops.Stretch]:
    """The one scale that is the least or greatest of limit / n, over the denominator that they share."""
    pick = choose(
        "keep_aspect_ratio_policy", policy, {"not_larger": sizes.minimum, "not_smaller": sizes.maximum}
    )
    down = sizes.product(old)
    up, *others = (limit * sizes.floor_div(down, n) for limit, n in zip(limits, old, strict=True))
    for other in others:
        up = pick(up, other)
    return [ops.Stretch(sizes.floor_div(2 * n * up + down, 2 * down), (up, down)) for n in old]


@maps("Upsample", since=7)
@maps("Resize", since=10)
def upsample(X: Value, scales: Floats, *, mode: str = "nearest") -> Value:
    filter = choose("mode", mode, {"nearest": "nearest", "linear": "linear", "bilinear": "linear"})
    for axis, (scale, n) in enumerate(zip(scales, X.shape, strict=True)):
        if scale < 1:  # shrinking rounds up
            X = ops.resize(X, {axis: ops.Stretch.by(scale, n)}, ops.Interpolation(filter, rounding="ceil"))
    grown = {axis: ops.Stretch.by(scale, X.shape[axis]) for axis, scale in enumerate(scales) if scale >= 1}
    return ops.resize(X, grown, ops.Interpolation(filter))
