"""The files in which an ONNX model keeps its tensors, and which of them it may read."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path, PurePosixPath, PureWindowsPath

from oarlock.errors import ModelFileError

# The wire form of ONNX's external-data entry {key: "location", value: <length><path>}.
_ENTRY = re.compile(rb"\x0a\x08location\x12([\x00-\x7f]|[\x80-\xff][\x00-\x7f])")
# Where Hugging Face's cache keeps contents: for one repository, or shared by all.
_OWN_BLOB = re.compile(r"[a-z]+--[^/]+/blobs/[^/]+")
_SHARED_BLOB = re.compile(r"blobs/[0-9a-f]{2}/[0-9a-f]{64}")


def as_name(written: str | bytes) -> str:
    """Of a file. Unlike `os.fsdecode`, it takes any bytes on Windows too."""
    return (
        written
        if isinstance(written, str)
        else written.decode(sys.getfilesystemencoding(), "surrogateescape")
    )


def locations_in(model: bytes) -> list[str]:
    """The locations that a model names, found without parsing it."""
    locations = set()
    for match in _ENTRY.finditer(model):
        length = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(match[1]))
        locations.add(as_name(model[match.end() : match.end() + length]))
    return sorted(locations)


def path_of(location: str, model: Path) -> Path:
    """Where a location is, which may be written as on Windows. It need not exist."""
    written = PureWindowsPath(location)
    if written.anchor or ".." in written.parts or "\0" in location:
        raise ModelFileError(f"the external data {location!r} lies outside the model's folder")
    return model.parent / PurePosixPath(*written.parts)


def file_at(location: str, model: Path) -> Path:
    """The file at a location, provided that no link leads it away from the model."""
    path = path_of(location, model)
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on long names)
        raise ModelFileError(f"the external data {location!r} is missing", hint="copy it beside the model")
    if not _belongs(path.resolve(), model.resolve(), model.parent.resolve()):
        raise ModelFileError(
            f"the external data {location!r} lies outside the model's folder",
            hint="replace the link by a copy of the file",
        )
    return path


def _belongs(data: Path, model: Path, folder: Path) -> bool:
    """Whether the data really is in the folder, beside the real model, or in the same hub cache as that."""
    if data.is_relative_to(folder) or data.parent == model.parent:
        return True
    if len(model.parts) < 4 or not data.is_relative_to(cache := model.parents[2]):
        return False
    model_name, data_name = (path.relative_to(cache).as_posix() for path in (model, data))
    is_own = bool(_OWN_BLOB.fullmatch(data_name)) and folder.is_relative_to(data.parents[1])
    is_cached = _OWN_BLOB.fullmatch(model_name) or _SHARED_BLOB.fullmatch(model_name)
    return bool(is_cached and (is_own or _SHARED_BLOB.fullmatch(data_name)))
