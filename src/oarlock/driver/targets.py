"""The targets by name. A back end is imported on first use, which a start from the cache never makes."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from logging import Logger
from typing import TYPE_CHECKING, Any

from oarlock.driver.cpu import on_cpu
from oarlock.errors import OarlockError
from oarlock.importing import importing
from oarlock.program import Compiled
from oarlock.runtime.ports import Port
from oarlock.runtime.variant import Variant

if TYPE_CHECKING:
    from oarlock.backends.cpu.isa import Isa
    from oarlock.backends.interface import Backend


@dataclass(frozen=True)
class TargetInfo:
    #: Its back end, given the host's instruction set and the precision of the layer at each place in a file.
    backend: Callable[[Isa, Callable[[str], str]], Backend[Any]]
    has_precisions: bool
    #: Whether its kernels are assembled and cached with the model. If not, that waits for a run's shapes.
    assembles_ahead: bool
    #: Makes a compiled program ready to run, on at most so many threads.
    prepare: Callable[[Compiled, int | None], Variant]
    #: What a caller gave, as an array that the target takes.
    accept: Callable[[Port, Any], Any] = Port.accept
    #: Whether a stream's state can stay in its buffers.
    keeps_in_place: bool = False
    #: Raises an `OarlockError` if its device cannot be used.
    require_device: Callable[[], None] = lambda: None


def _cpu(isa: Isa, precision: Callable[[str], str]) -> Backend[Any]:
    with importing:
        from oarlock.backends.cpu.backend import CpuBackend

    return CpuBackend(isa, precision)


def _cuda(isa: Isa, precision: Callable[[str], str]) -> Backend[Any]:
    with importing:
        from oarlock.backends.cuda.backend import CudaBackend

    return CudaBackend()


def _on_gpu(ordinal: int, compiled: Compiled, threads: int | None) -> Variant:
    with importing:
        from oarlock.driver.cuda.executor import GpuVariant

    return GpuVariant(compiled, ordinal)


def _require_gpu(ordinal: int) -> None:
    with importing:
        from oarlock.driver.cuda import nvidia

    nvidia.shared_driver(ordinal)


def _accept_on_gpu(ordinal: int, port: Port, given: Any) -> Any:
    from oarlock.driver.cuda.arrays import accept

    return accept(port, given, ordinal)


def target_named(name: str) -> TargetInfo:
    if name == "cpu":
        return TargetInfo(
            _cpu, has_precisions=True, assembles_ahead=True, prepare=on_cpu, keeps_in_place=True
        )
    if not (match := isinstance(name, str) and re.fullmatch("cuda(?::([0-9]{1,9}))?", name)):
        raise OarlockError(f"target must be cpu, cuda, or cuda:N for GPU number N, not {name!r}")
    ordinal = int(match[1] or 0)
    return TargetInfo(
        _cuda,
        has_precisions=False,
        assembles_ahead=False,
        prepare=partial(_on_gpu, ordinal),
        accept=partial(_accept_on_gpu, ordinal),
        require_device=partial(_require_gpu, ordinal),
    )


def gpu_target(device_id: int | str | None) -> str:
    """The name of the target that another library's `device_id` stands for."""
    return f"cuda:{device_id or 0}"


def is_usable(target: str, log: Logger) -> bool:
    """For those who, without the GPU that they ask for, say why and go on with the CPU."""
    try:
        target_named(target).require_device()
    except OarlockError as error:
        log.warning("Running on the CPU: %s", error)
        return False
    return True
