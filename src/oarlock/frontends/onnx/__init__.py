"""The ONNX front end."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from oarlock.errors import ModelFileError
from oarlock.frontends import Lengths
from oarlock.frontends.files import read_skeleton
from oarlock.frontends.in_memory import File, InMemory
from oarlock.frontends.mapping import located
from oarlock.frontends.onnx.functions import supported_ops
from oarlock.frontends.onnx.importer import Importer
from oarlock.ir import Array, Graph

__all__ = ["parse", "read", "supported_ops", "translate"]


def read(
    path: str | os.PathLike[str] | InMemory,
    values: Mapping[str, Array] | None = None,
    lengths: Lengths | None = None,
) -> Graph:
    """The graph of an ONNX file.

    `values` holds the inputs that an earlier `NeedsValues` named, and `lengths` fixes open axes of inputs.
    """
    file = path if isinstance(path, InMemory) else Path(path)
    return translate(parse(file), values, lengths, file)


def parse(path: File) -> onnx.ModelProto:
    """The model without the contents of its large tensors."""
    try:
        return onnx.load_model_from_string(read_skeleton(path))
    except DecodeError as error:
        raise ModelFileError(
            f"{path} is cut off, damaged or not an ONNX model ({error})", hint="download or export it again"
        ) from None


def translate(
    model: onnx.ModelProto,
    values: Mapping[str, Array] | None = None,
    lengths: Lengths | None = None,
    path: File | None = None,
) -> Graph:
    """The graph of a parsed model. Without the `path` of its file, it can have no external data."""
    with located(str(path or "")):
        return Importer(model, path).translate(values or {}, lengths or {})
