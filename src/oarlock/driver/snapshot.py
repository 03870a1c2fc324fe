"""A copy of a model's files, from which variants are compiled once the originals have moved or changed.

A small one stays in memory. A large one is a mapped file that is not read until then: an entry of the disk
cache, which later loads share, or failing that a temporary file.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from oarlock.driver import disk_cache
from oarlock.errors import ModelFileError
from oarlock.frontends import ModelFiles
from oarlock.ir import Array
from oarlock.program import archive

SMALL_BYTES = 1 << 20  # a mapping takes one of the process's file descriptors


def take(files: ModelFiles, digest: str, size_bytes: int) -> Array | None:
    """A copy of the files that had this digest and size. None if they have changed, or there is no room."""
    key = disk_cache.SPARE + disk_cache.key(digest, disk_cache.source_fingerprint())
    is_small = size_bytes < SMALL_BYTES
    if not is_small and (copy := disk_cache.mapped(key)) is not None and len(copy) > size_bytes:
        return copy
    with suppress(OSError, MemoryError, ModelFileError):
        paths = files.paths
        contents = {_relative(path): np.fromfile(path, np.uint8) for path in paths}
        if disk_cache.digest_of_files(paths) != digest:
            return None
        names = _relative(files.program), files.parameters and _relative(files.parameters)
        buffers = archive.pack((*names, contents))
        if is_small:
            return np.frombuffer(b"".join(buffers), np.uint8)
        disk_cache.store(key, *buffers)
        if (copy := disk_cache.mapped(key)) is not None:
            return copy
        with tempfile.TemporaryFile() as file:
            file.writelines(buffers)
            file.flush()
            return np.memmap(file, mode="r")
    return None


def _relative(path: Path) -> str:
    return str(Path(*Path(os.path.normpath(path)).parts[1:]))


@contextmanager
def restored(copy: Array, files: ModelFiles) -> Iterator[ModelFiles]:
    """What `files` were when the copy was taken, in a temporary folder."""
    try:
        program, parameters, contents = archive.unpack(copy)
        with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
            for name, array in contents.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(array)
            yield replace(
                files, program=Path(folder, program), parameters=parameters and Path(folder, parameters)
            )
    except (OSError, ValueError) as error:
        message = f"{files.program} has changed since it was loaded, and its copy cannot be used: {error}"
        raise ModelFileError(message, hint="load it again") from error
