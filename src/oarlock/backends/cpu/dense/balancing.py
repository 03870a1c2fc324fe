"""Scales the rows and columns of a weight matrix to one size, as the paired tile needs them."""

import numpy as np

from oarlock.ir import F32, Array

_NEGLIGIBLE = 2.0**-10
_LEAST_USED, _MEAN_USED = 1 / 2, 7 / 8  # of the terms: by every column, and on average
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
    """Whether every column of weights[..., columns] draws on most of its terms.

    Pairs err in proportion to a whole row of activations. A plain sum errs only in proportion to those that
    a column uses, which is far less if it selects a few.
    """
    if not max(-weights.min(), weights.max()) < _LARGEST_WEIGHT:
        return False
    b, gains, scales = balanced(weights.reshape(-1, weights.shape[-1]))
    is_alive = scales[0] > scales.max() * _NEGLIGIBLE  # training leaves some columns as specks
    used = np.count_nonzero(np.abs(b) > _NEGLIGIBLE, axis=0)[is_alive]
    terms = np.count_nonzero(gains)
    return bool(used.size and used.min() > terms * _LEAST_USED and used.mean() > terms * _MEAN_USED)


def _rms_power_of_two(x: Array, axis: int) -> Array:
    """The power of two nearest the root mean square, or 0 for zeros and denormals."""
    rms = np.sqrt(np.mean(np.square(x, dtype=np.float64), axis, keepdims=True))
    powers: Array = np.where(rms < _LEAST_NORMAL, 0, np.exp2(np.round(np.log2(rms)))).astype(F32)
    return powers


def _reciprocal(x: Array) -> Array:
    return np.where(x == 0, 0, 1 / x)
