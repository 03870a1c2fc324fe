"""Softmax and the normalisation layers."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from oarlock.ir import Array, Op, TensorType, Value, compute_dtype, is_float, require
from oarlock.ops.elementwise import cast, exp, sqrt
from oarlock.ops.movement import along, normalize_axes, normalize_axis
from oarlock.ops.reduction import mean, reduce_max, reduce_sum


def _same_floats(x: TensorType, axes: Iterable[int]) -> TensorType:
    require(is_float(x.dtype), "it takes floats")
    require(all(0 <= axis < x.rank for axis in axes), "an axis is out of range")
    return x


class Softmax(Op):
    """exp(x) / sum(exp(x)) along `axis`."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return _same_floats(x, [self.axis])

    def reference(self, x: Array) -> Any:
        shifted = x.astype(np.float64) - x.max(self.axis, keepdims=True, initial=-np.inf)
        return np.exp(shifted - np.logaddexp.reduce(shifted, self.axis, keepdims=True))

    def lower(self, x: Value) -> Value:
        wide = cast(x, compute_dtype(x.dtype))
        e = exp(wide - reduce_max(wide, self.axis, keepdims=True))  # the shift keeps exp from overflowing
        return cast(e * (1 / reduce_sum(e, self.axis, keepdims=True)), x.dtype)


class Standardize(Op):
    """(x - mean) / sqrt(variance + epsilon) over `axes`: the core of layer, group and instance norm."""

    axes: tuple[int, ...]
    epsilon: float

    def infer(self, x: TensorType) -> TensorType:
        return _same_floats(x, self.axes)

    def reference(self, x: Array) -> Any:
        if not x.size:
            return x
        x = x.astype(np.float64)
        return (x - x.mean(self.axes, keepdims=True)) / np.sqrt(
            x.var(self.axes, keepdims=True) + self.epsilon
        )

    def lower(self, x: Value) -> Value:
        wide = cast(x, compute_dtype(x.dtype))
        centred = wide - mean(wide, self.axes, keepdims=True)  # E[x^2] - E[x]^2 would cancel
        variance = mean(centred * centred, self.axes, keepdims=True)
        return cast(centred * (1 / sqrt(variance + self.epsilon)), x.dtype)


def softmax(x: Value, axis: int = -1) -> Value:
    return Softmax(normalize_axis(axis, x.rank))(x)


def standardize(x: Value, axes: int | Iterable[int], epsilon: float) -> Value:
    return Standardize(tuple(sorted(normalize_axes(axes, x.rank))), epsilon)(x)


def batch_norm(
    x: Value, scale: Value, bias: Value, average: Value, variance: Value, epsilon: float, axis: int = 1
) -> Value:
    """Inference with stored statistics: one multiplier and one addend for each channel."""
    scale, bias, average, variance = (
        cast(v, compute_dtype(x.dtype)) for v in (scale, bias, average, variance)
    )
    factor = scale / sqrt(variance + epsilon)
    return x * along(cast(factor, x.dtype), axis, x.rank) + along(
        cast(bias - average * factor, x.dtype), axis, x.rank
    )
