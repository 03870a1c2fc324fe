"""Instruction sets as data, and which of them this machine runs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import llvmlite.binding as binding

from oarlock.errors import OarlockError
from oarlock.lang import Target
from oarlock.linker import TRIPLE
from oarlock.machine import arm
from oarlock.machine.core import Core


@dataclass(frozen=True, kw_only=True)
class Isa(Target, Core):
    """A core and its instructions. Until they are detected, its caches are those of a typical member."""

    name: str

    def __str__(self) -> str:
        return self.name

    def with_those_of(self, present: Mapping[str, bool], extensions: Mapping[str, str]) -> Isa:
        """With the `extensions` that are `present`. They map LLVM's names to our fields."""
        found = {name: field for name, field in extensions.items() if present.get(name)}
        flags: dict[str, Any] = dict.fromkeys(found.values(), True)
        return replace(self, features=",+".join([self.features, *found]), **flags)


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

#: For each instruction set, LLVM's names of its extensions, and our fields for them.
EXTENSIONS = {
    "avx512": dict(avx512bf16="has_bf16_dot", avx512vnni="has_byte_dot", avx512vbmi="has_byte_permutes"),
    "avx2": dict(avxvnni="has_byte_dot"),
    "neon": dict(dotprod="has_byte_dot", bf16="has_bf16_dot", lse="has_atomic_updates"),
}


@cache
def host_isas() -> tuple[Isa, ...]:
    """Every instruction set that this machine runs, the widest first."""
    if TRIPLE.startswith(("aarch64", "arm64")):
        neon = replace(NEON, triple=TRIPLE).with_detected_caches()
        return (neon.with_those_of(arm.present(), EXTENSIONS["neon"]),)
    present = binding.get_host_cpu_features()
    is_zen = binding.get_host_cpu_name() in ("znver4", "znver5", "znver6")
    found = [
        replace(isa, triple=TRIPLE, has_spare_adders=is_zen and isa.registers > 16).with_detected_caches()
        for isa in (AVX512, AVX2, SSE42)
        if all(present.get(feature[1:]) for feature in isa.features.split(","))
    ]
    if found and found[0].has_masks:
        found[0] = found[0].with_those_of(present, EXTENSIONS["avx512"])
    if present.get("avxvnni"):
        found.insert(
            len(found) - 2, replace(found[-2], name="avx-vnni").with_those_of(present, EXTENSIONS["avx2"])
        )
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
