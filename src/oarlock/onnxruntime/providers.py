"""Execution providers. The CPU's and CUDA's stand for Oarlock's two targets."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from oarlock.driver.targets import gpu_target, is_usable
from oarlock.onnxruntime.errors import BadValue

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]] | None

_log = logging.getLogger("oarlock")


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    """Without CUDA's: packages that find it here choose it unasked, and bind the GPU's memory."""
    return [CPU]


def get_device() -> str:
    return "CPU"


def chosen(providers: Providers, options: ProviderOptions) -> dict[str, dict[str, str]]:
    """The providers that a session gets, best first, each with its options. The CPU's is always the last."""
    for name, settings in _paired(providers, options):
        if name == CPU:
            break
        if name != CUDA:
            _log.warning("Oarlock has no %s, and goes on to the next provider", name)
        elif is_usable(gpu_target(settings.get("device_id")), _log):
            return {CUDA: {"device_id": "0"} | {str(k): str(v) for k, v in settings.items()}, CPU: {}}
    return {CPU: {}}


def target_of(providers: Mapping[str, Mapping[str, str]]) -> str:
    """The target of a session that has got these."""
    return gpu_target(providers[CUDA]["device_id"]) if CUDA in providers else "cpu"


def _paired(providers: Providers, options: ProviderOptions) -> list[tuple[str, Mapping[Any, Any]]]:
    if providers is None:
        return []
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise BadValue(f"providers takes a list, not {providers!r}")
    if options is not None and not (isinstance(options, Sequence) and len(options) == len(providers)):
        raise BadValue("provider_options takes a list with a dict for each provider")
    pairs = []
    for given in providers if options is None else zip(providers, options):
        match given:
            case str():
                pairs.append((given, dict[Any, Any]()))
            case (str() as name, Mapping() as settings):
                pairs.append((name, dict(settings)))
            case _:
                raise BadValue(f"a provider is a name, or a name with a dict of options, not {given!r}")
    return list(pairs)
