"""The associative functions by which reductions, scans, pools and scatters combine elements."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from oarlock.ir import BOOL, I32, DType, Value, require, value_range
from oarlock.ops.elementwise import cast, equal, where

#: The name of the elementwise function that combines two elements.
Combiner: TypeAlias = Literal["add", "multiply", "maximum", "minimum"]

COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
}


def identity_of(combine: Combiner, dtype: DType) -> float:
    low, high = value_range(dtype)
    return {"add": 0, "multiply": 1, "maximum": low, "minimum": high}[combine]


def require_combinable(combine: Combiner, dtype: DType) -> None:
    require(combine in COMBINERS, f"{combine!r} is none of {', '.join(COMBINERS)}")
    require(dtype != BOOL or combine in ("maximum", "minimum"), f"bool cannot be combined by {combine}")


def product_of_others(x: Value, over_group: Callable[[Combiner, Value], Value]) -> Value:
    """The slope of a product in each of its factors, which is not product / factor where one is 0.

    `over_group(combine, v)` gives each element of v the combination of all that it is multiplied with.
    """
    is_zero = equal(x, 0)
    factors, zeros = where(is_zero, 1, x), cast(is_zero, I32)
    return where(over_group("add", zeros) > zeros, 0, over_group("multiply", factors) / factors)
