"""The targets by name. A back end is imported on first use, which a start from the cache never makes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from logging import Logger
from typing import TYPE_CHECKING, Any

from oarlock.driver.cpu import on_cpu
from oarlock.errors import OarlockError, Unsupported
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


def _cpu(isa: Isa, precision: Callable[[str], str]) -> Backend[Any]:
    with importing:
        from oarlock.backends.cpu.backend import CpuBackend

    return CpuBackend(isa, precision)


def _cuda(isa: Isa, precision: Callable[[str], str]) -> Backend[Any]:
    with importing:
        from oarlock.backends.cuda.backend import CudaBackend

    return CudaBackend()


def _on_gpu(compiled: Compiled, threads: int | None) -> Variant:
    with importing:
        from oarlock.driver.cuda.executor import GpuVariant

    return GpuVariant(compiled)


def _accept_on_gpu(port: Port, given: Any) -> Any:
    from oarlock.driver.cuda.arrays import accept

    return accept(port, given)


def require_first_gpu(device_id: int | None) -> None:
    if device_id:
        raise Unsupported(f"Oarlock uses GPU 0, not {device_id}", "choose it with CUDA_VISIBLE_DEVICES")


def gpu_if_usable(device_id: int, log: Logger) -> str:
    """The target for those who, without the GPU that they ask for, say why and go on with the CPU."""
    with importing:
        from oarlock.driver.cuda import nvidia

    try:
        require_first_gpu(device_id)
        nvidia.shared_driver()
    except OarlockError as error:
        log.warning("Running on the CPU: %s", error)
        return "cpu"
    return "cuda"


TARGETS = {
    "cpu": TargetInfo(_cpu, has_precisions=True, assembles_ahead=True, prepare=on_cpu, keeps_in_place=True),
    "cuda": TargetInfo(
        _cuda, has_precisions=False, assembles_ahead=False, prepare=_on_gpu, accept=_accept_on_gpu
    ),
}
