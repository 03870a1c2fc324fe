"""Where a model's graph comes from, when it is first compiled and whenever it must be specialised."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from oarlock import frontends
from oarlock.errors import ModelFileError
from oarlock.frontends import Lengths, ModelFiles
from oarlock.ir import Array, Graph, Symbol
from oarlock.runtime import archive, disk_cache


@dataclass(frozen=True)
class FileSource:
    """Reads the files again rather than keep a second copy of the weights."""

    files: ModelFiles
    digest: str

    @classmethod
    def of(cls, files: ModelFiles) -> FileSource:
        parameters = files.parameters and files.parameters.absolute()
        return cls(replace(files, program=files.program.absolute(), parameters=parameters), _digest(files))

    def read(self, values: Mapping[str, Array], lengths: Lengths) -> Graph:
        graph = frontends.read(self.files, values, lengths)
        if _digest(self.files) != self.digest:
            raise ModelFileError(
                f"{self.files.program} has changed since it was loaded", hint="load it again"
            )
        return graph


def _digest(files: ModelFiles) -> str:
    try:
        return disk_cache.digest_of_files(files.paths)
    except OSError as error:
        raise ModelFileError(f"{error.filename} cannot be read: {error.strerror}") from error


@dataclass(frozen=True)
class GraphSource:
    graph: Graph

    def read(self, values: Mapping[str, Array], lengths: Lengths) -> Graph:
        graph = self.graph
        axes = (zip(x.shape, lengths.get(name, ())) for name, x in zip(graph.input_names, graph.inputs))
        sizes = {size: n for size, n in chain(*axes) if isinstance(size, Symbol) and n is not None}
        return graph.substitute(sizes) if sizes else graph

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack_graph, (b"".join(archive.pack(self.graph)),)


def _unpack_graph(contents: bytes) -> GraphSource:
    return GraphSource(archive.unpack(np.frombuffer(contents, np.uint8)))


Source: TypeAlias = FileSource | GraphSource
