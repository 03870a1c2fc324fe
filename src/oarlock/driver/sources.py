"""Where a model's graph comes from, when it is first compiled and whenever it must be specialised."""

from __future__ import annotations

import hashlib
import os
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from oarlock import frontends
from oarlock.driver import digests, disk_cache, snapshot
from oarlock.errors import ModelFileError
from oarlock.frontends import Lengths, ModelBytes, ModelFiles
from oarlock.ir import Array, Constant, Graph, Symbol, regions
from oarlock.ir.caching import cached_property
from oarlock.program import archive
from oarlock.runtime.memory import tidy


@dataclass
class FileSource:
    """Reads the files again rather than keep a second copy of the weights in memory."""

    files: ModelFiles
    digest: str
    weight_bytes: int
    _snapshot: snapshot.Snapshot | None = None
    is_secret = False

    @classmethod
    def of(cls, files: ModelFiles) -> FileSource:
        parameters = files.parameters and files.parameters.absolute()
        return cls(replace(files, program=files.program.absolute(), parameters=parameters), *_survey(files))

    @property
    def family(self) -> str:
        return _family(self.digest)

    @property
    def sha256(self) -> tuple[str, ...]:
        """Of each file, sorted. Unlike `digest`, these are the same in every release and under any name."""

        def make() -> bytes:
            return " ".join(sorted(map(digests.sha256, self.files.paths))).encode()

        return tuple(disk_cache.cached(disk_cache.key("sha256", self.digest), make).decode().split())

    def keep(self) -> None:
        """Makes sure that it can be read later, whatever becomes of the files."""
        if self._snapshot is None:
            self._snapshot = snapshot.take(self.files, self.digest, self.weight_bytes)

    def read(self, values: Mapping[str, Array], lengths: Lengths) -> Graph:
        if self._snapshot is None:
            return self._read(self.files, values, lengths)
        with suppress(ModelFileError):
            self._require_unchanged(self.files)
            return self._read(self.files, values, lengths)
        with snapshot.restored(self._snapshot, self.files) as files:
            return self._read(files, values, lengths)

    def _read(self, files: ModelFiles, values: Mapping[str, Array], lengths: Lengths) -> Graph:
        graph = frontends.read(files, values, lengths)
        self._require_unchanged(files)
        return graph

    def _require_unchanged(self, files: ModelFiles) -> None:
        if _survey(files)[0] != self.digest:
            raise ModelFileError(
                f"{self.files.program} has changed since it was loaded", hint="load it again"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        copy = self._snapshot if self.weight_bytes < snapshot.SMALL_BYTES else None
        return FileSource, (self.files, self.digest, self.weight_bytes, copy)


def _family(digest: str) -> str:
    """Names the compilations that may share weights."""
    return disk_cache.key(digest, disk_cache.source_fingerprint())[:32]


def _survey(files: ModelFiles) -> tuple[str, int]:
    """The digest of the files, and their size in bytes."""
    try:
        paths = files.paths
        return digests.of_files(paths), sum(path.stat().st_size for path in paths)
    except OSError as error:
        raise ModelFileError(f"{error.filename} cannot be read: {error.strerror}") from error


class BytesSource:
    """A model in memory. If it `is_secret`, nothing that is made from it may be written to a file."""

    def __init__(self, files: ModelBytes, is_secret: bool) -> None:
        self.files, self.is_secret = files, is_secret
        self.weight_bytes = sum(len(part.contents) for part in files.parts)

    @cached_property
    def _hashes(self) -> dict[str, str]:
        return {part.name: hashlib.sha256(part.contents).hexdigest() for part in self.files.parts}

    @property
    def digest(self) -> str:
        return disk_cache.key(*chain(*self._hashes.items()))

    @property
    def sha256(self) -> tuple[str, ...]:
        return tuple(sorted(self._hashes.values()))

    @property
    def family(self) -> str:
        return _family(self.digest)

    def keep(self) -> None:
        """Bytes cannot change."""

    def read(self, values: Mapping[str, Array], lengths: Lengths) -> Graph:
        return frontends.read(self.files, values, lengths)


def weight_bytes(graph: Graph) -> int:
    """The size of its constants, those of its regions included."""
    inner = (region for node in graph.nodes for region in regions(node.op).values())
    own = (node.op.array.nbytes for node in graph.nodes if isinstance(node.op, Constant))
    return sum(own) + sum(map(weight_bytes, inner))


class GraphSource:
    is_secret = False

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.weight_bytes = weight_bytes(graph)
        self.family = os.urandom(16).hex()

    def __del__(self) -> None:
        graph = weakref.ref(self.graph)
        del self.graph
        if not graph() and not sys.is_finalizing():
            tidy(self.weight_bytes)

    def keep(self) -> None:
        """A graph cannot change."""

    def read(self, values: Mapping[str, Array], lengths: Lengths) -> Graph:
        graph = self.graph
        axes = (zip(x.shape, lengths.get(name, ())) for name, x in zip(graph.input_names, graph.inputs))
        sizes = {size: n for size, n in chain(*axes) if isinstance(size, Symbol) and n is not None}
        return graph.substitute(sizes) if sizes else graph

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack_graph, (b"".join(archive.pack(self.graph)),)


def _unpack_graph(contents: bytes) -> GraphSource:
    return GraphSource(archive.unpack(np.frombuffer(contents, np.uint8)))


Source: TypeAlias = FileSource | BytesSource | GraphSource
