"""The types of the kernel language, how LLVM spells them, and what a target can do."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Scalar: TypeAlias = bool | int | float

boolean: DType = np.dtype(np.bool_)
i8: DType = np.dtype(np.int8)
i16: DType = np.dtype(np.int16)
i32: DType = np.dtype(np.int32)
i64: DType = np.dtype(np.int64)
u8: DType = np.dtype(np.uint8)
u16: DType = np.dtype(np.uint16)
u32: DType = np.dtype(np.uint32)
u64: DType = np.dtype(np.uint64)
f16: DType = np.dtype(np.float16)
bf16: DType = np.dtype(ml_dtypes.bfloat16)
f32: DType = np.dtype(np.float32)
f64: DType = np.dtype(np.float64)

HALVES = frozenset({f16, bf16})  # storage types: a register holds their bits in an i16
SIGNED = {1: i8, 2: i16, 4: i32, 8: i64}  # by size in bytes
UNSIGNED = {1: u8, 2: u16, 4: u32, 8: u64}


@dataclass(frozen=True, kw_only=True)
class Target:
    """What the language must know of a processor to choose its instructions."""

    arch: Literal["x86", "arm", "ptx"]
    triple: str
    cpu: str
    features: str
    has_masks: bool = False  # mask registers: AVX-512
    has_fma: bool = False
    has_f16c: bool = False  # converts between fp32 and fp16 in one instruction
    has_bf16_dot: bool = False  # AVX512-BF16, or Arm's BF16
    has_byte_dot: bool = False  # VNNI, or Arm's dot products
    has_byte_permutes: bool = False  # AVX512-VBMI
    has_atomic_updates: bool = False  # Arm's LSE: one instruction in place of a loop

    @property
    def system(self) -> Literal["linux", "macos", "windows"]:
        return "windows" if "-windows" in self.triple else "macos" if "-apple" in self.triple else "linux"


@dataclass(frozen=True)
class Pointer:
    """The type of a pointer to `dtype` in an LLVM address space."""

    dtype: DType
    space: int = 0

    @property
    def spelling(self) -> str:
        return f"ptr addrspace({self.space})" if self.space else "ptr"


@cache
def spell(dtype: DType, lanes: int = 1) -> str:
    """LLVM's name for `lanes` elements of `dtype` in a register."""
    if lanes > 1:
        return f"<{lanes} x {spell(dtype)}>"
    return {boolean: "i1", f32: "float", f64: "double"}.get(dtype, f"i{8 * dtype.itemsize}")


@cache
def mangle(dtype: DType, lanes: int = 1) -> str:
    """The suffix that selects an overloaded intrinsic, as in llvm.sqrt.v16f32."""
    element = {f32: "f32", f64: "f64"}.get(dtype, spell(dtype))
    return f"v{lanes}{element}" if lanes > 1 else element


def represent(value: Scalar, dtype: DType) -> Scalar:
    """The nearest value that `dtype` holds; integers wrap."""
    if dtype.kind in "iu":
        span = 1 << 8 * dtype.itemsize
        lowest = -(span >> 1) if dtype.kind == "i" else 0
        return (int(value) - lowest) % span + lowest
    if dtype.kind == "b":
        return bool(value)
    with np.errstate(over="ignore"):
        return float(dtype.type(value))


def literal(value: Scalar, dtype: DType) -> str:
    """LLVM's spelling of one element, which `dtype` must hold exactly."""
    if dtype.kind in "iu":
        return str(value)
    if dtype.kind == "b":
        return "true" if value else "false"
    if dtype in HALVES:
        return str(np.array(value, dtype).view(u16))
    return "0x" + struct.pack(">d", value).hex()  # floats too are written as a double's bits
