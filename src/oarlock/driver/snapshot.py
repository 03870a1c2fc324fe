"""A model's files as they were loaded, from which variants are compiled once they have moved or changed.

Small files are copied into memory. Middling ones are copied to a mapped file that is not read until then: an
entry of the disk cache, which later loads share, or failing that a temporary file. Large ones would double
the model's room on disk, so they are held open, which outlasts all but writing into them.
"""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

from oarlock.driver import digests, disk_cache
from oarlock.errors import ModelFileError
from oarlock.frontends import ModelFiles
from oarlock.ir import Array
from oarlock.program import archive

SMALL_BYTES = 1 << 20  # a mapping takes one of the process's file descriptors
_LARGE_BYTES = 16 << 20
_MOST_OPEN_FILES = 16


class _OpenFiles:
    def __init__(self, files: ModelFiles) -> None:
        self.names = _names(files)
        with ExitStack() as closing:
            self.files = {_relative(path): closing.enter_context(path.open("rb")) for path in files.paths}
            weakref.finalize(self, closing.pop_all().close)


Snapshot: TypeAlias = Array | _OpenFiles


def take(files: ModelFiles, digest: str, size_bytes: int) -> Snapshot | None:
    """Of the files that had this digest and size. None if they have changed, or there is no room."""
    if size_bytes >= _LARGE_BYTES and os.name == "posix":  # elsewhere an open file cannot be moved
        with suppress(OSError, ModelFileError):
            if len(files.paths) <= _MOST_OPEN_FILES:
                return _OpenFiles(files)
    key = disk_cache.SPARE + disk_cache.key(digest, disk_cache.source_fingerprint())
    is_small = size_bytes < SMALL_BYTES
    if not is_small and (copy := disk_cache.mapped(key)) is not None and len(copy) > size_bytes:
        return copy
    with suppress(OSError, MemoryError, ModelFileError):
        paths = files.paths
        contents = {_relative(path): np.fromfile(path, np.uint8) for path in paths}
        if digests.of_files(paths) != digest:
            return None
        buffers = archive.pack((_names(files), contents))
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


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    """Other threads and children of fork share the file's position, so that is left alone."""
    size_bytes = os.fstat(file.fileno()).st_size
    return (os.pread(file.fileno(), SMALL_BYTES, start) for start in range(0, size_bytes, SMALL_BYTES))


def _names(files: ModelFiles) -> tuple[str, str | None]:
    return _relative(files.program), _relative(files.parameters) if files.parameters else None


def _relative(path: Path) -> str:
    return str(Path(*Path(os.path.normpath(path)).parts[1:]))


@contextmanager
def restored(snapshot: Snapshot, files: ModelFiles) -> Iterator[ModelFiles]:
    """What `files` were when the snapshot was taken, in a temporary folder."""
    try:
        held = (
            (snapshot.names, snapshot.files) if isinstance(snapshot, _OpenFiles) else archive.unpack(snapshot)
        )
        (program, parameters), contents = held
        with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
            for name, source in contents.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                with Path(folder, name).open("wb") as copy:
                    copy.writelines([source.data] if isinstance(source, np.ndarray) else _pieces(source))
            yield replace(
                files,
                program=Path(folder, program),
                parameters=Path(folder, parameters) if parameters else None,
            )
    except (OSError, ValueError) as error:
        message = f"{files.program} has changed since it was loaded, and its copy cannot be used: {error}"
        raise ModelFileError(message, hint="load it again") from error
