"""The targets by name. A back end is imported on first use, which a start from the cache never makes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from oarlock.importing import importing

if TYPE_CHECKING:
    from oarlock.backends.cpu.isa import Isa
    from oarlock.backends.interface import Backend


@dataclass(frozen=True)
class TargetInfo:
    #: Its back end, given the host's instruction set and a precision.
    backend: Callable[[Isa, str], Backend[Any]]
    precisions: tuple[str, ...]
    #: Whether its kernels are assembled and cached with the model. If not, that waits for a run's shapes.
    assembles_ahead: bool


def _cpu(isa: Isa, precision: str) -> Backend[Any]:
    with importing:
        from oarlock.backends.cpu.backend import CpuBackend

    return CpuBackend(isa, precision)


def _cuda(isa: Isa, precision: str) -> Backend[Any]:
    with importing:
        from oarlock.backends.cuda.backend import CudaBackend

    return CudaBackend()


TARGETS = {
    "cpu": TargetInfo(_cpu, ("fp32", "bf16"), assembles_ahead=True),
    "cuda": TargetInfo(_cuda, ("fp32",), assembles_ahead=False),
}
