"""A model that is given as bytes, and has no files."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

Bytes: TypeAlias = bytes | bytearray | memoryview


@dataclass(frozen=True, eq=False)
class InMemory:
    """A file's contents, with as much of `Path` as the readers use."""

    name: str
    contents: bytes = field(repr=False)
    #: An ONNX model's external data, by location.
    neighbours: Mapping[str, InMemory] = field(default_factory=dict)

    def open(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(io.BytesIO(self.contents))

    def __str__(self) -> str:
        return self.name


File: TypeAlias = Path | InMemory


def size_of(file: File) -> int:
    return len(file.contents) if isinstance(file, InMemory) else file.stat().st_size
