"""Read a program's parameters, from one combined file or from a file each."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Collection, Sequence
from io import BufferedReader
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from oarlock.errors import ModelFileError
from oarlock.frontends import tensor_data
from oarlock.frontends.files import opened
from oarlock.frontends.in_memory import File, InMemory, size_of
from oarlock.frontends.paddle.program import Variable, dtype_of
from oarlock.frontends.paddle.schema import TensorDesc

_MISMATCH_HINT = "the program and the parameters must come from the same export"


def read_parameters(
    declared: Sequence[Variable], source: File | None, written: Collection[str]
) -> dict[str, np.ndarray]:
    """Those that the program has `written` may have any shape: it declares that of their last write."""
    if not declared:
        return {}
    if source is None:
        raise ModelFileError(
            f"the .pdiparams file with its {len(declared)} parameters is missing",
            hint="put it beside the program, under the same name, or pass it as `parameters`",
        )
    if isinstance(source, InMemory) or not source.is_dir():
        return _read_file(source, sorted(declared, key=lambda variable: variable.name), written)
    weights: dict[str, np.ndarray] = {}
    for variable in declared:
        name = Path(variable.name)
        if name.anchor or ".." in name.parts:
            raise ModelFileError(f"the parameter name {variable.name!r} leads out of its folder")
        if not (source / name).is_file():
            raise ModelFileError(f"{source} has neither __params__ nor a file for {variable.name}")
        weights |= _read_file(source / name, [variable], written)
    return weights


def _read_file(path: File, variables: Sequence[Variable], written: Collection[str]) -> dict[str, np.ndarray]:
    """A file is records back to back with no names, so the program says which is which."""
    with opened(path) as file:
        records = _Records(path, file)
        weights = {variable.name: records.next(variable, variable.name in written) for variable in variables}
        bytes_left = records.bytes_left
    if bytes_left:
        raise ModelFileError(
            f"{path} has {bytes_left} bytes left after the program's {len(variables)} parameters",
            hint=_MISMATCH_HINT,
        )
    return weights


class _Records:
    """A record is: version 0, level-of-detail tables, version 0, a TensorDesc, the elements."""

    def __init__(self, path: File, file: BufferedReader) -> None:
        self.path, self._file = path, file
        self._size_bytes = size_of(path)
        if file.peek(1).startswith(b"\x80"):
            raise ModelFileError(
                f"{path} is a pickle, such as a training checkpoint, and not inference parameters",
                hint="export the model with paddle.jit.save",
            )

    @property
    def bytes_left(self) -> int:
        return self._size_bytes - self._file.tell()

    def next(self, variable: Variable, any_shape: bool) -> np.ndarray:
        try:
            dtype, shape = self._header()
            fits = len(shape) == len(variable.shape) and all(
                found == size or (size < 0 <= found)
                for found, size in zip(shape, variable.shape, strict=True)
            )
            # Paddle 2.5 began to save as 0-d what older programs declare as [1]; its scales may be a row.
            fits |= {shape, variable.shape} == {(), (1,)} or shape == (1, *variable.shape)
            # Paddle's quantisers store integers, and leave them declared as the floats that they were.
            is_quantized = variable.dtype == np.float32 and dtype in (np.int8, np.int16, np.int32)
            if not (dtype == variable.dtype or is_quantized) or not (fits or any_shape):
                raise ModelFileError(
                    f"{self.path} holds {dtype}{list(shape[:40])} where the program declares "
                    f"{variable.name} as {variable.dtype}{list(variable.shape)}",
                    hint=_MISMATCH_HINT,
                )
            elements = self._elements(math.prod(shape) * dtype.itemsize)
        except EOFError:
            raise ModelFileError(
                f"{self.path} is cut off: it ends before the parameter {variable.name} does",
                hint=f"download it again; {_MISMATCH_HINT}",
            ) from None
        except DecodeError as error:
            raise ModelFileError(
                f"{self.path} is damaged, or no Paddle parameter file: "
                f"the record of {variable.name} has a bad header"
            ) from error
        return elements.view(dtype).reshape(shape)

    def _header(self) -> tuple[np.dtype, tuple[int, ...]]:
        version, levels = self._unpack("<IQ")
        if version != 0 or levels > 8:
            raise DecodeError
        for _ in range(levels):
            self._skip(*self._unpack("<Q"))
        version, length = self._unpack("<II")
        if version != 0 or length > 1024:
            raise DecodeError
        description = TensorDesc.FromString(self._take(length))
        if min(description.dims, default=0) < 0:
            raise DecodeError
        return dtype_of(description.dtype), tuple(description.dims)

    def _unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, count: int) -> bytes:
        if len(taken := self._file.read(count)) < count:
            raise EOFError
        return taken

    def _elements(self, count: int) -> np.ndarray:
        self._skip(count)
        return tensor_data.read(self.path, self._file.tell() - count, count)

    def _skip(self, count: int) -> None:
        if count > self.bytes_left:
            raise EOFError
        self._file.seek(count, os.SEEK_CUR)
