"""An ONNX file without the contents of its large tensors, which are read straight into arrays later.

Protobuf would copy them three times. Each is replaced by an entry that says where in the file it lies.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import BinaryIO

#: The key of the external-data entry whose value is "offset,length".
LEFT_IN_FILE = "oarlock.left_in_file"

_LARGE_BYTES = 1 << 16
_DEEPEST = 64
# For each kind of message, the numbers of the fields that can lead to a tensor.
_INNER = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_RAW_DATA, _EXTERNAL_DATA = 9, 13
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def read(file: BinaryIO) -> bytes:
    """A file that is not well formed comes back whole, for the parser to refuse."""
    try:
        return _message(file, "model", 0, file.seek(0, os.SEEK_END), _DEEPEST)
    except ValueError:
        file.seek(0)
        return file.read()


def _message(file: BinaryIO, kind: str, start: int, end: int, depth: int) -> bytes:
    parts: list[bytes] = []
    for number, head, first, last in list(_large_fields(file, start, end)):
        if (kind, number) == ("tensor", _RAW_DATA):
            entry = _field(1, LEFT_IN_FILE.encode()) + _field(2, f"{first},{last - first}".encode())
            replacement = _field(_RAW_DATA, b"") + _field(_EXTERNAL_DATA, entry)
        elif number in _INNER[kind] and depth:
            replacement = _field(number, _message(file, _INNER[kind][number], first, last, depth - 1))
        else:
            continue
        file.seek(start)
        parts += file.read(head - start), replacement
        start = last
    file.seek(start)
    return b"".join([*parts, file.read(end - start)])


def _large_fields(file: BinaryIO, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each one's number, where its tag begins, and where its contents begin and end."""
    while end - at >= _LARGE_BYTES:
        head = file.seek(at)
        number, wire_type = divmod(_read_varint(file), 8)
        if not number or wire_type not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise ValueError("no such field")
        value = _FIXED_BYTES.get(wire_type) or _read_varint(file)
        length = 0 if wire_type == _VARINT else value
        if (at := file.tell() + length) > end:
            raise ValueError("the field is cut off")
        if length >= _LARGE_BYTES:
            yield number, head, at - length, at


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("the number is too long")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _field(number: int, contents: bytes) -> bytes:
    return _varint(number * 8 + _DELIMITED) + _varint(len(contents)) + contents
