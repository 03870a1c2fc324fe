"""The weights file: a header, and then each distinct constant of all the instruction sets, padded with zeros.

The library knows where each constant lies, how the header reads and what the checksum is. So nothing in the
file steers the code that reads it.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from oarlock.ir import Array
from oarlock.program import aligned

MAGIC, VERSION = b"OARLOCKW", 1
#: The magic, the version, the file's size, and a SHA-256 of its constants that pairs it with its library.
HEADER = struct.Struct("<8sqq32s8x")

_ODD = 0x1E3779B97F4A7C15
_CHUNK_WORDS = 1 << 16


def scrambled(word: Any, index: Any) -> Any:
    """A term of the checksum. It takes uint64s, as NumPy's arrays or as the kernel language's values."""
    mixed = (word + index * _ODD) * _ODD
    return mixed ^ mixed >> 32


class Image(NamedTuple):
    """One instruction set's constants, as they lie in memory."""

    constants: list[tuple[int, int, int, int]]  # `records.Constant`s
    size_bytes: int
    checksum: int


class WeightsWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._positions = file, dict[bytes, int]()
        file.write(bytes(HEADER.size))

    def add(self, constants: Mapping[int, Array]) -> Image:
        """The constants are given by their registers."""
        entries, offsets, end, checksum = [], dict[bytes, int](), 0, 0
        for register, constant in constants.items():
            data = constant.tobytes().ljust(aligned(constant.nbytes), b"\0")
            if (digest := hashlib.sha256(data).digest()) not in self._positions:
                self._positions[digest] = self._file.tell()
                self._file.write(data)
            size_bytes = 0 if digest in offsets else len(data)
            entries.append((register, self._positions[digest], offsets.setdefault(digest, end), size_bytes))
            checksum += _checksum(np.frombuffer(data, np.uint64, size_bytes // 8), end // 8)
            end += size_bytes
        return Image(entries, end, checksum % 2**64)

    def finish(self) -> bytes:
        """Returns the header."""
        identity = hashlib.sha256(b"".join(self._positions)).digest()
        header = HEADER.pack(MAGIC, VERSION, self._file.tell(), identity)
        self._file.seek(0)
        self._file.write(header)
        return header


def _checksum(words: Array, first_index: int) -> int:
    chunks = ((at, words[at : at + _CHUNK_WORDS]) for at in range(0, len(words), _CHUNK_WORDS))
    return sum(
        int(scrambled(chunk, np.arange(len(chunk), dtype=np.uint64) + first_index + at).sum())
        for at, chunk in chunks
    )
