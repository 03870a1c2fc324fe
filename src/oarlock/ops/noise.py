"""Random numbers: element i is a hash of a key and i, so any thread can make any part of them."""

import math
import secrets

import numpy as np

from oarlock.ir import (
    F64,
    Array,
    DType,
    Op,
    Shape,
    Size,
    TensorType,
    Value,
    compute_dtype,
    is_float,
    require,
    sizes,
    value_range,
)
from oarlock.ops.elementwise import cast, cos, exp, log, minimum, sqrt
from oarlock.ops.ordering import search_sorted
from oarlock.ops.reduction import reduce_max
from oarlock.ops.reshaping import reshape
from oarlock.ops.scans import cumsum
from oarlock.ops.slicing import slice_axis
from oarlock.ops.sources import constant, iota

_U64 = np.dtype(np.uint64)
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # its fraction, in 64 bits


class Entropy(Op, eq=False):
    """64 bits that are new in every run."""

    opaque = True

    def infer(self) -> TensorType:
        return TensorType(_U64, ())

    def reference(self) -> Array:
        return np.array(secrets.randbits(64), _U64)


class Seed(Op):
    """64 bits that are the same in every run."""

    number: int

    def infer(self) -> TensorType:
        return TensorType(_U64, ())

    def reference(self) -> Array:
        return np.array(self.number % 2**64, _U64)

    def lower(self) -> Value:
        return constant(self.reference())


def _mix(z: Value) -> Value:
    """The finaliser of SplitMix64."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def random_key(seed: int, *counters: Value) -> Value:
    """A seed that gives other numbers for each value of the counters."""
    key = _mix(Seed(int(seed))())
    for counter in counters:
        key = _mix(key + cast(counter + 1, _U64) * _GOLDEN_RATIO)
    return key


def _bits(shape: Shape, seed: int | Value | None) -> Value:
    key = Entropy()() if seed is None else seed if isinstance(seed, Value) else random_key(seed)
    return _mix(key + reshape(cast(iota(sizes.product(shape)) + 1, _U64), shape) * _GOLDEN_RATIO)


def _fraction(bits: Value, dtype: DType) -> Value:
    """The leading bits as a number in [0, 1), in the dtype in which `dtype` is computed."""
    require(is_float(dtype), f"these random numbers are floats, not {dtype}")
    kept = 53 if dtype == F64 else 24
    return cast(bits >> (64 - kept), compute_dtype(dtype)) * 2.0**-kept


def random_uniform(
    shape: Shape, dtype: DType, seed: int | Value | None = None, low: float = 0, high: float = 1
) -> Value:
    """In [low, high). The same `seed`, a number or a `random_key`, gives the same numbers."""
    u = _fraction(_bits(shape, seed), dtype)
    drawn = cast((u * (high / 2 - low / 2) + low / 2) * 2, dtype)  # high - low may overflow
    with np.errstate(over="ignore"):
        first, end = np.array([low, high]).astype(dtype)
    return minimum(drawn, np.nextafter(end, first)) if low < high else drawn  # rounding may reach `high`


def random_normal(
    shape: Shape, dtype: DType, seed: int | Value | None = None, mean: float = 0, deviation: float = 1
) -> Value:
    """By the Box-Muller transform."""
    bits = _bits(shape, seed)
    standard = sqrt(-2 * log(1 - _fraction(bits, dtype))) * cos(2 * math.pi * _fraction(_mix(bits), dtype))
    return cast(standard * deviation + mean, dtype)


def random_integers(shape: Shape, dtype: DType, seed: int | None, low: int, high: int) -> Value:
    """In [low, high). No number is likelier than another by more than 1 in 2**64."""
    least, most = value_range(dtype)
    require(
        not is_float(dtype) and least <= low < high <= most + 1, f"[{low}, {high}) is not a range of {dtype}"
    )
    bits, count = _bits(shape, seed), int(high) - int(low)
    return cast((bits % count if count < 2**64 else bits) + int(low) % 2**64, dtype)


def random_classes(logits: Value, count: Size, seed: int | Value | None = None) -> Value:
    """For each row, the classes in whose parts of the distribution `count` uniform numbers fall."""
    wide = cast(logits, F64)
    ends = cumsum(exp(wide - reduce_max(wide, 1, keepdims=True)), 1)
    u = random_uniform((logits.shape[0], count), F64, seed) * slice_axis(ends, 1, -1, None)
    return minimum(search_sorted(ends, u, right=True), logits.shape[1] - 1)
