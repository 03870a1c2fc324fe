"""Puts a compiled program on the device that the options name."""

from __future__ import annotations

import os
from typing import Any

from oarlock.driver.options import Options
from oarlock.importing import importing
from oarlock.program import Compiled
from oarlock.runtime.cpu import Cpu
from oarlock.runtime.executor import Device
from oarlock.runtime.ports import Port
from oarlock.runtime.variant import Variant


def prepare(compiled: Compiled, options: Options) -> Variant:
    return Variant(compiled, device_for(compiled, options))


def accept(port: Port, given: Any, options: Options) -> Any:
    """Only a model on a GPU takes arrays that are there."""
    if options.target == "cuda":
        from oarlock.runtime.cuda import arrays

        return arrays.accept(port, given)
    return port.accept(given)


def device_for(compiled: Compiled, options: Options) -> Device:
    if options.target == "cuda":
        with importing:
            from oarlock.runtime.cuda.device import Cuda

        return Cuda()
    if side := os.environ.get("OARLOCK_GUARD_PAGES"):
        with importing:
            from oarlock.runtime.guarded import GuardedCpu

        return GuardedCpu(compiled.objects, side)
    return Cpu(compiled.objects, options.threads)
