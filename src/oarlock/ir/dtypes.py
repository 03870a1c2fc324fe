"""Element types. They are NumPy's own dtypes, with bfloat16 from `ml_dtypes`."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from oarlock.errors import Unsupported

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = npt.DTypeLike
Array: TypeAlias = npt.NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

SHORT_NAMES: dict[DType, str] = {
    BOOL: "bool",
    **{np.dtype(f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
    F16: "f16",
    BF16: "bf16",
    F32: "f32",
    F64: "f64",
}
_CANONICAL = {dtype: dtype for dtype in SHORT_NAMES}  # equal dtypes need not be one object
_HINT = f"use one of {', '.join(dtype.name for dtype in SHORT_NAMES)}"


def as_dtype(spelling: DTypeLike) -> DType:
    """The supported dtype that NumPy knows by this spelling."""
    try:
        dtype = np.dtype(spelling).newbyteorder("=")
    except TypeError:
        raise Unsupported(f"{spelling!r} is not a dtype", _HINT) from None
    if dtype not in SHORT_NAMES:
        raise Unsupported(f"tensors of {dtype} are not supported", _HINT)
    return _CANONICAL[dtype]


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BF16


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def compute_dtype(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` happens: half precision is only for storage."""
    return F32 if dtype in (F16, BF16) else dtype


def value_range(dtype: DType) -> tuple[float, float]:
    """The least and greatest value of `dtype`: the identities of max and min."""
    if is_integer(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


def fits(numbers: Array, dtype: DType) -> bool:
    """Whether `dtype` holds all the numbers: exactly, or as floats that round but do not overflow."""
    if numbers.dtype == dtype or not numbers.size:
        return True
    if numbers.dtype == object:  # which is how NumPy keeps integers of over 64 bits
        if not all(type(n) in (int, float) and not 1e308 < abs(n) < np.inf for n in numbers.flat):
            return False
    elif numbers.dtype.kind not in "biu" and not is_float(numbers.dtype):
        return False
    with np.errstate(all="ignore"):
        if is_float(dtype):
            return bool((np.isinf(numbers.astype(dtype)) == np.isinf(numbers.astype(F64))).all())
        low, high = value_range(dtype)
        least, most = np.array([numbers.min(), numbers.max()], numbers.dtype).tolist()
        return bool(low <= least and most <= high and not (numbers % 1).any())
