"""Scales the rows and columns of a weight matrix to one size, as the paired tile needs them."""

import numpy as np

from oarlock.ir import F32, Array

_LEAST_FLATNESS = 0.4  # mean |b| / rms b: 0.8 for normal weights, and near 0 for a selection matrix
_SAMPLED_ROWS = 512
_LARGEST_WEIGHT = 2.0**20
_LEAST_NORMAL = 2.0**-125


def balanced(weights: Array) -> tuple[Array, Array, Array]:
    """b, gains and scales such that weights = gains * b * scales, with b's rows and columns of rms near 1."""
    with np.errstate(all="ignore"):
        scales = _rms_power_of_two(weights, -2)
        gains = _rms_power_of_two(weights := weights * _reciprocal(scales), -1)
        weights *= _reciprocal(gains)
    return weights, gains, scales


def is_flat(weights: Array) -> bool:
    """Whether weights[..., columns] are dense. If a few stand out, a plain sum errs far less than pairs."""
    if not max(-weights.min(), weights.max()) < _LARGEST_WEIGHT:
        return False
    matrix = weights.reshape(-1, weights.shape[-1])
    sample, gains, scales = balanced(matrix[:: -(-len(matrix) // _SAMPLED_ROWS)])
    live = sample.size * np.mean(scales != 0) * np.mean(gains != 0)
    return bool(np.abs(sample).sum() > _LEAST_FLATNESS * np.sqrt(np.square(sample).sum() * live))


def _rms_power_of_two(x: Array, axis: int) -> Array:
    """The power of two nearest the root mean square, or 0 for zeros and denormals."""
    rms = np.sqrt(np.mean(np.square(x, dtype=np.float64), axis, keepdims=True))
    powers: Array = np.where(rms < _LEAST_NORMAL, 0, np.exp2(np.round(np.log2(rms)))).astype(F32)
    return powers


def _reciprocal(x: Array) -> Array:
    return np.where(x == 0, 0, 1 / x)
