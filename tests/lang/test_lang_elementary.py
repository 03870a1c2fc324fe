"""Each elementary function keeps the error that it states, and its limits at 0, infinity and NaN."""

import math

import numpy as np
import pytest

from oarlock.backends.cpu.isa import host_isas
from oarlock.lang.elementwise import FUNCTIONS
from tests.lang.harness import apply

pytestmark = [
    pytest.mark.parametrize("isa", host_isas(), ids=str),
    pytest.mark.parametrize("dtype", [np.float32, np.float64]),
]

ULPS = {  # name: the oracle, on long doubles, and the bounds in float32 and float64
    "exp": (np.exp, 3, 3),
    "expm1": (np.expm1, 3, 3),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 5, 5),
    "tanh": (np.tanh, 4, 4),
    "sinh": (np.sinh, 3, 3),
    "cosh": (np.cosh, 3, 3),
    "log": (np.log, 2, 2),
    "log1p": (np.log1p, 2, 2),
    "asinh": (np.arcsinh, 3, 3),
    "acosh": (np.arccosh, 3, 3),
    "atanh": (np.arctanh, 3, 3),
    "cbrt": (np.cbrt, 2, 2),
    "erf": (np.vectorize(math.erf), 8, 8),
    "sin": (np.sin, 1, 3),
    "cos": (np.cos, 1, 3),
    "tan": (np.tan, 1, 5),
    "asin": (np.arcsin, 5, 5),
    "acos": (np.arccos, 5, 5),
    "atan": (np.arctan, 4, 4),
}


def limits(dtype):
    info = np.finfo(dtype)
    magnitudes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, 1e10, info.max, np.inf, np.nan]
    return np.array(magnitudes + [-m for m in magnitudes], dtype)


def samples(dtype, rng, count=4000):
    """Every magnitude, then denser where functions change their method or overflow."""
    anything = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    spreads = [rng.uniform(-reach, reach, count) for reach in (0.01, 1, 3, 8, 110, 760, 3e6)]
    near_zeros = [np.arange(count) * math.pi / 2, 1 + rng.normal(0, 1e-3, count)]
    dense = np.concatenate(spreads + near_zeros).astype(dtype)
    return np.concatenate([limits(dtype), anything[~np.isnan(anything)], dense])


def assert_within(ulps, actual, oracle, *inputs):
    with np.errstate(all="ignore"):
        exact = oracle(*[x.astype(np.longdouble) for x in inputs])
        rounded = exact.astype(actual.dtype)
        error = abs(actual - exact) / np.spacing(abs(rounded))
    special = ~np.isfinite(rounded) | (exact == 0)
    np.testing.assert_array_equal(actual[special], rounded[special])
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(rounded[exact == 0]))
    tiny = np.finfo(actual.dtype).tiny
    flushed = (abs(rounded) < tiny) & (abs(actual) < tiny)
    excess = np.where(special | flushed | (actual == rounded), 0, error / ulps)
    worst = np.argmax(excess)
    assert excess[worst] <= 1, f"{error[worst]} ULP at {[x[worst] for x in inputs]}"


@pytest.mark.parametrize("name", ULPS)
def test_error_in_ulps(name, dtype, isa, rng):
    oracle, *bounds = ULPS[name]
    x = samples(dtype, rng)
    assert_within(bounds[dtype == np.float64], apply(FUNCTIONS[name], isa, x), oracle, x)


def pairs(dtype, rng):
    a, b = (grid.ravel() for grid in np.meshgrid(limits(dtype), limits(dtype)))
    return np.r_[a, samples(dtype, rng)], np.r_[b, rng.choice(samples(dtype, rng), 50000)]


def test_atan2(dtype, isa, rng):
    y, x = pairs(dtype, rng)
    assert_within(4, apply(FUNCTIONS["atan2"], isa, y, x[: len(y)]), np.arctan2, y, x[: len(y)])


def test_power(dtype, isa, rng):
    x, y = pairs(dtype, rng)
    y = y[: len(x)]
    y[1000::3] = np.rint(y[1000::3])
    with np.errstate(all="ignore"):
        growth = np.nan_to_num(abs(y * np.log(abs(x))))
    bound = 1 if dtype == np.float32 else 2 + growth / 64
    assert_within(bound, apply(FUNCTIONS["power"], isa, x, y), np.power, x, y)


@pytest.mark.parametrize("exponent", [0.5, 2, 3])
def test_power_with_a_constant_exponent(exponent, dtype, isa, rng):
    x = samples(dtype, rng)
    actual = apply(lambda x: FUNCTIONS["power"](x, exponent), isa, x)
    assert_within(2, actual, lambda x: np.power(x, np.full_like(x, exponent)), x)


@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_saturation_is_exact(name, dtype, isa):
    x = np.array([-1e30, -20, 20, np.inf], dtype)
    assert apply(FUNCTIONS[name], isa, x).tolist() == [-1, -1, 1, 1]
