"""Random numbers: element i is a hash of a key and i, so any thread can make any part of them."""

import math
import secrets

import numpy as np

from oarlock.ir import F64, Array, DType, Op, Shape, TensorType, Value, sizes
from oarlock.ops.elementwise import cast, cos, log, sqrt
from oarlock.ops.reshaping import reshape
from oarlock.ops.sources import constant, iota

_U64 = np.dtype(np.uint64)


class Entropy(Op, eq=False):
    """64 bits that are new in every run."""

    on_host = True

    def infer(self) -> TensorType:
        return TensorType(_U64, ())

    def reference(self) -> Array:
        return np.array(secrets.randbits(64), _U64)


def _mix(z: Value) -> Value:
    """The finaliser of SplitMix64."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def _bits(shape: Shape, seed: int | None) -> Value:
    key = Entropy()() if seed is None else _mix(constant(seed, _U64))
    return _mix(key + reshape(cast(iota(sizes.product(shape)) + 1, _U64), shape) * 0x9E3779B97F4A7C15)


def _fraction(bits: Value, dtype: DType) -> Value:
    """The leading bits as a number in [0, 1)."""
    kept = 53 if dtype == F64 else 24
    return cast(bits >> (64 - kept), dtype) * 2.0**-kept


def random_uniform(shape: Shape, dtype: DType, seed: int | None = None) -> Value:
    """In [0, 1). With a `seed`, every run gives the same numbers."""
    return _fraction(_bits(shape, seed), dtype)


def random_normal(shape: Shape, dtype: DType, seed: int | None = None) -> Value:
    """With mean 0 and variance 1, by the Box-Muller transform."""
    bits = _bits(shape, seed)
    return sqrt(-2 * log(1 - _fraction(bits, dtype))) * cos(2 * math.pi * _fraction(_mix(bits), dtype))
