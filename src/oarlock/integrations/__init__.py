"""Makes other packages run their models on Oarlock."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any

from oarlock.errors import OarlockError, Unsupported, closest
from oarlock.importing import importing


@dataclass(frozen=True)
class Host:
    """A package that we plug into. A plug that relies on its internals names the oldest release that fits."""

    plug: str
    oldest: tuple[int, int] | None = None  # None: it need not be installed


HOSTS = {
    "rapidocr": Host("rapidocr", oldest=(3, 10)),
    "paddlex": Host("paddlex", oldest=(3, 8)),
    "paddleocr": Host("paddlex", oldest=(3, 8)),  # PaddleOCR 3 runs its models through PaddleX
    "onnxruntime": Host("onnxruntime"),
}

_announced: set[str] = set()


def use_in(package: str, **options: Any) -> None:
    """Make "onnxruntime", "rapidocr", "paddleocr" or "paddlex" run each model that it loads later on Oarlock.

    `options` are those of `oarlock.load`, and win over the package's own settings.
    """
    with importing:
        from oarlock.api import require_options

    require_options(options)
    require_host(package)
    plug_in(package, options)
    announce([package])


def plug_in(package: str, options: dict[str, Any]) -> None:
    name = HOSTS[package].plug
    with suppress(ImportError):  # first, because under `oarlock exec` importing it plugs in too
        import_module(name)
    import_module(f"{__name__}.{name}").plug_in(options)


def announce(packages: Iterable[str]) -> None:
    """As a warning, which a program that has not set up logging shows too."""
    if new := [package for package in packages if package not in _announced]:
        _announced.update(new)
        logging.getLogger("oarlock").warning("Oarlock runs the models of %s", ", ".join(new))


def hosts_that_fit() -> list[str]:
    fitting = []
    for package in HOSTS:
        with suppress(OarlockError):
            require_host(package)
            fitting.append(package)
    return fitting


def require_host(package: str) -> None:
    if package not in HOSTS:
        raise Unsupported(f"Oarlock does not plug into {package!r}", closest(str(package), HOSTS))
    if not (oldest := HOSTS[package].oldest):
        return
    major, minor = oldest
    advice = f'pip install "{package}>={major}.{minor},<{major + 1}"'
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise OarlockError(f"{package} is not installed", hint=advice) from None
    release = tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())
    if not oldest <= release < (major + 1,):
        raise Unsupported(f"Oarlock does not plug into {package} {version}", hint=advice)
