"""Puts a compiled program on the CPU, with the evaluator that the whole process shares."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from llvmlite.binding import get_host_cpu_features

from oarlock.backends.cpu.isa import host_isas
from oarlock.driver import disk_cache
from oarlock.driver.once import once
from oarlock.importing import importing
from oarlock.machine.parallel import meanwhile
from oarlock.program import Compiled
from oarlock.runtime.cpu import CpuVariant
from oarlock.runtime.evaluator import Evaluator

_evaluators: list[Evaluator] = []


def on_cpu(compiled: Compiled, threads: int | None) -> CpuVariant:
    if side := os.environ.get("OARLOCK_GUARD_PAGES"):
        with importing:
            from oarlock.runtime.guarded import GuardedVariant

        return GuardedVariant(compiled, evaluator(), side)
    return CpuVariant(compiled, evaluator(), threads)


def evaluator() -> Evaluator:
    def make() -> Evaluator:
        if not _evaluators:
            _evaluators.append(Evaluator(_object_code()))
        return _evaluators[0]

    return once(Evaluator, make)


def evaluator_meanwhile() -> AbstractContextManager[None]:
    """Compiles the evaluator on another core, which has nothing to do while a graph is read and rewritten."""
    return nullcontext() if _evaluators else meanwhile(evaluator)


def _object_code() -> bytes:
    isa = host_isas()[-1]
    if isa.arch == "x86" and get_host_cpu_features().get("prfchw"):
        isa = replace(isa, features=f"{isa.features},+prfchw")

    def compiled() -> bytes:
        with importing:
            from oarlock.backends import llvm
            from oarlock.backends.cpu.evaluator import write_evaluator

        return llvm.compile_object(write_evaluator(isa), isa)

    return disk_cache.cached(
        disk_cache.key("evaluator", disk_cache.source_fingerprint(), repr(isa)), compiled
    )
