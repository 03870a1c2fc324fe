"""Instruction sets as data, and which of them this machine runs."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as binding

from oarlock.errors import OarlockError
from oarlock.lang import Target
from oarlock.machine.core import Core


@dataclass(frozen=True, kw_only=True)
class Isa(Target, Core):
    """A core and its instructions. Until they are detected, its caches are those of a typical member."""

    name: str

    def __str__(self) -> str:
        return self.name


_X86 = "x86_64-unknown-linux-gnu"
SSE42 = Isa(
    name="sse4.2",
    arch="x86",
    triple=_X86,
    cpu="x86-64-v2",
    features="+sse4.2,+popcnt",
    vector_bytes=16,
    registers=16,
    l2_bytes=256 << 10,
)
AVX2 = Isa(
    name="avx2",
    arch="x86",
    triple=_X86,
    cpu="x86-64-v3",
    features="+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt,+movbe",
    vector_bytes=32,
    registers=16,
    l2_bytes=512 << 10,
    has_fma=True,
    has_f16c=True,
)
AVX512 = replace(
    AVX2,
    name="avx512",
    cpu="x86-64-v4",
    features=f"{AVX2.features},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl",
    vector_bytes=64,
    registers=32,
    has_masks=True,
    l2_bytes=1 << 20,
)
NEON = Isa(
    name="neon",
    arch="arm",
    triple="aarch64-unknown-linux-gnu",
    cpu="generic",
    features="+neon",
    vector_bytes=16,
    registers=32,
    l2_bytes=512 << 10,
    has_fma=True,
    has_f16c=True,
)
ISAS = {isa.name: isa for isa in (AVX512, AVX2, SSE42, NEON)}


@cache
def host_isas() -> tuple[Isa, ...]:
    """Every instruction set that this machine runs, the widest first."""
    triple = binding.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return (replace(NEON, triple=triple).with_detected_caches(),)
    present = binding.get_host_cpu_features()
    is_zen = binding.get_host_cpu_name() in ("znver4", "znver5", "znver6")
    found = [
        replace(isa, triple=triple, has_spare_adders=is_zen and isa.registers > 16).with_detected_caches()
        for isa in (AVX512, AVX2, SSE42)
        if all(present.get(feature[1:]) for feature in isa.features.split(","))
    ]
    if found and found[0].has_masks and present.get("avx512bf16"):
        found[0] = replace(found[0], features=f"{AVX512.features},+avx512bf16", has_bf16_dot=True)
    return tuple(found)


def host_isa() -> Isa:
    """The instruction set that OARLOCK_ISA names, or else this machine's widest."""
    available = {isa.name: isa for isa in host_isas()}
    if not available:
        raise OarlockError("this processor is not supported: it needs SSE4.2 or NEON")
    name = os.environ.get("OARLOCK_ISA") or next(iter(available))
    if name not in available:
        choices = ", ".join(available)
        raise OarlockError(f"OARLOCK_ISA is {name!r}, but this machine runs only: {choices}")
    return available[name]
