"""The instructions that a tile can multiply with, as data."""

from __future__ import annotations

from dataclasses import dataclass, replace

from oarlock import lang
from oarlock.backends.cpu.isa import Isa
from oarlock.ir import BF16, F32, I32, DType
from oarlock.lang import Val, bitcast, i8, i16, u8


@dataclass(frozen=True)
class Dot:
    """Adds `terms` products of an `a` and a `b` to each lane of a `total`."""

    a: DType
    b: DType
    total: DType
    terms: int
    #: Those of a weight in memory. If they are fewer than `b` has, it is widened in registers.
    weight_bits: int
    #: Its type, if that is a float of 16 bits. Otherwise a narrow weight is an integer.
    half: DType | None = None

    @classmethod
    def of_floats(cls, dtype: DType) -> Dot:
        return (
            cls(BF16, BF16, F32, 2, 16) if dtype == BF16 else cls(dtype, dtype, dtype, 1, 8 * dtype.itemsize)
        )

    @classmethod
    def of_words(cls, isa: Isa) -> Dot:
        return cls(i16, i16, I32, 2 if isa.arch == "x86" else 1, 16)

    @classmethod
    def of_bytes(cls, isa: Isa) -> Dot:
        """Without VNNI, x86 multiplies bytes only with saturation. So they are widened."""
        if not isa.has_byte_dot:
            return cls.of_words(isa).on_weights_of(8)
        return cls(u8 if isa.arch == "x86" else i8, i8, I32, 4, 8)

    def on_weights_of(self, bits: int) -> Dot:
        return replace(self, weight_bits=bits)

    def on_halves(self, dtype: DType) -> Dot:
        return replace(self, weight_bits=16, half=dtype)

    @property
    def widens(self) -> bool:
        return self.weight_bits < 8 * self.b.itemsize

    @property
    def latency(self) -> int:
        return 6 if self.a == BF16 else 4

    def shift_of(self, codes: DType) -> int:
        """What is added to codes so that they fit `a`."""
        return {(u8, i8): -128, (i8, u8): 128}.get((codes, self.a), 0)

    def is_fused(self, isa: Isa) -> bool:
        """Whether it is one instruction. If not, the products need a register."""
        return isa.has_byte_dot or isa.arch == "arm" if self.total == I32 else isa.has_fma

    def __str__(self) -> str:
        operand = "bf16 " if self.a == BF16 else f"int{8 * self.a.itemsize} " if self.total == I32 else ""
        return operand + f"{self.weight_bits}-bit weights " * self.widens

    def __call__(self, a: Val, b: Val, total: Val) -> Val:
        """`a` holds the bits of one lane's terms in each lane."""
        if self.total == I32:
            return lang.dot_integers(bitcast(a, self.a), b, total)
        return lang.fma(a, b, total) if self.terms == 1 else lang.dot_pairs(a, bitcast(b, F32), total)
