"""The instruction sets that a library can hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from oarlock.backends.cpu.isa import AVX2, AVX512, EXTENSIONS, NEON, SSE42, Isa
from oarlock.errors import OarlockError, closest
from oarlock.exporting.native.processor import FEATURES
from oarlock.lang import Target


@dataclass(frozen=True)
class InstructionSet:
    isa: Isa
    #: Whether it is worth holding only for a model with small integers or a lower precision.
    is_for_narrow_numbers: bool = False
    #: Features that tell its processors from others, and that its code does not use.
    marks: tuple[str, ...] = ()

    @property
    def needs(self) -> int:
        return sum(FEATURES[name] for name in (*self.isa.features.replace("+", "").split(","), *self.marks))


def _with(isa: Isa, name: str, *extensions: str) -> Isa:
    return replace(isa, name=name).with_those_of(dict.fromkeys(extensions, True), EXTENSIONS[isa.name])


_ALL_OF_AVX512 = _with(AVX512, "avx512-bf16", "avx512bf16", "avx512vnni", "avx512vbmi")
#: The best first.
_SETS = [
    InstructionSet(replace(_ALL_OF_AVX512, name="zen4", has_spare_adders=True), marks=("sse4a",)),
    InstructionSet(_ALL_OF_AVX512, is_for_narrow_numbers=True),
    InstructionSet(_with(AVX512, "avx512-vnni", "avx512vnni"), is_for_narrow_numbers=True),
    InstructionSet(AVX512),
    InstructionSet(_with(AVX2, "avx-vnni", "avxvnni"), is_for_narrow_numbers=True),
    InstructionSet(AVX2),
    InstructionSet(SSE42),
    InstructionSet(_with(NEON, "neon-bf16", "dotprod", "bf16"), is_for_narrow_numbers=True),
    InstructionSet(_with(NEON, "neon-dot", "dotprod"), is_for_narrow_numbers=True),
    InstructionSet(NEON),
]


def instruction_sets(baseline: Target, names: Sequence[str] = ()) -> list[InstructionSet]:
    """Those of a platform, or those of them that are named. The best come first."""
    sets = {x.isa.name: x for x in _SETS if x.isa.arch == baseline.arch}
    for name in names:
        if name not in sets:
            raise OarlockError(f"this platform has no instruction set {name!r}", closest(name, sets))
    chosen = (x for name, x in sets.items() if name in names or not names)
    return [replace(x, isa=replace(x.isa, triple=baseline.triple)) for x in chosen]
