"""A disposable store of checksummed files. Whatever goes wrong with it costs time and nothing else."""

from __future__ import annotations

import hashlib
import os
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
from platformdirs import user_cache_path

from oarlock.ir import Array
from oarlock.runtime.memory import Block

CAPACITY_BYTES = 2 << 30

#: Starts the name of an entry that is quick to make again, and so is removed before any other.
SPARE = "spare-"

_CHECKSUM_BYTES = 4
_ENTRIES = "*.oarlock*"  # with the half-written ones that a killed process left

_bytes_until_trim = 0  # trimming reads the whole folder, so it follows the first store and then few


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()


def digest_of_files(paths: Iterable[Path]) -> str:
    """Changes with the contents and the names of the files, but not with the folder that holds them."""
    parts = []
    for path in paths:
        with path.open("rb") as file:
            parts += [path.name, hashlib.file_digest(file, "sha256").hexdigest()]
    return key(*parts)


@cache
def source_fingerprint() -> str:
    """Changes with any edit to Oarlock, and with the libraries that shape its output."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py")) or [Path(sys.executable)]  # a frozen program
    return key(digest_of_files(sources), llvmlite.__version__, np.__version__)


def folder() -> Path:
    """The cache's folder. It holds machine code, so one that another user could write to is refused."""
    path = Path(os.environ.get("OARLOCK_CACHE_DIR") or user_cache_path("oarlock")) / "code"
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(path.stat())
    return path


def _require_private(status: os.stat_result) -> None:
    """Root is trusted too, so that an image can be warmed as root and run as another user."""
    is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if os.name == "posix" and (is_open or status.st_uid not in (0, os.geteuid())):
        raise PermissionError("others can write to the cache")


def _checksum(name: str, parts: Iterable[Any]) -> bytes:
    value = zlib.crc32(name.encode())
    for part in parts:
        value = zlib.crc32(part, value)
    return value.to_bytes(_CHECKSUM_BYTES)


def load(name: str) -> Array | None:
    """An entry's bytes in aligned memory, or None if it is missing or damaged."""
    try:
        path = folder() / f"{name}.oarlock"
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            _require_private(status)
            if not _CHECKSUM_BYTES <= status.st_size <= CAPACITY_BYTES:
                return None
            checksum, size_bytes = file.read(_CHECKSUM_BYTES), status.st_size - _CHECKSUM_BYTES
            contents = Block(size_bytes, is_hot=True).array([size_bytes], np.uint8)
            file.readinto(contents.data)
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)
    return contents if checksum == _checksum(name, [contents]) else None


def mapped(name: str) -> Array | None:
    """An entry's bytes, unchecked and not yet read. They stay even if the entry is removed or replaced."""
    with suppress(OSError, ValueError):
        path = folder() / f"{name}.oarlock"
        with path.open("rb") as file:
            _require_private(os.fstat(file.fileno()))
            with suppress(OSError):
                os.utime(path)
            return np.memmap(file, mode="r", offset=_CHECKSUM_BYTES)
    return None


def store(name: str, *parts: Any) -> None:
    """Writes the parts, each a buffer of bytes, as one entry. Readers see all of it or none."""
    global _bytes_until_trim
    size_bytes = sum(map(len, parts))
    if size_bytes > CAPACITY_BYTES // 2:
        return
    with suppress(OSError):
        path = folder() / f"{name}.oarlock"
        descriptor, draft = tempfile.mkstemp(prefix=path.name, dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([_checksum(name, parts), *parts])
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)
    _bytes_until_trim -= size_bytes
    if _bytes_until_trim < 0:
        _bytes_until_trim = CAPACITY_BYTES // 256
        _trim()


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """An entry's bytes, which are made and stored if it is missing."""
    if (contents := load(name)) is not None:
        return contents.tobytes()
    store(name, made := make())
    return made


def _trim() -> None:
    """Removes the entries that have gone unused for longest, until the rest fit the capacity."""
    entries = []
    with suppress(OSError):
        for path in folder().glob(_ENTRIES):
            with suppress(OSError):
                status = path.stat()
                entries.append((not path.name.startswith(SPARE), status.st_mtime, status.st_size, path))
    excess = sum(size for *_, size, _ in entries) - CAPACITY_BYTES
    for *_, size, path in sorted(entries):
        if excess <= 0:
            break
        with suppress(OSError):
            path.unlink()
        excess -= size
