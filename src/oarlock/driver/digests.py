"""Digests of a model's files. A large file is read again only if the system says that it has changed."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from oarlock.driver import disk_cache
from oarlock.machine.parallel import in_parallel

_PART_BYTES = 16 << 20
_BUFFER_BYTES = 1 << 18


def of_files(paths: Iterable[Path]) -> str:
    """Changes with the contents and the names of the files, but not with the folder that holds them."""
    return disk_cache.key(*(part for path in paths for part in (path.name, _of_file(path))))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _of_file(path: Path) -> str:
    status = path.stat()
    stamp = disk_cache.stamp(status)
    is_settled = time.time() - status.st_ctime > disk_cache.SETTLING_SECONDS
    if not (stamp and is_settled and status.st_size > _PART_BYTES):
        return _hash(path, status.st_size)
    name = disk_cache.key(str(path), stamp)
    if (known := disk_cache.load(name)) is not None:
        return known.tobytes().decode()
    digest = _hash(path, status.st_size)
    if disk_cache.stamp(path.stat()) == stamp:
        disk_cache.store(name, digest.encode())
    return digest


def _hash(path: Path, size_bytes: int) -> str:
    """The digest of the parts' digests."""
    return disk_cache.key(*in_parallel(partial(_hash_part, path), range(0, size_bytes, _PART_BYTES)))


def _hash_part(path: Path, start: int) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(_BUFFER_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PART_BYTES // _BUFFER_BYTES):
            digest.update(buffer[: file.readinto(buffer)])
    return digest.hexdigest()
