"""How far one set of outputs is from another."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.ir.dtypes import Array, is_float


def relative_error(actual: Array, expected: Array) -> float:
    """|actual - expected| / |expected| in the L2 norm.

    It is infinite unless the shapes, the integers, and the NaNs and infinities all agree exactly.
    """
    if actual.shape != expected.shape:
        return np.inf
    if not is_float(expected.dtype):
        return 0.0 if np.array_equal(actual, expected) else np.inf
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    difference, size = np.linalg.norm(a[finite] - b[finite]), np.linalg.norm(b[finite])
    return float(difference / size if size else difference)


def errors_between(actual: Sequence[Array], expected: Sequence[Array]) -> list[float]:
    return [_error_of_output(a, b) for a, b in zip(actual, expected, strict=True)]


def _error_of_output(actual: Any, expected: Any) -> float:
    """An output may be a sequence, or an optional that is empty."""
    if actual is None or expected is None:
        return 0.0 if actual is expected else np.inf
    if isinstance(expected, list):
        return worst_error(actual, expected) if len(actual) == len(expected) else np.inf
    return relative_error(actual, expected)


def worst_error(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    return max(errors_between(actual, expected), default=0.0)
