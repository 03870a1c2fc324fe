"""Scales the rows and columns of a weight matrix to one size, as the paired tile needs them."""

import numpy as np

from oarlock.ir import F32, Array

_SMALL = 1 / 16
#: A column this much smaller than the largest is one that training has given up.
DEAD = 2.0**-24
_MOST_IGNORED = 1 / 4  # of the terms, in a column that is not selective
_MOST_SELECTIVE = 1 / 32  # of the columns
_LARGEST_WEIGHT = 2.0**20
_LEAST_NORMAL = 2.0**-125


def balanced(weights: Array) -> tuple[Array, Array, Array]:
    """b, gains and scales such that weights = gains * b * scales, with b's rows and columns of rms near 1."""
    with np.errstate(all="ignore"):
        scales = _rms_power_of_two(weights, -2)
        gains = _rms_power_of_two(weights := weights * _reciprocal(scales), -1)
        weights *= _reciprocal(gains)
        largest = gains.max(-2, keepdims=True)
        return weights, gains * _reciprocal(largest), scales * largest  # no gain makes a term overflow


def ignored_terms(b: Array, gains: Array, scales: Array) -> Array:
    """[..., 1, columns]: how many terms each column of balanced weights ignores, small ones in part.

    Pairs err in proportion to a whole row of activations, and a plain sum in proportion to the terms that
    a column uses.
    """
    used = np.minimum(np.abs(b), _SMALL).sum(-2, keepdims=True) / _SMALL
    return np.where(scales > DEAD * scales.max(), np.count_nonzero(gains, axis=-2, keepdims=True) - used, 0)


def is_dense(weights: Array) -> bool:
    """Whether weights[..., columns] are of ordinary size, and hardly any column is selective."""
    if not max(-weights.min(), weights.max()) < _LARGEST_WEIGHT:
        return False
    matrix = weights.reshape(-1, weights.shape[-1])
    is_selective = ignored_terms(*balanced(matrix)) > _MOST_IGNORED * len(matrix)
    return bool(is_selective.mean() <= _MOST_SELECTIVE)


def _rms_power_of_two(x: Array, axis: int) -> Array:
    """The power of two nearest the root mean square, or 0 for zeros and denormals."""
    rms = np.sqrt(np.mean(np.square(x, dtype=np.float64), axis, keepdims=True))
    powers: Array = np.where(rms < _LEAST_NORMAL, 0, np.exp2(np.round(np.log2(rms)))).astype(F32)
    return powers


def _reciprocal(x: Array) -> Array:
    return np.where(x == 0, 0, 1 / x)
