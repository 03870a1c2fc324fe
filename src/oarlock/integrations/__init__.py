"""Makes other packages run their models on Oarlock."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any

from oarlock.errors import OarlockError, Unsupported


@dataclass(frozen=True)
class Host:
    """A package that we plug into. The plug relies on its internals, so it names the releases that fit."""

    plug: str
    oldest: tuple[int, int]


HOSTS = {
    "rapidocr": Host("rapidocr", oldest=(3, 10)),
    "paddlex": Host("paddlex", oldest=(3, 8)),
    "paddleocr": Host("paddlex", oldest=(3, 8)),  # PaddleOCR 3 runs its models through PaddleX
}


def use_in(package: str, **options: Any) -> None:
    """Make "rapidocr", "paddleocr" or "paddlex" run every model that it loads from now on with Oarlock.

    `options` are those of `oarlock.load`, and win over the package's own settings.
    """
    if package not in HOSTS:
        raise Unsupported(f"Oarlock does not plug into {package!r}", hint=f"choose from {', '.join(HOSTS)}")
    _require_version(package)
    import_module(f"{__name__}.{HOSTS[package].plug}").plug_in(options)


def _require_version(package: str) -> None:
    major, minor = HOSTS[package].oldest
    advice = f'pip install "{package}>={major}.{minor},<{major + 1}"'
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise OarlockError(f"{package} is not installed", hint=advice) from None
    release = tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())
    if not (major, minor) <= release < (major + 1,):
        raise Unsupported(f"Oarlock does not plug into {package} {version}", hint=advice)
