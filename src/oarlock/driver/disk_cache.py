"""A disposable store of checksummed files. Whatever goes wrong with it costs time and nothing else."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import llvmlite
import numpy as np
from platformdirs import user_cache_path

from oarlock.errors import OarlockError
from oarlock.ir import Array
from oarlock.machine import limits
from oarlock.runtime.memory import Block

if sys.platform == "win32":
    from oarlock.machine.windows import open_movable as _open
    from oarlock.machine.windows import remove_when_unused as _remove
else:
    _open, _remove = partial(os.open, mode=0o600), Path.unlink

DEFAULT_SIZE = "20GB"

#: A file's dates vouch for its contents only once they are this old. A write in the same tick of the clock
#: leaves them as they are, and so does one through a mapping whose pages have not yet gone to the disk.
SETTLING_SECONDS = 60

#: Starts the name of an entry that is quick to make again, and so is removed before any other.
SPARE = "spare-"
#: Ends the name of an entry that stands for the entry before it: when this one is used, both are.
SEAL = ".seal"

_CHECKSUM_BYTES = 4
_LONGEST_DRAFT_SECONDS = 600  # a younger draft may still be growing, and its size is mostly a hole
_TRIMS = 256  # while a whole capacity is written
_NOTABLE_BYTES = 1 << 20
_ENTRIES = "*.oarlock*"  # with the half-written ones that a killed process left
_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?)\s*(?:([KMGT])i?)?B?\s*", re.IGNORECASE)

_bytes_until_trim = 0  # trimming reads the whole folder, so it follows the first store and then few


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()


def stamp(status: os.stat_result) -> str | None:
    """What any write to a file changes. None if its dates are coarse or made up, as in an image."""
    if os.name != "posix" or status.st_ctime_ns % 10**9 == 0:
        return None
    return repr(
        (_boot(), status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    )


@cache
def _boot() -> str:
    """A crash can lose a file's contents and keep its dates."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""


def capacity_bytes() -> int:
    setting = os.environ.get("OARLOCK_CACHE_SIZE") or DEFAULT_SIZE
    if not (match := _SIZE.fullmatch(setting)):
        raise OarlockError(f"OARLOCK_CACHE_SIZE is {setting!r}, which is no size", hint="write 500MB or 40GB")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


@cache
def source_fingerprint() -> str:
    """Changes with any edit to Oarlock, and with the libraries that shape its output."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py")) or [Path(sys.executable)]  # a frozen program
    digests = (hashlib.sha256(path.read_bytes()).hexdigest() for path in sources)
    return key(*digests, llvmlite.__version__, np.__version__)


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


def _path(name: str) -> Path:
    return folder() / f"{name}.oarlock"


def names(prefix: str) -> list[str]:
    with suppress(OSError):
        return sorted(path.stem for path in folder().glob(f"{prefix}*.oarlock") if SEAL not in path.name)
    return []


@contextmanager
def opened(name: str) -> Iterator[BufferedReader]:
    with open(_path(name), "rb", opener=_open) as file:
        _require_private(os.fstat(file.fileno()))
        yield file


def load(name: str) -> Array | None:
    """An entry's bytes in aligned memory, or None if it is missing or damaged."""
    try:
        with opened(name) as file:
            size_bytes = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
            if not 0 <= size_bytes <= min(capacity_bytes(), limits.usable_bytes() // 2):
                return None
            checksum = file.read(_CHECKSUM_BYTES)
            contents = Block(size_bytes, is_hot=True).array([size_bytes], np.uint8)
            file.readinto(contents.data)
    except OSError:
        return None
    with suppress(OSError):
        os.utime(file.name)
    return contents if checksum == _checksum(name, [contents]) else None


def mapped(name: str) -> Array | None:
    """An entry's bytes, unchecked and not yet read. They stay even if the entry is removed or replaced."""
    with suppress(OSError, ValueError), opened(name) as file:
        with suppress(OSError):
            os.utime(file.name)
        return np.memmap(file, mode="r", offset=_CHECKSUM_BYTES)
    return None


def store(name: str, *parts: Any) -> None:
    """Writes the parts, each a buffer of bytes, as one entry."""
    with suppress(OSError), draft() as file:
        with open(file.fileno(), "wb", closefd=False) as buffered:
            buffered.writelines([_checksum(name, parts), *parts])
        publish(file, name)


@contextmanager
def draft() -> Iterator[IO[bytes]]:
    """An unbuffered file in the cache's folder, which is removed unless it is published."""
    path = folder() / f"draft.oarlock{os.urandom(8).hex()}"
    with open(path, "x+b", buffering=0, opener=_open) as file:
        try:
            yield file
        finally:
            with suppress(OSError):
                _remove(path)


def publish(file: IO[bytes], name: str) -> bool:
    """Makes a draft an entry, if it fits. Readers see all of it or none."""
    global _bytes_until_trim
    size_bytes, capacity = os.fstat(file.fileno()).st_size, capacity_bytes()
    if size_bytes > capacity:
        if size_bytes > _NOTABLE_BYTES and capacity:
            message = (
                "%d MB of weights do not fit the cache and will be packed again: raise OARLOCK_CACHE_SIZE"
            )
            logging.getLogger("oarlock").warning(message, size_bytes >> 20)
        return False
    Path(file.name).replace(_path(name))
    _bytes_until_trim = min(_bytes_until_trim, capacity // _TRIMS) - size_bytes
    if _bytes_until_trim < 0:
        _bytes_until_trim = capacity // _TRIMS
        _trim(capacity, name)
    return True


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """An entry's bytes, which are made and stored if it is missing."""
    if (contents := load(name)) is not None:
        return contents.tobytes()
    store(name, made := make())
    return made


def _trim(capacity: int, newest: str) -> None:
    """Removes the entries that have gone unused for longest, until the rest fit."""
    statuses = {}
    with suppress(OSError):
        for path in folder().glob(_ENTRIES):
            with suppress(OSError):
                status = path.stat()
                if path.suffix == ".oarlock" or time.time() - status.st_mtime > _LONGEST_DRAFT_SECONDS:
                    statuses[path] = status

    def worth(path: Path) -> tuple[bool, bool, float]:
        latest = statuses.get(path.with_stem(path.stem + SEAL), statuses[path])
        return not path.name.startswith(SPARE), path.stem == newest, latest.st_mtime

    excess = sum(status.st_size for status in statuses.values()) - capacity
    for path in sorted(statuses, key=worth) if excess > 0 else ():
        with suppress(OSError):
            with suppress(FileNotFoundError):
                _remove(path)
            excess -= statuses[path].st_size
        if excess <= 0:
            break
